"""The process that runs one job on a worker, in the directory that holds its files."""

import _thread
import json
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ...commands.multi_job import JobResult, try_run_job
from ...output.atomic_directory import MANIFEST_FILE
from ...output.report_writer import REPORT_FILES
from ...recipe.loader import read_recipes
from ...results.codec import from_json, to_json
from ...support.errors import BurnishError
from ...support.files import list_files
from ...support.progress import Progress
from .messages import LEASE_FILE, OUTPUT_DIRECTORY, RECIPE_FILE, REQUEST_FILE, RESPONSE_FILE, JobRequest, JobResponse

_SHUTDOWN_TIMEOUT_SECONDS = 3


class _MessageCollector(Progress):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def log_message(self, text: str) -> None:
        self.messages.append(text)


def main() -> None:
    directory = Path.cwd()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A worker in the background passes it on as ignored.
    threading.Thread(target=_exit_on_lease_release, args=(directory,), daemon=True).start()
    request, progress = from_json(JobRequest, (directory / REQUEST_FILE).read_bytes()), _MessageCollector()
    (directory / RECIPE_FILE).write_text(request.recipe, encoding="utf-8")
    try:
        result = try_run_job(read_recipes(directory / RECIPE_FILE)[0], progress, cache=request.cache)
    except BurnishError as error:
        result = JobResult.from_error(RECIPE_FILE, error)
    response = JobResponse(result.exit_code, result.report, result.error, tuple(progress.messages))
    if result.report and result.report.output:
        file_sizes = _collect_artifacts(Path(result.report.output), directory / OUTPUT_DIRECTORY)
        response = replace(response, file_sizes=file_sizes)
    text = _restore_client_paths(to_json(response), directory, request)
    (directory / RESPONSE_FILE).write_text(text, encoding="utf-8")


def _collect_artifacts(published: Path, output: Path) -> dict[str, int]:
    """Sizes by name. A rejected run's files are moved up to `output`, since the client sorts them out itself."""
    if published != output:
        for entry in list(published.iterdir()):
            entry.rename(output / entry.name)
    sizes = {file.relative_to(output).as_posix(): file.stat().st_size for file in list_files(output)}
    return {name: size for name, size in sizes.items() if name not in (*REPORT_FILES, RECIPE_FILE, MANIFEST_FILE)}


def _restore_client_paths(response: str, directory: Path, request: JobRequest) -> str:
    for name, origin in request.client_paths.items():
        worker_path, client_path = (json.dumps(path)[1:-1] for path in (f"{directory / name}{os.sep}", origin))
        response = response.replace(worker_path, client_path)
    return response


def _exit_on_lease_release(directory: Path) -> None:
    """The worker holds the lease for as long as it lives and its client waits."""
    with FileLock(directory / LEASE_FILE).acquire(poll_interval=1):
        _thread.interrupt_main()
        time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(1)


if __name__ == "__main__":
    main()

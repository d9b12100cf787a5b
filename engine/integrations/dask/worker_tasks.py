"""The tasks that a Dask worker runs for a client. They take and return only built-in types."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from distributed import get_worker
from filelock import FileLock

from burnish.passes import capabilities

from ...recipe.extensions import load_installed_passes
from ...results.codec import from_json, to_json
from ...runtime.availability import require_target
from ...runtime.compiler import require_compiler
from ...support.errors import BurnishError, TargetError
from ...targets.registry import TARGETS, find_target
from . import job_process
from .chunks import FileRange, read_chunk, resolve_contained_path, write_chunk
from .messages import LEASE_FILE, OUTPUT_DIRECTORY, REQUEST_FILE, RESPONSE_FILE, JobResponse, WorkerRequirements

TARGETS_VARIABLE = "BURNISH_TARGETS"
"""A worker's environment variable: the targets that it runs models on, if not all that it has."""

_POLL_SECONDS = 1


def find_rejection_reason(requirements: str) -> str | None:
    """Why this worker cannot take such a job."""
    try:
        _check_requirements(from_json(WorkerRequirements, requirements))
    except BurnishError as error:
        return " ".join(str(error).splitlines())
    return None


def create_job_directory() -> str:
    """Dask removes the worker's own directory when it ends, so nothing outlives the worker."""
    return tempfile.mkdtemp(prefix="burnish-", dir=get_worker().local_directory)


def receive_chunk(directory: str, file_ranges: Sequence[FileRange], payloads: Sequence[bytes]) -> None:
    write_chunk(Path(directory), file_ranges, payloads)


def execute_job(directory: str, request: str) -> str:
    """Run the job in `directory`, and return its `JobResponse` as JSON."""
    (Path(directory) / REQUEST_FILE).write_text(request, encoding="utf-8")
    # Paths are part of the cache's keys, so each job runs under the same one.
    run_directory = Path(directory).with_name("burnish-job").resolve()
    with _create_host_lock():
        Path(directory).rename(run_directory)
        try:
            return _run_in_subprocess(run_directory)
        finally:
            run_directory.rename(directory)
            if _is_task_cancelled():
                remove_job_directory(directory)


def send_chunk(directory: str, file_ranges: Sequence[FileRange]) -> list[bytes]:
    output = Path(directory) / OUTPUT_DIRECTORY
    return read_chunk({name: resolve_contained_path(output, name) for name, _, _ in file_ranges}, file_ranges)


def remove_job_directory(directory: str) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def _check_requirements(requirements: WorkerRequirements) -> None:
    target = TARGETS[requirements.target]
    enabled_targets = os.environ.get(TARGETS_VARIABLE, "").replace(",", " ").split()
    if requirements.runs_on_target and enabled_targets and target not in map(find_target, enabled_targets):
        raise TargetError(f"It offers only {', '.join(enabled_targets)} ({TARGETS_VARIABLE}).")
    if requirements.passes and (missing := set(requirements.passes) - set(load_installed_passes())):
        raise TargetError(f"It has no package with the pass {min(missing)!r}.")
    with _create_host_lock():
        if requirements.runs_on_target:
            require_target(target, capabilities.SessionSettings(options=json.loads(requirements.options)))
        if requirements.compiles:
            require_compiler(target)


def _create_host_lock() -> FileLock:
    """A client sends each machine one job at a time. This lock serializes the jobs of different clients."""
    user = hashlib.sha256(bytes(Path.home())).hexdigest()[:24]
    return FileLock(Path(tempfile.gettempdir()) / f"burnish-worker-{user}.lock")


def _run_in_subprocess(directory: Path) -> str:
    """In a new process: user modules of the previous job are not cached, and a crash does not kill the worker."""
    with tempfile.TemporaryFile() as log:
        with FileLock(directory / LEASE_FILE):
            command = [sys.executable, "-P", "-m", job_process.__name__]
            process = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            while process.poll() is None and not _is_task_cancelled():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        exit_code = process.wait()
        if exit_code == 0 and (directory / RESPONSE_FILE).is_file():
            return (directory / RESPONSE_FILE).read_text(encoding="utf-8")
        log.seek(max(log.seek(0, os.SEEK_END) - 500, 0))
        last_log_line = "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
    error = f"The job's process ended with code {exit_code} and no result. Run it locally to see why. {last_log_line}"
    return to_json(JobResponse(TargetError.exit_code, error=error.strip()))


def _is_task_cancelled() -> bool:
    """Whether the client has gone. Dask cannot stop a task that has begun, and only marks it."""
    worker = get_worker()
    return bool(worker.state.tasks[worker.get_current_task()].state == "cancelled")

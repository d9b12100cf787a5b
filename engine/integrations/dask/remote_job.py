"""One job on one worker: send its files, run it, and publish what comes back."""

import contextlib
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...commands.multi_job import JobResult
from ...output.recipe_file import format_portable_recipe
from ...results.codec import from_json, to_json
from ...results.records import Report
from ...support.environment import get_burnish_version
from ...support.errors import DataError, OutputError, TargetError
from ...support.progress import Progress
from .chunks import plan_chunks, read_chunk, write_chunk
from .connection import ClusterClient, WorkerInfo, WorkerLostError, find_encryption_problem
from .job_archive import JobArchive
from .messages import RECIPE_FILE, JobResponse, WorkerRequirements


def find_rejection_reason(cluster: ClusterClient, worker: WorkerInfo, requirements: WorkerRequirements) -> str | None:
    """Why the worker cannot take such a job."""
    if problem := find_encryption_problem(worker.address):  # A loopback scheduler may relay to other machines.
        return problem
    client_version, worker_version = get_burnish_version(), cluster.get_burnish_version(worker)
    if worker_version != client_version:
        installed = f"Burnish {worker_version}, and this is {client_version}" if worker_version else "no Burnish"
        return f'It has {installed}. There, run `pip install ".[cluster]"` in a clone of Burnish {client_version}.'
    try:
        reason: str | None = cluster.call_task(worker, "find_rejection_reason", to_json(requirements))
    except TargetError as error:
        return str(error)
    return reason


def run_remote_job(cluster: ClusterClient, worker: WorkerInfo, archive: JobArchive, progress: Progress) -> JobResult:
    start_time, name = time.perf_counter(), archive.recipe.name
    progress.log_message(f"{name}: sent to {worker}")
    directory = cluster.call_task(worker, "create_job_directory")
    try:
        _upload_inputs(cluster, worker, directory, archive)
        response = from_json(JobResponse, cluster.call_task(worker, "execute_job", directory, to_json(archive.request)))
        for text in response.messages:
            progress.log_message(f"{name}: {text}")
        if response.report is None:
            return JobResult(name, response.exit_code, error=f"{response.error} (On the worker {worker}.)")
        report = replace(
            response.report,
            model=archive.recipe.model,
            recipe=format_portable_recipe(archive.recipe, passed=response.report.exit_code == 0),
            environment={**response.report.environment, "worker": str(worker)},
        )
        download = partial(_download_outputs, cluster, worker, directory, response, report)
        published = archive.report_writer.publish_report(report.exit_code == 0, start_time, download)
        return JobResult(name, report.exit_code, published)
    finally:
        with contextlib.suppress(WorkerLostError, TargetError):
            cluster.call_task(worker, "remove_job_directory", directory)


def _upload_inputs(cluster: ClusterClient, worker: WorkerInfo, directory: str, archive: JobArchive) -> None:
    try:
        for file_ranges in plan_chunks({name: file.stat().st_size for name, file in archive.files.items()}):
            cluster.call_task(worker, "receive_chunk", directory, file_ranges, read_chunk(archive.files, file_ranges))
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read to send it to a worker: {error.strerror}.") from error


def _download_outputs(
    cluster: ClusterClient, worker: WorkerInfo, directory: str, response: JobResponse, report: Report, destination: Path
) -> Report:
    for name in response.file_sizes:
        # Dotfiles are reserved for the output directory's metadata.
        if any(part.startswith(".") for part in name.replace("\\", "/").split("/")):
            raise OutputError(f"The worker {worker} sent the file name {name!r}, which was refused. Check that worker.")
    for file_ranges in plan_chunks(response.file_sizes):
        write_chunk(destination, file_ranges, cluster.call_task(worker, "send_chunk", directory, file_ranges))
    (destination / RECIPE_FILE).write_text(report.recipe, encoding="utf-8")
    return report

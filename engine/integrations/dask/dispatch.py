"""Dispatch each job to a worker that meets its requirements, with one running job per host."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from ...commands.multi_job import Batch, JobResult
from ...recipe.spec import Recipe
from ...support.errors import TargetError
from ...support.progress import Progress
from ...targets.registry import TARGETS
from .connection import ClusterClient, WorkerInfo, WorkerLostError, connect_to_cluster
from .job_archive import JobArchive, create_job_archive
from .messages import WorkerRequirements
from .remote_job import find_rejection_reason, run_remote_job

WORKER_TIMEOUT_SECONDS = 10
"""How long to wait for workers to join an empty cluster, or for a lost one to be restarted."""

_MAX_LOST_WORKERS = 3
"""Stops a job that kills its workers, for example by exhausting their memory, from killing all of them."""
_MAX_HOST_COUNT = 256
_POLL_SECONDS = 1


def run_on_cluster(
    jobs: Sequence[Recipe | JobResult],
    scheduler: str,
    progress: Progress,
    *,
    cache: bool = True,
    on_finished: Callable[[JobResult], None] = lambda _: None,
) -> Batch:
    """Run the jobs on the workers of a Dask scheduler, and publish their output here, as `run_jobs` would."""
    results: dict[int, JobResult] = {}

    def record_result(job_index: int, result: JobResult) -> None:
        results[job_index] = result
        on_finished(result)

    with connect_to_cluster(scheduler) as cluster:
        archives = {}
        for job_index, job in enumerate(jobs):
            archive = job if isinstance(job, JobResult) else _try_create_archive(job, progress, cache)
            if isinstance(archive, JobResult):
                record_result(job_index, archive)
            else:
                archives[job_index] = archive
        with ThreadPoolExecutor(_MAX_HOST_COUNT) as executor:
            try:
                for job_index, result in _Dispatcher(cluster, executor, archives, progress).iter_results():
                    record_result(job_index, result)
            finally:
                cluster.cancel_calls()
    return Batch(tuple(results[job_index] for job_index in range(len(jobs))))


def _try_create_archive(recipe: Recipe, progress: Progress, cache: bool) -> JobArchive | JobResult:
    try:
        return create_job_archive(recipe, progress, cache=cache)
    except Exception as error:
        return JobResult.from_error(recipe.name, error)


@dataclass(eq=False)
class _QueuedJob:
    job_index: int
    archive: JobArchive
    lost_workers: list[WorkerInfo] = field(default_factory=list)

    def create_failure(self, error: Exception) -> tuple[int, JobResult]:
        return self.job_index, JobResult.from_error(self.archive.recipe.name, error)


class _Dispatcher:
    def __init__(
        self, cluster: ClusterClient, executor: Executor, archives: Mapping[int, JobArchive], progress: Progress
    ) -> None:
        self._cluster, self._executor, self._progress = cluster, executor, progress
        self._waiting = [_QueuedJob(job_index, archive) for job_index, archive in archives.items()]
        self._running: dict[Future[JobResult | None], tuple[_QueuedJob, WorkerInfo]] = {}
        self._rejections: dict[tuple[WorkerInfo, WorkerRequirements], str | None] = {}
        self._lost_workers: list[WorkerInfo] = []
        self._worker_deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS

    def iter_results(self) -> Iterator[tuple[int, JobResult]]:
        while self._waiting or self._running:
            yield from self._assign_jobs()
            self._progress.set_status(f"Cluster: {len(self._running)} running, {len(self._waiting)} waiting")
            if self._running:
                for future in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    yield from self._collect_result(future)
            elif self._waiting:
                time.sleep(_POLL_SECONDS)

    def _assign_jobs(self) -> Iterator[tuple[int, JobResult]]:
        # Jobs that need a device go first, so that a CPU job does not occupy the only host that has one.
        jobs = sorted(self._waiting, key=lambda job: (not _requires_device(job.archive.requirements), job.job_index))
        self._waiting = []
        try:
            workers = self._cluster.list_workers()
        except TargetError as error:
            yield from (job.create_failure(error) for job in jobs)
            return
        busy_hosts = {worker.host for _, worker in self._running.values()}
        is_awaiting_workers = (self._lost_workers or not workers) and time.monotonic() < self._worker_deadline
        for job in jobs:
            eligible = [worker for worker in workers if not self._rejections.get((worker, job.archive.requirements))]
            if idle_worker := next((worker for worker in eligible if worker.host not in busy_hosts), None):
                busy_hosts.add(idle_worker.host)
                self._running[self._executor.submit(self._try_run_job, job.archive, idle_worker)] = (job, idle_worker)
            elif eligible or is_awaiting_workers:
                self._waiting.append(job)
            else:
                yield job.create_failure(self._create_no_worker_error(job.archive.requirements, workers))

    def _try_run_job(self, archive: JobArchive, worker: WorkerInfo) -> JobResult | None:
        """Return None if `worker` rejects the job. The check uses the device, so it runs while the host is reserved."""
        cache_key = worker, archive.requirements
        if cache_key not in self._rejections:
            self._rejections[cache_key] = find_rejection_reason(self._cluster, *cache_key)
        if self._rejections[cache_key]:
            return None
        return run_remote_job(self._cluster, worker, archive, self._progress)

    def _collect_result(self, future: Future[JobResult | None]) -> Iterator[tuple[int, JobResult]]:
        job, worker = self._running.pop(future)
        try:
            if result := future.result():
                yield job.job_index, result
                return
        except WorkerLostError:
            self._progress.log_message(f"{job.archive.recipe.name}: the worker {worker} was lost")
            self._worker_deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
            self._lost_workers.append(worker)
            job.lost_workers.append(worker)
        except Exception as error:
            yield job.create_failure(error)
            return
        if len(job.lost_workers) < _MAX_LOST_WORKERS:
            self._waiting.append(job)
        else:
            names = ", ".join(map(str, job.lost_workers))
            yield job.create_failure(TargetError(f"Each worker that took this job was lost: {names}. See their logs."))

    def _create_no_worker_error(self, requirements: WorkerRequirements, workers: Sequence[WorkerInfo]) -> TargetError:
        reasons = defaultdict(list)
        for worker in (*self._lost_workers, *workers):
            reasons[self._rejections.get((worker, requirements)) or "It was lost."].append(str(worker))
        subject = "No remaining worker" if self._lost_workers else "No worker"
        heading = f"{subject} can run this job for the target {requirements.target}."
        causes = [f"{', '.join(names)}: {reason}" for reason, names in reasons.items()]
        return TargetError("\n".join([heading, *causes, "Start one that can, with `dask worker ADDRESS`."]))


def _requires_device(requirements: WorkerRequirements) -> bool:
    return requirements.compiles or (requirements.runs_on_target and not TARGETS[requirements.target].is_cpu)

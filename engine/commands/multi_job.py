"""Several jobs in one command. One that fails does not stop the rest."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import pipeline
from ..recipe.loader import RecipeSource, deduplicate_names, read_recipes
from ..recipe.overrides import Overrides
from ..recipe.spec import Recipe
from ..support.errors import BurnishError, to_burnish_error
from ..support.interrupts import raise_if_interrupted
from ..support.progress import Progress

if TYPE_CHECKING:
    from ..results.records import Report


@dataclass(frozen=True)
class JobResult:
    """A job's report, or its error message."""

    name: str
    exit_code: int
    report: Report | None = None
    error: str | None = None

    @classmethod
    def from_error(cls, name: str, error: Exception) -> JobResult:
        """Convert any `error`, an internal one included, so that the other jobs continue."""
        burnish_error = to_burnish_error(error)
        return cls(name, burnish_error.exit_code, error=str(burnish_error))


@dataclass(frozen=True)
class Batch:
    jobs: tuple[JobResult, ...]

    @property
    def exit_code(self) -> int:
        """The highest exit code of the jobs."""
        return max(job.exit_code for job in self.jobs)


def plan_jobs(sources: Sequence[RecipeSource], overrides: Overrides) -> list[Recipe | JobResult]:
    """Return the jobs of `sources`, each with its own output directory. An invalid recipe gives a `JobResult`."""
    jobs: list[Recipe | JobResult] = []
    for source in sources:
        try:
            jobs += read_recipes(source, overrides)
        except BurnishError as error:
            jobs.append(JobResult.from_error("recipe" if isinstance(source, dict) else Path(str(source)).stem, error))
    output_counts = Counter(job.output for job in jobs if isinstance(job, Recipe))
    has_shared_output = len(sources) > 1 and "output" in overrides

    def assign_output(job: Recipe, name: str) -> Recipe:
        if not has_shared_output and output_counts[job.output] == 1:
            return replace(job, name=name)
        # A job of a recipe with several already has a subdirectory, named as the last part of its name.
        return replace(job, name=name, output=(job.output.parent if "/" in job.name else job.output) / name)

    names = deduplicate_names([job.name for job in jobs])
    return [assign_output(job, name) if isinstance(job, Recipe) else job for job, name in zip(jobs, names, strict=True)]


def run_jobs(
    jobs: Sequence[Recipe | JobResult],
    progress: Progress,
    *,
    cache: bool = True,
    on_finished: Callable[[JobResult], None] = lambda _: None,
) -> Batch:
    """Run `jobs` sequentially in this process, and call `on_finished` after each."""
    results = []
    for job in jobs:
        results.append(job if isinstance(job, JobResult) else try_run_job(job, progress, cache=cache))
        on_finished(results[-1])
    return Batch(tuple(results))


def try_run_job(recipe: Recipe, progress: Progress, *, cache: bool) -> JobResult:
    try:
        report = pipeline.run_job(recipe, progress, cache=cache)
    except Exception as error:
        raise_if_interrupted()
        return JobResult.from_error(recipe.name, error)
    return JobResult(recipe.name, report.exit_code, report)

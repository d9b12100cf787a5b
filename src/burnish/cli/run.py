"""`burnish run`."""

import contextlib
import sys
from typing import Any

import click

from .. import api, engine
from . import options
from .console import print_error, show_progress
from .reports import print_job_results, print_report


@click.command("run")
@click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True)
@click.option("--model", "models", metavar="MODEL", multiple=True, help="A path, glob or hf:// name. Repeatable.")
@options.data
@click.option("--target", "targets", metavar="NAME", multiple=True, help="The execution provider. Repeatable.")
@options.output
@options.assignments
@options.simulate
@click.option("--no-eval", is_flag=True, help="Transform by static analysis only, without evaluation.")
@options.save_outputs
@options.no_cache
@click.option("--scheduler", metavar="ADDRESS", help="Run each job on a Dask worker that has its target.")
@options.as_json
def run_command(
    recipes: tuple[str, ...],
    models: tuple[str, ...],
    targets: tuple[str, ...],
    assignments: tuple[str, ...],
    simulate: bool,
    no_eval: bool,
    save_outputs: bool,
    no_cache: bool,
    scheduler: str | None,
    as_json: bool,
    **sections: Any,
) -> None:
    """Run recipes, by path or by built-in name."""
    providers = [name.strip() for target_list in targets for name in target_list.split(",")]
    sections |= {"model": _unwrap_single_value(list(models)), "target": _unwrap_single_value(providers)}
    dotted = options.parse_overrides(assignments, save_outputs=save_outputs)
    overrides = api.merge_overrides(dotted, simulate, not no_eval, **sections)
    jobs = engine.plan_jobs(recipes, overrides) if len(recipes) > 1 else engine.read_recipes(recipes[0], overrides)
    with contextlib.redirect_stdout(sys.stderr), show_progress() as progress:

        def announce_result(job: engine.JobResult) -> None:
            if len(jobs) > 1:
                progress.log_message(f"{job.name}: {job.report.verdict if job.report else 'error'}")

        if scheduler is not None:
            batch = engine.run_on_cluster(jobs, scheduler, progress, cache=not no_cache, on_finished=announce_result)
        else:
            batch = engine.run_jobs(jobs, progress, cache=not no_cache, on_finished=announce_result)
    if len(jobs) == 1:
        _print_job_result(batch.jobs[0], as_json)
    elif as_json:
        sys.stdout.write(engine.to_json(batch))
    else:
        print_job_results(batch)
    sys.exit(batch.exit_code)


def _unwrap_single_value(values: list[str]) -> Any:
    return values if len(values) > 1 else next(iter(values), None)


def _print_job_result(job: engine.JobResult, as_json: bool) -> None:
    if job.report:
        print_report(job.report, as_json=as_json)
    else:
        print_error(f"Error: {job.error}")

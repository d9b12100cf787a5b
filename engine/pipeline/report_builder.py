"""Combine the measured rows of a job with its recipe, target and environment."""

from dataclasses import replace

from ..output.recipe_file import format_portable_recipe
from ..recipe.spec import Recipe
from ..results.records import PipelineTrial, Report, TargetInfo, compute_verdict
from ..results.redaction import map_image_paths
from ..runtime.availability import probe_arithmetic, resolve_target
from ..support.environment import describe_environment
from ..targets.report_notes import describe_target
from .run_cache import RunRecord

_UNVERIFIED_NOTE = "Nothing was evaluated: the model was transformed from its structure alone, and may be wrong."
_GENERATED_INPUTS_NOTE = (
    "The inputs were generated, so the accuracy on real ones may differ. Give real data with --data."
)


def assemble_report(
    recipe: Recipe,
    record: RunRecord,
    device: str | None,
    trials: tuple[PipelineTrial, ...],
    search_notes: tuple[str, ...],
) -> Report:
    target = recipe.target.target
    notes = [*recipe.notes, *search_notes]
    if record.data is None:
        notes.append(_UNVERIFIED_NOTE)
    elif record.data.generated:
        notes.append(_GENERATED_INPUTS_NOTE)
    if record.data and recipe.simulate:
        note = f"Nothing ran on {target.name}: accuracy is from the CPU, and its latency was not measured."
        notes.append("Under --simulate, latency is not measured." if target.is_cpu else note)
    arithmetic = probe_arithmetic(recipe.target, device is not None)
    if record.data:
        notes += describe_target(resolve_target(recipe.target, device is not None), arithmetic, record.rows)
    report = Report(
        verdict=compute_verdict(record.rows, record.data),
        name=recipe.name,
        model=recipe.model,
        target=TargetInfo(target.name, target.provider, device, arithmetic),
        data=record.data,
        rows=record.rows,
        task=record.task,
        components=record.components,
        trials=trials,
        notes=tuple(notes),
        environment=describe_environment(),
    )
    report = replace(report, recipe=format_portable_recipe(recipe, passed=report.exit_code == 0))
    return report if recipe.report_images else map_image_paths(report, lambda _: None)

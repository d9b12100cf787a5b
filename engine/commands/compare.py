"""`burnish compare`: evaluate models from any tool against a baseline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from burnish.passes import capabilities, context

from ..evaluation.evaluators import Evaluators
from ..output.report_writer import add_timestamps
from ..pipeline.job import Feeds, create_report_writer, open_job
from ..pipeline.pass_manager import measure_component_sizes
from ..recipe.loader import deduplicate_names, derive_model_name
from ..recipe.spec import Recipe
from ..results.records import Report, Row
from ..support.errors import ModelError, RecipeError, TargetError
from ..support.model_uri import Location
from ..support.progress import Progress
from .candidates import ComparedModel, read_candidate


def compare_models(
    recipe: Recipe, candidates: Sequence[str], progress: Progress, *, publish: bool, feeds: Feeds | None = None
) -> Report:
    """The recipe's model is the baseline. If it is a test-case directory, the stored outputs are."""
    directory = Path(recipe.model)
    stored = directory.is_dir() and (any(directory.glob("test_data_set_*")) or not _is_model_directory(directory))
    if stored:
        recipe, candidates = _use_stored_reference(recipe, candidates)
    if not candidates:
        raise RecipeError("Name at least one candidate to compare with the baseline.", "no_candidates")
    with open_job(recipe, progress, cache=False, feeds=feeds, stored_reference=stored, lossy=True) as job:
        settings = recipe.target.settings
        models = [read_candidate(job, location) for location in candidates]
        names = deduplicate_names(["source", *map(derive_model_name, candidates)])[1:]
        inputs = [*job.model_files, *(file for candidate in models for file in candidate.bundle.files)]
        writer = create_report_writer(recipe, inputs, [], with_model=False) if publish else None
        baseline = Row(name="stored outputs", kind="source", status="measured")
        if not stored:
            baseline = job.pass_manager.evaluate_source().result_row
        assert job.evaluators is not None
        rows = [_evaluate_candidate(job.evaluators, settings, *pair) for pair in zip(names, models, strict=True)]
        if not stored:
            baseline = job.pass_manager.measure_source_latency(baseline, rows[-1])
        report = replace(job.build_report(job.create_record((baseline, *rows))), recipe="")

        def write_outputs(directory: Path) -> Report:
            for row, candidate in zip(rows, models, strict=True):
                row_directory = directory / row.name if len(rows) > 1 else directory
                job.create_publisher().write_diagnostics(row, candidate.model, settings, row_directory)
            return report

        if writer is None:
            return add_timestamps(report, job.start_time)
        return writer.publish_report(report.exit_code == 0, job.start_time, write_outputs)


def _use_stored_reference(recipe: Recipe, candidates: Sequence[str]) -> tuple[Recipe, Sequence[str]]:
    directory = Path(recipe.model)
    if not any(directory.glob("test_data_set_*")):
        raise ModelError(
            f"{directory} has no test_data_set_N directory. Name a model or a saved test case.", "no_test_case"
        )
    candidates = candidates or [str(directory / "model.onnx")]
    return replace(recipe, model=Location(candidates[0]), data=replace(recipe.data, path=directory)), candidates


def _is_model_directory(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in ("*.onnx", "onnx/*.onnx", "*config.json"))


def _evaluate_candidate(
    evaluators: Evaluators, settings: capabilities.SessionSettings, name: str, candidate: ComparedModel
) -> Row:
    row = Row(name=name, kind="candidate", status="measured").with_components(measure_component_sizes(candidate.bundle))
    evaluators = evaluators.select_component(candidate.bundle, candidate.component, candidate.task)
    try:
        row = evaluators.model.measure_model(row, candidate.model, settings)
    except context.InferenceError as error:
        return replace(row, failures=(f"ONNX Runtime cannot run it on the CPU: {error}",))
    if row.refusal:
        raise TargetError(f"{name}: {row.refusal}", "model_rejected")
    return evaluators.limits.check_result(row, candidate.model, settings, lossy=True)

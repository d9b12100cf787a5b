"""One recipe from start to finish: early checks, the passes, and the published result."""

import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.passes import base, capabilities

from .. import evaluation, pipeline
from ..cache.keys import find_referenced_files, fingerprint_data_files
from ..data.discovery import list_data_files
from ..data.tokenization import load_token_decoder
from ..models.auxiliary_files import find_auxiliary_files, get_search_location
from ..models.components import find_bundle_auxiliary_files, find_component_files, select_copied_files
from ..models.export.spec import GENERATION_TASKS
from ..output.report_writer import MODEL_FILE, REJECTED_MODEL_FILE, ReportWriter
from ..recipe.spec import Recipe
from ..results.records import (
    ComponentInfo,
    DatasetInfo,
    PipelineTrial,
    Report,
    Row,
    find_result_row,
)
from ..support.files import FileSnapshot
from ..support.model_uri import HUB_PREFIX
from ..support.plugin_loader import is_symbol_reference
from ..support.progress import Progress
from ..support.temporary_directory import create_temporary_directory
from .edit_order import split_edits
from .model_source import locate_recipe_model
from .preconditions import check_no_eval_conflicts, find_device
from .report_builder import assemble_report
from .run_cache import RunCache, RunRecord

if TYPE_CHECKING:
    from ..data.dataset import Dataset
    from ..models.bundle import ModelBundle
    from ..output.layouts import Layout
    from ..tasks.base import Task

Feeds = Mapping[str, Any] | Iterable[Mapping[str, Any] | tuple[Mapping[str, Any], Any]]
"""One feed of arrays by input name, or several, each alone or with its label."""


def run_job(recipe: Recipe, progress: Progress, *, cache: bool = True, feeds: Feeds | None = None) -> Report:
    with open_job(recipe, progress, cache=cache, feeds=feeds) as job:
        return job.run()


@contextmanager
def open_job(
    recipe: Recipe,
    progress: Progress,
    *,
    cache: bool = True,
    feeds: Feeds | None = None,
    stored_reference: bool = False,
    lossy: bool = False,
) -> Iterator[Job]:
    """With `lossy`, the job evaluates lossy candidates that are not among the recipe's passes."""
    start_time = time.perf_counter()
    check_no_eval_conflicts(recipe)
    recipe = replace(recipe, passes=sum(split_edits(recipe.passes), ()))
    device = find_device(recipe)
    recipe, path = locate_recipe_model(recipe, progress)
    lossy = lossy or not all(step.exact for step in recipe.passes)
    # Without evaluation, a pass takes less time than verifying its cached result.
    cache = cache and recipe.evaluate
    with create_temporary_directory() as directory, ExitStack() as stack:
        yield Job(recipe, path, feeds, device, cache, stored_reference, lossy, directory, progress, start_time, stack)


@dataclass
class Job:
    """Constructs the objects of a run on first use, so that a cached run loads neither the model nor ONNX."""

    recipe: Recipe
    model_path: Path
    feeds: Feeds | None
    device: str | None
    uses_cache: bool
    has_stored_reference: bool
    is_lossy: bool
    directory: Path
    progress: Progress
    start_time: float
    _exit_stack: ExitStack
    _trials: tuple[PipelineTrial, ...] = ()
    _search_notes: tuple[str, ...] = ()

    @property
    def source(self) -> ModelBundle:
        """The model after the recipe's edits."""
        return self._edits.bundle

    @cached_property
    def _edits(self) -> pipeline.EditedSource:
        from ..models.bundle import read_bundle

        self.progress.set_status("Loading the model")
        bundle = read_bundle(self.model_path)
        is_hub_file = self._search_location.startswith(HUB_PREFIX)
        if is_hub_file and any((value.name or "").startswith("past") for value in bundle.model.graph.inputs):
            find_auxiliary_files(self._search_location, self.progress)  # Downloads the config, which generation needs.
            bundle = replace(bundle, auxiliary_files=find_bundle_auxiliary_files(self.model_path))
        return pipeline.EditedSource(self.recipe, bundle, self._context)

    @cached_property
    def task(self) -> Task:
        recipe = replace(self.recipe, task="forward") if self.has_stored_reference else self.recipe
        task, self.feeds = pipeline.select_task(recipe, self.source, self.feeds)
        return task

    @property
    def model_files(self) -> list[Path]:
        return self._run_cache.model_files if self.uses_cache else self.source.files

    @cached_property
    def evaluators(self) -> evaluation.Evaluators | None:
        """None with --no-eval."""
        if not self.recipe.evaluate:
            return None
        evaluators = self._create_evaluators()
        if self.task.name == "forward" and not self.has_stored_reference:
            baseline, model = evaluators.model.baseline, self.source.components[self.task.input_component]
            if (dataset := pipeline.find_replacement_dataset(baseline, model, self._context)) is not None:
                self.progress.log_message(f"The source fails at those sizes. Data: {dataset.description}")
                evaluators.pool.close()
                self._dataset = dataset
                return self._create_evaluators()
        return evaluators

    def _create_evaluators(self) -> evaluation.Evaluators:
        recipe, source, context, dataset = self.recipe, self.source, self._context, self._dataset
        stored = self.has_stored_reference
        model = source.components[self.task.input_component]
        cases = pipeline.derive_coverage_cases(recipe, model, context, dataset, self.is_lossy, self.task)
        decode_tokens = None
        if self.task.name in GENERATION_TASKS:
            decode_tokens = load_token_decoder(recipe.data, self._search_location, self.progress)
        evaluators = evaluation.create_evaluators(
            recipe,
            source,
            self.task,
            dataset,
            () if stored else cases,
            context.model_store,
            context.directory,
            context.progress,
            stored_reference=stored,
            decode_tokens=decode_tokens,
        )
        self._exit_stack.callback(evaluators.pool.close)
        return evaluators

    @cached_property
    def pass_manager(self) -> pipeline.PassManager:
        self._create_layout(self.source, self.recipe.target.settings)  # Raises before any pass has run.
        steps = pipeline.StepCache(self._run_cache, self.evaluators) if self.uses_cache and self.evaluators else None
        return pipeline.PassManager(
            self.recipe, self.source, self.task, self._context, self.evaluators, steps, self._edits
        )

    def create_publisher(self) -> pipeline.Publisher:
        return pipeline.Publisher(self.recipe, self.model_path.name, self.task.main_component, self.evaluators)

    def create_run_writer(self) -> ReportWriter:
        """Raise `OutputError` now if the model and its auxiliary files could not be written."""
        model_files, names = self.model_files, ["recipe.yaml"]
        if self.recipe.layout is None:
            names += select_copied_files(find_bundle_auxiliary_files(self.model_path), self.recipe.output)
            components = find_component_files(self.model_path).values() if self.model_path.is_dir() else ()
            names += [file.relative_to(self.model_path).as_posix() for file in components]
        return create_report_writer(self.recipe, model_files, names)

    def run(self) -> Report:
        writer = self.create_run_writer()
        if not self.uses_cache or not (hit := self._run_cache.fetch_run_record()):
            return self.publish_result(writer, self.run_passes())
        record, files = hit
        if record.data:
            self.progress.log_message(f"Data: {record.data.description}")

        def restore_outputs(directory: Path) -> Report:
            for entry in files.iterdir():
                shutil.move(entry, directory)
            return self._write_recipe(record, directory)

        return writer.publish_report(self.build_report(record).exit_code == 0, self.start_time, restore_outputs)

    def run_passes(self) -> pipeline.PipelineState:
        return self.pass_manager.run_passes()

    def set_search_result(
        self, passes: tuple[base.Pass, ...], trials: tuple[PipelineTrial, ...], notes: tuple[str, ...]
    ) -> None:
        """Report and cache the job as a run of the `passes` that a search chose."""
        self.recipe, self._trials, self._search_notes = replace(self.recipe, passes=passes), trials, notes

    def publish_result(self, writer: ReportWriter, state: pipeline.PipelineState) -> Report:
        passed = self.build_report(self.create_record(state.rows)).exit_code == 0

        def write_outputs(directory: Path) -> Report:
            self.progress.set_status("Writing outputs")
            filename = MODEL_FILE if passed else REJECTED_MODEL_FILE
            # A rejected model is kept from where an application would load it.
            create_layout = self._create_layout if passed else lambda bundle, settings: None
            written, paths = self.create_publisher().write_artifacts(state, directory, filename, create_layout)
            record = self.create_record(written.rows, paths)
            if self.uses_cache and self._is_reusable(written):
                self._run_cache.store_run_record(self.recipe, record, directory)
            return self._write_recipe(record, directory)

        return writer.publish_report(passed, self.start_time, write_outputs)

    def create_record(self, rows: tuple[Row, ...], paths: Mapping[str, str] | None = None) -> RunRecord:
        """`paths` has the written file of each component."""
        components = tuple(
            ComponentInfo(name, path, *(row.components[name].size_bytes for row in (rows[0], find_result_row(rows))))
            for name, path in (paths or {}).items()
        )
        data = self._dataset if self.recipe.evaluate else None
        info = None if data is None else DatasetInfo(data.description, data.sample_count, data.generated, data.labelled)
        return RunRecord(rows, info, self.task.name, components)

    def build_report(self, record: RunRecord) -> Report:
        return assemble_report(self.recipe, record, self.device, self._trials, self._search_notes)

    def _is_reusable(self, state: pipeline.PipelineState) -> bool:
        """A provider's refusal may not recur, and an undecided timing must be measured again."""
        return (
            not state.has_undecided_timing
            and all(not row.refusal and self.recipe.latency.is_reusable(row.latency) for row in state.rows)
            and all(trial.speedup.is_decided() for trial in self._trials if trial.speedup)
        )

    def _write_recipe(self, record: RunRecord, directory: Path) -> Report:
        report = self.build_report(record)
        (directory / "recipe.yaml").write_text(report.recipe, encoding="utf-8")
        return report

    def _create_layout(self, bundle: ModelBundle, settings: capabilities.SessionSettings) -> Layout | None:
        if self.recipe.layout is None:
            return None
        return pipeline.create_recipe_layout(self.recipe, bundle, settings, self._search_location, self.progress)

    @property
    def _search_location(self) -> str:
        return get_search_location(self.recipe.model, self.model_path)

    @cached_property
    def _context(self) -> pipeline.PassContext:
        return pipeline.create_base_context(self.recipe.target, self.directory, self.progress)

    @cached_property
    def _dataset(self) -> Dataset:
        task = self.task  # Selecting it may replace `feeds`.
        dataset = self._edits.load_dataset(self.feeds, self.is_lossy, self._search_location, task)
        self.progress.log_message(f"Data: {dataset.description}")
        return dataset

    @cached_property
    def _run_cache(self) -> RunCache:
        def fingerprint_data(snapshot: FileSnapshot) -> object:
            # A loader function can read anything, so only its batches identify it.
            if self.feeds is not None or is_symbol_reference(str(self.recipe.data.path)):
                return pipeline.hash_dataset(self._dataset)
            return fingerprint_data_files(self.recipe.data, self._search_location, self.progress, snapshot)

        return RunCache(
            self.recipe,
            self.model_path,
            self.directory,
            self.device,
            self.is_lossy,
            lambda: self.source.onnx_files,
            fingerprint_data,
        )


def create_report_writer(
    recipe: Recipe, model_files: Iterable[Path], names: list[str], *, with_model: bool = True
) -> ReportWriter:
    """Raise `OutputError` now if the reports and the files `names` could not be written, or would replace an input."""
    data = list_data_files(recipe.data) if recipe.evaluate else []
    option_files = find_referenced_files((recipe.passes, recipe.accuracy))
    writer = ReportWriter(recipe.output, [*model_files, *data, *option_files])
    extras = ["test_case", "saved_outputs"] * recipe.save_outputs + ["profile.json"] * recipe.profile
    writer.check_writable([*names, *extras], with_model=with_model)
    return writer

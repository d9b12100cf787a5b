"""The reference outputs that every model is scored against, and the accuracy plan derived from them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from burnish.passes import context

from ..data.dataset import DataBatch, Dataset
from ..metrics.baseline import BaselineValidator
from ..metrics.output_selection import create_output_selector
from ..metrics.plan import AccuracyPlan, create_plan
from ..metrics.scoring import convert_to_array, slice_sample
from ..metrics.spec import AccuracySpec
from ..support.errors import DataError, ModelError
from ..support.progress import Progress
from .bundle_specs import BundleSpecFactory
from .output_store import Outputs, OutputStore
from .session_pool import SessionPool, SessionSpec


@dataclass
class Baseline:
    source: ir.Model
    dataset: Dataset
    limits: AccuracySpec
    is_stored: bool
    """The reference outputs came with the data, and are not the source's."""
    specs: BundleSpecFactory
    pool: SessionPool
    outputs: OutputStore
    progress: Progress
    warnings: list[str] = field(default_factory=list)
    _plan: AccuracyPlan | None = None

    @cached_property
    def spec(self) -> SessionSpec:
        return self.specs.get_reference_spec(self.source)

    def get_or_create_plan(self) -> AccuracyPlan:
        """The first call runs the source on every batch, and raises `DataError` if the data can verify nothing."""
        if self._plan is None:
            self._plan = self._create_plan()
        return self._plan

    def select_exact_outputs(self, outputs: Outputs) -> Outputs:
        """Return those of a model's `outputs` that an exact pass must preserve."""
        return outputs

    def compute_outputs(self, index: int) -> Outputs:
        """Return the source's outputs on batch `index`. Raises `InferenceError`."""
        return self.outputs.get_outputs(self.spec, index)

    def get_outputs(self, index: int) -> Outputs:
        if self.is_stored:
            batch = self.dataset[index]
            if not batch.expected_outputs:
                raise DataError(f"{batch.sample_names[0]} has no output_0.pb to compare with.", "no_stored_outputs")
            return {name: convert_to_array(value) for name, value in batch.expected_outputs.items()}
        try:
            return self.compute_outputs(index)
        except context.InferenceError as error:
            raise self._create_error(index, error) from error

    def _create_plan(self) -> AccuracyPlan:
        dataset, first = self.dataset, self.dataset[0]
        selected = create_output_selector(self.limits)(self.get_outputs(0), first.feed)
        sample = {name: slice_sample(array, first, 0) for name, array in selected.items()}
        plan = create_plan(self.limits, sample, first.feed, dataset.labelled, self.source)
        validator = BaselineValidator(plan, dataset)
        for batch, outputs in self.progress.track_items(
            self._iter_outputs(), "Computing the fp32 baseline", len(dataset)
        ):
            validator.add_batch(batch, outputs)
        self.warnings += validator.iter_warnings()
        return plan if validator.has_valid_labels() else replace(plan, classifier=None)

    def _iter_outputs(self) -> Iterator[tuple[DataBatch, Outputs]]:
        indices = range(len(self.dataset))
        if self.is_stored:
            yield from ((self.dataset[index], self.get_outputs(index)) for index in indices)
            return
        with closing(self.outputs.iter_outputs(self.spec, indices)) as runs:
            for index in indices:
                try:
                    yield next(runs)
                except context.InferenceError as error:
                    raise self._create_error(index, error) from error

    def _create_error(self, index: int, error: context.InferenceError) -> ModelError | DataError:
        try:
            for spec in self.spec.component_specs.values():
                self.pool.get_session(spec)
        except context.InferenceError:
            advice = "Fix the model or upgrade onnxruntime. If its opset is too new, first run `opset` with --no-eval."
            return ModelError(f"There is no fp32 baseline. {error}\n{advice}", "no_baseline")
        subject, advice = self.dataset[index].sample_names[0], "Check that sample."
        if self.dataset.generated:
            subject = f"generated inputs ({self.dataset.description})"
            advice = "Give real inputs with --data, or set their shapes and ranges under `data.generate`."
        return DataError(f"The source model cannot run on {subject}. {error}\n{advice}", "source_cannot_run")

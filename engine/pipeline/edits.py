"""Apply a recipe's edits to the source, check each against its reference, and make the data follow them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import (
    EditOutcome,
    FixShapes,
    Preprocess,
    base,
    context,
    deterministic_random,
    normalization,
    serialization,
    traversal,
)

from .. import evaluation, pipeline
from ..data.converted import convert_dataset
from ..data.dataset import Dataset
from ..data.loader import ensure_feed_iterable
from ..models.bundle import ModelBundle
from ..models.validation import find_validation_error, get_interface, is_tolerated_error
from ..recipe.spec import Recipe
from ..support.errors import BurnishError, DataError, PassError
from ..tasks.base import Task
from .edit_order import split_edits
from .image_edits import remove_normalization_metadata, resolve_normalization
from .pass_context import PassContext
from .pass_runner import run_pass

_CHECKED_BATCH_COUNT = 4
_FP16_TOLERANCE = 2e-3


@dataclass(frozen=True)
class _AppliedEdit:
    step: base.Pass
    before: ir.Model
    outcome: EditOutcome

    @property
    def has_same_inputs(self) -> bool:
        """Whether a feed of the edited model also fits the model before the edit."""
        before, after = (
            {
                value
                for value in get_interface(model)
                if value.direction == "input" and value.name not in model.graph.initializers
            }
            for model in (self.before, self.outcome.model)
        )
        return before == after or isinstance(self.step, FixShapes)

    def call_converter(self, key: str, tensors: context.Tensors) -> context.Tensors:
        """Call the outcome's function `key`, which may be a user's. An absent one is the identity."""
        try:
            return dict((getattr(self.outcome, key) or dict)(tensors))
        except BurnishError:
            raise
        except Exception as error:
            raise PassError(f"`{key}` of the pass {self.step.name} failed: {type(error).__name__}: {error}") from error


@dataclass
class EditedSource:
    """The source after the recipe's edits, which is the baseline of every other pass."""

    recipe: Recipe
    original: ModelBundle
    base_context: PassContext
    bundle: ModelBundle = field(init=False)
    _edits: list[_AppliedEdit] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.bundle, self._source_data = self.original, self.recipe.data
        for step in split_edits(self.recipe.passes)[0]:
            if len(self.bundle.components) > 1:
                raise PassError(f"{step.name} edits one model, and this one has several components. Name one file.")
            if step.keep_if == "faster":
                raise PassError(f"{step.name} makes the baseline, so it cannot be undone. Remove its `keep_if`.")
            (component,) = self.bundle.components
            self._edits.append(self._apply_edit(step, self.bundle.model))
            self.bundle = self.bundle.with_component(component, self._edits[-1].outcome.model)

    @property
    def notes(self) -> tuple[str, ...]:
        """The note for the source's row, if the baseline is not the source itself."""
        names = ", ".join(edit.step.name for edit in self._edits if edit.outcome.changed)
        return (f"The baseline for accuracy and latency is the source after these edits: {names}.",) if names else ()

    def load_dataset(
        self, feeds: Mapping[str, Any] | Iterable[Any] | None, lossy: bool, model_location: str, task: Task
    ) -> Dataset:
        """Open the data for the source's inputs and convert it, or else for the edited inputs."""
        load = partial(
            pipeline.load_dataset, context=self.base_context, lossy=lossy, model_location=model_location, task=task
        )
        edits = [edit for edit in self._edits if not edit.has_same_inputs]
        if not edits or task.name != "forward" or not all(edit.outcome.convert_feed for edit in edits):
            return load(self.recipe, self.bundle.components[task.input_component], feeds=feeds)
        source, recipe = self._get_source_with_final_shapes(), replace(self.recipe, data=self._source_data, passes=())
        if feeds is not None:  # An iterator is consumed once, so its first item decides.
            first = list(itertools.islice(remaining := iter(ensure_feed_iterable(feeds)), 1))
            feeds = itertools.chain(first, remaining)
        try:
            if feeds is not None:
                load(recipe, source, feeds=first)
            return convert_dataset(load(recipe, source, feeds=feeds), self._convert_feed, self.bundle.model)
        except DataError as source_error:
            try:
                return load(self.recipe, self.bundle.model, feeds=feeds)
            except DataError as error:
                if str(error) == str(source_error):
                    raise
                message = f"For the source's inputs: {source_error}\nFor the edited inputs: {error}"
                raise DataError(message, source_error.code) from error

    def get_outcome(self, step: base.Pass, model: ir.Model, bench: context.PassEvaluator | None) -> base.Outcome | None:
        """Return the checked outcome of `step` with the baseline `model`, or None if `step` is not an edit."""
        index = next((index for index, edit in enumerate(self._edits) if edit.step is step), None)
        if index is None:
            return None
        outcome = replace(self._edits[index].outcome, model=model)
        if bench is None or not outcome.changed:
            return outcome
        comparison = self._compare_with_reference(index, bench)
        if comparison is None:
            return replace(outcome, notes=(*outcome.notes, "The edit was run, but has no reference to compare with."))
        error, tolerance = comparison
        if error <= tolerance:
            return replace(outcome, notes=(*outcome.notes, f"The edit matches its NumPy reference, error {error:.2g}."))
        failure = f"the edit differs from its NumPy reference by {error:.2g}; the tolerance is {tolerance:.2g}"
        return replace(outcome, failure=outcome.failure or failure)

    def _apply_edit(self, step: base.Pass, before: ir.Model) -> _AppliedEdit:
        self.base_context.set_status(step.name)
        resolved, model = step, before.clone()
        if isinstance(step, Preprocess):
            resolved, image = resolve_normalization(step, self.recipe.data.image, self.original.model)
            self._source_data = replace(self._source_data, image=image)
            remove_normalization_metadata(model)
        outcome = run_pass(resolved, model, self.base_context)
        if not isinstance(outcome, EditOutcome):
            outcome = EditOutcome(**vars(outcome), convert_outputs=dict if isinstance(step, FixShapes) else None)
        if not outcome.changed:
            return _AppliedEdit(step, before, replace(outcome, model=before))
        outcome.model.meta.update(before.meta)
        normalization.normalize_model(outcome.model)
        if (error := _find_error(outcome.model)) and not _find_error(before):
            raise PassError(f"The pass {step.name} made an invalid model: {error}", "invalid_edit")
        return _AppliedEdit(step, before, outcome)

    def _convert_feed(self, feed: context.Tensors) -> context.Tensors:
        return reduce(lambda feed, edit: edit.call_converter("convert_feed", feed), self._edits, feed)

    def _restore_feed(self, feed: context.Tensors, start: int) -> context.Tensors:
        """Convert a `feed` of the baseline to one of the model before the edit at index `start`."""
        return reduce(lambda feed, edit: edit.call_converter("restore_feed", feed), self._edits[start:][::-1], feed)

    def _get_source_with_final_shapes(self) -> ir.Model:
        """Return the source with the sizes that `fix_shapes` gives the edited inputs, as `restore_feed` maps them."""
        source = self.original.model
        if not any(isinstance(step, FixShapes) for step in self.recipe.passes):
            return source
        source, feed = source.clone(), {}
        for value in pipeline.apply_final_shapes(self.recipe, self.bundle.model, self.base_context).graph.inputs:
            if (sizes := traversal.get_static_sizes(value)) and value.dtype:
                feed[value.name or ""] = np.zeros([size or 0 for size in sizes], value.dtype.numpy())
        restored = self._restore_feed(feed, 0)
        for value in source.graph.inputs:
            if value.shape is not None and (array := restored.get(value.name or "")) is not None:
                value.shape = ir.Shape([size or old for size, old in zip(array.shape, value.shape, strict=True)])
        return source

    def _compare_with_reference(self, index: int, bench: context.PassEvaluator) -> tuple[float, float] | None:
        """Return the error of an edit's outputs and its tolerance, or None if there is no reference."""
        edit, error, tolerance = self._edits[index], 0.0, evaluation.EQUIVALENCE_TOLERANCE
        is_restorable = all(later.has_same_inputs or later.outcome.restore_feed for later in self._edits[index:])
        if edit.outcome.convert_outputs is None or not is_restorable:
            return None
        with self._open_model(edit.before) as run_before, self._open_model(edit.outcome.model) as run_after:
            for batch in range(min(bench.batch_count, _CHECKED_BATCH_COUNT)):
                feed = bench.get_feed(batch)
                expected = edit.call_converter("convert_outputs", run_before(self._restore_feed(feed, index)))
                actual = run_after(self._restore_feed(feed, index + 1))
                if unknown := sorted(expected.keys() - actual.keys()):
                    raise PassError(f"`convert_outputs` of {edit.step.name} returns {unknown}, which are not outputs.")
                error = float(
                    np.maximum(error, evaluation.compute_output_distance(expected, actual) if expected else 0)
                )
                if any(getattr(tensor, "dtype", None) == np.float16 for tensor in actual.values()):
                    tolerance = _FP16_TOLERANCE
        return error, tolerance

    @contextmanager
    def _open_model(self, model: ir.Model) -> Iterator[Callable[[context.Tensors], context.Tensors]]:
        seeds = {}
        if deterministic_random.has_random_ops(model):
            model, seeds = deterministic_random.replace_random_ops(model), deterministic_random.create_batch_feed(0)
        with closing(self.base_context.open_session(model)) as session:
            yield lambda feed: session.run({**feed, **seeds})


def _find_error(model: ir.Model) -> str | None:
    error = find_validation_error(serialization.serialize_without_weights(model))
    return None if error is None or is_tolerated_error(error) else error

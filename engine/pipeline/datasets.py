"""The dataset and the coverage feeds of a job."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import FixShapes, Fuse, split_batches

from ..data.attention_feeds import AttentionFeeds
from ..data.batch_axis import find_batch_axis
from ..data.coverage_feeds import CoverageCase, derive_cases, derive_extreme_cases
from ..data.dataset import Dataset
from ..data.discovery import find_source
from ..data.inputs import InputSignature
from ..data.sources import open_data, open_feeds
from ..data.spec import DataSpec
from ..models.components import DEFAULT_COMPONENT
from ..recipe.spec import Recipe
from ..tasks import sequences
from ..tasks.base import Task
from ..tasks.generation import GenerationTask
from ..tasks.generation_coverage import derive_generation_cases
from ..tasks.streaming import StreamingTask
from .component_selection import is_selected
from .edit_order import split_edits
from .pass_context import PassContext


def load_dataset(
    recipe: Recipe,
    source: ir.Model,
    context: PassContext,
    feeds: Mapping[str, Any] | Iterable[Any] | None,
    lossy: bool,
    model_location: str,
    task: Task,
) -> Dataset:
    """`source` is the input component of `task`."""
    model, spec = apply_final_shapes(recipe, source, context, task.input_component), recipe.data
    sizes = {axis: typical for axis, (_, typical, _) in context.axis_ranges.items()}
    directory, progress = context.directory / "data", context.progress
    directory.mkdir(exist_ok=True)

    def open_dataset(model: ir.Model, spec: DataSpec, sizes: Mapping[str, int]) -> Dataset:
        if feeds is not None:
            return open_feeds(feeds, model, directory, spec, task.name)
        return open_data(
            spec, model, directory, progress, sizes, lossy=lossy, model_location=model_location, task=task.name
        )

    if isinstance(task, StreamingTask):
        source_format = find_source(spec.path, spec.labels).data_format if feeds is None and spec.path else None
        model, chunk_size = sequences.create_data_model(task, model, is_audio=source_format == "audio")
        chunk_size = recipe.chunk_size or chunk_size or sequences.DEFAULT_CHUNK_SIZE
        if feeds is None and spec.path is None:
            spec = replace(spec, samples=spec.samples or sequences.GENERATED_CHUNK_COUNT)
        chunks = open_dataset(model, spec, sizes)
        return sequences.SequenceDataset(chunks, task, chunk_size if source_format == "audio" else None)
    if task.name == "generation":  # The prompts and the steps determine every axis but the batch.
        sizes, axes = ({axis: size for axis, size in each.items() if "batch" in axis} for each in (sizes, spec.axes))
        return open_dataset(model, replace(spec, axes=axes), sizes)
    dataset, attention = open_dataset(model, spec, sizes), _create_attention_feeds(recipe, model)
    return attention.restrict_dataset(dataset) if attention else dataset


def derive_coverage_cases(
    recipe: Recipe, source: ir.Model, context: PassContext, dataset: Dataset, lossy: bool, task: Task
) -> Iterator[CoverageCase]:
    if not (lossy or recipe.passes):
        return
    inputs = InputSignature(apply_final_shapes(recipe, source, context, task.input_component))
    # A search may tune on coverage feeds, so none is derived from a holdout batch.
    batches, ranges = split_batches(len(dataset)).tuning, context.axis_ranges
    declared_only = bool(recipe.target.target.profile_option)
    if isinstance(task, GenerationTask):
        max_length = max((high for name, (_, _, high) in ranges.items() if "batch" not in name), default=None)
        is_batch_fixed = isinstance(next(iter(inputs.required[0].dims or ()), None), int)
        refuses_left_padding = task.encoder is None and "right" in _list_fused_paddings(recipe)
        for case in () if declared_only else derive_generation_cases(task, dataset, batches, max_length):
            if case.kind != "mixed_batch" or not (is_batch_fixed or refuses_left_padding):
                yield case
        return
    if isinstance(task, StreamingTask):
        yield from sequences.derive_long_sequence(dataset, batches)
    else:
        axis = find_batch_axis(inputs, recipe.data)
        axis = axis if axis and axis.is_unambiguous else None
        cases = derive_cases(dataset, batches, inputs, axis, ranges, declared_only=declared_only)
        if attention := _create_attention_feeds(recipe, inputs.model):
            feed = dataset[batches[0]].feed
            cases = attention.extend_cases(cases, feed, axis, ranges, declared_only=declared_only, lossy=lossy)
        yield from cases
    if lossy:
        yield from derive_extreme_cases(dataset)


def _list_fused_paddings(recipe: Recipe) -> set[str]:
    return {step.padding for step in recipe.passes if isinstance(step, Fuse) and step.attention}


def _create_attention_feeds(recipe: Recipe, model: ir.Model) -> AttentionFeeds | None:
    paddings = _list_fused_paddings(recipe)
    return AttentionFeeds(InputSignature(model), is_right_padded="right" in paddings) if paddings else None


def hash_dataset(dataset: Dataset) -> str:
    hasher = hashlib.sha256(dataset.description.encode())
    for index in range(len(dataset)):
        batch = dataset[index]
        hasher.update(
            repr((batch.sample_names, batch.row_count, batch.batch_axis, batch.labels, batch.references)).encode()
        )
        for name, value in batch.feed.items():
            for array in map(np.asarray, value if isinstance(value, list) else [value]):
                hasher.update(repr((name, array.dtype, array.shape)).encode())
                hasher.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
    return hasher.hexdigest()


def apply_final_shapes(
    recipe: Recipe, model: ir.Model, context: PassContext, component: str = DEFAULT_COMPONENT
) -> ir.Model:
    """The data must fit every model of the run, so it is built for the inputs as `fix_shapes` leaves them."""
    for step in split_edits(recipe.passes)[1]:
        if isinstance(step, FixShapes) and is_selected(step, component):
            model = step.run(model.clone(), context).model
    return model

"""Batch sizes, shape summaries and the dataset class that all data formats share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from burnish.passes import axis_expressions

from ..models.export.spec import GENERATION_TASKS
from ..support.errors import DataError
from ..support.progress import Progress
from .batch_axis import BatchAxis, find_batch_axis
from .dataset import DataBatch, Dataset
from .extremes import FeedTransform
from .inputs import Dim, InputSignature, ModelInput, format_truncated_list
from .spec import DataSpec


@dataclass(frozen=True)
class DataRequest:
    """The input signature and `DataSpec` from which batches are built."""

    spec: DataSpec
    inputs: InputSignature
    temporary_directory: Path
    progress: Progress
    axis_sizes: Mapping[str, int]
    """Sizes for dynamic axes by name, from anywhere in the recipe."""
    is_lossy: bool = False
    """Whether the data decides the verdict on a lossy change."""
    model_location: str = ""
    """The model's file or directory, or the hub name of its file. Its tokenizer and config are found from this."""
    task: str | None = None
    fallback_size: int | None = None
    """Replaces the size that Burnish would choose for each length or image side of a generated input."""
    sorted_classes: list[str] = field(default_factory=list)
    """Filled with the class names if their indices come from sorted order alone."""
    unscaled_inputs: list[str] = field(default_factory=list)
    """Filled with the names of the generated inputs whose magnitude is neither stated nor known."""
    extremes: dict[str, FeedTransform] = field(default_factory=dict)
    """Filled with the transforms that produce `Dataset.extreme_feeds`, by description."""

    @property
    def generates(self) -> bool:
        return self.task in GENERATION_TASKS

    @cached_property
    def candidate_axis(self) -> BatchAxis | None:
        """The batch axis, even if it is ambiguous."""
        return find_batch_axis(self.inputs, self.spec)

    @property
    def batch_axis(self) -> BatchAxis | None:
        axis = self.candidate_axis
        return axis if axis and axis.is_unambiguous else None

    def create_leading_batch_axis(self, primary_input: ModelInput) -> BatchAxis:
        """Return axis 0 of `primary_input` as the batch axis, for data that is stacked along it."""
        candidate = self.candidate_axis
        shared = candidate.index_by_input if candidate and candidate.index_by_input.get(primary_input.name) == 0 else {}
        return BatchAxis(primary_input, {**shared, primary_input.name: 0}, is_unambiguous=True)

    def infer_input_ranks(self, arrays: Mapping[str, Any]) -> DataRequest:
        """If `spec.batch_axis` is an index, give each input without a declared shape the rank of its array."""
        unknown = [item.name for item in self.inputs.required if item.dims is None and not item.is_sequence]
        if not unknown or not isinstance(self.spec.batch_axis, int):
            return self
        ranks = {name: len(arrays[name].shape) for name in unknown}
        return replace(self, inputs=InputSignature(self.inputs.model, ranks))

    def get_fixed_batch_size(self, axis: BatchAxis) -> int | None:
        """Return the batch size that the model or the recipe fixes, if any."""
        if isinstance(axis.dim, int):
            return axis.dim
        return None if self.spec.batch_size else self.axis_sizes.get(axis.dim or "")

    def get_axis_size(self, dim: Dim) -> int | None:
        """Return the size that the model or the recipe fixes for `dim`, if any."""
        return axis_expressions.get_axis_size(dim, self.axis_sizes)

    def resolve_batch_size(self, axis: BatchAxis | None) -> int:
        requested = self.spec.batch_size
        size = 1 if axis is None else self.get_fixed_batch_size(axis) or requested or 1
        if requested not in (None, size):
            cause = "has no unambiguous batch axis" if axis is None else f"has a fixed batch of {size}"
            hint = "Remove it, or set `data.batch_axis`." if axis is None else "Remove it."
            raise DataError(
                f"`data.batch_size` is {requested}, but the model {cause} ({self.inputs}). {hint}",
                "batch_size_mismatch",
            )
        return size

    def limit_sample_count(self, count: int) -> int:
        return min(count, self.spec.samples or count)

    def select_sample_indices(self, total_count: int) -> list[int]:
        """Files are often sorted by class, so a subset of them is sampled at an even stride."""
        count = self.limit_sample_count(total_count)
        return [index * total_count // count for index in range(count)]

    def create_batch(
        self,
        feed: Mapping[str, Any],
        axis: BatchAxis | None,
        sample_names: Sequence[str],
        labels: Sequence[int] | None = None,
        image_paths: Sequence[Path] = (),
    ) -> DataBatch:
        """Return a batch, padded if the batch size is fixed."""
        row_count, axis_index = None, 0
        if axis is not None:
            feed = axis.pad_feed(feed, self.get_fixed_batch_size(axis) or 0)
            row_count, axis_index = feed[axis.primary_input.name].shape[axis.axis_index], axis.axis_index
        classes = None if labels is None else tuple(map(int, labels))
        return DataBatch(feed, tuple(sample_names), row_count, axis_index, classes, tuple(image_paths))


class ShapeRanges:
    """The smallest and largest shape seen for each input."""

    def __init__(self, inputs: InputSignature) -> None:
        self._inputs = inputs
        self._bounds: dict[str, list[tuple[int, int]]] = {}

    def add_shape(self, name: str, shape: Sequence[int]) -> None:
        known = self._bounds.get(name, [])
        if len(known) != len(shape):
            known = [(size, size) for size in shape]
        self._bounds[name] = [(min(low, size), max(high, size)) for (low, high), size in zip(known, shape, strict=True)]

    def add_feed(self, feed: Mapping[str, Any]) -> None:
        for name, data in feed.items():
            self.add_shape(name, data.shape if isinstance(data, np.ndarray) else (len(data),))

    def __str__(self) -> str:
        def format_input(name: str) -> str:
            sizes = (str(low) if low == high else f"{low}..{high}" for low, high in self._bounds[name])
            return f"{name} {self._inputs.by_name[name].type_name}[{', '.join(sizes)}]"

        return format_truncated_list([format_input(name) for name in self._bounds]) or "no input"


@dataclass(frozen=True)
class LazyDataset:
    """A `Dataset` whose batches come from a function."""

    read_batch: Callable[[int], DataBatch]
    batch_count: int
    sample_count: int
    shapes: ShapeRanges
    source_name: str | None
    """The name of the file, directory or loader. None for generated data."""
    labelled: bool = False
    details: tuple[str, ...] = ()
    """Clauses for the description, such as the image preprocessing."""
    sorted_classes: int = 0
    unscaled_inputs: tuple[str, ...] = ()
    extreme_feeds: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    iter_alternatives: Callable[[], Iterable[Dataset]] = tuple

    @property
    def generated(self) -> bool:
        return self.source_name is None

    @property
    def description(self) -> str:
        kind = "generated " if self.generated else "labelled " if self.labelled else ""
        text = f"{self.sample_count:,} {kind}sample{'s' * (self.sample_count != 1)}"
        if self.batch_count != self.sample_count:
            text += f" in {self.batch_count:,} batch{'es' * (self.batch_count != 1)}"
        source = "" if self.generated else f" from {self.source_name}"
        return "; ".join([f"{text}{source}: {self.shapes}", *self.details])

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: int) -> DataBatch:
        return self.read_batch(range(self.batch_count)[index])


@dataclass(frozen=True)
class BatchRanges:
    """The sample indices of each batch."""

    sample_count: int
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(self.sample_count / self.batch_size)

    def __getitem__(self, index: int) -> range:
        start = range(0, self.sample_count, self.batch_size)[index]
        return range(start, min(start + self.batch_size, self.sample_count))

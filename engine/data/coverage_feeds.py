"""Derive feeds from the data for the uses of a model that the data does not exercise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .batch_axis import BatchAxis
from .cost import estimate_largest_activation
from .dataset import DataBatch, Dataset
from .inputs import InputSignature

type Feed = Mapping[str, Any]
type AxisSizes = Mapping[str, int]
type AxisRanges = Mapping[str, tuple[int, int, int]]

_MAX_SCANNED_BATCHES = 32
_MAX_SEPARATE_AXES = 4
_MAX_ACTIVATION_BYTES = 64 << 20
"""No feed is enlarged until one of its activations exceeds this."""
_MAX_DOUBLED_ELEMENTS = 4096
"""A larger feed is cropped before it is tiled, which costs less."""


@dataclass(frozen=True)
class CoverageCase:
    """One use of the model, with feeds that exercise it. The first that the source model can run is used."""

    kind: Literal["axis_size", "mixed_batch", "input_range", "attention"]
    subject: str
    feeds: Iterator[DataBatch]
    """The name of each batch's samples describes the feed."""
    source_batches: tuple[int, ...] = ()
    """Indices of the batches that the feeds are derived from."""
    fallbacks: Sequence[CoverageCase] = ()
    """Narrower cases, for a model that can run none of `feeds`."""
    is_exact_only: bool = False
    """Only the equivalence of exact passes is checked on it, so it does not constrain a lossy pass."""


def derive_cases(
    dataset: Dataset,
    candidates: Sequence[int],
    inputs: InputSignature,
    batch_axis: BatchAxis | None,
    axis_ranges: AxisRanges,
    *,
    declared_only: bool,
) -> Iterator[CoverageCase]:
    """Yield a mixed batch, the declared extremes of `axis_ranges`, and a second size of the other dynamic axes.

    Feeds are derived from the batches at the indices `candidates`. With `declared_only`, the target accepts no size
    outside the data and `axis_ranges`, as a TensorRT engine does.
    """
    positions = find_axis_positions(inputs, batch_axis)
    if not positions:
        return
    observed: dict[str, set[int]] = defaultdict(set)
    magnitudes = {}
    for index in candidates[:: -(-len(candidates) // _MAX_SCANNED_BATCHES)]:
        feed = dataset[index].feed
        magnitudes[index] = _compute_magnitude(feed)
        for axis, size in get_axis_sizes(feed, positions).items():
            observed[axis].add(size)
    base_index = max(magnitudes, key=magnitudes.__getitem__)
    smallest_index = min(magnitudes, key=magnitudes.__getitem__)
    base = dataset[base_index].feed
    sizes = get_axis_sizes(base, positions)

    def create_resized_case(subject: str, options: Sequence[AxisSizes], *fallbacks: CoverageCase) -> CoverageCase:
        feeds = (
            resize_feed(base, positions, option) for option in options if is_feasible(base, positions, option, inputs)
        )
        return CoverageCase("axis_size", subject, feeds, (base_index,), fallbacks)

    def create_scaled_case(axes: Sequence[str], *fallbacks: CoverageCase) -> CoverageCase:
        options = [{axis: 2 * sizes[axis] for axis in axes}, {axis: sizes[axis] // 2 for axis in axes}]
        if sum(array.size for array in base.values() if isinstance(array, np.ndarray)) > _MAX_DOUBLED_ELEMENTS:
            options.reverse()
        return create_resized_case(f"a second size of {', '.join(axes)}", options, *fallbacks)

    batch_name = get_batch_name(batch_axis)
    if batch_axis and batch_name in sizes:
        row_count = 3 if observed[batch_name] == {2} else 2
        low, _, high = axis_ranges.get(batch_name, (1, 1, max(observed[batch_name]) if declared_only else row_count))
        if (row_count := max(low, row_count)) <= high:
            if smallest_index == base_index and len(magnitudes) > 1:
                smallest_index = next(index for index in magnitudes if index != base_index)
            mixed = _mix_feeds([base, dataset[smallest_index].feed], batch_axis, row_count)
            yield CoverageCase("mixed_batch", "a mixed batch", mixed, (base_index, smallest_index))
    for axis in sorted(sizes.keys() & axis_ranges.keys() - {batch_name}):
        low, _, high = axis_ranges[axis]
        if 0 < low < min(observed[axis]):
            yield create_resized_case(f"the declared minimum of {axis}, {low}", [{axis: low}])
        if high > max(observed[axis]):
            halvings = (high >> shift for shift in range(high.bit_length()))
            options = [{axis: size} for size in halvings if size > max(observed[axis])]
            yield create_resized_case(f"the declared maximum of {axis}, {high}", options)
    constant = [axis for axis in sizes if len(observed[axis]) == 1 and axis != batch_name and axis not in axis_ranges]
    if constant and not declared_only:
        # Scaling the axes together keeps the relations between them, such as total = past + sequence.
        fallbacks = [create_scaled_case([axis]) for axis in constant[:_MAX_SEPARATE_AXES] if len(constant) > 1]
        yield create_scaled_case(constant, *fallbacks)


def derive_extreme_cases(dataset: Dataset) -> Iterator[CoverageCase]:
    for description, feed in dataset.extreme_feeds.items():
        yield CoverageCase("input_range", description, iter([DataBatch(feed, (description,))]))


def get_batch_name(batch_axis: BatchAxis | None) -> str | None:
    if batch_axis is None or isinstance(batch_axis.dim, int):
        return None
    return batch_axis.dim or f"{batch_axis.primary_input.name}[{batch_axis.axis_index}]"


def find_axis_positions(inputs: InputSignature, batch_axis: BatchAxis | None) -> dict[tuple[str, int], str]:
    """Map each dynamic (input name, axis index) to its axis name. An unnamed axis is called `input[index]`."""
    batch_name, batch_positions = get_batch_name(batch_axis), batch_axis.index_by_input if batch_axis else {}
    return {
        (item.name, index): (batch_positions.get(item.name) == index and batch_name) or dim or f"{item.name}[{index}]"
        for item in inputs.required
        for index, dim in enumerate((item.dims or ())[: item.rank])
        if not isinstance(dim, int)
    }


def get_axis_sizes(feed: Feed, positions: Mapping[tuple[str, int], str]) -> dict[str, int]:
    return {axis: feed[name].shape[index] for (name, index), axis in positions.items()}


def _compute_magnitude(feed: Feed) -> float:
    floats = (array for array in feed.values() if isinstance(array, np.ndarray) and array.dtype.kind == "f")
    return sum(float(np.abs(np.nan_to_num(array, posinf=0, neginf=0)).max(initial=0)) for array in floats)


def is_feasible(feed: Feed, positions: Mapping[tuple[str, int], str], sizes: AxisSizes, inputs: InputSignature) -> bool:
    """Return whether `feed` resized to `sizes` is neither empty nor too large to run."""
    current = get_axis_sizes(feed, positions)
    if all(size <= current[axis] for axis, size in sizes.items()):
        return all(sizes.values())
    shapes = {
        name: [sizes.get(positions.get((name, index), ""), size) for index, size in enumerate(array.shape)]
        for name, array in feed.items()
        if isinstance(array, np.ndarray)
    }
    return (estimate_largest_activation(inputs.model, shapes) or 0) <= _MAX_ACTIVATION_BYTES


def resize_feed(feed: Feed, positions: Mapping[tuple[str, int], str], sizes: AxisSizes) -> DataBatch:
    """Crop or tile `feed` along each axis in `sizes`."""
    resized = dict(feed)
    for (name, index), axis in positions.items():
        if axis in sizes and resized[name].shape[index]:
            resized[name] = resized[name].take(np.arange(sizes[axis]) % resized[name].shape[index], index)
    return DataBatch(resized, (", ".join(f"{axis} = {size}" for axis, size in sizes.items()),))


def _mix_feeds(feeds: Sequence[Feed], batch_axis: BatchAxis, row_count: int) -> Iterator[DataBatch]:
    """Yield one batch whose rows alternate between `feeds`, cropped to their common shape."""
    mixed = dict(feeds[0])
    for name, index in batch_axis.index_by_input.items():
        if not all(name in feed and feed[name].shape[index] for feed in feeds):
            continue
        rows = [feed[name].take([0], index) for feed in feeds]
        common = tuple(slice(size) for size in np.min([row.shape for row in rows], axis=0))
        mixed[name] = np.concatenate([rows[row % len(rows)][common] for row in range(row_count)], index)
    yield DataBatch(mixed, (f"a mixed batch of {row_count} samples",) * row_count, row_count, batch_axis.axis_index)

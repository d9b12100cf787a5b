"""Derive the feeds on which fused attention is most likely to differ from the block that it replaces."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from . import coverage_feeds
from .batch_axis import BatchAxis
from .batching import LazyDataset
from .coverage_feeds import AxisRanges, CoverageCase, Feed
from .dataset import DataBatch, Dataset
from .inputs import Array, InputSignature
from .synthetic.dynamic_dimensions import find_cache_axis
from .synthetic.input_roles import MASK_FILL_VALUE, InputRole, analyze_input_usage

_LONG_LENGTHS = (512, 256, 128, 64)
_MAX_SEQUENCE_RANK = 3
_MASK_VALUES = {InputRole.MASK: (1, 0), InputRole.PADDING_MASK: (0, 1), InputRole.ADDITIVE_MASK: (0, MASK_FILL_VALUE)}
"""The elements of a valid step and of a padded one."""


class AttentionFeeds:
    """Pads and resizes the feeds of one model. With `is_right_padded`, no mask has another form."""

    def __init__(self, inputs: InputSignature, *, is_right_padded: bool) -> None:
        self._inputs, self._is_right_padded = inputs, is_right_padded
        self._roles = {item.name: analyze_input_usage(item, inputs).role for item in inputs.required if item.rank}
        self._masks = {name: _MASK_VALUES[role] for name, role in self._roles.items() if role in _MASK_VALUES}

    def restrict_dataset(self, dataset: Dataset) -> Dataset:
        """Return generated data with the promised padding. The user's own data is left, to test the promise."""
        if not (self._is_right_padded and dataset.generated and isinstance(dataset, LazyDataset)):
            return dataset
        return replace(dataset, read_batch=lambda index: self._move_padding_right(dataset[index]))

    def extend_cases(
        self,
        cases: Iterable[CoverageCase],
        feed: Feed,
        batch_axis: BatchAxis | None,
        axis_ranges: AxisRanges,
        *,
        declared_only: bool,
        lossy: bool,
    ) -> Iterator[CoverageCase]:
        """Yield `cases`, and those derived from `feed` for attention. These do not constrain a `lossy` pass."""
        yield from map(self._restrict_case, cases)
        length_cases = self._derive_length_cases(feed, batch_axis, axis_ranges, declared_only=declared_only)
        for case in (*self._derive_padding_cases(feed), *length_cases):
            yield self._restrict_case(replace(case, is_exact_only=lossy))

    def _restrict_case(self, case: CoverageCase) -> CoverageCase:
        """Return `case` with the promised padding, which tiling a feed breaks."""
        if not self._is_right_padded:
            return case
        fallbacks = [self._restrict_case(fallback) for fallback in case.fallbacks]
        return replace(case, feeds=map(self._move_padding_right, case.feeds), fallbacks=fallbacks)

    def _derive_padding_cases(self, feed: Feed) -> Iterator[CoverageCase]:
        """Yield `feed` with its first row padded on each side and wholly masked, if it has a mask."""
        padded_ranges = {"right padding": (0.6, 1), "left padding": (0, 0.4), "a wholly masked row": (0, 1)}
        for subject, (start, end) in list(padded_ranges.items())[: 1 if self._is_right_padded else None]:
            masks = {name: feed[name].copy() for name in self._masks if feed[name].shape[-1] > 1}
            for name, mask in masks.items():
                row, (valid, padded) = mask[0] if mask.ndim > 1 else mask, self._masks[name]
                row[...] = valid
                row[..., round(start * mask.shape[-1]) : round(end * mask.shape[-1])] = padded
            if masks:
                yield CoverageCase("attention", subject, iter([DataBatch({**feed, **masks}, (subject,))]))

    def _derive_length_cases(
        self, feed: Feed, batch_axis: BatchAxis | None, axis_ranges: AxisRanges, *, declared_only: bool
    ) -> Iterator[CoverageCase]:
        """Yield `feed` with one token and with a long sequence. With `declared_only`, within `axis_ranges`."""
        positions = coverage_feeds.find_axis_positions(self._inputs, batch_axis)
        sizes, batch_name = coverage_feeds.get_axis_sizes(feed, positions), coverage_feeds.get_batch_name(batch_axis)
        past_length, step_axes, mask_axes = 0, set(), set()
        for (name, index), axis in positions.items():
            if self._roles[name] is InputRole.KV_CACHE:
                past_length = sizes[axis] if index == find_cache_axis(self._inputs.by_name[name]) else past_length
            elif axis != batch_name and name in self._masks:
                mask_axes.add(axis)
            elif axis != batch_name and feed[name].ndim <= _MAX_SEQUENCE_RANK:
                step_axes.add(axis)

        def iter_feeds(lengths: Iterable[int]) -> Iterator[DataBatch]:
            for length in lengths:
                option = {
                    axis: length + past_length * (axis not in step_axes) for axis in sorted(mask_axes | step_axes)
                }
                if not declared_only:
                    option |= {batch_name: 1} if batch_name in sizes else {}
                elif not _is_declared(option, axis_ranges):
                    continue
                if coverage_feeds.is_feasible(feed, positions, option, self._inputs):
                    yield coverage_feeds.resize_feed(feed, positions, option)

        # A longer axis holds the samples of a waveform, not tokens.
        if step_axes and max(sizes[axis] for axis in step_axes) <= 2 * _LONG_LENGTHS[0]:
            yield CoverageCase("attention", "one token", iter_feeds([1]))
            yield CoverageCase("attention", "a long sequence", iter_feeds(_LONG_LENGTHS))

    def _move_padding_right(self, batch: DataBatch) -> DataBatch:
        masks = {name: _sort_mask(batch.feed[name], *values) for name, values in self._masks.items()}
        return replace(batch, feed={**batch.feed, **masks})


def _is_declared(sizes: Mapping[str, int], axis_ranges: AxisRanges) -> bool:
    return all(
        axis in axis_ranges and axis_ranges[axis][0] <= size <= axis_ranges[axis][2] for axis, size in sizes.items()
    )


def _sort_mask(mask: Array, valid: float, padded: float) -> Array:
    """Return `mask` with as many valid steps in each row, but at least one, at its start."""
    lengths = np.maximum((mask == valid).sum(-1, keepdims=True), 1)
    return np.where(np.arange(mask.shape[-1]) < lengths, valid, padded).astype(mask.dtype)

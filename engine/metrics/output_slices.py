"""Find the slices of an output that its L2 norm would hide, such as a detector's scores beside its boxes in pixels.

The indices of each axis are clustered by their RMS over all of the baseline's samples.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from . import functions
from .functions import Array
from .probabilities import ProbabilityExtent

PROBABILITY_FLOOR = 0.05
"""The error of probabilities is relative to at least this norm."""

_MIN_SCALE_RATIO = 5
_MIN_OUTLIER_RATIO = 20
"""The ratio that sets a few indices of a long axis apart. Learned features have such a tail at lower ratios."""
_MAX_SHORT_AXIS = 32
_MAX_P_VALUE = 1e-3
_MIN_OBSERVATIONS = 8
_ROUND_OFF_SCALE, _DEAD_CHANNEL_SCALE = 1e-7, 1e-5
"""On a short and on a long axis, an RMS below this, both absolute and relative to the largest, stands for zero."""


@dataclass(frozen=True)
class OutputSlice:
    axis: int
    """Counted from the end, so that a mask on the leading axes does not change it."""
    axis_length: int
    indices: Array
    rms: float
    min_norm: float

    def measure_error(self, reference: Array, actual: Array) -> float:
        """The relative error. The norm is at least the slice's typical norm, because a single column may cross zero."""
        if reference.ndim < -self.axis or reference.shape[self.axis] != self.axis_length:
            return 0.0
        reference, actual = reference.take(self.indices, self.axis), actual.take(self.indices, self.axis)
        min_norm = max(self.rms * math.sqrt(reference.size), self.min_norm)
        return functions.compute_relative_error(reference, actual, min_norm)

    def __str__(self) -> str:
        first, last, count = self.indices[0], self.indices[-1], len(self.indices)
        span = f"indices {first} to {last}" if last - first + 1 == count else f"{count:,} small indices"
        return f"{f'index {first}' if count == 1 else span} of axis {self.axis}"


class _AxisMoments:
    """Sums over the finite, non-zero elements at each index of one axis."""

    def __init__(self, length: int) -> None:
        self.counts, self.sums, self.squares, self.outside_unit_range = np.zeros((4, length))

    def add_values(self, values: Array, axis: int) -> None:
        other_axes = tuple(other for other in range(-values.ndim, 0) if other != axis)
        self.counts += np.count_nonzero(values, axis=other_axes)
        self.sums += values.sum(other_axes)
        self.squares += np.einsum(values, range(values.ndim), values, range(values.ndim), [values.ndim + axis])
        self.outside_unit_range += (values.min(other_axes) < 0) | (values.max(other_axes) > 1)

    def find_clusters(self) -> Iterator[tuple[Array, float, float]]:
        """The indices and RMS of each cluster but the largest, with the largest RMS of any index."""
        # A rectified feature that is mostly zero is small because it is rare, and has no scale of its own.
        dense = np.flatnonzero((2 * self.counts >= self.counts.max()) & (self.squares > 0))
        dense = dense[np.argsort(-self.squares[dense] / self.counts[dense], kind="stable")]
        counts = self.counts[dense]
        scales = np.sqrt(self.squares[dense] / counts)
        deviations = np.sqrt(np.maximum(scales**2 - (self.sums[dense] / counts) ** 2, 0))
        starts = self._find_boundaries(scales, np.where(counts >= _MIN_OBSERVATIONS, deviations, 0))
        for start, end in itertools.pairwise([*starts, len(dense)]):
            yield np.sort(dense[start:end]), math.sqrt(np.mean(scales[start:end] ** 2)), float(scales[0])

    def _find_boundaries(self, scales: Array, deviations: Array) -> Iterator[int]:
        """The offsets in the descending `scales` at which a new cluster starts.

        Indices of one scale can be small by chance if the samples are few or alike. That is ruled out if the larger
        ones vary by more than the smaller ones' whole size, or if the gap is too wide for so many.
        """
        length, start = len(self.counts), 0
        gaps, is_short = scales[:-1] / scales[1:], length <= _MAX_SHORT_AXIS
        for offset in (np.flatnonzero(is_short | (gaps >= _MIN_SCALE_RATIO)) + 1).tolist():
            gap, smaller_count = gaps[offset - 1], len(scales) - offset
            if not is_short and 8 * smaller_count < length and gap < _MIN_OUTLIER_RATIO:
                continue
            # The columns of a short axis are separate quantities, and need no gap. A long axis may be a spectrum.
            larger = start if is_short else offset - 1
            varies_more = 2 * deviations[larger] >= _MIN_SCALE_RATIO * scales[offset]
            is_unlikely = gap >= _MIN_SCALE_RATIO and gap**-smaller_count <= _MAX_P_VALUE
            if is_unlikely or (varies_more and scales[larger] >= _MIN_SCALE_RATIO * scales[offset]):
                start = offset
                yield offset


class ScaleStatistics:
    """The scale of one float output along each axis whose length is the same in all samples."""

    def __init__(self, probability_extent: ProbabilityExtent = "none") -> None:
        self.probability_extent = probability_extent
        self._axes: dict[int, _AxisMoments | None] = {}
        self._slices: list[OutputSlice] | None = None

    def add_sample(self, reference: Array) -> None:
        if reference.size < 2:
            return
        values, self._slices = reference.astype(np.float64), None
        if not math.isfinite(values.sum()):
            values[~np.isfinite(values)] = 0
        for axis in range(-values.ndim, 0):
            length = values.shape[axis]
            if axis not in self._axes:
                self._axes[axis] = _AxisMoments(length) if length > 1 else None
            if (moments := self._axes[axis]) and len(moments.counts) == length:
                moments.add_values(values, axis)
            else:
                self._axes[axis] = None

    def get_slices(self) -> list[OutputSlice]:
        if self._slices is None:
            groups = (self._find_slices(axis, moments) for axis, moments in self._axes.items() if moments)
            self._slices = list(itertools.chain.from_iterable(groups))
        return self._slices

    def measure_error(self, reference: Array, actual: Array) -> tuple[float, int]:
        """The largest relative error of the whole and of its slices, with the index of that slice, or -1."""
        min_norm = PROBABILITY_FLOOR if self.probability_extent == "all" else 0.0
        errors = [functions.compute_relative_error(reference, actual, min_norm)]
        errors += [output_slice.measure_error(reference, actual) for output_slice in self.get_slices()]
        index = int(np.argmax(errors))
        return errors[index], index - 1

    def _find_slices(self, axis: int, moments: _AxisMoments) -> Iterator[OutputSlice]:
        length = len(moments.counts)
        negligible_scale = _ROUND_OFF_SCALE if length <= _MAX_SHORT_AXIS else _DEAD_CHANNEL_SCALE
        for indices, rms, largest in moments.find_clusters():
            if self.probability_extent != "none" and not moments.outside_unit_range[indices].any():
                yield OutputSlice(axis, length, indices, rms, PROBABILITY_FLOOR)
            elif rms >= negligible_scale * min(largest, 1):
                yield OutputSlice(axis, length, indices, rms, 0.0)

"""A continuous estimate of how often a classifier's decision changes.

A decision's margin is its class's logit minus that of the competing class. The decision changes when
the error in the margin exceeds the margin, so the rate is the density of margins near zero times the mean error.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .confidence import compute_count_bounds, compute_mean_factor
from .functions import Array, squeeze_class_scores

_BIN_EDGES = np.geomspace(1e-12, 1e12, 24 * 16 + 1)
_MIN_PROBABILITY = 1e-30
_SOFTMAX_RESOLUTION, _SIGMOID_RESOLUTION = (60.0, 11.0), (9.0, 4.0)
"""The largest margins that probabilities resolve, in fp32 and in fp16. Beyond them, they underflow or round to 1."""
_MIN_NET_FRACTION = 0.25
"""Gains offset losses only down to this fraction, so that the estimate always grows with the error."""


class MarginError(NamedTuple):
    """The mean decrease and increase of one sample's margins. NaN if no margin could be compared."""

    decrease: float = math.nan
    increase: float = math.nan


@dataclass(frozen=True)
class ClassDecisions:
    """The baseline's decisions in one sample: at each position, whether a class is in the top `rank`."""

    classes: Array
    rank: int
    is_softmax: bool
    is_sigmoid: bool

    def compute_margins(self, scores: Array) -> Array:
        rows = _convert_to_rows(scores.reshape(len(self.classes), -1), self.is_sigmoid)
        in_range = (self.classes >= 0) & (self.classes < rows.shape[1])
        if rows.shape[1] <= self.rank or not in_range.all():
            return np.asarray(np.where(in_range, math.inf, -math.inf))
        index = np.arange(len(rows)), self.classes
        class_score = rows[index]
        rows[index] = -math.inf
        competing_score = rows.max(axis=1) if self.rank == 1 else np.partition(rows, -self.rank, axis=1)[:, -self.rank]
        margins: Array = self._convert_to_logits(class_score) - self._convert_to_logits(competing_score)
        return margins / 2 if self.is_sigmoid and scores.size == len(rows) else margins

    def measure_error(self, reference: Array, actual: Array) -> MarginError:
        before, after = self.compute_margins(reference), self.compute_margins(actual)
        comparable = np.isfinite(before)
        if self.is_softmax or self.is_sigmoid:
            is_fp16 = np.array_equal(actual.astype(np.float16), actual)
            limit = (_SOFTMAX_RESOLUTION if self.is_softmax else _SIGMOID_RESOLUTION)[is_fp16]
            before, after = before.clip(-limit, limit), after.clip(-limit, limit)
            comparable &= (np.abs(before) < limit) | (before != after)
        if not comparable.any():
            return MarginError()
        change = np.nan_to_num((after - before)[comparable], nan=-_BIN_EDGES[-1]).clip(-_BIN_EDGES[-1], _BIN_EDGES[-1])
        return MarginError(float(np.maximum(-change, 0).mean()), float(np.maximum(change, 0).mean()))

    def _convert_to_logits(self, scores: Array) -> Array:
        logits = scores.astype(np.float64)
        if self.is_softmax or self.is_sigmoid:
            complement = 1 - logits if self.is_sigmoid else 1
            logits = np.log(np.maximum(logits, _MIN_PROBABILITY) / np.maximum(complement, _MIN_PROBABILITY))
        return logits


def find_decisions(reference: Array, is_probability: bool, label: int | None = None, rank: int = 1) -> ClassDecisions:
    """The decisions on `label`, or without one on the baseline's best class at each position."""
    scores = np.atleast_1d(squeeze_class_scores(reference)) if label is None else reference.ravel()
    is_binary, in_unit_range = scores.shape[-1] == 1, bool(scores.min() >= 0 and scores.max() <= 1)
    is_softmax = in_unit_range and not is_binary and np.allclose(scores.sum(-1), 1, atol=1e-2)
    is_sigmoid = in_unit_range and not is_softmax and is_probability
    classes = _convert_to_rows(reference, is_sigmoid).argmax(axis=1) if label is None else np.array([label])
    return ClassDecisions(classes, rank, is_softmax, is_sigmoid)


def _convert_to_rows(scores: Array, is_sigmoid: bool) -> Array:
    """A writable [position, class] copy, in which a binary classifier's single score becomes two."""
    scores = np.atleast_1d(squeeze_class_scores(scores))
    rows = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    return np.hstack([1 - rows if is_sigmoid else np.zeros_like(rows), rows]) if rows.shape[1] == 1 else rows


@dataclass
class MarginHistogram:
    """The baseline's margins on all the data. They do not depend on the candidate, so a holdout may use them too."""

    counts: Array = field(default_factory=lambda: np.zeros((2, len(_BIN_EDGES) + 1), np.int64))
    """[non-negative or negative, bin of the magnitude]. The last bin holds infinite margins."""

    def add_margins(self, margins: Array) -> None:
        np.add.at(self.counts, ((margins < 0).astype(np.intp), np.searchsorted(_BIN_EDGES, np.abs(margins))), 1)

    def compute_loss_bound(self, decreases: Array, increases: Array, growth: float = 1) -> float:
        """The upper confidence bound on the net fraction of decisions lost, from each sample's `MarginError`."""
        compared = ~np.isnan(decreases)
        decreases, increases = decreases[compared], increases[compared]
        if not (decreases.any() or increases.any()):
            return 0.0
        # A trend in the errors of large margins says nothing of those near zero, so it never lowers the bound.
        symmetric = float(decreases.mean() + increases.mean()) / 2
        decrease, increase = max(float(decreases.mean()), symmetric), min(float(increases.mean()), symmetric)
        error_scale = 4 * decrease
        lost = decrease * self._compute_density_bounds(0, error_scale, growth)[1]
        gained = increase * self._compute_density_bounds(1, error_scale, growth)[0]
        net = max(lost - gained, _MIN_NET_FRACTION * lost)
        return net * compute_mean_factor(decreases + increases, growth)

    def _compute_density_bounds(self, side: int, error_scale: float, growth: float) -> tuple[float, float]:
        """Bounds on the density of margins on one `side` of zero, from the sqrt(n) nearest to it."""
        total, cumulative = growth * int(self.counts.sum()), growth * self.counts[side, :-1].cumsum()
        if not cumulative[-1]:
            return 0.0, 0.0
        first = min(int(np.searchsorted(_BIN_EDGES, error_scale)), len(_BIN_EDGES) - 1)
        last = max(int(np.searchsorted(cumulative, min(math.sqrt(total), cumulative[-1]))), first)
        bounds = np.array([compute_count_bounds(count) for count in cumulative[first : last + 1]])
        densities = bounds / (total * _BIN_EDGES[first : last + 1, None])
        # A cluster of near ties is denser than its neighborhood. A single one may be chance.
        clustered = densities[cumulative[first : last + 1] >= 3 * growth, 0]
        return float(densities[-1, 0]), float(clustered.max(initial=densities[-1, 1]))

"""One-sided 95% confidence bounds. `growth` projects a bound to that multiple of the sample count."""

import math

import numpy as np

from .functions import Array

_Z_SCORE = 1.645
_PRIOR_VARIATION = 0.5
"""The coefficient of variation of one pseudo-sample. It widens the bounds of a few samples that agree by chance."""
_TAIL_PROBABILITY = 0.01


def _compute_gamma_quantile(shape: float, z: float) -> float:
    """The quantile of a gamma distribution with unit scale, by the Wilson-Hilferty approximation."""
    return shape * max(1 - 1 / (9 * shape) + z / (3 * math.sqrt(shape)), 0.0) ** 3


def compute_count_bounds(count: float) -> tuple[float, float]:
    """The lower and upper bound on the expectation of a Poisson variable that was observed as `count`."""
    return _compute_gamma_quantile(count, -_Z_SCORE) if count > 0 else 0.0, _compute_gamma_quantile(count + 1, _Z_SCORE)


def compute_net_count_bounds(lost: float, gained: float) -> tuple[float, float]:
    """The bounds on the expectation of `lost - gained`, by the method of variance estimates recovery."""
    (lost_low, lost_high), (gained_low, gained_high) = compute_count_bounds(lost), compute_count_bounds(gained)
    gain_deviation = gained_high - gained if gained else 0.0  # Gains that were never observed excuse no loss.
    net = lost - gained
    return net - math.hypot(lost - lost_low, gain_deviation), net + math.hypot(lost_high - lost, gained - gained_low)


def compute_mean_factor(errors: Array, growth: float = 1) -> float:
    """The upper bound on the expectation of the non-negative `errors`, as a multiple of their mean."""
    count = len(errors)
    if not count or not 0 < errors.mean() < math.inf:
        return 1.0
    relative = errors / errors.mean()
    # A few samples underestimate the spread of a skewed distribution, which shows sooner in the squares.
    variance = max(relative.var(), (relative**2 / np.mean(relative**2)).var() / 4)
    variance = (count * variance + _PRIOR_VARIATION**2) / max(count - 2, 1)
    shape = max(growth * count / variance, 1.0)
    return float(shape / _compute_gamma_quantile(shape, -_Z_SCORE))


def compute_p99_bound(errors: Array, growth: float = 1) -> float:
    """The upper bound on the 99th percentile of the non-negative `errors`.

    From 299 samples on, an order statistic is a distribution-free bound. Below, an exponential tail is fitted to the
    largest quarter.
    """
    ranked, count = np.sort(errors)[::-1], len(errors)
    expected_count = _TAIL_PROBABILITY * count * growth
    if compute_count_bounds(0)[1] <= expected_count:
        # The number of samples above the percentile is at least this, with 95% confidence.
        exceeding_count = max(expected_count - _Z_SCORE * math.sqrt(expected_count), 1)
        return float(ranked[int((exceeding_count - 1) / growth)])
    tail_count = min(max(count // 4, 1), count - 1)
    threshold = float(ranked[tail_count])
    excess = float((ranked[:tail_count] - threshold).sum()) + _PRIOR_VARIATION / 2 * threshold
    scale = growth * excess / _compute_gamma_quantile(growth * (tail_count + 1), -_Z_SCORE)
    return max(threshold + scale * math.log((tail_count + 1) / (_TAIL_PROBABILITY * count)), float(ranked[0]))

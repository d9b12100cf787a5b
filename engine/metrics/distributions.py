"""Reduce next-token distributions to a few hundred numbers, from which their KL divergence is computed.

The reference keeps its `TOP_COUNT` likeliest tokens, the total of the others (the tail), and a stratified sample of
the tail in proportion to probability. By the chain rule, the KL divergence is that of the top tokens and the tail's
total, which is exact, plus the tail's probability times the divergence within it, which the sample estimates.
"""

import functools
import math

import numpy as np

from .functions import Array

TOP_COUNT, _TAIL_SAMPLE_COUNT = 128, 128
MIN_LOGIT = -1e4
"""Stands for the minus infinity of a suppressed token."""

_TAIL_QUANTILES = (np.arange(_TAIL_SAMPLE_COUNT) + 0.5) / _TAIL_SAMPLE_COUNT
_GROUP_SIZE, _MAX_LOGIT_RANGE = 16, 80
_MAX_LOG_RATIO = 10.0
"""Bounds the variance of the tail's estimate."""


def copy_logits(logits: Array) -> Array:
    """Return [row, token] `logits` in float32, padded with minus infinity to a whole number of groups."""
    row_count, size = logits.shape
    padded = np.empty((row_count, size + -size % _GROUP_SIZE), np.float32)
    padded[:, :size], padded[:, size:] = logits, -np.inf
    return padded


def reduce_logits(logits: Array, tokens: Array | None = None) -> tuple[Array, Array]:
    """Reduce one row of `copy_logits` at the reference's `tokens`. For the reference, select them.

    Return the tokens, and their logits followed by the log-sum-exp of the tail, which is NaN if a logit is NaN or +inf.
    """
    top = _find_top_tokens(logits) if tokens is None else tokens[:TOP_COUNT]
    offset = logits.max()
    weights = logits - offset if math.isfinite(offset) else np.full_like(logits, np.nan)
    # Subnormal results would make `exp` and the sum many times slower.
    np.exp(np.maximum(weights, _get_floor(len(weights)), out=weights), out=weights)
    weights[top] = 0
    group_weights = weights.reshape(_GROUP_SIZE, -1).sum(axis=0)
    if tokens is None:
        tokens = top if len(top) == len(logits) else np.concatenate([top, _sample_tail(weights, group_weights)])
    total, reduced = float(group_weights.sum()), np.empty(len(tokens) + 1, np.float32)
    reduced[:-1], reduced[-1] = logits[tokens], float(offset) + (math.log(total) if total else -math.inf)
    return tokens, np.maximum(reduced, MIN_LOGIT)


def get_top_logits(reduced: Array) -> Array:
    return reduced[..., :-1][..., :TOP_COUNT]


def compute_log_probabilities(reduced: Array) -> Array:
    """Normalize the results of `reduce_logits`, which lie along the last axis."""
    reduced = reduced.astype(np.float64)
    log_probabilities: Array = reduced - compute_log_normalizer(reduced)[..., None]
    return log_probabilities


def compute_log_normalizer(reduced: Array) -> Array:
    partition = np.concatenate([get_top_logits(reduced), reduced[..., -1:]], axis=-1, dtype=np.float64)
    offset = partition.max(axis=-1)
    normalizer: Array = offset + np.log(np.exp(partition - offset[..., None]).sum(axis=-1))
    return normalizer


def compute_kl_divergences(log_p: Array, log_q: Array) -> Array:
    """Return KL(p || q) at each position, from the results of `compute_log_probabilities`."""
    p, log_ratios = np.exp(log_p), log_p - log_q
    divergences = (get_top_logits(p) * get_top_logits(log_ratios)).sum(-1) + p[..., -1] * log_ratios[..., -1]
    if log_p.shape[-1] > TOP_COUNT + 1:
        # With r = q / p, the mean of r - 1 - log r under p is the divergence, and no term is negative.
        log_r = np.minimum(log_ratios[..., -1:] - log_ratios[..., TOP_COUNT:-1], _MAX_LOG_RATIO)
        divergences += p[..., -1] * (np.expm1(log_r) - log_r).mean(-1)
    result: Array = np.maximum(divergences, 0)
    return result


@functools.cache
def _get_floor(size: int) -> Array:
    """`np.maximum` is six times as fast with an array as with a scalar."""
    return np.full(size, -_MAX_LOGIT_RANGE, np.float32)


def _find_top_tokens(logits: Array) -> Array:
    """Partitioning a whole vocabulary takes a tenth of a small model's step, so the maxima of groups narrow it."""
    if len(logits) <= TOP_COUNT:
        return np.arange(len(logits))
    maxima = logits.reshape(_GROUP_SIZE, -1).max(axis=0)
    top_groups = maxima.argpartition(-min(TOP_COUNT, len(maxima)))[-TOP_COUNT:]
    candidates: Array = (np.arange(0, len(logits), len(maxima))[:, None] + top_groups).ravel()
    return candidates[logits[candidates].argpartition(-TOP_COUNT)[-TOP_COUNT:]]


def _sample_tail(weights: Array, group_weights: Array) -> Array:
    """Return the tokens at `_TAIL_QUANTILES` of `weights`, by finding each one's group first."""
    upper_bounds = group_weights.astype(np.float64).cumsum()
    thresholds = _TAIL_QUANTILES * upper_bounds[-1]
    groups = upper_bounds[:-1].searchsorted(thresholds)
    cumulative = weights.reshape(_GROUP_SIZE, -1).take(groups, axis=1).cumsum(axis=0)
    # The distance from the group's end cannot be negative, so the last row never counts.
    offsets = (cumulative < cumulative[-1] - (upper_bounds[groups] - thresholds)).sum(axis=0)
    tokens: Array = offsets * len(group_weights) + groups
    return tokens

"""Confidence bounds that decide whether a limit generalizes beyond the evaluated samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .confidence import compute_mean_factor, compute_net_count_bounds, compute_p99_bound
from .detection_map import MapComparison
from .functions import Array
from .plan import AccuracyPlan, LimitRule
from .registry import DETECTIONS, MAP_DROP, TEXT_METRICS
from .score_store import ScoreTable
from .spec import LABEL_RANKS

ZERO_LIMIT_RATE = 0.001
"""No sample count proves a rate of zero. A limit of zero allows no loss on the data, and this upper bound."""

_GROWTH_FACTORS = np.geomspace(1.1, 1e5, 120).tolist()


@dataclass(frozen=True)
class ConfidenceBound:
    """The upper confidence bound of one rule, as a multiple of what its limit allows."""

    compute_bound_ratio: Callable[[float], float]
    """The argument is the multiple of the sample count to project the bound to."""
    allowed_rate: float | None = None
    """For a limit that counts decisions, the fraction that may be lost."""
    is_continuous: bool = True
    """The bound falls with the error. Otherwise it rests on a count alone, and only more samples lower it."""
    is_refuted: bool = False
    """The counted losses exceed the limit by more than chance."""

    def estimate_growth(self) -> float | None:
        """The multiple of the sample count that would confirm the limit, if the measurements stayed the same."""
        return next((growth for growth in _GROWTH_FACTORS if self.compute_bound_ratio(growth) <= 1), None)


def compute_confidence_bound(
    plan: AccuracyPlan, rule: LimitRule, scores: ScoreTable, limit_ratio: float
) -> ConfidenceBound | None:
    """`limit_ratio` is that of the measured value. Return None if that value alone decides `rule`."""
    metric = rule.metric
    if metric.name in TEXT_METRICS:
        return _compute_text_bound(plan, rule, scores)
    if metric.name in LABEL_RANKS:
        assert scores.predictions is not None
        was_correct, is_correct = (scores.predictions[:, :, 1] < LABEL_RANKS[metric.name]).T
        gained = int((is_correct & ~was_correct).sum())
        return _compute_rate_bound(plan, rule, scores, was_correct & ~is_correct, gained, len(scores))
    if metric is MAP_DROP:
        comparison = compare_maps(plan, scores)
        return ConfidenceBound(lambda growth: max(comparison.drop + comparison.margin / growth**0.5, 0) / rule.limit)
    values = scores.get_column(rule.output, metric.name)
    if metric.is_pooled and metric.name == DETECTIONS.name:
        counts = scores.get_column(rule.output, "weight")
        return _compute_rate_bound(plan, rule, scores, (1 - values) * counts, 0, round(counts.sum()))
    if metric.is_pooled:
        counts = scores.get_column(rule.output, "decision_count")
        if rule.margin_key or counts.max() == 1:
            has_float_rule = any(other.metric.name != "agreement" for other in plan.rules)
            if not rule.margin_key and not rule.is_explicit and has_float_rule:
                return None  # A count or a flag beside float outputs, which provide the evidence.
            losses = np.round(np.nan_to_num(1 - values) * counts)
            return _compute_rate_bound(plan, rule, scores, losses, 0, int(counts.sum()))
    elif rule.aggregation == "worst":
        return None
    if not math.isfinite(limit_ratio):
        return None
    ratios = np.array([metric.compute_limit_ratio(value, rule.limit) for value in values[~np.isnan(values)].tolist()])
    if metric.is_pooled or rule.aggregation == "mean":
        return ConfidenceBound(lambda growth: limit_ratio * compute_mean_factor(ratios, growth))
    return ConfidenceBound(lambda growth: max(limit_ratio, compute_p99_bound(ratios, growth)))


def compare_maps(plan: AccuracyPlan, scores: ScoreTable) -> MapComparison:
    assert plan.detector is not None and plan.detector.coco is not None
    return plan.detector.coco.compare_models(scores.detections)


def _compute_text_bound(plan: AccuracyPlan, rule: LimitRule, scores: ScoreTable) -> ConfidenceBound | None:
    """Bound the rate of changed texts or words, unless a limit on tokens provides the evidence."""
    if any(other.metric.name not in TEXT_METRICS for other in plan.rules):
        return None
    values = np.nan_to_num(scores.get_column(rule.output, rule.metric.name))
    if not rule.metric.is_pooled:
        return _compute_rate_bound(plan, rule, scores, 1 - values, 0, len(scores))
    word_counts = scores.get_column(rule.output, "weight")
    errors = np.round(values * word_counts)
    return _compute_rate_bound(
        plan, rule, scores, errors.clip(0), -int(errors.clip(None, 0).sum()), int(word_counts.sum())
    )


def _compute_rate_bound(
    plan: AccuracyPlan, rule: LimitRule, scores: ScoreTable, losses: Array, gained: int, total: int
) -> ConfidenceBound | None:
    """The tighter of the bounds from the count of changed decisions and from the margins."""
    limit = 1 - rule.limit if rule.metric.higher_is_better else rule.limit
    if not total or limit == 1:
        return None
    lost, allowed = float(losses.sum()), limit or ZERO_LIMIT_RATE
    lower = compute_net_count_bounds(lost, gained)[0] / total
    histogram = plan.outputs[rule.margin_key[0]].statistics.margins.get(rule.margin_key[1]) if rule.margin_key else None
    is_continuous = histogram is not None and bool(histogram.counts.any())

    def compute_bound_ratio(growth: float) -> float:
        upper = compute_net_count_bounds(growth * lost, growth * gained)[1] / (growth * total)
        if total > len(scores):  # The positions of one sample are not independent.
            upper = max(upper, lost / total * compute_mean_factor(losses, growth))
        if histogram and rule.margin_key and is_continuous:
            estimate = histogram.compute_loss_bound(*scores.get_margin_errors(*rule.margin_key), growth)
            upper = min(upper, max(estimate, lower))
        return max(upper if limit else max(upper, (lost - gained) / total), 0.0) / allowed

    return ConfidenceBound(compute_bound_ratio, allowed, is_continuous, is_refuted=lower > limit)

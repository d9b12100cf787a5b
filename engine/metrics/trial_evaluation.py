"""Evaluate a search's trial model on a subset of the data."""

import math

import numpy as np

from burnish.passes import context

from ..results.measurements import Accuracy, LimitCheck
from .evidence import compute_confidence_bound
from .functions import Array
from .plan import AccuracyPlan, LimitRule
from .score_store import ScoreTable
from .spec import LABEL_RANKS


def evaluate_trial(
    plan: AccuracyPlan, accuracy: Accuracy, scores: ScoreTable, fraction: float
) -> tuple[context.TrialResult, bool]:
    """Return the result on this `fraction` of the samples, and whether it fails regardless of the other samples."""
    limit_ratios, is_conclusive = {}, False
    rules = {(rule.output, rule.metric.name): rule for rule in reversed(plan.rules)}
    for check in accuracy.checks:
        rule = rules.get((check.output, check.metric))  # None for a validity check, such as that for a new NaN.
        limit_ratios[check] = _compute_search_ratio(plan, rule, check, scores) if rule else check.strain
        if rule is None or check.over == "worst":
            is_conclusive |= not check.passed
        elif not rule.margin_key and _find_flipped_samples(check, scores) is not None:
            is_conclusive |= check.strain * fraction > 1
    binding_check = max(limit_ratios, key=limit_ratios.__getitem__)
    binding_rule = rules.get((binding_check.output, binding_check.metric))
    contributions = _compute_sample_contributions(plan, binding_rule, binding_check, scores)
    ranked = scores.batch_indices[np.lexsort((-scores.errors.max(axis=1), -contributions))]
    first_indices = np.sort(np.unique(ranked, return_index=True)[1])
    trial_result = context.TrialResult(
        limit_ratio=limit_ratios[binding_check],
        error=float(scores.errors.mean(axis=0).max()),
        violations=tuple(check.text for check, limit_ratio in limit_ratios.items() if limit_ratio > 1),
        worst_batches=tuple(ranked[first_indices].tolist()),
    )
    return trial_result, is_conclusive


def _compute_search_ratio(plan: AccuracyPlan, rule: LimitRule, check: LimitCheck, scores: ScoreTable) -> float:
    """The bound that decides the verdict, unless no model could meet it on so few samples."""
    if check.vacuous or (check.passed and not check.undecided):
        return check.strain
    bound = compute_confidence_bound(plan, rule, scores, check.strain)
    if bound is None or not bound.is_continuous:
        return check.strain
    return max(bound.compute_bound_ratio(1), math.nextafter(1, 2))


def _find_flipped_samples(check: LimitCheck, scores: ScoreTable) -> Array | None:
    """Which samples count against a limit that counts samples. None for any other limit."""
    if check.metric in LABEL_RANKS and scores.predictions is not None:
        is_correct = scores.predictions[:, :, 1] < LABEL_RANKS[check.metric]
        lost: Array = is_correct[:, 0] & ~is_correct[:, 1]
        return lost
    if check.metric == "top1_agreement" or (
        check.metric == "agreement" and scores.get_column(check.output, "weight").max() == 1
    ):
        return scores.get_column(check.output, check.metric) < 1
    return None


def _compute_sample_contributions(
    plan: AccuracyPlan, rule: LimitRule | None, check: LimitCheck, scores: ScoreTable
) -> Array:
    """A number for each sample that is highest for those that count most against the check."""
    if rule and rule.margin_key:
        decreases, increases = scores.get_margin_errors(*rule.margin_key)
        return np.asarray(np.nan_to_num(decreases + increases))
    if (flips := _find_flipped_samples(check, scores)) is not None:
        return flips.astype(float)
    if (metric := plan.outputs[check.output].metrics.get(check.metric)) is None:
        return scores.get_column(check.output, "error")
    return scores.get_column(check.output, check.metric) * (-1 if metric.higher_is_better else 1)

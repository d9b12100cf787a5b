"""Aggregate per-sample scores, and check them against the accuracy limits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..data.dataset import DataBatch
from ..results import measurements
from ..results.measurements import Accuracy, LabelAccuracy, LimitCheck, MetricSummary, OutputAccuracy, WorstSample
from .evidence import ConfidenceBound, compare_maps, compute_confidence_bound
from .functions import Array
from .plan import AccuracyPlan, LimitRule
from .registry import MAP_DROP, Metric
from .score_store import ScoreTable
from .spec import LABEL_LIMITS

MAX_WORST_SAMPLES = 6

_AGGREGATION_LABELS = {"worst": "on the worst sample", "p99": "at the 99th percentile", "mean": "on average"}


def aggregate_scores(plan: AccuracyPlan, scores: ScoreTable, execution_info: measurements.ExecutionInfo) -> Accuracy:
    outputs = {name: _aggregate_output(plan, name, scores) for name in plan.outputs}
    labels = _compute_label_accuracy(plan, scores) if plan.classifier else None
    checks = [_check_rule(plan, rule, outputs[rule.output], labels, scores) for rule in plan.rules]
    failed_checks = [check for output in outputs.values() for check in _check_output_validity(output, plan, scores)]
    return Accuracy(execution_info, len(scores), tuple(outputs.values()), (*failed_checks, *checks), labels)


def find_worst_samples(scores: ScoreTable, read_batch: Callable[[int], DataBatch]) -> tuple[WorstSample, ...]:
    errors = scores.errors.max(axis=1)

    def create_sample(index: int) -> WorstSample:
        batch_index, row = int(scores.batch_indices[index]), int(scores.row_indices[index])
        batch, predictions = read_batch(batch_index), scores.predictions
        baseline, candidate = (None, None) if predictions is None else map(int, predictions[index, :, 0])
        image_path = str(batch.image_paths[row]) if batch.image_paths else None
        label = batch.labels[row] if batch.labels else None
        return WorstSample(
            batch.sample_names[row], batch_index, float(errors[index]), image_path, label, baseline, candidate
        )

    ranked = np.argsort(-errors, kind="stable")[:MAX_WORST_SAMPLES]
    return tuple(create_sample(index) for index in ranked.tolist() if errors[index] > 0)


def _aggregate_output(plan: AccuracyPlan, name: str, scores: ScoreTable) -> OutputAccuracy:
    summaries = {}
    for key, metric in plan.outputs[name].metrics.items():
        values = scores.get_column(name, key)
        if (measured := ~np.isnan(values)).any():
            summaries[key] = _summarize_metric(metric, values[measured], scores.get_column(name, "weight")[measured])
    counts = (int(scores.get_column(name, field_name).sum()) for field_name in ("new_non_finite", "changed_shape"))
    return OutputAccuracy(name, summaries, *counts)


def _summarize_metric(metric: Metric, values: Array, weights: Array) -> MetricSummary:
    ranked = np.sort(values)[:: -1 if metric.higher_is_better else 1]
    if metric.is_pooled and weights.any():
        mean = np.average(values, weights=weights)
    else:
        mean = ranked[-1] if ranked[-1] == metric.worst_value else values.mean()
    return MetricSummary(float(ranked[-1]), float(ranked[math.ceil(0.99 * len(ranked)) - 1]), float(mean))


def _compute_label_accuracy(plan: AccuracyPlan, scores: ScoreTable) -> LabelAccuracy:
    assert plan.classifier and scores.predictions is not None
    ranks = scores.predictions[:, :, 1]
    is_correct, top5_accuracy = ranks < 1, (ranks < 5).mean(axis=0)
    lost, gained = int((is_correct[:, 0] & ~is_correct[:, 1]).sum()), int((is_correct[:, 1] & ~is_correct[:, 0]).sum())
    # Agresti and Min's interval for paired proportions: Wald's, with half a sample added to each of the four cells.
    count = len(ranks) + 2
    center = (gained - lost) / count
    half_width = 1.96 * math.sqrt(lost + gained + 1 - (gained - lost) ** 2 / count) / count
    has_ranking = "relative_error" in plan.outputs[plan.classifier].metrics
    return LabelAccuracy(
        plan.classifier,
        top1=float(is_correct[:, 1].mean()),
        baseline_top1=float(is_correct[:, 0].mean()),
        lost=lost,
        gained=gained,
        change_low=max(center - half_width, -1.0),
        change_high=min(center + half_width, 1.0),
        top5=float(top5_accuracy[1]) if has_ranking else None,
        baseline_top5=float(top5_accuracy[0]) if has_ranking else None,
    )


def _check_rule(
    plan: AccuracyPlan, rule: LimitRule, output: OutputAccuracy, labels: LabelAccuracy | None, scores: ScoreTable
) -> LimitCheck:
    metric = rule.metric
    over, detail = "all" if metric.is_pooled else rule.aggregation, _describe_worst_slice(plan, rule, scores)
    if metric is MAP_DROP:
        comparison = compare_maps(plan, scores)
        value, detail = comparison.drop, f" (mAP {comparison.baseline:.4f} to {comparison.candidate:.4f})"
    elif metric.name in LABEL_LIMITS:
        assert labels is not None
        top5_drop = (labels.baseline_top5 or 0) - (labels.top5 or 0)
        value = labels.baseline_top1 - labels.top1 if metric.name == "top1_drop" else top5_drop
    else:
        value = getattr(output.metrics[metric.name], "mean" if metric.is_pooled else rule.aggregation)
    if metric.is_pooled:  # A fraction that is exactly at its limit must not fail by a rounding error.
        value = round(value, 12)
    passed = value >= rule.limit if metric.higher_is_better else value <= rule.limit
    limit_ratio = metric.compute_limit_ratio(value, rule.limit)
    limit_ratio = min(limit_ratio, 1.0) if passed else max(limit_ratio, math.nextafter(1, 2))
    subject = f"{metric.name} of {rule.output!r}{detail}"
    aggregation = "" if len(scores) == 1 else f" {_AGGREGATION_LABELS.get(over, 'over all samples')}"
    limit_text = f"{'at least' if metric.higher_is_better else 'at most'} {rule.limit:g}"
    text = f"{subject} is {_format_value(value, rule.limit)}{aggregation}; the limit is {limit_text}"
    check = LimitCheck(rule.output, metric.name, over, value, rule.limit, limit_ratio, passed, rule.is_explicit, text)
    if passed and not scores.get_column(rule.output, "has_values").any():
        text = f"{subject} is not verified: the baseline's output is empty, NaN or inf in every sample"
        return replace(check, text=f"{text}. Add samples for which it has values", undecided=True, vacuous=True)
    if bound := compute_confidence_bound(plan, rule, scores, limit_ratio):
        check = _apply_confidence_bound(check, bound, len(scores))
    if check.passed:
        return check
    origin, action = ("stated", "relax") if rule.is_explicit else ("the default", "set your own limit with")
    return replace(check, text=f"{text} ({origin}). Use higher precision, or {action} `{rule.recipe_key}`")


def _describe_worst_slice(plan: AccuracyPlan, rule: LimitRule, scores: ScoreTable) -> str:
    if rule.metric.name != "relative_error":
        return ""
    worst_sample = np.nan_to_num(scores.get_column(rule.output, "relative_error")).argmax()
    index = int(scores.get_column(rule.output, "worst_slice")[worst_sample])
    return f" ({plan.outputs[rule.output].statistics.scales.get_slices()[index]})" if index >= 0 else ""


def _apply_confidence_bound(check: LimitCheck, bound: ConfidenceBound, sample_count: int) -> LimitCheck:
    """Decide `check` by its upper confidence bound, where the measured value alone is not conclusive."""
    limit_ratio = bound.compute_bound_ratio(1)
    rate = None if bound.allowed_rate is None else limit_ratio * bound.allowed_rate
    if rate is not None and limit_ratio <= 1 and not check.passed and not bound.is_refuted:
        text = f"{check.text}. The changes are near ties: the 95% upper bound on their rate is {rate:.2g}"
        value = rate if check.metric in LABEL_LIMITS else 1 - rate
        return replace(check, value=value, strain=limit_ratio, passed=True, text=text)
    if not check.passed:
        return check
    if limit_ratio <= 1:
        return replace(check, strain=limit_ratio)
    growth = bound.estimate_growth()
    hint = "The value is too near the limit for more samples to help: relax the limit"
    if growth:
        required_count = math.ceil(growth * sample_count)
        hint = f"About {required_count:,} samples are needed: give {growth:,.1f} times the data, or relax the limit"
    count_text = f"{sample_count:,} sample{'s' * (sample_count != 1)}"
    bound_text = f"the 95% upper bound is {limit_ratio:.3g} times the allowed error"
    return replace(
        check, text=f"{check.text}, which {count_text} cannot confirm ({bound_text}). {hint}", undecided=True
    )


def _format_value(value: float, limit: float) -> str:
    """Format `value` with enough digits to distinguish it from `limit` and from 1."""
    for digits in range(3, 12):
        text = f"{value:.{digits}g}"
        if float(text) == value or float(text) not in (limit, 1):
            break
    return text


def _check_output_validity(output: OutputAccuracy, plan: AccuracyPlan, scores: ScoreTable) -> Iterator[LimitCheck]:
    name = output.name

    def create_check(metric: str, count: int, problem: str, hint: str) -> LimitCheck:
        text = f"{name!r} {problem} in {count} of {len(scores)} samples; none is allowed. {hint}"
        return LimitCheck(name, metric, "all", count, 0, math.inf, passed=False, stated=False, text=text)

    if count := output.new_non_finite:
        yield create_check("new_non_finite", count, "has a new NaN or inf", "Keep the node that overflows in fp32")
    if (count := output.changed_shapes) and not plan.outputs[name].allows_shape_change:
        hint = "If that is expected, limit it with `detections`, `spectral_distance` or `custom`"
        yield create_check("changed_shapes", count, f"changed shape ({scores.shape_changes[name]})", hint)

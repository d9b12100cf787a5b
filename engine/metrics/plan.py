"""Select the metrics and the limits of each output."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from ..support.errors import DataError, RecipeError
from .detections import (
    DetectionMatcher,
    create_unknown_name_error,
    find_detector,
    find_upstream_outputs,
    format_outputs,
)
from .functions import Array, is_float
from .margins import MarginHistogram
from .output_selection import OutputSelector, create_output_selector
from .output_slices import ScaleStatistics
from .probabilities import find_probability_extent
from .registry import (
    DETECTIONS,
    LABEL_DROP,
    MAP_DROP,
    METRICS,
    TEXT_METRICS,
    Metric,
    is_class_scores,
    load_custom_metric,
)
from .spec import LABEL_LIMITS, AccuracyLimits, AccuracySpec, Aggregation

DEFAULT_RELATIVE_ERROR = 0.01
DEFAULT_AGREEMENT = 0.99

BEST_CLASS = "best_class"
"""The kind of margin between the baseline's two best classes. The other kinds are the names of the label limits."""

_ATTENTION_MASK = "attention_mask"
_NON_CLASSIFIER_PATTERN = re.compile("embed|hidden|pool|feat|audio|wav", re.IGNORECASE)


@dataclass(frozen=True)
class LimitRule:
    """One limit on one output."""

    output: str
    metric: Metric
    limit: float
    aggregation: Aggregation
    recipe_key: str
    """The key that sets `limit`, such as `accuracy.relative_error`."""
    is_explicit: bool = True
    margin_key: tuple[str, str] | None = None
    """For a limit that counts decisions, the output with their scores and the kind of margin."""


@dataclass(frozen=True)
class BaselineStatistics:
    """Statistics of one output, which `BaselineValidator` accumulates over all the data."""

    scales: ScaleStatistics = field(default_factory=ScaleStatistics)
    margins: dict[str, MarginHistogram] = field(default_factory=dict)
    """By the kind of margin, for those that a rule needs."""


@dataclass
class OutputPlan:
    metrics: dict[str, Metric] = field(default_factory=dict)
    mask: str | None = None
    left_padding_mask: str | None = None
    """Without a stated `mask`, the input whose leading zeros are left out: a causal model attends to nothing there."""
    allows_shape_change: bool = False
    statistics: BaselineStatistics = field(default_factory=BaselineStatistics)
    details: tuple[str, ...] = ()
    """Keys of `OutputScore.values` that are stored, but are not metrics."""


@dataclass(frozen=True)
class AccuracyPlan:
    outputs: Mapping[str, OutputPlan]
    rules: tuple[LimitRule, ...]
    classifier: str | None = None
    """The output that is compared with the labels."""
    detector: DetectionMatcher | None = None
    score_samples: Callable[..., list[Any]] | None = field(default=None, kw_only=True)
    """Replaces `score_batch`, for a task whose outputs are not the model's tensors."""
    select_outputs: OutputSelector = lambda outputs, feed: outputs
    notes: tuple[str, ...] = ()
    """For the report: the outputs that have no limit."""


def create_plan(
    spec: AccuracySpec,
    sample: Mapping[str, Array],
    feed: Mapping[str, Any],
    has_labels: bool,
    model: ir.Model | None = None,
) -> AccuracyPlan:
    """`sample` holds the baseline's outputs for one sample, and `model` shows which are probabilities."""
    extents = {value.name: find_probability_extent(value) for value in model.graph.outputs} if model else {}
    for name in spec.outputs:
        if name not in sample:
            raise create_unknown_name_error("outputs", "output", name, sample)
    for name in sorted(spec.get_explicit_limit_names() & TEXT_METRICS.keys()):
        message = f"accuracy.{name} is a limit on generated text, and needs `task: generation` or `encoder_decoder`."
        raise RecipeError(message, "inapplicable_limit")
    classifier = _find_classifier(spec, sample, has_labels)
    detector = find_detector(spec.detections, sample) if spec.detections else None
    detection_outputs = detector.output_names if detector else []
    rules, over = list(_create_detection_rules(detector, spec.over)) if detector else [], spec.over or "worst"
    # A raw head's own activations, such as DETR's `last_hidden_state`, are verified through its detections.
    unlimited = find_upstream_outputs(model, detection_outputs) if model and detector and detector.head else []
    has_joint_metric = spec.custom is not None and spec.custom.outputs == "all"
    outputs: dict[str, OutputPlan] = {}
    unused = spec.get_explicit_limits().keys() - {"detections"}
    for name, array in sample.items():
        output_limits = spec.outputs.get(name, AccuracyLimits())
        global_limits = {} if name in detection_outputs else _get_global_limits(spec, array, name == classifier)
        if has_joint_metric:  # It is one rule, which is reported with the first output.
            global_limits = {key: limit for key, limit in global_limits.items() if key != "custom"}
            global_limits |= {} if outputs else {"custom": spec.custom}
        unused -= global_limits.keys()
        aggregation, own_limits = output_limits.over or over, output_limits.get_explicit_limits()
        output_rules = [
            _create_rule(name, key, limit, aggregation, f"accuracy.outputs.{name}" if key in own_limits else "accuracy")
            for key, limit in (global_limits | own_limits).items()
        ]
        if not (output_rules or has_joint_metric or name in (*detection_outputs, *unlimited)):
            key = "relative_error" if is_float(array) else "agreement"
            limit = DEFAULT_RELATIVE_ERROR if is_float(array) else DEFAULT_AGREEMENT
            output_rules = [LimitRule(name, METRICS[key], limit, aggregation, f"accuracy.{key}", is_explicit=False)]
        _validate_string_output(output_rules, array)
        reported = [] if name in detection_outputs else _get_default_metrics(name, array, name == classifier)
        if detector and name in detection_outputs:
            reported += [METRICS["relative_error"]] * bool(detector.head)  # A search needs a continuous error.
            reported += [_get_detection_metric(detector, spec.over)] * (name == detection_outputs[0])
        measured = [*reported, *(rule.metric for rule in output_rules if rule.metric.name not in LABEL_LIMITS)]
        outputs[name] = OutputPlan(
            {metric.name: metric for metric in measured},
            _resolve_mask(output_limits, spec, feed),
            left_padding_mask=_ATTENTION_MASK if _ATTENTION_MASK in feed and array.ndim > 2 else None,
            allows_shape_change=all(rule.metric.allows_shape_change for rule in output_rules),
            statistics=BaselineStatistics(ScaleStatistics(extents.get(name, "none"))),
        )
        rules += [replace(rule, margin_key=_find_margin_key(rule, sample)) for rule in output_rules]
    for name, kind in (rule.margin_key for rule in rules if rule.margin_key):
        outputs[name].statistics.margins[kind] = MarginHistogram()
    if unused:
        key = min(unused)
        raise RecipeError(
            f"accuracy.{key} applies to none of the model's outputs ({format_outputs(sample)}). "
            f"To apply it to one output anyway, write `outputs: {{NAME: {{{key}: ...}}}}`.",
            "inapplicable_limit",
        )
    notes = [f"The output {name!r} is ignored, so nothing verifies it." for name in spec.ignore]
    notes += [
        f"The output {name!r} is an activation on the way to the detections, so it has no limit of its own."
        for name in unlimited
        if name in outputs and all(rule.output != name for rule in rules)
    ]
    return AccuracyPlan(outputs, tuple(rules), classifier, detector, create_output_selector(spec), tuple(notes))


def _get_detection_metric(detector: DetectionMatcher, over: Aggregation | None) -> Metric:
    is_pooled = detector.spec.over == "all" or bool(detector.head and not (detector.spec.over or over))
    return replace(DETECTIONS, is_pooled=is_pooled)


def _create_detection_rules(detector: DetectionMatcher, over: Aggregation | None) -> Iterator[LimitRule]:
    spec, output = detector.spec, detector.output_names[0]
    if spec.min is not None:
        aggregation = (over or "worst") if spec.over is None or spec.over == "all" else spec.over
        yield LimitRule(output, _get_detection_metric(detector, over), spec.min, aggregation, "accuracy.detections")
    if spec.map_drop is not None:
        yield LimitRule(output, MAP_DROP, spec.map_drop, "mean", "accuracy.detections.map_drop")


def _find_margin_key(rule: LimitRule, sample: Mapping[str, Array]) -> tuple[str, str] | None:
    """An output that is a class index has no margins, but those of the scores that it is the ArgMax of stand in."""
    array, key = sample[rule.output], rule.metric.name
    if not rule.metric.is_pooled or (is_float(array) and key == "agreement"):
        return None
    if is_float(array):
        return rule.output, key if key in LABEL_LIMITS else BEST_CLASS
    if key in LABEL_LIMITS or array.size != 1:
        return None
    sources = (name for name, scores in sample.items() if is_class_scores(scores) and scores.argmax() == array.item())
    return next(((name, BEST_CLASS) for name in sources), None)


def _get_global_limits(spec: AccuracySpec, array: Array, is_classifier: bool) -> dict[str, Any]:
    def is_applicable(key: str) -> bool:
        if key in METRICS:
            return METRICS[key].is_applicable(array)
        return is_classifier if key in LABEL_LIMITS else key == "custom"

    return {key: limit for key, limit in spec.get_explicit_limits().items() if is_applicable(key)}


def _create_rule(output: str, key: str, limit: Any, aggregation: Aggregation, section: str) -> LimitRule:
    if key == "custom":
        metric, limit = load_custom_metric(limit)
    else:
        metric = replace(LABEL_DROP, name=key) if key in LABEL_LIMITS else METRICS[key]
    return LimitRule(output, metric, limit, aggregation, f"{section}.{key}")


def _validate_string_output(rules: list[LimitRule], array: Array) -> None:
    for rule in rules:
        if array.dtype.kind in "OUS" and rule.metric.name in METRICS and rule.metric.name != "agreement":
            message = f"{rule.recipe_key} needs numbers, and {rule.output!r} contains strings. Use `agreement`."
            raise RecipeError(message, "string_output")


def _get_default_metrics(name: str, array: Array, is_classifier: bool) -> list[Metric]:
    if not is_float(array):
        return [METRICS["agreement"]]
    keys = ["relative_error", "max_abs_error", "cosine"]
    if is_classifier or (is_class_scores(array) and array.ndim > 1 and not _NON_CLASSIFIER_PATTERN.search(name)):
        keys.append("top1_agreement")
    return [METRICS[key] for key in keys]


def _resolve_mask(output_limits: AccuracyLimits, spec: AccuracySpec, feed: Mapping[str, Any]) -> str | None:
    name = output_limits.mask or spec.mask
    if name is not None and name not in feed:
        raise create_unknown_name_error("mask", "input", name, feed)
    return name


def _find_classifier(spec: AccuracySpec, sample: Mapping[str, Array], has_labels: bool) -> str | None:
    label_limits = sorted(spec.get_explicit_limit_names() & set(LABEL_LIMITS))
    if not has_labels:
        if label_limits:
            raise DataError(
                f"accuracy.{label_limits[0]} needs labels, and the data has none. "
                f"Give labelled data, or remove it, as `--set accuracy.{label_limits[0]}=` does.",
                "missing_labels",
            )
        return None
    limited_outputs = [
        name for name, limits in spec.outputs.items() if limits.get_explicit_limits().keys() & set(LABEL_LIMITS)
    ]
    if len(limited_outputs) > 1:
        message = f"accuracy.outputs: {' and '.join(limited_outputs)} have label limits. Keep them on one output."
        raise RecipeError(message, "several_classifiers")
    scores = [name for name, array in sample.items() if is_class_scores(array)]
    scores.sort(key=lambda name: bool(_NON_CLASSIFIER_PATTERN.search(name)))
    classes = [name for name, array in sample.items() if array.size == 1 and array.dtype.kind in "iu"]
    shapes = {sample[name].shape for name in scores}
    if rankings := [name for name, array in sample.items() if array.dtype.kind in "iu" and array.shape in shapes]:
        scores, classes = [], rankings  # The scores and indices of a TopK.
    classifier = next((name for name in scores + classes if name in limited_outputs or not limited_outputs), None)
    if label_limits and (classifier is None or (classifier in classes and "top5_drop" in label_limits)):
        message = f"accuracy.{label_limits[-1]} needs an output with one score for each class, and the model has none."
        raise RecipeError(f"{message} Remove that limit.", "no_classifier")
    return classifier

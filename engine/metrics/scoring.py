"""Measure one batch of a candidate's outputs against the baseline's, sample by sample."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..data.dataset import DataBatch
from .detection_map import ImageDetections
from .detections import DetectionMatcher
from .functions import Array, is_float, squeeze_class_scores
from .margins import ClassDecisions, MarginError, find_decisions
from .plan import BEST_CLASS, AccuracyPlan, OutputPlan
from .spec import LABEL_RANKS

Tensors = Mapping[str, Any]


@dataclass
class OutputScore:
    values: dict[str, float] = field(default_factory=dict)
    weight: float = 1
    """The number of elements or detections, for pooled metrics."""
    decision_count: int = 1
    """The number of positions that have class scores, or of elements if the output is not a float."""
    has_values: bool = True
    """The baseline has a finite element, or for a detector a detection, to compare with."""
    worst_slice: int = -1
    """The index of the output slice that gave `relative_error`, or -1 for the whole output."""
    margin_errors: dict[str, MarginError] = field(default_factory=dict)
    new_non_finite: bool = False
    changed_shape: str | None = None
    """A description of the two shapes."""

    @property
    def error(self) -> float:
        """One number to rank samples by."""
        if self.new_non_finite:
            return math.inf
        for key in ("spectral_distance", "relative_error"):
            if key in self.values:
                return self.values[key]
        return 1 - self.values.get("detections", self.values.get("agreement", 1.0))


class ClassPrediction(NamedTuple):
    top_class: int
    label_rank: float
    """The number of classes that are ranked above the label."""


@dataclass(frozen=True)
class SampleScore:
    outputs: Mapping[str, OutputScore]
    predictions: tuple[ClassPrediction, ClassPrediction] | None = None
    """The baseline's and the candidate's."""
    detections: ImageDetections | None = None


def convert_to_array(value: Any) -> Array:
    """Any output as one array. A sequence's tensors and a map's values are stacked or concatenated."""
    if value is None:
        return np.empty(0, np.float32)
    if isinstance(value, Mapping):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, list):
        parts = [convert_to_array(part) for part in value] or [convert_to_array(None)]
        has_same_shape = len({part.shape for part in parts}) == 1
        return np.stack(parts) if has_same_shape else np.concatenate([part.ravel() for part in parts])
    array = np.asarray(value)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def find_sample_axis(array: Array, batch: DataBatch) -> int | None:
    """The axis along which an array holds the batch's samples, if it has one."""
    if batch.row_count in (None, 1):
        return None
    axes = (axis for axis in (batch.batch_axis, 0) if array.ndim > axis and array.shape[axis] == batch.row_count)
    return next(axes, None)


def slice_sample(array: Array, batch: DataBatch, index: int) -> Array:
    """The array as a batch of that sample alone would give it."""
    axis = find_sample_axis(array, batch)
    return array if axis is None else array[(slice(None),) * axis + (slice(index, index + 1),)]


def score_batch(plan: AccuracyPlan, batch: DataBatch, reference: Tensors, actual: Tensors) -> list[SampleScore]:
    if plan.score_samples:
        return plan.score_samples(batch, reference, actual)
    reference, actual = plan.select_outputs(reference, batch.feed), plan.select_outputs(actual, batch.feed)
    expected = {name: convert_to_array(reference[name]) for name in plan.outputs}
    arrays = {name: convert_to_array(actual[name]) for name in plan.outputs}
    with np.errstate(all="ignore"):
        scores = {
            name: _score_output(output, batch, expected[name], arrays[name]) for name, output in plan.outputs.items()
        }
        _add_joint_values(plan, batch, expected, arrays, scores)
        located = _add_match_rates(plan.detector, batch, expected, arrays, scores) if plan.detector else {}
    pairs: Iterable[tuple[ClassPrediction, ClassPrediction] | None] = [None] * len(batch.sample_names)
    if name := plan.classifier:
        pairs = zip(compute_predictions(expected[name], batch), compute_predictions(arrays[name], batch), strict=True)
    return [
        SampleScore({key: scores[key][index] for key in scores}, pair, located.get(index))
        for index, pair in enumerate(pairs)
    ]


def _add_joint_values(
    plan: AccuracyPlan, batch: DataBatch, expected: Tensors, actual: Tensors, scores: dict[str, list[OutputScore]]
) -> None:
    """Add the value of each metric that takes all outputs of a sample."""
    for rule in plan.rules:
        for row, score in enumerate(scores[rule.output]) if rule.metric.compute_joint_value else ():
            assert rule.metric.compute_joint_value is not None
            samples = (
                {name: slice_sample(array, batch, row) for name, array in side.items()} for side in (expected, actual)
            )
            value = rule.metric.compute_joint_value(*samples)
            values = {rule.metric.name: rule.metric.worst_value if math.isnan(value) else value}
            scores[rule.output][row] = replace(score, values=score.values | values)


def _add_match_rates(
    detector: DetectionMatcher,
    batch: DataBatch,
    expected: Tensors,
    actual: Tensors,
    scores: dict[str, list[OutputScore]],
) -> dict[int, ImageDetections | None]:
    """Add each sample's match rate to the detector's first output, and return its input of mAP."""
    samples, comparisons = scores[detector.output_names[0]], detector.compare_images(expected, actual, batch)
    for row, (rate, count, has_values, _) in enumerate(comparisons):
        values = samples[row].values | {"detections": rate}
        samples[row] = replace(samples[row], values=values, weight=count, has_values=has_values)
    return {row: comparison.located for row, comparison in enumerate(comparisons)}


def compute_predictions(output: Array, batch: DataBatch) -> list[ClassPrediction]:
    """Return the prediction for each labelled sample."""
    labels = batch.labels or ()
    return [_compute_prediction(slice_sample(output, batch, row), label) for row, label in enumerate(labels)]


def split_samples(plan: OutputPlan, batch: DataBatch, output: Array) -> list[tuple[Array, Array | None, int | None]]:
    """Each sample's array, mask and label. An output that has no batch axis is one item for the whole batch."""
    mask = _get_mask(plan, batch)
    labels = batch.labels or [None] * len(batch.sample_names)
    if find_sample_axis(output, batch) is None:
        return [(output, mask, labels[0])]
    return [
        (slice_sample(output, batch, index), None if mask is None else slice_sample(mask, batch, index), label)
        for index, label in enumerate(labels)
    ]


def _get_mask(plan: OutputPlan, batch: DataBatch) -> Array | None:
    if plan.mask:
        return np.asarray(batch.feed[plan.mask])
    mask = np.asarray(batch.feed[plan.left_padding_mask]) if plan.left_padding_mask else None
    if mask is None or mask.ndim != 2 or mask[:, :1].all():
        return None
    return np.logical_or.accumulate(mask != 0, axis=1)


def apply_mask(array: Array, mask: Array | None) -> Array:
    """The positions of `array` at which `mask` is not zero, or all of it if their shapes are unrelated."""
    if mask is None:
        return array
    if array.ndim == 4 and array.shape[:3:2] == mask.shape != array.shape[:2]:  # A KV cache has its heads first.
        array = array.swapaxes(1, 2)
    return array[mask != 0] if array.shape[: mask.ndim] == mask.shape else array


def iter_decisions(plan: OutputPlan, reference: Array, label: int | None) -> Iterator[tuple[str, ClassDecisions]]:
    """The baseline's decisions in one sample, for each kind of margin that a rule needs."""
    is_probability = plan.statistics.scales.probability_extent == "all"
    for kind in plan.statistics.margins if reference.size else ():
        if kind == BEST_CLASS:
            yield kind, find_decisions(reference, is_probability)
        elif label is not None:
            yield kind, find_decisions(reference, is_probability, label, LABEL_RANKS[kind])


def _score_output(plan: OutputPlan, batch: DataBatch, reference: Array, actual: Array) -> list[OutputScore]:
    axis = find_sample_axis(reference, batch)
    if axis is None or axis != find_sample_axis(actual, batch):
        label = batch.labels[0] if batch.labels else None
        return [_score_sample(plan, reference, actual, _get_mask(plan, batch), label)] * len(batch.sample_names)
    return [
        _score_sample(plan, sample, slice_sample(actual, batch, index), mask, label)
        for index, (sample, mask, label) in enumerate(split_samples(plan, batch, reference))
    ]


def _score_sample(
    plan: OutputPlan, reference: Array, actual: Array, mask: Array | None, label: int | None
) -> OutputScore:
    score = OutputScore()
    if is_float(reference):
        reference, actual = reference.astype(np.float64), actual.astype(np.float64)
        score.new_non_finite = _has_new_non_finite(reference, actual)
    if reference.shape != actual.shape:
        score.changed_shape = f"{list(reference.shape)} became {list(actual.shape)}"
    else:
        reference, actual = apply_mask(reference, mask), apply_mask(actual, mask)
        decisions = iter_decisions(plan, reference, label)
        score.margin_errors = {kind: decision.measure_error(reference, actual) for kind, decision in decisions}
    score.weight = score.decision_count = reference.size
    score.has_values = reference.size > 0
    if is_float(reference) and reference.size:
        score.decision_count //= np.atleast_1d(squeeze_class_scores(reference)).shape[-1]
        score.has_values = math.isfinite(reference.flat[0]) or bool(np.isfinite(reference).any())
    for name, metric in plan.metrics.items():
        if metric.compute_value is None:
            continue
        if metric.allows_shape_change or not score.changed_shape:
            if name == "relative_error":
                value, score.worst_slice = plan.statistics.scales.measure_error(reference, actual)
            else:
                value = metric.compute_value(reference, actual)
            score.values[name] = metric.worst_value if math.isnan(value) else value
        elif not plan.allows_shape_change:
            score.values[name] = 0.0 if metric.is_pooled else metric.worst_value
    return score


def _has_new_non_finite(reference: Array, actual: Array) -> bool:
    if math.isfinite(actual.sum()):
        return False
    if reference.shape != actual.shape:
        return bool(np.isfinite(reference).all())
    return bool((~np.isfinite(actual) & (actual != reference) & ~np.isnan(reference)).any())


def _compute_prediction(output: Array, label: int) -> ClassPrediction:
    scores = output.ravel()
    if not is_float(scores) and scores.size:  # The best classes, in order.
        return ClassPrediction(int(scores[0]), scores.tolist().index(label) if label in scores else math.inf)
    if not 0 <= label < scores.size or np.isnan(scores).any():
        return ClassPrediction(int(scores.argmax()) if scores.size else -1, math.inf)
    # Ties go to the lower class, as in ArgMax.
    label_rank = (scores > scores[label]).sum() + (scores[:label] == scores[label]).sum()
    return ClassPrediction(int(scores.argmax()), int(label_rank))

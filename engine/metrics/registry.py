"""The table of metrics. A new one is an entry here and a limit of the same name in `AccuracyLimits`."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ..support.errors import RecipeError
from ..support.plugin_loader import describe_failure, load_symbol, split_symbol_reference
from . import functions
from .functions import Array, is_float
from .spec import CustomMetric


def _compute_ratio(error: float, allowed: float) -> float:
    if error <= 0:
        return 0.0
    return error / allowed if allowed > 0 else math.inf


def _compute_complement_ratio(value: float, limit: float) -> float:
    return _compute_ratio(1 - value, 1 - limit)


def _compute_quadratic_ratio(value: float, limit: float) -> float:
    """For a metric that grows with the square of the error, as the KL divergence and 1 - cosine do."""
    return math.sqrt(_compute_ratio(value, limit))


def _compute_cosine_ratio(value: float, limit: float) -> float:
    return _compute_quadratic_ratio(1 - value, 1 - limit)


def _compute_decibel_ratio(value: float, limit: float) -> float:
    return 10 ** min((limit - value) / 20, 300)


@dataclass(frozen=True)
class Metric:
    name: str
    compute_value: Callable[[Array, Array], float] | None
    """None if it is computed from labels, or from several outputs together."""
    is_applicable: Callable[[Array], bool]
    """Whether a limit for all outputs applies to an output with this dtype and shape."""
    compute_limit_ratio: Callable[[float, float], float] = _compute_ratio
    """(value, limit) to a number that is 1 at the limit and grows about in step with the rounding error."""
    higher_is_better: bool = False
    is_pooled: bool = False
    """The metric is a fraction over all the data, so it has no worst sample."""
    allows_shape_change: bool = False
    compute_joint_value: Callable[[Mapping[str, Array], Mapping[str, Array]], float] | None = None
    """In place of `compute_value`, for a metric that takes all outputs of one sample."""

    @property
    def worst_value(self) -> float:
        return -math.inf if self.higher_is_better else math.inf


def _get_squeezed_shape(array: Array) -> list[int]:
    return [length for length in array.shape if length > 1]


def _is_image(array: Array) -> bool:
    return len(_get_squeezed_shape(array)) >= 2 and array.ndim >= 3 and (is_float(array) or array.dtype.name == "uint8")


def _is_audio(array: Array) -> bool:
    lengths = _get_squeezed_shape(array)
    is_mono_or_stereo = bool(lengths) and array.size <= 2 * max(lengths)
    return is_mono_or_stereo and max(lengths) >= 256 and (is_float(array) or array.dtype.name == "int16")


def _is_logits(array: Array) -> bool:
    return is_float(array) and 1 <= functions.squeeze_class_scores(array).ndim <= 3 and array.size > 0


def is_class_scores(array: Array) -> bool:
    return is_float(array) and len(_get_squeezed_shape(array)) == 1 and functions.squeeze_class_scores(array).ndim <= 2


def _is_logit_rows(array: Array) -> bool:
    return _is_logits(array) and functions.squeeze_class_scores(array).ndim <= 2


def _is_mask(array: Array) -> bool:
    return len(_get_squeezed_shape(array)) >= 2


_create_similarity = partial(Metric, compute_limit_ratio=_compute_complement_ratio, higher_is_better=True)

METRICS = {
    metric.name: metric
    for metric in (
        Metric("relative_error", functions.compute_relative_error, is_float),
        Metric("max_abs_error", functions.compute_max_abs_error, is_float),
        Metric("cosine", functions.compute_cosine, is_float, _compute_cosine_ratio, higher_is_better=True),
        Metric("kl_divergence", functions.compute_kl_divergence, _is_logits, _compute_quadratic_ratio),
        Metric("psnr", functions.compute_psnr, _is_image, _compute_decibel_ratio, higher_is_better=True),
        Metric("spectral_distance", functions.compute_spectral_distance, _is_audio, allows_shape_change=True),
        _create_similarity("mask_iou", functions.compute_mask_iou, _is_mask),
        _create_similarity("agreement", functions.compute_agreement, lambda array: not is_float(array), is_pooled=True),
        _create_similarity("top1_agreement", functions.compute_top1_agreement, _is_logit_rows, is_pooled=True),
        _create_similarity("token_agreement", functions.compute_top1_agreement, _is_logits, is_pooled=True),
    )
}

TEXT_METRICS = {
    metric.name: metric
    for metric in (
        _create_similarity("exact_match", None, is_float),
        Metric("word_error_rate", None, is_float, is_pooled=True),
        Metric("word_error_rate_increase", None, is_float, is_pooled=True),
    )
}
"""These compare free generations. They have a confidence bound only if no limit on tokens accompanies them."""

LABEL_DROP = Metric("label_drop", None, is_class_scores, is_pooled=True)
DETECTIONS = _create_similarity("detections", None, is_float, allows_shape_change=True)
MAP_DROP = Metric("map_drop", None, is_float, is_pooled=True, allows_shape_change=True)


def load_custom_metric(spec: CustomMetric) -> tuple[Metric, float]:
    """Return the user's function as a metric, and its limit. The function also receives changed shapes."""
    reference = str(spec.function)
    function = load_symbol(reference)
    file, name = split_symbol_reference(reference)

    def compute_value(baseline: Array | Mapping[str, Array], candidate: Array | Mapping[str, Array]) -> float:
        try:
            return float(function(copy.deepcopy(baseline), copy.deepcopy(candidate)))
        except (Exception, SystemExit) as error:
            message = f"The metric {name} must return one number. {describe_failure(error, file)}"
            raise RecipeError(message, "custom_metric_failed") from error

    higher_is_better = spec.min is not None
    limit = spec.min if spec.min is not None else spec.max
    assert limit is not None

    def compute_limit_ratio(value: float, limit: float) -> float:
        excess = limit - value if higher_is_better else value - limit
        if higher_is_better and 0 < limit < 1 and value <= 1:
            return _compute_complement_ratio(value, limit)
        return max(1 + excess / abs(limit), 0.0) if limit else _compute_ratio(excess, 0)

    metric = Metric(f"custom:{name}", compute_value, lambda _: True, compute_limit_ratio, higher_is_better)
    if spec.outputs == "all":
        metric = replace(metric, compute_value=None, compute_joint_value=compute_value)
    return replace(metric, allows_shape_change=True), limit

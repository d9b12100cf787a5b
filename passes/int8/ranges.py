"""Derive the scale and zero point of a static activation from its observed range."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.lazy_tensors import Array
from ..graph.traversal import get_required_input
from ..precision.constants import compute_tensor_bounds
from .calibration import ObservedRange
from .gates import get_gate_cutoffs, is_self_gate
from .regions import get_fused_output, get_relu_upper_bound

MIN_CHANNEL_FRACTION = 1e-2
"""The lower bound of a channel's range, as a fraction of the largest channel's."""

_GAP_MARGIN = 0.5
"""The margin on a channel's maximum, as a fraction of the difference between the even and odd samples' maxima."""
_MAX_UNCERTAINTY = 0.6
"""At this relative difference between even and odd samples, every channel gets the largest channel's range."""
_UNCERTAINTY_MARGIN = 0.4
"""The relative margin on the largest channel, as a fraction of that relative difference."""
_WIDE_HEADROOM = 2.0
"""A 16-bit range is this much wider than its bounds: one bit costs less than clipping an unseen outlier."""
_FIXED_WIDE_RANGES = {"HardSigmoid": (0, 1), "Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
"""The 16-bit kernels of NPUs have these output ranges, whatever the model states."""
_MIN_RANGE_WIDTH = 256 * float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class ChannelBounds:
    """The largest expected negative and positive magnitude of each channel."""

    negative_max: Array
    positive_max: Array

    @property
    def abs_max(self) -> Array:
        abs_max: Array = np.maximum(self.negative_max, self.positive_max)
        return abs_max

    @property
    def range_width(self) -> float:
        """The width of the per-tensor range that covers every channel."""
        return float(self.negative_max.max()) + float(self.positive_max.max())

    def divide_by_scales(self, scales: Array) -> ChannelBounds:
        return ChannelBounds(self.negative_max / scales, self.positive_max / scales)


@dataclass(frozen=True)
class QuantizationParameters:
    scale: Array
    zero_point: Array

    def quantize_array(self, array: Array) -> Array:
        integer_range = np.iinfo(self.zero_point.dtype)
        levels = np.clip(np.rint(array / self.scale) + self.zero_point, integer_range.min, integer_range.max)
        return np.asarray(levels, self.zero_point.dtype)


type ParametersByType = Mapping[ir.DataType, Mapping[ir.Value, QuantizationParameters]]


def get_observed_bounds(observed_range: ObservedRange) -> ChannelBounds:
    return ChannelBounds(observed_range.negative_max.max(0), observed_range.positive_max.max(0))


def estimate_bounds(observed_range: ObservedRange) -> ChannelBounds:
    """Return the observed maxima plus a margin that grows with the difference between even and odd samples.

    Low-level features have similar maxima in every sample. A class-specific channel may have been inactive during
    calibration and needs the range of the other channels, because clipping costs more than rounding.
    """

    def add_margin(split_maxima: Array) -> Array:
        maxima: Array = split_maxima.max(0)
        gaps = np.abs(split_maxima[0] - split_maxima[1])
        upper_bound = float(maxima.max())
        if upper_bound == 0:
            return maxima
        uncertainty = float(np.linalg.norm(gaps / upper_bound) / np.linalg.norm(maxima / upper_bound))
        fractions = np.clip((maxima + _GAP_MARGIN * gaps) / upper_bound, MIN_CHANNEL_FRACTION, 1)
        exponent = max(1 - (uncertainty / _MAX_UNCERTAINTY) ** 2, 0)
        widened: Array = fractions**exponent * (upper_bound * (1 + _UNCERTAINTY_MARGIN * uncertainty))
        return widened

    return ChannelBounds(add_margin(observed_range.negative_max), add_margin(observed_range.positive_max))


def get_gate_bounds(gate: ir.Node) -> dict[ir.Value, ChannelBounds]:
    """Return the bounds of the result of `gate`, and those of an input that has no other consumer."""
    input_bounds = ChannelBounds(*np.array(get_gate_cutoffs(gate)))
    return {get_required_input(gate, 0): input_bounds, gate.outputs[0]: ChannelBounds(np.zeros(1), np.ones(1))}


def trim_dead_zones(bounds: Mapping[ir.Value, ChannelBounds]) -> dict[ir.Value, ChannelBounds]:
    """Exclude from `bounds` the negative values that the consumers map to 0."""
    narrowed = dict(bounds)
    for value, original in bounds.items():
        uses = value.uses()
        gate = next(filter(is_self_gate, value.consumers()), None)
        if len(uses) != (2 if gate and gate.op_type != "HardSwish" else 1) or value.is_graph_output():
            continue
        consumer, index = next(iter(uses))
        if gate is not None:
            negative_max = np.minimum(original.negative_max, get_gate_cutoffs(gate)[0])
            narrowed[value] = ChannelBounds(negative_max, original.positive_max)
        elif traversal.is_op(consumer, "Add") and get_fused_output(consumer) is not consumer.outputs[0]:
            # relu(a + b) is 0 wherever a < -max(b).
            other = bounds.get(get_required_input(consumer, 1 - index))
            if other is not None and other.positive_max.shape == original.negative_max.shape:
                narrowed[value] = ChannelBounds(
                    np.minimum(original.negative_max, other.positive_max), original.positive_max
                )
    return narrowed


def compute_quantization_parameters(
    value: ir.Value, bounds: ChannelBounds, activation_dtype: ir.DataType, *, symmetric: bool
) -> QuantizationParameters:
    producer, dtype = value.producer(), activation_dtype.numpy()
    integer_range = np.iinfo(dtype)
    if activation_dtype.bitwidth == 16:
        if producer is not None and traversal.is_op(producer, *_FIXED_WIDE_RANGES):
            low, high = _FIXED_WIDE_RANGES[producer.op_type]
            zero_point = 0 if integer_range.min or not low else 1 << 15
            return _create_parameters(high / (integer_range.max + 1 - zero_point), zero_point, activation_dtype)
        bounds = bounds.divide_by_scales(np.array(1 / _WIDE_HEADROOM))
    # ONNX Runtime folds a Clip into QuantizeLinear only if the top level is within its limit.
    upper_bound = min(float(bounds.positive_max.max()), (get_relu_upper_bound(producer) or np.inf) * (1 - 1e-6))
    min_level = -integer_range.max if symmetric and integer_range.min else integer_range.min
    negative_max = float(bounds.negative_max.max())
    if symmetric:
        negative_max = upper_bound = max(negative_max, upper_bound)
    width = negative_max + upper_bound
    scale = width / (integer_range.max - min_level) if width > _MIN_RANGE_WIDTH else 1.0  # Any scale represents 0.
    zero_point = round((min_level + integer_range.max) / 2 if symmetric else min_level + negative_max / scale)
    return _create_parameters(scale, zero_point, activation_dtype)


def compute_constant_parameters(tensor: ir.TensorProtocol, dtype: ir.DataType) -> QuantizationParameters:
    """Return the per-tensor parameters of a constant operand. They represent a constant with one value exactly."""
    bounds, integer_range = compute_tensor_bounds(tensor), np.iinfo(dtype.numpy())
    middle = 0 if integer_range.min else (integer_range.max + 1) // 2
    if bounds.abs_max <= _MIN_RANGE_WIDTH:
        return _create_parameters(1.0, middle, dtype)
    if bounds.minimum == bounds.maximum:
        return _create_parameters(bounds.abs_max / 2 ** (dtype.bitwidth - 2), middle, dtype)
    if dtype.bitwidth == 16:
        return _create_parameters(bounds.abs_max / (integer_range.max - middle), middle, dtype)
    low, high = min(bounds.minimum, 0), max(bounds.maximum, 0)
    scale = (high - low) / (integer_range.max - integer_range.min)
    return _create_parameters(scale, round(integer_range.min - low / scale), dtype)


def _create_parameters(scale: float, zero_point: int, dtype: ir.DataType) -> QuantizationParameters:
    return QuantizationParameters(np.asarray(scale, np.float32), np.asarray(zero_point, dtype.numpy()))

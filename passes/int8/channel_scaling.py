"""Choose per-channel factors for SmoothQuant and cross-layer equalization.

An activation has one scale for all channels, so low-magnitude channels get few levels. Dividing channel c by s[c] and
multiplying its weights by s[c] is exact in fp32, and moves the imbalance into the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.lazy_tensors import Array
from .calibration import InputMoments
from .layers import QuantizableLayer
from .ranges import MIN_CHANNEL_FRACTION, ChannelBounds

_SCALING_EXPONENTS = (0.25, 0.5, 0.75, 1.0)
_GPTQ_ERROR_FACTOR = 0.25
"""The approximate ratio of GPTQ's squared error to that of rounding to nearest."""


@dataclass(frozen=True)
class ChannelScaling:
    scales: Array
    """The divisor of each channel."""
    error_reduction: float
    """The estimated ratio of the consumers' squared error without and with `scales`."""


def find_channel_scales(
    bounds: Sequence[ChannelBounds], consumers: Sequence[tuple[QuantizableLayer, InputMoments]]
) -> ChannelScaling:
    """Return the scales with the lowest estimated error in `consumers`. All of `bounds` have the same channels."""
    channel_abs_max = np.stack([each.abs_max for each in bounds])
    tensor_abs_max = np.maximum(channel_abs_max.max(1, keepdims=True), np.finfo(np.float32).tiny)
    # Normalize each activation by its own maximum, or all by the largest one.
    profiles = [
        (channel_abs_max / divisor).max(0).clip(MIN_CHANNEL_FRACTION)
        for divisor in (tensor_abs_max, tensor_abs_max.max())[: len(bounds)]
    ]
    powers = [profile**exponent for profile in profiles for exponent in _SCALING_EXPONENTS]
    candidates = np.stack([np.ones_like(channel_abs_max[0]), *powers])
    squared_widths = [sum(each.divide_by_scales(scales).range_width ** 2 for each in bounds) for scales in candidates]
    widths = np.sqrt(np.array(squared_widths) / len({layer.input_value for layer, _ in consumers}))
    errors = np.sum([estimate_relative_errors(*consumer, candidates, widths) for consumer in consumers], axis=0)
    best_index = int(errors.argmin())
    return ChannelScaling(candidates[best_index], float(errors[0] / errors[best_index]) if errors[best_index] else 1.0)


def estimate_relative_errors(layer: QuantizableLayer, moments: InputMoments, candidates: Array, widths: Array) -> Array:
    """Return the relative squared error of `layer` for each row of `candidates` and its input range in `widths`.

    Rounding with step d adds noise of variance d^2 / 12, and channels are assumed to be independent.
    """
    tap_count, mean_square = layer.canonical_shape[2], moments.mean_square.astype(np.float64)
    gains, weight_noise = np.zeros(layer.channel_count), np.zeros(len(candidates))
    for _, block, channels in layer.iter_weight_blocks():
        channel = channels[:, :, 0]
        energy = np.einsum("oit,oit->oi", block, block)
        np.add.at(gains, channel, energy if layer.group_count > 1 else energy.sum(0, keepdims=True))
        abs_max = np.abs(block).max(2)
        for index, scales in enumerate(candidates):
            steps = (abs_max * scales[channel]).max(1) / 127
            weight_noise[index] += tap_count * np.sum(steps**2 * (mean_square / scales**2)[channel].sum(1))
    input_noise = (widths / 255) ** 2 * (candidates**2 @ gains)
    weight_noise *= 1 if moments.hessian is None or layer.group_count > 1 else _GPTQ_ERROR_FACTOR
    errors: Array = (input_noise + weight_noise) / 12 / max(gains @ mean_square, 1e-30)
    return errors

"""Quantize a layer's weight to int8, with GPTQ where a Hessian is available and otherwise by rounding to nearest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors
from ..graph.lazy_tensors import Array
from ..quantization.gptq import GptqQuantizer
from .calibration import InputMoments
from .layers import QuantizableLayer
from .schemes import QuantizationScheme

PAIR_SUM_LIMIT = 128
"""Without VNNI, x86 adds the products of weights 2i and 2i + 1 with their uint8 inputs in 16 bits, and saturates.

255 * 128 fits, so it is enough to bound the sum of each such pair. That costs far less than the usual 7-bit weights,
since the largest weights of a row are seldom adjacent.
"""

_MIN_SCALE = 1e-20


@dataclass(frozen=True)
class Int8Weight:
    tensor: ir.TensorProtocol
    """In the scheme's `weight_dtype`, and in the layout of the layer's int8 operator."""
    scales: Array
    """One per output channel, or a scalar."""
    mean_error: Array
    """The mean quantization error of each output channel, for bias correction."""


def quantize_weight(
    layer: QuantizableLayer,
    scheme: QuantizationScheme,
    moments: InputMoments | None,
    smoothing: Array | None = None,
    min_scales: Array | float = 0.0,
) -> Int8Weight:
    """Quantize the weight times `smoothing`, with scales of at least `min_scales`. `moments` are after smoothing."""
    output_count, input_count, _ = layer.canonical_shape
    # Depthwise kernels widen their products first.
    limits_pair_sums = scheme.limits_pair_sums and not layer.is_depthwise

    def iter_blocks() -> Iterator[tuple[slice, Array, Array]]:
        for rows, block, channels in layer.iter_weight_blocks():
            yield rows, block if smoothing is None else block * smoothing[channels], channels

    abs_max = np.concatenate([_compute_abs_max(block, limits_pair_sums) for _, block, _ in iter_blocks()])
    scales = _compute_scales(abs_max, scheme, min_scales)
    mean_error = np.zeros(output_count, np.float32)

    def compute_quantized(gptq: GptqQuantizer | None = None, mean: Array | None = None) -> Array:
        quantized = np.empty(layer.canonical_shape, np.int8)
        for rows, block, channels in iter_blocks():
            unrounded = block / scales[rows, None, None]
            rounded = _round_with_gptq(gptq, unrounded, scheme.weight_limit) if gptq else np.rint(unrounded)
            quantized[rows] = _clip_pair_sums(rounded) if limits_pair_sums and gptq else rounded
            if mean is not None:
                mean_error[rows] = ((quantized[rows] - unrounded) * mean[channels]).sum((1, 2)) * scales[rows]
        return layer.to_operator_layout(_to_weight_dtype(quantized, scheme), layer.kernel_axis)

    tensor: ir.TensorProtocol
    # A grouped layer can share its input, and so its moments, with a dense one. The Hessian spans all groups.
    if moments is not None and moments.hessian is not None and layer.group_count == 1 and moments.mean_square.any():
        tensor = ir.Tensor(compute_quantized(GptqQuantizer(moments.hessian, moments.row_count), moments.mean))
    else:
        if moments is not None and layer.is_static:
            compute_quantized(mean=moments.mean)
        shape = list(layer.weight_tensor.shape.numpy())
        shape[layer.kernel_axis], shape[1 - layer.kernel_axis] = output_count, input_count
        tensor = lazy_tensors.create_lazy_tensor(compute_quantized, scheme.weight_dtype, shape)
    return Int8Weight(tensor, scales if scheme.per_channel else np.array(scales[0]), mean_error)


def quantize_rows(matrix: Array, scheme: QuantizationScheme) -> tuple[Array, Array]:
    """Round to nearest a `matrix` with one row per output, and return its levels and the scale of each row."""
    scales = _compute_scales(_compute_abs_max(matrix[:, :, None], scheme.limits_pair_sums), scheme)
    return _to_weight_dtype(np.rint(matrix / scales[:, None]).astype(np.int8), scheme), scales


def _compute_scales(abs_max: Array, scheme: QuantizationScheme, min_scales: Array | float = 0.0) -> Array:
    unclipped: Array = abs_max / scheme.weight_limit
    scales: Array = unclipped.clip(min_scales).clip(_MIN_SCALE).astype(np.float32)
    return scales if scheme.per_channel else np.full_like(scales, scales.max())


def _to_weight_dtype(levels: Array, scheme: QuantizationScheme) -> Array:
    return levels.view(np.uint8) + np.uint8(scheme.weight_zero_point) if scheme.weight_zero_point else levels


def to_kernel_order(block: Array) -> Array:
    """Flatten the weights of each output in the order of the CPU kernels: tap-major, then input channel."""
    return block.transpose(0, 2, 1).reshape(len(block), -1)


def _compute_abs_max(block: Array, limits_pair_sums: bool) -> Array:
    row = to_kernel_order(block)
    abs_max: Array = np.abs(row).max(1)
    return np.maximum(abs_max, np.abs(row[:, :-1:2] + row[:, 1::2]).max(1, initial=0)) if limits_pair_sums else abs_max


def _clip_pair_sums(quantized: Array) -> Array:
    row = to_kernel_order(quantized).copy()
    first = row[:, :-1:2]
    row[:, 1::2] = np.clip(row[:, 1::2], -PAIR_SUM_LIMIT - first, PAIR_SUM_LIMIT - first)
    return row.reshape(len(row), -1, quantized.shape[1]).transpose(0, 2, 1)


def _round_with_gptq(gptq: GptqQuantizer, block: Array, limit: int) -> Array:
    """The Hessian covers either the input channels of `block`, or every kernel tap of each."""
    output_count, input_count = len(block), len(gptq.error_weights)
    by_channel = block.reshape(output_count, input_count, -1).transpose(1, 0, 2).reshape(input_count, -1)
    rounded = gptq.round_weights(by_channel, lambda _, target: np.rint(target).clip(-limit, limit))
    return rounded.reshape(input_count, output_count, -1).transpose(1, 0, 2).reshape(block.shape)

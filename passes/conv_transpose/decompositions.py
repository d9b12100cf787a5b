"""The exact decompositions of a ConvTranspose, each in variants for targets with different operator support.

Output `q * stride + r` reads input `q + (r + begin - j * dilation) / stride` through each tap `j` for which this is an
integer. Each phase `r` is therefore an ordinary convolution (`subpixel`). After upsampling with zeros, the stride is 1
and one phase remains (`zero_insertion`).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.lazy_tensors import Array
from .geometry import ConvTransposeLayer, DynamicCrop, SpatialAxis
from .operands import Rearrangement, is_constant_operand, rearrange_operand
from .pixel_shuffle import PixelShuffleBuilder
from .replacement_builder import ReplacementBuilder

_NO_TAP = -1


@dataclass(frozen=True)
class Variant:
    decomposition: str
    build_function: Callable[[ReplacementBuilder, ConvTransposeLayer], ir.Value]

    def build_nodes(self, builder: ReplacementBuilder, layer: ConvTransposeLayer) -> ir.Value:
        value = self.build_function(builder, layer)
        for crop in layer.dynamic_crops:
            layer.check_element_count(crop.length)
            value = _add_dynamic_crop(builder, value, crop)
        return value


@dataclass(frozen=True)
class _KernelAxis:
    """One axis of a new kernel."""

    source_taps: Array
    """For each phase and each new tap, the old tap that goes there, or `_NO_TAP` for a zero."""
    dilation: int
    pads: tuple[int, int]


def list_variants(decomposition: str, layer: ConvTransposeLayer) -> list[Variant]:
    """The decomposition's variants, the best first."""
    functions: list[Callable[[ReplacementBuilder, ConvTransposeLayer], ir.Value]]
    if decomposition == "explicit":
        functions = [partial(_build_padded_kernel, dilated=dilated) for dilated in (True, False)]
        # A single node between DequantizeLinear and QuantizeLinear can still run as an integer kernel.
        functions.insert(len(functions) if traversal.is_dequantized(layer.weight) else 0, _build_cropped)
    elif decomposition == "subpixel":
        functions = [partial(_build_subpixel, aligned=aligned) for aligned in (False, True)]
        functions.append(partial(_build_subpixel, aligned=True, basic_ops_only=True))
    else:
        functions = [partial(_build_zero_insertion, basic_ops_only=basic) for basic in (False, True)]
    return [Variant(decomposition, function) for function in functions]


def _build_cropped(builder: ReplacementBuilder, layer: ConvTransposeLayer) -> ir.Value:
    """A ConvTranspose whose pads are all one number, with a Pad and a Slice for the rest."""
    pad = max(0, min(margin for axis in layer.axes for margin in (axis.begin, axis.end)))
    zeros = [max(0, -axis.end) for axis in layer.axes]
    # The zeros that Pad adds need the bias too.
    bias = None if any(zeros) else _get_constant_bias(layer)
    taps = [_KernelAxis(np.arange(axis.kernel_size)[None], axis.dilation, (pad, pad)) for axis in layer.axes]
    attributes = _create_attributes(layer, taps, layer.strides)
    value = builder.add_op("ConvTranspose", layer.data, layer.weight, bias, **attributes)
    value = builder.append_zeros(value, [0, 0, *zeros])
    value = builder.add_crop(value, [(axis.begin - pad, max(0, axis.end) - pad) for axis in layer.axes])
    return value if bias else _add_bias(builder, layer, value)


def _build_padded_kernel(builder: ReplacementBuilder, layer: ConvTransposeLayer, *, dilated: bool) -> ir.Value:
    """One ConvTranspose, with zeros around its kernel: each moves the full result's edge, and so a pad, by one.

    If `dilated`, the zeros make the pads all one number. If not, they also fill the gaps between the taps.
    """
    max_margin = max(margin for axis in layer.axes for margin in (axis.begin, axis.end))
    taps = []
    for axis in layer.axes:
        begin, end = (max_margin, max_margin) if dilated else (axis.begin, max(0, axis.end))
        before, after = begin - axis.begin, end - axis.end
        dilation = math.gcd(axis.dilation, before, after) if dilated else 1
        sources = _allocate_taps(layer, 1, (before + axis.dilated_kernel_size - 1 + after) // dilation + 1)
        sources[0, (before + np.arange(axis.kernel_size) * axis.dilation) // dilation] = np.arange(axis.kernel_size)
        taps.append(_KernelAxis(sources, dilation, (begin, end)))
    weight, channels, kernel = layer.weight, layer.weight_shape[:2], _get_kernel_shape(taps)
    if kernel != layer.weight_shape[2:]:
        grouped = (*channels, math.prod(layer.weight_shape[2:]))
        rearrangement = Rearrangement(grouped, _compute_gather_indices(layer, taps), (0, 1, 2, 3), (*channels, *kernel))
        weight = rearrange_operand(builder, weight, rearrangement)
    bias = _get_constant_bias(layer)
    value = builder.add_op("ConvTranspose", layer.data, weight, bias, **_create_attributes(layer, taps, layer.strides))
    return value if bias else _add_bias(builder, layer, value)


def _build_subpixel(
    builder: ReplacementBuilder, layer: ConvTransposeLayer, *, aligned: bool, basic_ops_only: bool = False
) -> ir.Value:
    """A Conv with one set of output channels for each phase, then a shuffle.

    Counting phases from the start of the full result gives the shortest kernel. `aligned` counts them from the start
    of the output, which may cost a tap, but needs no Slice if the output is a whole number of strides long.
    """
    offsets = [0 if aligned else axis.begin % axis.stride for axis in layer.axes]
    axes = [replace(axis, begin=axis.begin - offset) for axis, offset in zip(layer.axes, offsets, strict=True)]
    strides = layer.strides
    square = not basic_ops_only and len(strides) == 2 and strides[0] == strides[1] > 1
    # DepthToSpace's first mode, DCR, is the one that all targets have, but its order of channels cuts across groups.
    phase_first = square and layer.group_count == 1
    bias = _get_constant_bias(layer)
    value = _add_conv(builder, layer, layer.data, axes, bias, phase_first=phase_first)
    if phase_first:
        value = builder.add_op("DepthToSpace", value, blocksize=strides[0])
    elif square and builder.opset >= 11:
        value = builder.add_op("DepthToSpace", value, blocksize=strides[0], mode="CRD")
    else:
        shuffle = PixelShuffleBuilder(builder, strides, basic_ops_only)
        value = shuffle.interleave_channels(value, layer.output_channel_count)
    ends = [-axis.get_output_length(0) % axis.stride for axis in axes]
    value = builder.add_crop(value, list(zip(offsets, ends, strict=True)))
    return value if bias else _add_bias(builder, layer, value)


def _build_zero_insertion(builder: ReplacementBuilder, layer: ConvTransposeLayer, *, basic_ops_only: bool) -> ir.Value:
    """Zeros between the inputs, then a Conv with the kernel reversed."""
    strides = layer.strides
    if basic_ops_only:
        layer.check_element_count(max(strides))
    upsampled = PixelShuffleBuilder(builder, strides, basic_ops_only).insert_zeros(layer.data, layer.weight_shape[0])
    axes = [replace(axis, stride=1, end=axis.end + axis.stride - 1) for axis in layer.axes]
    bias = _get_constant_bias(layer)
    value = _add_conv(builder, layer, upsampled, axes, bias)
    return value if bias else _add_bias(builder, layer, value)


def _allocate_taps(layer: ConvTransposeLayer, phase_count: int, tap_count: int) -> Array:
    layer.check_element_count(phase_count * tap_count)
    return np.full((phase_count, tap_count), _NO_TAP)


def _compute_phase_taps(layer: ConvTransposeLayer, axis: SpatialAxis) -> _KernelAxis:
    """The convolution that gives every phase, for as many strides as cover the output."""
    old_taps = np.arange(axis.kernel_size)
    quotients, phases = np.divmod(old_taps * axis.dilation - axis.begin, axis.stride)
    offsets = -quotients
    extra_length = -(-axis.get_output_length(0) // axis.stride)
    # A Conv's pads cannot be negative, so the kernel is widened with zeros until they are not.
    low, high = min(int(offsets.min()), 0), max(int(offsets.max()), -extra_length)
    dilation = math.gcd(high - low, *(offsets - low).tolist()) or 1
    sources = _allocate_taps(layer, axis.stride, (high - low) // dilation + 1)
    sources[phases, (offsets - low) // dilation] = old_taps
    return _KernelAxis(sources, dilation, (-low, extra_length + high))


def _add_conv(
    builder: ReplacementBuilder,
    layer: ConvTransposeLayer,
    data: ir.Value,
    axes: Sequence[SpatialAxis],
    bias: ir.Value | None,
    *,
    phase_first: bool = False,
) -> ir.Value:
    taps = [_compute_phase_taps(layer, axis) for axis in axes]
    phases, channels = math.prod(axis.stride for axis in axes), layer.output_channel_count
    inputs, outputs = layer.weight_shape[0] // layer.group_count, layer.weight_shape[1]
    grouped = (layer.group_count, inputs, outputs, math.prod(layer.weight_shape[2:]))
    # After the gather, the axes are: group, input channel, output channel, phase, tap.
    order = (0, 3, 2, 1, 4) if phase_first else (0, 2, 3, 1, 4)
    shape = (channels * phases, inputs, *_get_kernel_shape(taps))
    rearrangement = Rearrangement(grouped, _compute_gather_indices(layer, taps), order, shape)
    weight = rearrange_operand(builder, layer.weight, rearrangement)
    if bias is not None and phases > 1:
        indices, permutation = (tuple(range(channels)),) * phases, (0, 1) if phase_first else (1, 0)
        bias = rearrange_operand(builder, bias, Rearrangement((channels,), indices, permutation, shape[:1]))
    return builder.add_op("Conv", data, weight, bias, **_create_attributes(layer, taps, [1] * len(axes)))


def _create_attributes(layer: ConvTransposeLayer, taps: Sequence[_KernelAxis], strides: list[int]) -> dict[str, Any]:
    return {
        "strides": strides,
        "group": layer.group_count,
        "kernel_shape": _get_kernel_shape(taps),
        "dilations": [axis.dilation for axis in taps],
        "pads": [axis.pads[side] for side in (0, 1) for axis in taps],
    }


def _get_kernel_shape(taps: Sequence[_KernelAxis]) -> tuple[int, ...]:
    return tuple(axis.source_taps.shape[1] for axis in taps)


def _compute_gather_indices(layer: ConvTransposeLayer, taps: Sequence[_KernelAxis]) -> tuple[tuple[int, ...], ...]:
    """For each phase and new tap of all the axes together, the index into the flattened old kernel."""
    layer.check_element_count(math.prod([*layer.weight_shape[:2], *(axis.source_taps.size for axis in taps)]))
    kernel = layer.weight_shape[2:]
    flat_indices = np.arange(math.prod(kernel)).reshape(kernel)
    # `_NO_TAP` indexes from the end, where the padding holds the index that denotes a zero.
    flat_indices = np.pad(flat_indices, (0, 1), constant_values=flat_indices.size)
    gathered = reduce(lambda array, axis: np.moveaxis(array[axis.source_taps], (0, 1), (-2, -1)), taps, flat_indices)
    by_phase = gathered.transpose(*range(0, gathered.ndim, 2), *range(1, gathered.ndim, 2))
    return tuple(map(tuple, by_phase.reshape(-1, math.prod(_get_kernel_shape(taps))).tolist()))


def _get_constant_bias(layer: ConvTransposeLayer) -> ir.Value | None:
    """The bias, if it can go into the convolution. Some targets take only a constant there."""
    return layer.bias if layer.bias is not None and is_constant_operand(layer.bias) else None


def _add_bias(builder: ReplacementBuilder, layer: ConvTransposeLayer, value: ir.Value) -> ir.Value:
    if layer.bias is None:
        return value
    channels = layer.output_channel_count
    shape = (channels, *[1] * len(layer.axes))
    if not is_constant_operand(layer.bias):
        return builder.add_op("Add", value, builder.add_reshape(layer.bias, shape))
    rearrangement = Rearrangement((channels,), (tuple(range(channels)),), (0, 1), shape)
    return builder.add_op("Add", value, rearrange_operand(builder, layer.bias, rearrangement))


def _add_dynamic_crop(builder: ReplacementBuilder, value: ir.Value, crop: DynamicCrop) -> ir.Value:
    """Gather, unlike a Slice with computed bounds, shows shape inference that the length is fixed."""
    size = builder.add_op("Gather", builder.add_op("Shape", value), [crop.axis])
    total = builder.add_op("Add", size, [-crop.trailing_zero_count - crop.length])
    if builder.opset >= 12:
        total = builder.add_op("Max", total, [0])
    else:
        # Max does not support integers before opset 12.
        total = builder.add_op("Relu", builder.add_op("Cast", total, to=int(ir.DataType.FLOAT)))
        total = builder.add_op("Cast", total, to=int(ir.DataType.INT64))
    if crop.extra_pad_at_start:
        total = builder.add_op("Add", total, [1])
    begin = builder.add_op("Div", total, [2])
    return builder.add_op("Gather", value, builder.add_op("Add", begin, range(crop.length)), axis=crop.axis)

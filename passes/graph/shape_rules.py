"""Symbolic shape inference rules for the common operators.

A rule may assume that its node runs without error, since a rewrite must preserve only the results of successful runs.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from . import operands, operators, traversal
from .dimensions import Dimension, is_at_least, multiply_dimensions, require_int, require_static
from .failure import MatchFailure
from .operands import SLICE_END, SliceRange
from .value_analysis import INDEX_TYPES, ValueAnalysis, get_attribute, normalize_axis

type PartialShape = Sequence[Dimension | None]


def broadcast_shapes(
    analysis: ValueAnalysis, first: Sequence[Dimension], second: Sequence[Dimension]
) -> Sequence[Dimension]:
    if first == second or not second:
        return first
    return [
        analysis.symbols.broadcast_dimensions(*pair) for pair in zip_longest(first[::-1], second[::-1], fillvalue=1)
    ][::-1]


def get_shape_slice(analysis: ValueAnalysis, node: ir.Node) -> Sequence[Dimension]:
    """Return the dimensions that the Shape `node` outputs."""
    return analysis.get_shape(node.inputs[0])[get_attribute(node, "start", 0) : get_attribute(node, "end")]


def broadcast_values(analysis: ValueAnalysis, values: Sequence[ir.Value | None]) -> Sequence[Dimension]:
    shapes: list[Sequence[Dimension]] = [analysis.get_shape(value) for value in values]
    return reduce(lambda first, second: broadcast_shapes(analysis, first, second), shapes)


def _infer_expand(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, target = analysis.get_shape(node.inputs[0]), analysis.get_dimensions(node.inputs[1])
    return broadcast_shapes(analysis, shape, analysis.complete_shape(target))


def _infer_reshape(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    source, target = analysis.get_info(node.inputs[0]).shape, analysis.get_dimensions(node.inputs[1])
    result: list[Dimension | None] = []
    for axis, size in enumerate(target):
        if is_at_least(size, 0 if get_attribute(node, "allowzero") else 1):
            result.append(size)
        elif source is None or size is None or size == -1:
            result.append(None)
        elif axis < len(source) and size in (0, source[axis]):
            result.append(source[axis])
        elif is_at_least(size, 0):
            result.append(analysis.symbols.select_nonzero(size, source[axis]) if axis < len(source) else size)
        else:
            result.append(
                None if None in target else analysis.symbols.get_symbol("reshape", source, tuple(target), axis)
            )
    if source is not None and result.count(None) == 1:
        others = [size for size in result if size is not None]
        # -1 with an empty axis is an error, except with `allowzero`, where ONNX Runtime ignores the zeros.
        never_empty = analysis.symbols.is_nonzero(multiply_dimensions(others)) or (
            -1 in target and not get_attribute(node, "allowzero")
        )
        if never_empty or (-1 in target and _count_dynamic_sizes(others) == _count_dynamic_sizes(source)):
            result[result.index(None)] = analysis.symbols.floor_divide(
                multiply_dimensions(source), multiply_dimensions(others)
            )
    return result


def _count_dynamic_sizes(sizes: Sequence[Dimension]) -> Counter[Dimension]:
    return Counter(size for size in sizes if not is_at_least(size, 1))


def _infer_flatten(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, axis = analysis.get_shape(node.inputs[0]), get_attribute(node, "axis", 1)
    return multiply_dimensions(shape[:axis]), multiply_dimensions(shape[axis:])


def _infer_squeeze(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, axes = analysis.get_shape(node.inputs[0]), operands.get_axes(analysis, node)
    if axes:
        return [size for axis, size in enumerate(shape) if axis not in axes]
    if analysis.get_list_operand(node, "axes", 1) is not None:
        raise MatchFailure(t"{node} has empty `axes`, which runtimes interpret as either all axes or none")
    return [size for size in require_static(shape) if size != 1]


def _infer_unsqueeze(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape = list(analysis.get_shape(node.inputs[0]))
    for axis in operands.get_inserted_axes(analysis, node):
        shape.insert(axis, 1)
    return shape


def _infer_transpose(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape = analysis.get_info(node.inputs[0]).shape
    return [None if shape is None else shape[axis] for axis in operands.get_permutation(analysis, node)]


def _infer_concat(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    axis, result = operands.get_axis(analysis, node), []
    for index, sizes in enumerate(zip(*map(analysis.get_shape, node.inputs), strict=True)):
        fixed = {size for size in sizes if isinstance(size, int)}
        if index == axis:
            result.append(sum(sizes))
        elif len(candidates := fixed or set(sizes)) == 1:
            result.append(next(iter(candidates)))
        else:  # ONNX Runtime accepts any size on the other axes of an empty input, so no input determines it.
            result.append(None)
    return result


def _infer_gather(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, axis = analysis.get_shape(node.inputs[0]), operands.get_axis(analysis, node)
    return *shape[:axis], *analysis.get_shape(node.inputs[1]), *shape[axis + 1 :]


def _infer_slice(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape: list[Dimension | None] = list(analysis.get_shape(node.inputs[0]))
    try:
        ranges = operands.get_slice_ranges(analysis, node)
    except MatchFailure:
        return [None] * len(shape)
    for axis, slice_range in ranges.items():
        shape[axis] = _infer_slice_length(analysis, analysis.get_shape(node.inputs[0])[axis], slice_range)
    return shape


def _infer_slice_length(analysis: ValueAnalysis, size: Dimension, slice_range: SliceRange) -> Dimension | None:
    if None in slice_range:
        return None
    if (
        slice_range.start == 0
        and slice_range.step == 1
        and (slice_range.end == size or is_at_least(slice_range.end, SLICE_END))
    ):
        return size
    try:
        return len(range(require_int(size))[slice_range.to_slice(require_int(size))])
    except MatchFailure:
        return analysis.symbols.get_symbol("slice", size, slice_range)


def _infer_pad(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, pads = analysis.get_shape(node.inputs[0]), operands.get_pads(analysis, node)
    axis_pads = zip(shape, pads[: len(shape)], pads[len(shape) :], strict=True)
    return [None if before is None or after is None else size + before + after for size, before, after in axis_pads]


def _infer_tile(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    pairs = zip(analysis.get_shape(node.inputs[0]), analysis.get_dimensions(node.inputs[1]), strict=True)
    return [None if repeats is None else size * repeats for size, repeats in pairs]


def _infer_range(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    try:
        start, limit, step = (analysis.get_elements(value).item() for value in node.inputs)
    except MatchFailure:
        return [None]
    if analysis.get_dtype(node.inputs[0]) not in INDEX_TYPES or None in (start, limit, step):
        return [None]
    if all(isinstance(bound, int) for bound in (start, limit, step)):
        return [len(range(start, limit, step))]
    return [
        limit - start
        if step == 1 and is_at_least(limit - start, 0)
        else analysis.symbols.get_symbol("range", start, limit, step)
    ]


def _infer_reduction(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, axes = analysis.get_shape(node.inputs[0]), operands.get_reduced_axes(analysis, node)
    if get_attribute(node, "keepdims", 1):
        return [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _infer_matmul(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    left, right = map(analysis.get_shape, node.inputs)
    return *broadcast_shapes(analysis, left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())


def _infer_gemm(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    left, right = (analysis.get_info(value).shape or (None, None) for value in node.inputs[:2])
    return left[1 if get_attribute(node, "transA") else 0], right[0 if get_attribute(node, "transB") else 1]


def _infer_sliding_window(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    """Infer the output shape of a convolution or a pooling operator."""
    weight = analysis.get_shape(node.inputs[1]) if len(node.inputs) > 1 else None
    kernel = weight[2:] if weight else get_attribute(node, "kernel_shape")
    batch, channels, *spatial_sizes = analysis.get_info(node.inputs[0]).shape or analysis.complete_shape(
        [None] * (len(kernel) + 2)
    )
    if weight:
        channels = weight[0] if node.op_type == "Conv" else weight[1] * get_attribute(node, "group", 1)
    return (
        batch,
        channels,
        *(_count_windows(analysis, node, axis, size, kernel) for axis, size in enumerate(spatial_sizes)),
    )


def _count_windows(
    analysis: ValueAnalysis, node: ir.Node, axis: int, size: Dimension, kernel: Sequence[Dimension]
) -> Dimension | None:
    """Return the output size on a spatial `axis`, or None where ONNX Runtime deviates from the specification."""

    def get_axis_attribute(name: str, default: int, offset: int = 0) -> int:
        values = get_attribute(node, name)
        return int(values[axis + offset]) if values else default

    mode = get_attribute(node, "auto_pad", "NOTSET")
    stride, dilation = get_axis_attribute("strides", 1), get_axis_attribute("dilations", 1)
    effective_kernel = (kernel[axis] - 1) * dilation + 1
    before, after = (
        (get_axis_attribute("pads", 0), get_axis_attribute("pads", 0, len(kernel))) if mode == "NOTSET" else (0, 0)
    )
    if node.op_type == "ConvTranspose":
        if mode != "NOTSET" or "output_shape" in node.attributes:
            return None
        return (size - 1) * stride + effective_kernel + get_axis_attribute("output_padding", 0) - before - after
    if mode.startswith("SAME"):
        is_portable = dilation == 1 and not get_attribute(node, "ceil_mode")
        return analysis.symbols.floor_divide(size + stride - 1, stride) if is_portable else None
    last_start = size + before + after - effective_kernel
    if stride == 1:
        return last_start + 1
    if not isinstance(last_start, int):
        return analysis.symbols.get_symbol(
            "windows", node.op_type, get_attribute(node, "ceil_mode"), size, before, last_start, stride
        )
    last_index = -(-last_start // stride) if get_attribute(node, "ceil_mode") else last_start // stride
    return last_index + 1 if last_start >= 0 and is_at_least(size + before, last_index * stride + 1) else None


def _infer_resize(analysis: ValueAnalysis, node: ir.Node) -> PartialShape:
    shape, sizes = analysis.get_shape(node.inputs[0]), traversal.get_optional_input(node, 3)
    result: list[Dimension | None] = list(shape)
    axes = [normalize_axis(axis, len(shape)) for axis in get_attribute(node, "axes") or range(len(shape))]
    resized: PartialShape = [None] * len(axes)
    if sizes is not None and analysis.get_dimensions(sizes):
        if get_attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
            resized = analysis.get_dimensions(sizes)
    elif get_attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        scales = get_attribute(node, "scales") or analysis.get_dimensions(node.inputs[2 if analysis.opset > 10 else 1])
        resized = [_scale_dimension(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, resized, strict=True):
        result[axis] = size
    return result


def _scale_dimension(size: Dimension, scale: object) -> Dimension | None:
    if not isinstance(scale, float):
        return None
    if not isinstance(size, int):
        return size * int(scale) if scale.is_integer() else None
    # Runtimes multiply in fp32 or in fp64, which can round to either side of an integer.
    return int(size * scale) if int(size * scale) == int(np.float32(size) * np.float32(scale)) else None


SHAPE_RULES: dict[str, Callable[[ValueAnalysis, ir.Node], PartialShape]] = {
    **dict.fromkeys(operators.SHAPE_PRESERVING_OPS, lambda analysis, node: analysis.get_shape(node.inputs[0])),
    **dict.fromkeys(
        (*operators.BROADCASTING_OPS, "Mean", "Sum"), lambda analysis, node: broadcast_values(analysis, node.inputs)
    ),
    **dict.fromkeys(operators.REDUCTION_OPS, _infer_reduction),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _infer_sliding_window),
    **dict.fromkeys(("Resize", "Upsample"), _infer_resize),
    "Concat": _infer_concat,
    "ConstantOfShape": lambda analysis, node: analysis.get_dimensions(node.inputs[0]),
    "Expand": _infer_expand,
    "Flatten": _infer_flatten,
    "Gather": _infer_gather,
    "GatherElements": lambda analysis, node: analysis.get_shape(node.inputs[1]),
    "Gemm": _infer_gemm,
    "MatMul": _infer_matmul,
    "Pad": _infer_pad,
    "Range": _infer_range,
    "Reshape": _infer_reshape,
    "Shape": lambda analysis, node: [len(get_shape_slice(analysis, node))],
    "Size": lambda analysis, node: [],
    "Slice": _infer_slice,
    "Squeeze": _infer_squeeze,
    "Tile": _infer_tile,
    "Transpose": _infer_transpose,
    "Unsqueeze": _infer_unsqueeze,
}
"""The rule for the shape of the first output, by operator."""

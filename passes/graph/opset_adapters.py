"""Adapters that express an operator in an older opset, from 11 on.

An adapter appends the nodes that replace `node` in the builder's opset. The last one produces the outputs,
unless a Split becomes one node for each. If it appends none, `node` stays, with any change that the adapter made to it.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from ..base import PassError
from . import operands, traversal
from .builder import NodeBuilder
from .dimensions import require_static
from .failure import MatchFailure
from .operators import GELU_CUBIC_SCALE, GELU_TANH_SCALE, REDUCTION_OPS, takes_list_inputs
from .opset_parameters import InexpressibleNode, remove_new_parameters
from .rewriter import Rewriter
from .value_analysis import ValueAnalysis, get_attribute, normalize_axis

type _Adapter = Callable[[NodeBuilder, ValueAnalysis, ir.Node], None]


def create_conversion_error(node: ir.Node | None, version: int, reason: str | Exception) -> PassError:
    if isinstance(reason, MatchFailure):
        reason = f"The conversion needs static operands, which fix_shapes may provide, but {reason}"
    subject = "the model" if node is None else f"node {node.name!r} ({node.op_type})"
    return PassError(
        f"opset: {subject} cannot be converted to opset {version}. {reason}. "
        "Choose an opset nearer to the model's, or export the model at the one that you need.",
        "opset_conversion_failed",
    )


def add_softmax(builder: NodeBuilder, op_type: str, x: ir.Value | None, axis: int, rank: int) -> ir.Value:
    """Apply Softmax, LogSoftmax or Hardmax to one axis. Before opset 13, they flatten all axes from `axis` on."""
    if builder.opset >= 13 or axis == -1:
        return builder.add_op(op_type, x, axis=axis)
    order, axis, last = list(range(rank)), normalize_axis(axis, rank), rank - 1
    order[axis], order[last] = last, axis
    result = builder.add_op(op_type, x if axis == last else builder.add_op("Transpose", x, perm=order), axis=last)
    return result if axis == last else builder.add_op("Transpose", result, perm=order)


def _lower_softmax(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    x, axis = node.inputs[0], get_attribute(node, "axis", -1)
    add_softmax(builder, node.op_type, x, axis, 0 if axis == -1 else analysis.get_rank(x))


def _lower_shape(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    shape = builder.add_op("Shape", *node.inputs)
    if node.attributes:
        start, end = get_attribute(node, "start", 0), get_attribute(node, "end", operands.SLICE_END)
        builder.add_list_op("Slice", shape, starts=[start], ends=[end])


def _lower_split(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    x, split_input = node.inputs[0], traversal.get_optional_input(node, 1)
    op, axis, count = builder.add_op, get_attribute(node, "axis", 0), len(node.outputs)
    total = shape[axis] if (shape := analysis.get_info(x).shape) else None
    if split_input is not None and builder.opset >= 13:
        op("Split", x, split_input, axis=axis, output_count=count)
    elif split_input is not None or "num_outputs" not in node.attributes:
        sizes = list(analysis.get_int_operand(node, "split", 1)) or None
        builder.add_list_op("Split", x, split=sizes, axis=axis, output_count=count)
    elif isinstance(total, int):
        # With `num_outputs` the last part may be smaller. Without sizes, older opsets need equal parts.
        sizes = np.diff(np.minimum(math.ceil(total / count) * np.arange(count + 1), total)).tolist()
        builder.add_list_op("Split", x, split=sizes, axis=axis, output_count=count)
    else:
        part_size = op("Div", op("Add", op("Gather", op("Shape", x), [axis]), count - 1), count)
        for start, end in pairwise([op("Mul", part_size, index) for index in range(count + 1)]):
            op("Slice", x, start, end, [axis])


def _lower_mod(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """Before opset 28 a float remainder has the sign of the dividend, and `fmod` must say so."""
    op, (dividend, divisor), dtype = builder.add_op, node.inputs, analysis.get_dtype(node.inputs[0])
    if dtype.is_floating_point() and not get_attribute(node, "fmod"):
        remainder = op("Mod", dividend, divisor, fmod=1)
        has_other_sign = op("Less", op("Mul", op("Sign", remainder), op("Sign", divisor)), np.zeros((), dtype.numpy()))
        op("Where", has_other_sign, op("Add", remainder, divisor), remainder)


def _lower_gelu(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    x = node.inputs[0]

    def apply_scalar(op_type: str, value: ir.Value | None, scalar: float) -> ir.Value:
        return builder.add_op(op_type, value, np.array(scalar, analysis.get_dtype(x).numpy()))

    if get_attribute(node, "approximate") == "tanh":
        cubic = builder.add_op("Add", x, apply_scalar("Mul", apply_scalar("Pow", x, 3), GELU_CUBIC_SCALE))
        sigmoid = builder.add_op("Tanh", apply_scalar("Mul", cubic, GELU_TANH_SCALE))
    else:
        sigmoid = builder.add_op("Erf", apply_scalar("Div", x, math.sqrt(2)))
    builder.add_op("Mul", apply_scalar("Mul", x, 0.5), apply_scalar("Add", sigmoid, 1))


def _lower_grid_sample(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if builder.opset < 16:
        return
    if all(len(analysis.get_info(value).shape or ()) != 4 for value in node.inputs):
        raise InexpressibleNode("Before opset 20 it needs inputs of rank 4")
    mode = get_attribute(node, "mode", "linear")
    attributes: dict[str, Any] = {**node.attributes, "mode": mode if mode == "nearest" else f"bi{mode}"}
    builder.add_op("GridSample", *node.inputs, **attributes)


def _lower_norm(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    x, scale, bias = (traversal.get_optional_input(node, index) for index in range(3))
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise InexpressibleNode("Its mean or inverse deviation is used")
    dtype = analysis.get_dtype(x)
    is_reduced = dtype.bitwidth < 32
    x = builder.add_op("Cast", x, to=int(ir.DataType.FLOAT)) if is_reduced else x
    epsilon = np.array(get_attribute(node, "epsilon", 1e-5), np.float32 if is_reduced else dtype.numpy())
    axis = get_attribute(node, "axis", -1)
    axes = [-1] if axis == -1 else list(range(analysis.get_rank(node.inputs[0])))[axis:]
    if node.op_type == "LayerNormalization":
        x = builder.add_op("Sub", x, builder.add_list_op("ReduceMean", x, axes=axes))
    variance = builder.add_list_op("ReduceMean", builder.add_op("Mul", x, x), axes=axes)
    deviation = builder.add_op("Sqrt", builder.add_op("Add", variance, epsilon))
    x = builder.add_op("Div", x, deviation)
    scaled = builder.add_op("Mul", builder.add_op("Cast", x, to=int(dtype)) if is_reduced else x, scale)
    if bias is not None:
        builder.add_op("Add", scaled, bias)


def _lower_reshape(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """`allowzero` matters only if a size is zero. A dynamic one is taken to be positive, as exporters did before it."""
    allows_zero, shape = get_attribute(node, "allowzero"), traversal.get_constant_array(node.inputs[1])
    node.attributes.clear()
    if allows_zero and shape is not None and 0 in shape:
        builder.add_op("Cast", builder.add_op("ConstantOfShape", shape), to=int(analysis.get_dtype(node.inputs[0])))


def _lower_axes_input(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """For the reductions, Squeeze and Unsqueeze."""
    x = node.inputs[0]
    is_boolean = node.op_type in REDUCTION_OPS and analysis.get_info(x).dtype == ir.DataType.BOOL
    if takes_list_inputs(node.op_type, builder.opset) and not is_boolean:
        return
    axes = list(analysis.get_int_operand(node, "axes", 1))
    if not axes and get_attribute(node, "noop_with_empty_axes"):
        if node.op_type not in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"):
            raise InexpressibleNode("That opset has no `noop_with_empty_axes`")
        builder.add_op("Identity", x)
        return
    x = builder.add_op("Cast", x, to=int(ir.DataType.INT32)) if is_boolean else x
    result = builder.add_list_op(node.op_type, x, axes=axes or None, keepdims=get_attribute(node, "keepdims"))
    if is_boolean:
        builder.add_op("Cast", result, to=int(ir.DataType.BOOL))


def _lower_pad(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if traversal.get_optional_input(node, 3) is not None and get_attribute(node, "mode") != "wrap":
        pads, value = require_static(operands.get_pads(analysis, node)), node.inputs[2]
        builder.add_op("Pad", node.inputs[0], pads, value, **node.attributes)


def _lower_resize(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """Before opset 18, `scales` and `sizes` cover every axis. Before 13, `roi` and `scales` are empty if unused."""
    op, (x, roi, scales, sizes) = builder.add_op, (traversal.get_optional_input(node, index) for index in range(4))
    if "axes" in node.attributes and get_attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        axes, rank = operands.get_axes(analysis, node), analysis.get_rank(x)
        indices = [rank + axes.index(axis) if axis in axes else axis for axis in range(rank)]
        if sizes is None:
            scales = op("Gather", op("Concat", np.ones(rank, np.float32), scales, axis=0), indices)
        else:
            sizes = op("Gather", op("Concat", op("Shape", x), sizes, axis=0), indices)
        del node.attributes["axes"]
    remove_new_parameters(node, analysis.opset, builder.opset)
    unused = np.array([], np.float32) if builder.opset < 13 else None
    op("Resize", x, roi or unused, scales or unused, sizes, **node.attributes)


def _lower_quantization(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if math.prod(analysis.get_shape(node.inputs[1])) != 1:
        raise InexpressibleNode("Before opset 13 it has one scale for the whole tensor")
    node.attributes.pop("axis", None)


def _lower_dropout(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if not traversal.is_random(node) and not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        builder.add_op("Identity", node.inputs[0])


def _lower_constant(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if "sparse_value" not in node.attributes:
        tensor = analysis.get_tensor(node.outputs[0])
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))


def _lower_dft(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    if builder.opset >= 17:
        (axis,) = analysis.get_int_operand(node, "axis", 2) or (-2,)
        axis = normalize_axis(axis, analysis.get_rank(node.inputs[0]))
        builder.add_op("DFT", *node.inputs[:2], axis=axis, **node.attributes)


def _lower_trilu(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    x, diagonal, op = node.inputs[0], traversal.get_optional_input(node, 1), builder.add_op
    rows, columns = (op("Range", 0, op("Gather", op("Shape", x), axis), 1) for axis in (-2, -1))
    offsets = op("Sub", columns, builder.add_list_op("Unsqueeze", rows, axes=[1]))
    is_removed = op("Less" if get_attribute(node, "upper", 1) else "Greater", offsets, diagonal or 0)
    if (dtype := analysis.get_dtype(x)) == ir.DataType.BOOL:
        op("And", op("Not", is_removed), x)
    else:
        op("Where", is_removed, np.zeros((), dtype.numpy()), x)


def _lower_einsum(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """A product of two operands, with at most one summed axis that both have, is a broadcast Mul or MatMul."""
    terms, arrow, result = get_attribute(node, "equation").replace(" ", "").partition("->")
    left, _, right = terms.partition(",")
    summed = sorted(set(left + right) - set(result))
    is_simple = arrow and (left + right).isalpha() and all(len(set(term)) == len(term) > 0 for term in (left, right))
    if not is_simple or len(summed) > 1 or not set(summed) <= set(left) & set(right):
        raise InexpressibleNode("That opset has no Einsum, and the equation is not one matrix or elementwise product")

    def arrange_operand(value: ir.Value | None, term: str, layout: str) -> ir.Value:
        value = builder.add_op("Transpose", value, perm=[term.index(letter) for letter in layout if letter in term])
        missing = [index for index, letter in enumerate(layout) if letter not in term]
        return builder.add_list_op("Unsqueeze", value, axes=missing) if missing else value

    if not summed:
        builder.add_op("Mul", *map(arrange_operand, node.inputs, (left, right), (result, result), strict=True))
        return
    # "<" and ">" stand for a row or column axis of size 1, where an operand has no axis of its own.
    row = next((letter for letter in reversed(left) if letter not in right), "<")
    column = next((letter for letter in reversed(right) if letter not in left), ">")
    batch = "".join(letter for letter in result if letter not in (row, column))
    layouts = batch + row + summed[0], batch + summed[0] + column
    product = builder.add_op("MatMul", *map(arrange_operand, node.inputs, (left, right), layouts, strict=True))
    layout = batch + row + column
    if placeholders := [index for index, letter in enumerate(layout) if letter not in result]:
        product = builder.add_list_op("Squeeze", product, axes=placeholders)
    if result:
        builder.add_op("Transpose", product, perm=[layout.replace("<", "").index(letter) for letter in result])


LOWERINGS: dict[str, tuple[int, _Adapter]] = {
    **dict.fromkeys(REDUCTION_OPS, (18, _lower_axes_input)),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), (20, _lower_axes_input)),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, _lower_axes_input)),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), (13, _lower_quantization)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, _lower_softmax)),
    "Constant": (12, _lower_constant),
    "DFT": (20, _lower_dft),
    "Dropout": (12, _lower_dropout),
    "Einsum": (12, _lower_einsum),
    "Gelu": (20, _lower_gelu),
    "GridSample": (20, _lower_grid_sample),
    "LayerNormalization": (17, _lower_norm),
    "Mod": (28, _lower_mod),
    "Pad": (18, _lower_pad),
    "Reshape": (14, _lower_reshape),
    "Resize": (18, _lower_resize),
    "RMSNormalization": (23, _lower_norm),
    "Shape": (15, _lower_shape),
    "Split": (18, _lower_split),
    "Trilu": (14, _lower_trilu),
}
"""For each operator, the opset that introduced or changed it, and its adapter for older opsets."""


def replace_with_adapter(rewriter: Rewriter, builder: NodeBuilder, node: ir.Node) -> None:
    """Replace `node` by the nodes of `builder`, the last of which takes its name."""
    builder.nodes[-1].name = node.name
    results = builder.nodes[-1].outputs
    if node.op_type == "Split" and len(results) < len(node.outputs):
        results = [producer.outputs[0] for producer in builder.nodes[-len(node.outputs) :]]
    rewriter.replace_subgraph(builder, dict(zip(node.outputs, results, strict=False)))

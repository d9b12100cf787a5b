"""What happens inside a node on a device whose running sums are fp16, modelled on ONNX Runtime's WebGPU kernels.

Each rule takes a node that has been upcast to fp32, and returns its first output before the final rounding.
Fused normalizations need no rule, since those kernels keep their statistics in fp32. So do WebGPU's Reduce kernels,
whose rules add no error and model only the overflow of an fp16 accumulator.
"""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ..graph import traversal
from ..graph.probe_builder import Operand, ProbeBuilder
from ..graph.traversal import get_required_input
from . import activations, block_products, convolutions, products
from .error_model import compute_relative_variance, compute_sign, sample_error

_FLOAT = ir.DataType.FLOAT

AccumulationRule = Callable[[ir.Node, ProbeBuilder], ir.Value]


def simulate_accumulation(node: ir.Node, builder: ProbeBuilder, *, may_overflow: bool = True) -> ir.Value:
    """The node's first result, with the error and the overflows of the sums inside it.

    `may_overflow=False` omits the overflow check of a matrix product or convolution.
    """
    if simulator_class := _DOT_PRODUCT_SIMULATORS.get((node.domain, node.op_type)):
        return simulator_class(node, builder, may_overflow=may_overflow).simulate_accumulation()
    rule = _RULES.get((node.domain, node.op_type))
    return rule(node, builder) if rule else node.outputs[0]


def _reapply_op(node: ir.Node, builder: ProbeBuilder, *inputs: ir.Value) -> ir.Value:
    """The same operator, with its first inputs replaced."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    others = [value for value in node.inputs[len(inputs) :] if value is not None]
    return builder.add_op(node.op_type, *inputs, *others, **attributes)


def _count_terms(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    """How many elements go into each result of a reduction or pool."""
    if node.op_type == "AveragePool":
        return builder.to_value(float(math.prod(node.attributes["kernel_shape"].as_ints())))
    sizes = [builder.add_cast(builder.add_op("Size", value), _FLOAT) for value in (node.inputs[0], node.outputs[0])]
    return builder.add_op("Div", *sizes)


def _count_tree_roundings(builder: ProbeBuilder, count: ir.Value) -> ir.Value:
    """Threads sum a slice each and merge pairwise, which equals this many sequential roundings."""
    return builder.add_op("Add", builder.add_op("Div", count, 256.0), 3.0)


def _create_overflow_nan(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    """NaN where the value overflows, and 0 elsewhere."""
    return builder.add_op("Mul", builder.add_fp16_rounding(value), 0.0)


def _compute_squares_and_overflow(
    node: ir.Node, builder: ProbeBuilder, scale: Operand = 1.0
) -> tuple[ir.Value, ir.Value]:
    """The sum of squares of the node's terms times `scale`, and NaN where a partial sum may overflow (else 0).

    Terms of both signs may stray about twice their L2 norm from 0 and come back, but never past the sum of one sign.
    """
    op = builder.add_op
    inputs = [get_required_input(node, index) for index in range(len(node.inputs) if node.op_type == "Einsum" else 1)]
    squares = op("Mul", _reapply_op(node, builder, *(op("Mul", value, value) for value in inputs)), scale)
    absolute_sum = _reapply_op(node, builder, *(op("Abs", value) for value in inputs))
    one_sign_sum = op("Mul", op("Add", absolute_sum, op("Abs", node.outputs[0])), op("Mul", scale, 0.5))
    return squares, _create_overflow_nan(builder, op("Min", op("Mul", op("Sqrt", squares), 2.0), one_sign_sum))


def _add_sum_error(node: ir.Node, builder: ProbeBuilder, rounding_count: ir.Value, scale: Operand = 1.0) -> ir.Value:
    """`scale` times the node's result, which an fp16 accumulator sums in an unknown order."""
    op = builder.add_op
    total = op("Mul", node.outputs[0], scale)
    squares, overflow = _compute_squares_and_overflow(node, builder, scale)
    squared_magnitude = op("Add", op("Mul", total, total), op("Mul", squares, 0.5))
    error = sample_error(builder, squared_magnitude, compute_relative_variance(builder, rounding_count))
    # The error model has an absolute floor, which a sum of zeros must not get.
    return op("Add", op("Add", total, op("Mul", error, compute_sign(builder, squares))), overflow)


def _simulate_sum(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    return builder.add_op("Add", node.outputs[0], _compute_squares_and_overflow(node, builder)[1])


def _simulate_mean(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    """The sum and the count must both fit in fp16 before one divides the other."""
    op, result, count = builder.add_op, node.outputs[0], _count_terms(node, builder)
    overflow = op("Add", _create_overflow_nan(builder, op("Mul", result, count)), _create_overflow_nan(builder, count))
    return op("Add", result, overflow)


def _simulate_average_pool(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    """The sum and the count are both fp16 before one divides the other. One thread sums a small window."""
    op, count = builder.add_op, _count_terms(node, builder)
    serial_steps = op("Mul", count, builder.add_cast(op("Less", count, 128.0), _FLOAT))
    total = _add_sum_error(node, builder, op("Add", _count_tree_roundings(builder, count), serial_steps), scale=count)
    return op("Div", builder.add_fp16_rounding(total), builder.add_fp16_rounding(count))


def _create_positive_sum_rule(inverse_op: str = "Identity") -> AccumulationRule:
    """A function of a sum that only grows, and so overflows just when its total does."""

    def rule(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
        op, result = builder.add_op, node.outputs[0]
        total = op("Mul", result, result) if inverse_op == "Square" else op(inverse_op, result)
        return op("Add", result, _create_overflow_nan(builder, total))

    return rule


def _simulate_softmax(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    """The sum of exp(x - max) is 1 over the largest result. If it overflows, every result is 0."""
    op, result = builder.add_op, node.outputs[0]
    axes = [node.attributes.get_int("axis", -1 if builder.opset >= 13 else 1)]
    if builder.opset < 13 and result.shape is not None:
        axes = list(range(axes[0] % len(result.shape), len(result.shape)))
    total = op("Reciprocal", builder.add_list_op("ReduceMax", result, axes=axes))
    return op("Mul", result, op("Div", total, builder.add_fp16_rounding(total)))


def _simulate_cumulative_sum(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    """Added term by term, as the device does, because these sums are often long enough to stop growing."""
    data, axis_array = get_required_input(node, 0), traversal.get_constant_array(node.inputs[1])
    if axis_array is None:
        return node.outputs[0]
    axis, reverse = int(axis_array.item()), node.attributes.get_int("reverse", 0)
    body = builder.create_subgraph_builder()
    previous_sum, term = body.create_subgraph_input(_FLOAT), body.create_subgraph_input(_FLOAT)
    next_sum = body.add_fp16_rounding(body.add_op("Add", previous_sum, term))
    scan_output = body.add_op("Identity", previous_sum if node.attributes.get_int("exclusive", 0) else next_sum)
    slice_shape = builder.add_op("Shape", builder.add_list_op("ReduceSum", data, axes=[axis], keepdims=0))
    zeros = builder.add_op("ConstantOfShape", slice_shape)
    graph = body.build_subgraph([previous_sum, term], [next_sum, scan_output])
    layout: dict[str, Any] = {f"scan_{side}_axes": [axis] for side in ("input", "output")}
    layout |= {f"scan_{side}_directions": [reverse] for side in ("input", "output")}
    return builder.add_node("Scan", zeros, data, output_count=2, body=graph, num_scan_inputs=1, **layout).outputs[1]


def _simulate_einsum(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, inputs = builder.add_op, [get_required_input(node, index) for index in range(len(node.inputs))]
    count = _reapply_op(node, builder, *(op("Expand", 1.0, op("Shape", value)) for value in inputs))
    return _add_sum_error(node, builder, op("Abs", op("Sub", count, 1.0)))


_DOT_PRODUCT_SIMULATORS: dict[tuple[str, str], type[products.DotProductSimulator]] = {
    ("", "MatMul"): products.MatMulSimulator,
    ("", "Gemm"): products.GemmSimulator,
    ("", "Conv"): convolutions.ConvSimulator,
    ("", "ConvTranspose"): convolutions.ConvTransposeSimulator,
    ("com.microsoft", "MatMulNBits"): block_products.MatMulNBitsSimulator,
}
_RULES: dict[tuple[str, str], AccumulationRule] = {
    ("", "Einsum"): _simulate_einsum,
    ("", "ReduceSum"): _simulate_sum,
    ("", "ReduceMean"): _simulate_mean,
    ("", "AveragePool"): _simulate_average_pool,
    ("", "GlobalAveragePool"): _simulate_average_pool,
    ("", "ReduceL1"): _create_positive_sum_rule(),
    ("", "ReduceSumSquare"): _create_positive_sum_rule(),
    ("", "ReduceL2"): _create_positive_sum_rule("Square"),
    ("", "ReduceLogSum"): _create_positive_sum_rule("Exp"),
    ("", "ReduceLogSumExp"): _create_positive_sum_rule("Exp"),
    ("", "CumSum"): _simulate_cumulative_sum,
    ("", "Softmax"): _simulate_softmax,
    **{("", op_type): rule for op_type, rule in activations.ACTIVATION_RULES.items()},
}

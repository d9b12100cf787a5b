"""Elementwise functions that WebGPU evaluates through fp16 intermediates, which cancel near 0 or overflow early.

Each rule takes a node that has been upcast to fp32, and returns its result before the last rounding.
"""

import math

import onnx_ir as ir

from ..graph.probe_builder import ProbeBuilder
from ..graph.traversal import get_required_input
from .error_model import compute_sign


def _simulate_sigmoid(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, round_to_fp16, x = builder.add_op, builder.add_fp16_rounding, get_required_input(node, 0)
    return op("Reciprocal", round_to_fp16(op("Add", round_to_fp16(op("Exp", op("Neg", x))), 1.0)))


def _simulate_tanh(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, x = builder.add_op, get_required_input(node, 0)
    exponential = builder.add_fp16_rounding(op("Exp", op("Mul", op("Abs", x), -2.0)))
    quotient = op("Div", op("Sub", 1.0, exponential), builder.add_fp16_rounding(op("Add", 1.0, exponential)))
    return op("Mul", compute_sign(builder, x), quotient)


def _simulate_elu(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, x = builder.add_op, get_required_input(node, 0)
    exponential = builder.add_fp16_rounding(op("Exp", op("Neg", op("Relu", op("Neg", x)))))
    return op("Add", op("Relu", x), op("Mul", op("Sub", exponential, 1.0), node.attributes.get_float("alpha", 1.0)))


def _simulate_sinh_or_cosh(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op = builder.add_op
    # The exponent is rounded in base 2.
    x = op("Mul", builder.add_fp16_rounding(op("Mul", get_required_input(node, 0), 1 / math.log(2))), math.log(2))
    exponentials = (builder.add_fp16_rounding(op("Exp", value)) for value in (x, op("Neg", x)))
    return op("Mul", op("Sub" if node.op_type == "Sinh" else "Add", *exponentials), 0.5)


def _simulate_asinh_or_acosh(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, round_to_fp16, x = builder.add_op, builder.add_fp16_rounding, get_required_input(node, 0)
    radicand = round_to_fp16(op("Add", round_to_fp16(op("Mul", x, x)), 1.0 if node.op_type == "Asinh" else -1.0))
    logarithm = op("Log", round_to_fp16(op("Add", op("Abs", x), round_to_fp16(op("Sqrt", radicand)))))
    return op("Mul", compute_sign(builder, node.outputs[0]), logarithm)


def _simulate_atanh(node: ir.Node, builder: ProbeBuilder) -> ir.Value:
    op, round_to_fp16, x = builder.add_op, builder.add_fp16_rounding, get_required_input(node, 0)
    quotient = op("Div", round_to_fp16(op("Add", 1.0, x)), round_to_fp16(op("Sub", 1.0, x)))
    return op("Mul", op("Log", round_to_fp16(quotient)), 0.5)


ACTIVATION_RULES = {
    "Acosh": _simulate_asinh_or_acosh,
    "Asinh": _simulate_asinh_or_acosh,
    "Atanh": _simulate_atanh,
    "Cosh": _simulate_sinh_or_cosh,
    "Elu": _simulate_elu,
    "Sigmoid": _simulate_sigmoid,
    "Sinh": _simulate_sinh_or_cosh,
    "Tanh": _simulate_tanh,
}

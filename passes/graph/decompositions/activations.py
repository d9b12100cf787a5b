"""Decompositions of the Gelu operators."""

import math

import onnx_ir as ir

from ..operators import GELU_CUBIC_SCALE, GELU_TANH_SCALE
from .builder import DecompositionBuilder, Outputs

_QUICK_GELU_ALPHA = 1.702


def _build_gelu(builder: DecompositionBuilder, x: ir.Value, *, uses_tanh: bool) -> ir.Value:
    op = builder.add_op
    if uses_tanh:
        polynomial = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), GELU_CUBIC_SCALE), 1.0))
        sigmoidal = op("Tanh", op("Mul", polynomial, GELU_TANH_SCALE))
    else:
        sigmoidal = op("Erf", op("Mul", x, math.sqrt(0.5)))
    return op("Mul", op("Mul", x, 0.5), op("Add", sigmoidal, 1.0))


def decompose_gelu(builder: DecompositionBuilder) -> Outputs:
    """Gelu in either domain, BiasGelu and FastGelu."""
    uses_tanh = builder.node.op_type == "FastGelu" or builder.get_attribute("approximate") == "tanh"
    return [_build_gelu(builder, builder.add_bias(builder.get_input(0), builder.find_input(1)), uses_tanh=uses_tanh)]


def decompose_quick_gelu(builder: DecompositionBuilder) -> Outputs:
    op, x = builder.add_op, builder.get_input(0)
    return [op("Mul", x, op("Sigmoid", op("Mul", x, builder.get_attribute("alpha", _QUICK_GELU_ALPHA))))]


def decompose_gemm_fast_gelu(builder: DecompositionBuilder) -> Outputs:
    product = builder.store_intermediate(builder.add_op("MatMul", builder.get_input(0), builder.get_input(1)))
    return [_build_gelu(builder, builder.add_bias(product, builder.find_input(2)), uses_tanh=True)]


def decompose_bias_split_gelu(builder: DecompositionBuilder) -> Outputs:
    """The first half of the last axis, gated by the Gelu of the second half."""
    x = builder.add_bias(builder.get_input(0), builder.get_input(1))
    half = builder.add_op("Div", builder.add_size(x, -1), 2)
    gate = _build_gelu(builder, builder.add_slice(x, -1, half), uses_tanh=False)
    return [builder.add_op("Mul", builder.add_slice(x, -1, 0, half), gate)]


def decompose_bias_add(builder: DecompositionBuilder) -> Outputs:
    return [builder.add_op("Add", builder.add_bias(builder.get_input(0), builder.get_input(1)), builder.get_input(2))]

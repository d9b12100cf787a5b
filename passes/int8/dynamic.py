"""Write matrix products whose input is quantized at run time, with one scale per row.

A row is a sample or a token. DynamicQuantizeLinear shares one scale between all rows, which makes each row's result
depend on the rest of its batch, so it is used only where the input statically has a single row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder, Operand
from .layers import QuantizableLayer
from .regions import get_relu_upper_bound
from .rewriter import Int8Rewriter
from .schemes import UINT8_WEIGHT_ZERO_POINT

SYMMETRIC_ZERO_POINT = 128
MAX_LEVEL = 255

_MIN_ROW_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class DynamicWeights:
    """The constants of a dynamic layer, shared by all candidate models."""

    quantized_weight: ir.TensorProtocol
    scales: ir.TensorProtocol
    smoothing_factors: ir.TensorProtocol | None
    """The SmoothQuant multiplier of each input channel. Its inverse is folded into the weight."""
    zero_point: int
    """The zero point of every input row. MatMulInteger's CPU kernel takes only a scalar, so it is a constant."""


def has_single_row(input_value: ir.Value) -> bool:
    """Return whether every axis of `input_value` but the last statically has size 1."""
    sizes = traversal.get_static_sizes(input_value)
    return sizes is not None and all(size == 1 for size in sizes[:-1])


def is_non_negative(input_value: ir.Value) -> bool:
    """Return whether the producer of `input_value` guarantees that no element is negative."""
    node = input_value.producer()
    return get_relu_upper_bound(node) is not None or traversal.is_op(node, "Abs", "Sigmoid", "Softmax", "Softplus")


def write_dynamic_layers(rewriter: Int8Rewriter, layers: Mapping[QuantizableLayer, DynamicWeights]) -> None:
    """Replace each product by a MatMulInteger of the same name. Products with the same input share its quantizer."""
    quantizers: dict[tuple[ir.Value, ir.Graph | None, int], Sequence[Operand]] = {}
    for layer, constants in layers.items():
        node, single_row = rewriter.nodes[layer.name], has_single_row(layer.input_value)
        builder, value = rewriter.create_builder(node), traversal.get_required_input(node, 0)
        key = layer.input_value, node.graph, id(constants.smoothing_factors)
        if key not in quantizers:
            if constants.smoothing_factors is not None:
                factors = rewriter.add_constant(f"{layer.name}/smoothing", constants.smoothing_factors)
                value = builder.add_op("Mul", value, factors)
            if single_row:
                quantizers[key] = builder.add_node("DynamicQuantizeLinear", value, output_count=3).outputs
            else:
                quantizers[key] = _quantize_rows(builder, value, constants.zero_point)
        quantized_input, input_scale, zero_point = quantizers[key]
        weight_scales = rewriter.add_constant(f"{layer.name}/weight_scale", constants.scales)
        # ONNX Runtime fuses the single-row pattern into one kernel. It must not fuse the other: that kernel would
        # apply the row scales after the bias.
        scales: list[Operand] = [weight_scales, input_scale]
        scales = [builder.add_op("Mul", input_scale, weight_scales)] if single_row else scales
        weight = rewriter.add_constant(f"{layer.name}/weight_int8", constants.quantized_weight)
        is_unsigned = constants.quantized_weight.dtype == ir.DataType.UINT8
        weight_zero_point = np.array(UINT8_WEIGHT_ZERO_POINT, np.uint8) if is_unsigned else None
        product = builder.add_node("MatMulInteger", quantized_input, weight, zero_point, weight_zero_point)
        product.name = layer.name
        result = builder.add_op("Cast", product.outputs[0], to=int(ir.DataType.FLOAT))
        for scale in scales:
            result = builder.add_op("Mul", result, scale)
        if layer.bias is not None:
            result = builder.add_op("Add", result, node.inputs[2])
        rewriter.replace_subgraph(builder, {node.outputs[0]: result})


def _quantize_rows(builder: NodeBuilder, value: ir.Value, zero_point: int) -> Sequence[Operand]:
    """Return `value` in uint8, the smallest scale of each row that clips nothing, and the zero point."""
    bounds = [
        builder.add_op("Div", builder.add_list_op(op_type, value, axes=[-1]), float(level_count))
        for op_type, level_count in (("ReduceMax", MAX_LEVEL - zero_point), ("ReduceMin", -zero_point))
        if level_count
    ]
    scales, zero = builder.add_op("Max", *bounds, _MIN_ROW_SCALE), np.array(zero_point, np.uint8)
    return builder.add_op("QuantizeLinear", builder.add_op("Div", value, scales), 1.0, zero), scales, zero

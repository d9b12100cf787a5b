"""Divide the input of scaled weights by their channel scales, in the preceding normalization where that is exact."""

from collections.abc import Collection

import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..graph.rewriter import Rewriter
from ..precision.operators import SHAPE_QUERY_OPS, get_known_op_type

_GAIN_AND_BIAS_INPUTS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


def find_gain_inputs(value: ir.Value, consumers: Collection[ir.Node], channel_count: int) -> list[tuple[ir.Node, int]]:
    """Return the constant inputs whose division divides `value`, or none if that would affect more than `consumers`."""
    producer = value.producer()
    readers = (use for use in value.uses() if not traversal.is_op(use.node, *SHAPE_QUERY_OPS))
    is_private = all(node in consumers and index == 0 for node, index in readers) and not value.is_graph_output()
    return _find_producer_gains(producer, channel_count) if producer and is_private and value.index() == 0 else []


def _find_producer_gains(node: ir.Node, channel_count: int) -> list[tuple[ir.Node, int]]:
    constants = [
        (node, index)
        for index, value in enumerate(node.inputs)
        if (tensor := traversal.get_constant(value)) is not None
        if tensor.size == channel_count and lazy_tensors.get_dims(tensor)[-1] == channel_count
    ]
    if indices := _GAIN_AND_BIAS_INPUTS.get(get_known_op_type(node)):
        required = [(node, index) for index in indices if traversal.get_optional_input(node, index) is not None]
        return required if set(required) <= set(constants) else []
    if traversal.is_op(node, "Mul"):
        return constants[:1]
    if traversal.is_op(node, "Add") and len(constants) == 1:
        term = traversal.get_required_input(node, 1 - constants[0][1])
        producer = term.producer()
        if producer and traversal.is_op(producer, "Mul") and len(term.uses()) == 1 and not term.is_graph_output():
            gains = _find_producer_gains(producer, channel_count)
            return gains and gains + constants
    return []


def divide_input(rewriter: Rewriter, value: ir.Value, consumers: list[ir.Node], scales: Array) -> None:
    """Make `consumers`, which are in graph order, read `value / scales` in place of `value`."""
    gains = find_gain_inputs(value, consumers, len(scales))
    for node, index in gains:
        inputs: list[ir.Value | ir.TensorProtocol | None] = list(node.inputs)
        inputs[index] = _divide_constant(traversal.get_constant(node.inputs[index]), scales)
        rewriter.set_inputs(node, inputs)
    for node in dict.fromkeys(node for node, _ in gains):
        node.outputs[0].name = rewriter.names.create_unique_name(f"{node.outputs[0].name}{traversal.RESCALED_SUFFIX}")
    scaled_values: dict[ir.Graph | None, ir.Value] = {}
    for node in () if gains else consumers:
        if node.graph not in scaled_values:
            builder = rewriter.create_builder(node)
            scaled_values[node.graph] = builder.add_op("Mul", value, _divide_constant(None, scales))
            rewriter.insert_nodes(builder, node, before=True)
        rewriter.set_inputs(node, [scaled_values[node.graph], *node.inputs[1:]])


def _divide_constant(tensor: ir.TensorProtocol | None, scales: Array) -> ir.TensorProtocol:
    return ir.Tensor((1 if tensor is None else tensor.numpy()) / scales)

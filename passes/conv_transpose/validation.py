"""Reject invalid ConvTranspose nodes, as the current ONNX Runtime does. Older versions return arbitrary values."""

import math

import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.failure import MatchFailure
from .geometry import ConvTransposeLayer, InvalidNodeFailure, parse_layer


def guard_conv_transposes(model: ir.Model) -> list[str]:
    """Return a message for each invalid node of the annotated `model`, and guard those that depend on an input size."""
    messages, names = [], traversal.NameGenerator(model)
    for node in [node for node in traversal.iter_nodes(model.graph) if traversal.is_op(node, "ConvTranspose")]:
        try:
            layer = parse_layer(node)
        except InvalidNodeFailure as failure:
            messages.append(f"The ConvTranspose {node.name!r} is invalid: {failure}.")
        except MatchFailure:  # The shape of its weight is dynamic.
            continue
        else:
            prefix = f"{node.name}/input_too_small_for_output_shape"
            _insert_size_guards(layer, NodeBuilder(names, model.opset_imports[""], prefix))
    return messages


def _insert_size_guards(layer: ConvTransposeLayer, builder: NodeBuilder) -> None:
    """Make a Gather index out of bounds if `output_shape` exceeds the full result by a stride or more."""
    op, data = builder.add_op, layer.data
    for crop in layer.dynamic_crops:
        axis, shape = layer.axes[crop.axis - 2], op("Shape", data)
        min_size = math.ceil((crop.length - axis.get_output_length(1)) / axis.stride) + 1
        size = op("Cast", op("Gather", shape, [crop.axis]), to=int(ir.DataType.FLOAT))
        index = op("Cast", op("Less", size, float(min_size)), to=int(ir.DataType.INT64))
        data = op("Reshape", data, op("Add", shape, op("Gather", [0], index)))
    if builder.nodes:
        builder.insert_nodes(layer.node, before=True)
        layer.node.replace_input_with(0, data)

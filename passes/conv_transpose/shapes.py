"""The shapes around a ConvTranspose that ONNX's inference gets wrong, or cannot find."""

from contextlib import suppress

import onnx_ir as ir

from ..graph import inference, traversal
from ..graph.failure import MatchFailure
from .geometry import parse_layer


def clear_misinferred_shapes(model: ir.Model) -> set[str | None]:
    """Drop the inferred shapes that cannot be trusted, and name the values that had them."""
    misinferred_values: set[ir.Value] = set()
    _collect_misinferred_values(model.graph, misinferred_values)
    for value in misinferred_values.difference(model.graph.outputs):
        value.shape = None
    return {value.name for value in misinferred_values}


def correct_output_shapes(model: ir.Model, misinferred_names: set[str | None]) -> None:
    """Infer the shapes again, and correct each declared size of an output that rested on the wrong inference."""
    outputs = list(model.graph.outputs)
    declared = [(value.type, value.shape) for value in outputs]
    # `annotate_model` skips graph outputs, so they are temporarily detached.
    model.graph.outputs.clear()
    inference.annotate_model(model)
    model.graph.outputs.extend(outputs)
    for value, (value_type, shape) in zip(outputs, declared, strict=True):
        if value.name in misinferred_names and shape is not None and value.shape is not None:
            shape = _correct_shape(shape, value.shape)
        value.type, value.shape = value_type, shape


def record_ranks(model: ir.Model) -> None:
    """Give each ConvTranspose's input the rank that its weight implies. CoreML takes no input of unknown rank."""
    for node in traversal.iter_nodes(model.graph):
        with suppress(MatchFailure):
            layer = parse_layer(node) if traversal.is_op(node, "ConvTranspose") else None
            if layer and layer.data.shape is None and layer.data.producer() and not layer.data.is_graph_output():
                layer.data.type, layer.data.shape = ir.TensorType(layer.dtype), ir.Shape(layer.implied_input_shape)


def _collect_misinferred_values(graph: ir.Graph, misinferred_values: set[ir.Value]) -> None:
    for node in graph:
        tainted = not misinferred_values.isdisjoint(node.inputs)
        for body in traversal.get_subgraphs(node):
            if tainted:
                misinferred_values.update(body.inputs)
            _collect_misinferred_values(body, misinferred_values)
            tainted = tainted or not misinferred_values.isdisjoint(body.outputs)
        if tainted or (traversal.is_op(node, "ConvTranspose") and _is_misinferred(node)):
            misinferred_values.update(node.outputs)


def _correct_shape(declared: ir.Shape, inferred: ir.Shape) -> ir.Shape:
    if len(declared) != len(inferred):
        return inferred
    pairs = zip(declared, inferred, strict=True)
    return ir.Shape([new if isinstance(old, int) and isinstance(new, int) else old for old, new in pairs])


def _is_misinferred(node: ir.Node) -> bool:
    try:
        return parse_layer(node).is_misinferred
    except MatchFailure:
        return False

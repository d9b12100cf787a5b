"""Prevent ONNX Runtime from fusing a decomposed layer normalization across a Cast into an invalid node.

LayerNormFusion absorbs a Cast before the first ReduceMean, one before Pow and one after Div. The fused node then
reads the input from before those Casts, and the model fails to load unless that has the type of the scale.
"""

import onnx_ir as ir

from ..graph import traversal
from ..precision.operators import get_node_name

_TRANSPARENT_OPS = ("Dropout", "Identity")
"""ONNX Runtime removes these before it fuses."""


def insert_fusion_barriers(model: ir.Model, names: traversal.NameGenerator, reduced_dtype: ir.DataType) -> None:
    """Insert a barrier in each decomposed layer normalization of `model` whose input and scale differ in type."""
    for division in [node for node in traversal.iter_nodes(model.graph) if traversal.is_op(node, "Div")]:
        mean = _find_mean(division)
        scalings = _find_consumers(division.outputs[0], "Mul")
        if mean is None or not scalings:
            continue
        entry, scale_type = traversal.get_required_input(mean, 0), scalings[0].outputs[0].dtype
        cast = _skip_producers(entry, *_TRANSPARENT_OPS).producer()
        outer_type = (traversal.get_required_input(cast, 0) if cast and traversal.is_op(cast, "Cast") else entry).dtype
        if entry.dtype == scale_type:
            if outer_type != scale_type and outer_type in (ir.DataType.FLOAT, reduced_dtype):
                _insert_barrier(entry, names)  # The normalization still fuses, without the Cast.
        elif outer_type != scale_type or not _is_absorbed(entry, mean):
            _insert_barrier(division.outputs[0], names)


def _find_mean(division: ir.Node) -> ir.Node | None:
    """Return the ReduceMean of `(x - ReduceMean(x)) / Sqrt(...)`, or None if `division` is not that Div."""
    centering, root = (_find_producer(traversal.get_required_input(division, index)) for index in (0, 1))
    if centering is None or not traversal.is_op(centering, "Sub") or not traversal.is_op(root, "Sqrt"):
        return None
    mean = _find_producer(traversal.get_required_input(centering, 1))
    return mean if traversal.is_op(mean, "ReduceMean") else None


def _is_absorbed(entry: ir.Value, mean: ir.Node) -> bool:
    """Whether the fusion absorbs the Cast that produces `entry`: only the normalization may read it."""
    is_private = not entry.is_graph_output() and {mean, *mean.outputs[0].consumers()} >= set(entry.consumers())
    return is_private and traversal.is_op(entry.producer(), "Cast")


def _skip_producers(value: ir.Value, *op_types: str) -> ir.Value:
    while (producer := value.producer()) is not None and traversal.is_op(producer, *op_types):
        value = traversal.get_required_input(producer, 0)
    return value


def _find_producer(value: ir.Value) -> ir.Node | None:
    return _skip_producers(value, "Cast", *_TRANSPARENT_OPS).producer()


def _find_consumers(value: ir.Value, op_type: str) -> list[ir.Node]:
    matches = []
    for node in value.consumers():
        if traversal.is_op(node, "Cast", *_TRANSPARENT_OPS):
            matches += _find_consumers(node.outputs[0], op_type)
        elif traversal.is_op(node, op_type):
            matches.append(node)
    return matches


def _insert_barrier(value: ir.Value, names: traversal.NameGenerator) -> None:
    """Route the consumers of `value` through a Reshape to its own shape, which copies nothing and is not removed."""
    producer, uses = value.producer(), list(value.uses())
    assert producer is not None and producer.graph is not None
    prefix = f"{get_node_name(producer)}_barrier"
    shape = ir.val(names.create_unique_name(f"{prefix}_shape"), ir.DataType.INT64)
    result = ir.Value(name=names.create_unique_name(f"{prefix}_output"), type=value.type, shape=value.shape)
    nodes = [
        ir.node("Shape", [value], outputs=[shape], name=names.create_unique_name(f"{prefix}_Shape")),
        ir.node("Reshape", [value, shape], outputs=[result], name=names.create_unique_name(f"{prefix}_Reshape")),
    ]
    producer.graph.insert_after(producer, nodes)
    for node, index in uses:
        node.replace_input_with(index, result)

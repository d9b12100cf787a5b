"""Predict the constant folding that ONNX Runtime applies before it assigns nodes to providers."""

from collections.abc import Iterator

import onnx_ir as ir

from burnish.passes import traversal

_MAX_VISITED_VALUES = 100
"""The search limit of `is_constant`, which makes the cost of a rule independent of graph size."""

_DATA_DEPENDENT_SHAPE_OPS = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")
_SHAPE_INPUT_SLICES = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), slice(1, None)),
}


def is_constant(value: ir.Value | None, *, shapes_fixed: bool = False) -> bool:
    """Whether `value` is constant after folding. An omitted optional input (None) counts as constant."""
    pending = [] if value is None or traversal.get_constant(value) is not None else [value]
    visited = set(pending)
    while pending:
        producer = pending.pop().producer()
        sources = None if producer is None else _get_folding_dependencies(producer, shapes_fixed=shapes_fixed)
        if sources is None or len(visited) > _MAX_VISITED_VALUES:
            return False
        pending.extend(set(sources) - visited)
        visited.update(sources)
    return True


def iter_unfolded_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes that remain after constant folding and the removal of Identity and Dropout."""
    folded: set[ir.Value] = set()
    for node in traversal.iter_nodes(model.graph):
        sources = _get_folding_dependencies(node)
        if sources is not None and folded.issuperset(sources):
            folded.update(node.outputs)
        elif not traversal.is_op(node, "Identity", "Dropout"):
            yield node


def find_data_dependent_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes whose output shapes depend on input values, which `fix_shapes` cannot make static."""
    dependent_nodes: set[ir.Node] = set()
    for node in traversal.iter_nodes(model.graph):
        shape_inputs = node.inputs[_SHAPE_INPUT_SLICES.get(node.op_type, slice(0))]
        if (
            traversal.is_op(node, *_DATA_DEPENDENT_SHAPE_OPS)
            or not dependent_nodes.isdisjoint(node.predecessors())
            or not all(is_constant(value, shapes_fixed=True) for value in shape_inputs)
        ):
            dependent_nodes.add(node)
    return dependent_nodes


def _get_folding_dependencies(node: ir.Node, *, shapes_fixed: bool = False) -> list[ir.Value] | None:
    """Return the values that must be constant for `node` to be folded, or None if it is never folded."""
    if traversal.is_op(node, "Shape", "Size") and (shapes_fixed or traversal.is_static(node.inputs[0])):
        return []
    if node.op_type in (*traversal.RANDOM_OPERATORS, "DequantizeLinear") or traversal.get_subgraphs(node):
        return None
    return [value for value in node.inputs if value is not None and traversal.get_constant(value) is None]

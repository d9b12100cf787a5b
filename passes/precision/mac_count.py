"""MAC counts and reduction lengths of compute-bound nodes."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from ..graph import traversal
from .operators import COMPUTE_BOUND_OPS, get_known_op_type, get_node_name

ObservedShapes = Mapping[ir.Value, tuple[int, ...]]
"""Shapes that were seen in a run. Any other value has its inferred shape, in which an unknown size counts as 1."""


def count_macs_by_node(model: ir.Model, shapes: ObservedShapes) -> dict[str, int]:
    """Return the MAC count of each compute-bound node, by name."""
    nodes = (node for node in traversal.iter_nodes(model.graph) if get_known_op_type(node) in COMPUTE_BOUND_OPS)
    return {get_node_name(node): count_macs(node, shapes) for node in nodes}


def find_dynamic_shape_values(graph: ir.Graph) -> list[ir.Value]:
    """Return the operands and results with a dynamic shape of the compute-bound nodes of `graph`."""
    nodes = (node for node in graph if get_known_op_type(node) in COMPUTE_BOUND_OPS)
    values = (value for node in nodes for value in (*node.inputs[:2], node.outputs[0]))
    named = dict.fromkeys(value for value in values if value is not None and value.name)
    return [value for value in named if not traversal.is_static(value)]


def count_macs(node: ir.Node, shapes: ObservedShapes) -> int:
    if get_known_op_type(node) not in COMPUTE_BOUND_OPS:
        return 0
    op, (data, weight, recurrent_weight) = get_known_op_type(node), _resolve_input_shapes(node, shapes)
    result = math.prod(_resolve_shape(node.outputs[0], shapes))
    if op == "ConvTranspose":
        return max(math.prod(data) * math.prod(weight[1:]), math.prod(weight))
    if op in ("GRU", "LSTM", "RNN"):
        return math.prod(data[:-1]) * (math.prod(weight) + math.prod(recurrent_weight))
    # Every weight is used at least once, which is all that can be said when the result's shape is unknown.
    return max(result * get_reduction_length(node, shapes), math.prod(weight) if op != "Einsum" else 1)


def get_reduction_length(node: ir.Node, shapes: ObservedShapes) -> int:
    """Return the number of products in each output element of a compute-bound `node`."""
    op, (left, right, _) = get_known_op_type(node), _resolve_input_shapes(node, shapes)
    if op in ("Conv", "FusedConv"):
        return math.prod(right[1:])
    if op == "ConvTranspose":
        strides = math.prod(node.attributes.get_ints("strides", ()))
        return max(math.prod(right[:1] + right[2:]) // node.attributes.get_int("group", 1) // strides, 1)
    if op == "Einsum":
        return _get_einsum_reduction_length(node, shapes)
    if op == "MatMulNBits":
        return node.attributes.get_int("K", 1)
    if op.endswith("Attention"):  # Each result takes its share of two products over the keys.
        return 2 * math.prod(right[-2:-1])
    from_left = left[-2:-1] if node.attributes.get_int("transA", 0) else left[-1:]
    from_right = right[-1:] if node.attributes.get_int("transB", 0) or op in ("GRU", "LSTM", "RNN") else right[-2:][:1]
    return max((*from_left, *from_right, 1))


def get_pool_size(node: ir.Node) -> float:
    """Return the window size of an average pool, or infinity if it is unknown."""
    if node.op_type == "AveragePool":
        return math.prod(node.attributes["kernel_shape"].as_ints())
    shape = None if node.inputs[0] is None else node.inputs[0].shape
    return math.inf if shape is None else math.prod(size if isinstance(size, int) else math.inf for size in shape[2:])


def _get_einsum_reduction_length(node: ir.Node, shapes: ObservedShapes) -> int:
    terms, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, value in zip(terms.split(","), node.inputs, strict=False):
        before, _, after = term.partition("...")
        shape = _resolve_shape(value, shapes)
        for letter, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            sizes[letter] = max(size, sizes.get(letter, 1))
    summed = (letter for letter in sizes if (letter not in result if arrow else terms.count(letter) > 1))
    return math.prod(sizes[letter] for letter in summed)


def _resolve_input_shapes(node: ir.Node, shapes: ObservedShapes) -> list[tuple[int, ...]]:
    return [_resolve_shape(traversal.get_optional_input(node, index), shapes) for index in range(3)]


def _resolve_shape(value: ir.Value | None, shapes: ObservedShapes) -> tuple[int, ...]:
    if value is None:
        return ()
    if value in shapes:
        return shapes[value]
    return tuple(1 if size is None else size for size in traversal.get_static_sizes(value) or ())

"""Trace values through data-movement operators and casts."""

from collections.abc import Iterator

import onnx_ir as ir

from burnish.passes import operators, traversal

from ..inputs import Dim, get_interface_dims

Use = tuple[ir.Node, int]
"""A consumer node and its input index."""

_FORWARDING_OPS = operators.REARRANGEMENT_OPS | operators.SELECTION_OPS | {"Cast", "CastLike", "Pad"}
"""Operators whose outputs hold elements of their first input, possibly cast."""


def find_compute_uses(start: ir.Value, model: ir.Model) -> Iterator[Use]:
    """Yield the uses that compute with the elements of `start`, including in subgraphs and local functions."""
    pending, visited = [start], {start}
    while pending:
        for node, index in pending.pop().uses():
            if function := model.functions.get(node.op_identifier()):
                next_values = list(function.inputs[index : index + 1])
            elif (index == 0 and node.op_type in _FORWARDING_OPS) or (index > 0 and node.op_type == "Where"):
                next_values = list(node.outputs)
            else:
                # Ids and lengths are often concatenated with a start token, or offset.
                next_values = list(node.outputs) if node.op_type == "Concat" or _preserves_integers(node, start) else []
                if node.op_type not in ("Shape", "Size"):
                    yield node, index
            pending += [value for value in next_values if value not in visited]
            visited.update(next_values)


def is_cast_to_float(start: ir.Value) -> bool:
    """Whether the elements of the integer tensor `start` are converted to floats, after data movement only."""
    pending = [start]
    while pending:
        for node, index in pending.pop().uses():
            if index != 0:
                continue
            is_float_cast = node.op_type == "Cast" and ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
            if is_float_cast or node.op_type == "DequantizeLinear":
                return True
            if node.op_type in _FORWARDING_OPS:
                pending += node.outputs
    return False


def _preserves_integers(node: ir.Node, start: ir.Value) -> bool:
    if start.dtype is None or not start.dtype.is_integer() or node.op_type not in ("Add", "Clip", "Max", "Min"):
        return False
    constants = [tensor for value in node.inputs if (tensor := traversal.get_constant(value)) is not None]
    return bool(constants) and all(tensor.size == 1 and tensor.dtype.is_integer() for tensor in constants)


def get_weight_dims(value: ir.Value | None) -> tuple[Dim, ...]:
    """Return the dims of a weight, looking through casts and dequantization."""
    while value and (node := value.producer()) and traversal.is_op(node, "Cast", "DequantizeLinear", "Identity"):
        value = node.inputs[0]
    if value is None:
        return ()
    tensor = traversal.get_constant(value)
    return (get_interface_dims(value) or ()) if tensor is None else tuple(tensor.shape.numpy())


def get_table_size(node: ir.Node, index: int) -> int | None:
    """Return the row count of the embedding that input `index` of `node` indexes, if any."""
    if node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized") and index == 1:
        dims, axis = get_weight_dims(node.inputs[0]), node.attributes.get_int("axis", 0)
    elif node.op_type == "EmbedLayerNormalization" and index in (0, 1) and len(node.inputs) > 2 + 2 * index:
        dims, axis = get_weight_dims(node.inputs[2 + 2 * index]), 0
    elif node.op_type == "OneHot" and index == 0:
        return None if (depth := traversal.get_constant_array(node.inputs[1])) is None else int(depth.item())
    else:
        return None
    row_count = dims[axis] if -len(dims) <= axis < len(dims) else None
    return row_count if isinstance(row_count, int) else None


def find_source_node(value: ir.Value | None) -> ir.Node | None:
    """Return the producer of `value`, looking through data movement and casts."""
    node = value.producer() if value else None
    while node is not None and node.op_type in _FORWARDING_OPS and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def _find_position_offset(indices: ir.Value | None) -> int | None:
    """Return the first position if `indices` is `range + offset` or `cumsum(mask) * mask + offset`."""
    node, offset = find_source_node(indices), 0
    if node and traversal.is_op(node, "Add") and (added := get_scalar_operand((node, 0))) is not None:
        node, offset = find_source_node(node.inputs[0]), int(added)
    if traversal.is_op(node, "Range"):
        return offset
    for _ in range(2):
        if node and traversal.is_op(node, "Mul", "Add"):
            node = find_source_node(node.inputs[0])
    return offset + 1 if traversal.is_op(node, "CumSum") else None


def infer_max_sequence_length(model: ir.Model) -> int | None:
    """Return the row count of the position embedding: a constant sliced to the input length or indexed by a range."""
    limits = []
    for node in traversal.iter_nodes(model.graph):
        if traversal.is_op(node, "Gather") and traversal.get_constant(node.inputs[0]) is not None:
            position_offset, row_count = _find_position_offset(node.inputs[1]), get_table_size(node, 1)
            limits.append(row_count - position_offset if row_count and position_offset is not None else None)
        elif (
            traversal.is_op(node, "Slice")
            and len(node.inputs) > 3
            and traversal.is_op(find_source_node(node.inputs[2]), "Shape")
        ):
            table, axes = traversal.get_constant(node.inputs[0]), traversal.get_constant_array(node.inputs[3])
            if table is not None and len(table.shape) > 1 and axes is not None and axes.size == 1:
                limits.append(table.shape.numpy()[axes.item()])
    return min((limit for limit in limits if limit and limit > 1), default=None)


def get_scalar_operand(use: Use) -> float | None:
    """Return the other operand of a binary node, if it is a scalar constant."""
    node, index = use
    tensor = traversal.get_constant(node.inputs[1 - index]) if len(node.inputs) == 2 else None
    if tensor is None or tensor.size != 1 or not (tensor.dtype.is_integer() or tensor.dtype.is_floating_point()):
        return None
    scalar: float = tensor.numpy().item()
    return scalar

"""Revert memory-bound nodes to fp32 where their Casts would cost more than fp16 saves."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from ..graph import traversal
from ..precision.operators import (
    DATA_MOVEMENT_OPS,
    SHAPE_QUERY_OPS,
    get_known_op_type,
    is_compute_bound,
    is_stored_weight,
)
from .type_signatures import Fp16TypeSignature


def find_unprofitable_nodes(
    fp16_signatures: Mapping[ir.Node, Fp16TypeSignature],
    forced_nodes: Collection[ir.Node],
    fp16_graph_io: Collection[str],
) -> set[ir.Node]:
    """Return the nodes of `fp16_signatures` to revert, never `forced_nodes`. `fp16_graph_io` names fp16 values."""
    cast_counter = _CastCounter(fp16_signatures, fp16_graph_io)
    memory_bound_nodes = [node for node in fp16_signatures if node not in forced_nodes and not is_compute_bound(node)]
    reverted: set[ir.Node] = set()

    def revert_if_profitable(nodes: Sequence[ir.Node], min_saved_casts: int) -> None:
        if cast_counter.set_precision(nodes, to_fp16=False) >= min_saved_casts:
            reverted.update(nodes)
        else:
            cast_counter.set_precision(nodes, to_fp16=True)

    # A component justifies one Cast for each arithmetic node, but a single arithmetic node justifies none.
    for component in _find_connected_components(memory_bound_nodes):
        arithmetic_count = sum(get_known_op_type(node) not in DATA_MOVEMENT_OPS for node in component)
        revert_if_profitable(component, arithmetic_count + 1 if arithmetic_count > 1 else 1)
    for node in (*memory_bound_nodes, *reversed(memory_bound_nodes)):
        if node not in reverted and not cast_counter.is_interior_node(node):
            revert_if_profitable([node], 1 if get_known_op_type(node) in DATA_MOVEMENT_OPS else 2)
    return reverted


def _find_connected_components(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    unvisited = dict.fromkeys(nodes)
    while unvisited:
        component = [unvisited.popitem()[0]]
        for node in component:
            for neighbor in (*node.predecessors(), *node.successors()):
                if neighbor in unvisited:
                    del unvisited[neighbor]
                    component.append(neighbor)
        yield component


class _CastCounter:
    """Counts Casts as nodes change precision. A value needs one if it has both fp16 and fp32 references."""

    def __init__(self, fp16_signatures: Mapping[ir.Node, Fp16TypeSignature], fp16_graph_io: Collection[str]) -> None:
        self._values_by_node = {node: _list_converted_values(node, each) for node, each in fp16_signatures.items()}
        self._fp16_reference_counts = Counter(value for values in self._values_by_node.values() for value in values)
        self._total_reference_counts = {value: _count_typed_references(value) for value in self._fp16_reference_counts}
        for value in self._fp16_reference_counts:
            if value.name in fp16_graph_io:
                self._fp16_reference_counts[value] += value.is_graph_input() + value.is_graph_output()

    def is_interior_node(self, node: ir.Node) -> bool:
        return not any(map(self._needs_cast, self._values_by_node[node]))

    def set_precision(self, nodes: Sequence[ir.Node], *, to_fp16: bool) -> int:
        """Change the precision of `nodes`, and return the number of Casts that this saves."""
        saved = 0
        for node in nodes:
            for value in self._values_by_node[node]:
                saved += self._needs_cast(value)
                self._fp16_reference_counts[value] += 1 if to_fp16 else -1
                saved -= self._needs_cast(value)
        return saved

    def _needs_cast(self, value: ir.Value) -> bool:
        return 0 < self._fp16_reference_counts[value] < self._total_reference_counts[value]


def _list_converted_values(node: ir.Node, signature: Fp16TypeSignature) -> list[ir.Value]:
    """Constants are omitted, since they are converted without a Cast."""
    values = [node.inputs[index] for index in signature.inputs] + [node.outputs[index] for index in signature.outputs]
    return [value for value in values if value is not None and not is_stored_weight(value)]


def _count_typed_references(value: ir.Value) -> int:
    """Count the producer and consumers that constrain the type of `value`. Cast, Shape and Size do not."""
    consumer_count = sum(not traversal.is_op(node, "Cast", *SHAPE_QUERY_OPS) for node, _ in value.uses())
    return consumer_count + value.is_graph_output() + (not traversal.is_op(value.producer(), "Cast"))

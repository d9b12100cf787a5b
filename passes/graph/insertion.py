"""Find where the nodes that replace several values can be inserted, so that the graph stays topologically sorted."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from . import traversal
from .builder import get_graph
from .failure import MatchFailure


def plan_insertion(
    new_nodes: Sequence[ir.Node], producers: Mapping[ir.Value, ir.Node]
) -> tuple[ir.Node, list[ir.Node]]:
    """Return the last of `producers`, and the nodes up to it that depend on a key and must move after `new_nodes`."""
    segment = _find_enclosing_segment(set(producers.values()))
    dependent_values, dependents = set(producers), []
    for node in segment[1:]:
        nested = (inner for subgraph in traversal.get_subgraphs(node) for inner in traversal.iter_nodes(subgraph))
        if any(not dependent_values.isdisjoint(consumer.inputs) for consumer in (node, *nested)):
            dependents.append(node)
            dependent_values.update(node.outputs)
    for node in new_nodes:
        if not dependent_values.isdisjoint(node.inputs):
            raise MatchFailure(t"{node} consumes a value that depends on a replaced one, which would be a cycle")
    return segment[-1], dependents


def _find_enclosing_segment(nodes: Collection[ir.Node]) -> list[ir.Node]:
    """Return the shortest run of consecutive nodes that contains `nodes`, in time proportional to its length."""
    start, *others = nodes
    segment, missing = deque([start]), set(others)
    # onnx-ir has no public accessor for the neighbors of a node. The box at both ends of its list holds None.
    left = right = get_graph(start)._nodes._value_ids_to_boxes[id(start)]
    while missing:
        assert left.prev.value is not None or right.next.value is not None, "the nodes are in different graphs"
        if left.prev.value is not None:
            segment.appendleft(left.prev.value)
            left = left.prev
        if right.next.value is not None:
            segment.append(right.next.value)
            right = right.next
        missing -= {segment[0], segment[-1]}
    indices = [index for index, node in enumerate(segment) if node in nodes]
    return list(segment)[indices[0] : indices[-1] + 1]

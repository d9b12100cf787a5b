"""The dependencies between floating-point values, across subgraph boundaries and loop iterations."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import NamedTuple

import onnx_ir as ir

from ..graph import inference, traversal
from .operators import (
    BOUNDED_OUTPUT_OPS,
    COMPUTE_BOUND_OPS,
    DATA_MOVEMENT_OPS,
    FLOAT_DTYPES,
    NORMALIZATION_OPS,
    SHAPE_QUERY_OPS,
    get_known_op_type,
)
from .value_provenance import iter_dataflow

_FIRST_CACHE_INPUT_INDEX = 3
_NORMALIZING_OPS = (BOUNDED_OUTPUT_OPS | NORMALIZATION_OPS | {"GRU", "LSTM"}) - {"BatchNormalization"}
"""At inference, BatchNormalization is an affine map."""


class DataflowEdge(NamedTuple):
    source: ir.Value
    result: ir.Value
    node: ir.Node | None
    """None where the value crosses a subgraph boundary, or an attention operator appends to its cache."""


class PathLength(NamedTuple):
    layer_count: int = 0
    arithmetic_count: int = 0
    """The nodes that compute, layers included."""


def is_arithmetic(node: ir.Node | None) -> bool:
    """Whether `node` computes new numbers. Rounding a copied number a second time adds no error."""
    if node is None or traversal.is_op(node, "Cast", "Constant", "TensorScatter", *SHAPE_QUERY_OPS):
        return False
    return get_known_op_type(node) not in DATA_MOVEMENT_OPS or node.attributes.get_string("reduction", "none") != "none"


def is_normalizing(node: ir.Node | None) -> bool:
    """Whether the magnitude of the result of `node` is independent of that of its input."""
    return get_known_op_type(node) in _NORMALIZING_OPS


class DataflowGraph:
    """An index of the edges between the floating-point values of an annotated graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._outgoing: dict[ir.Value, list[DataflowEdge]] = defaultdict(list)
        self._incoming: dict[ir.Value, list[DataflowEdge]] = defaultdict(list)
        for edge in _iter_edges(graph):
            if _may_be_float(edge.source) and _may_be_float(edge.result):
                self._outgoing[edge.source].append(edge)
                self._incoming[edge.result].append(edge)

    def traverse_edges(
        self, starts: Iterable[ir.Value], edge_filter: Callable[[DataflowEdge], bool], *, backward: bool = False
    ) -> list[DataflowEdge]:
        """Return the edges that are reachable from `starts` through edges for which `edge_filter` is true."""
        pending = list(dict.fromkeys(starts))
        visited, edges = set(pending), []
        while pending:
            for edge in filter(edge_filter, (self._incoming if backward else self._outgoing)[pending.pop()]):
                edges.append(edge)
                if (value := edge.source if backward else edge.result) not in visited:
                    visited.add(value)
                    pending.append(value)
        return edges

    def compute_distances(self, start: ir.Value, *, backward: bool = False) -> dict[ir.Value, PathLength]:
        """Return the shortest distance between `start` and each value that is reachable from it."""
        distances: dict[ir.Value, PathLength] = {}
        order = count()
        queue = [(PathLength(), next(order), start)]
        while queue:
            distance, _, value = heapq.heappop(queue)
            if value in distances:
                continue
            distances[value] = distance
            for source, result, node in (self._incoming if backward else self._outgoing)[value]:
                layer_count = distance.layer_count + (get_known_op_type(node) in COMPUTE_BOUND_OPS)
                extended = PathLength(layer_count, distance.arithmetic_count + is_arithmetic(node))
                heapq.heappush(queue, (extended, next(order), source if backward else result))
        return distances

    def find_unnormalized_consumers(self, starts: Iterable[ir.Value]) -> list[ir.Node]:
        """Return the nodes that read `starts` or a value that scales with them, the normalizing nodes included."""
        starts = list(starts)
        scaling = self.traverse_edges(starts, lambda edge: not is_normalizing(edge.node))
        values = dict.fromkeys([*starts, *(edge.result for edge in scaling)])
        return get_nodes(edge for value in values for edge in self._outgoing[value])


def get_nodes(edges: Iterable[DataflowEdge]) -> list[ir.Node]:
    return list(dict.fromkeys(edge.node for edge in edges if edge.node is not None))


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype in FLOAT_DTYPES


def _iter_edges(graph: ir.Graph) -> Iterator[DataflowEdge]:
    for node, sources, results in iter_dataflow(graph):
        if node is not None and get_known_op_type(node).endswith("Attention"):
            caches = [value for value in node.inputs[_FIRST_CACHE_INPUT_INDEX:] if value is not None]
            yield from (DataflowEdge(source, result, None) for source in caches for result in results[1:])
        if get_known_op_type(node) not in SHAPE_QUERY_OPS:
            operands = sources[:1] if get_known_op_type(node) == "CastLike" else sources
            yield from (DataflowEdge(source, result, node) for source in operands for result in results)
    for node in traversal.iter_nodes(graph):
        for _, entries, results, _ in inference.iter_control_flow_paths(node):
            yield from (DataflowEdge(result, entry, None) for entry in entries for result in results)

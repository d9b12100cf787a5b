"""Find the state that a caller may feed back from an output to an input, and the nodes that update it.

No graph says that it is fed back, and a residual network has the structure of an integrator. So there are two levels.
Any input that may be state keeps its elementwise path to the output in fp32, which costs no layer. Layers on the
path are kept only with further evidence: see `_is_confirmed_recurrence`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from .dataflow import DataflowEdge, DataflowGraph, PathLength, get_nodes, is_arithmetic, is_normalizing
from .operators import (
    COMPUTE_BOUND_OPS,
    DATA_MOVEMENT_OPS,
    FLOAT_DTYPES,
    get_known_op_type,
    is_compute_bound,
    is_constant,
)

_STATE_NAME_PATTERN = re.compile(r"(?<![a-z])(?<!hidden_)(states?|[hc][x0]|[hc]_?in|carry|memory|recurrent)(?![a-z])")
_GATE_OPS = ("HardSigmoid", "Sigmoid", "Tanh")
_RECURRENT_OPS = ("GRU", "LSTM", "RNN")
_CACHE_READER_OPS = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "Shape")
"""Fused attention only appends to its cache."""
_INITIAL_STATE_INDEX = 5
_MAX_CELL_LAYER_COUNT = 2
"""The longest path through a GRU cell passes the reset gate's layer and the candidate's."""
_MARGINAL_SPECTRAL_RADII = (0.99, 1.0005)
_MAX_TRANSITION_SIZE = 512

type _Distances = Mapping[ir.Value, Mapping[ir.Value, PathLength]]


@dataclass(frozen=True)
class Recurrence:
    """One input that may be fed from one output."""

    input: ir.Value
    output: ir.Value
    nodes: Sequence[ir.Node]
    """The nodes on the path from `input` to `output`, and the elementwise nodes that compute their other operands."""
    is_integrator: bool
    """The update has no gate, so one step may show only a small fraction of the error of its input."""
    may_grow: bool
    """Nothing on any path from `input` to `output` bounds the state, so later steps may exceed the observed range."""


@dataclass(frozen=True)
class _Cycle:
    """The paths from a graph input to a graph output."""

    input: ir.Value
    output: ir.Value
    distance: PathLength
    layer_counts: Mapping[DataflowEdge, int]
    """For each edge, the number of layers on the shortest of the paths through it."""

    def get_nodes(self, max_layer_count: float = math.inf) -> list[ir.Node]:
        return get_nodes(edge for edge, count in self.layer_counts.items() if count <= max_layer_count)


def find_recurrences(graph: ir.Graph, dataflow: DataflowGraph) -> list[Recurrence]:
    """Return the recurrences of an annotated graph. A cache that is only copied or appended to is not one."""
    distances = {value: dataflow.compute_distances(value) for value in graph.inputs if _may_be_state(value, graph)}
    pairs = _match_pairs(graph, distances)
    nearest = {value: distances[pair[0]][pair[1]] for pair in reversed(pairs) for value in pair}
    recurrences = []
    for source, result in pairs:
        distance = distances[source][result]
        # A step needs a new input, which is one that is not a nearer match for an output itself.
        others = (nearest.get(value) for value in traversal.get_required_graph_inputs(graph) if value is not source)
        is_driven = any(other is None or (other != PathLength() and other[0] >= distance[0]) for other in others)
        is_driven = is_driven and (distance.layer_count == 0 or _reads_other_input(dataflow, source, result))
        if not is_driven and not _has_state_name(source):
            continue
        readouts = (value for value in graph.outputs if value is not result and value in distances[source])
        has_readout = any(nearest.get(value, distance) >= distance for value in readouts)
        cycle = _trace_cycle(dataflow, source, result, distances[source])
        is_confirmed = _is_confirmed_recurrence(cycle, has_readout=has_readout)
        if recurrence := _select_nodes(dataflow, cycle, is_confirmed=is_confirmed):
            recurrences.append(recurrence)
    return recurrences


def _reads_other_input(dataflow: DataflowGraph, source: ir.Value, result: ir.Value) -> bool:
    """Whether `result` depends on a float input other than `source`, or on a Cast or an embedding of integers."""
    return any(
        (edge.source is not source and edge.source.is_graph_input())
        or any(value and value.dtype not in FLOAT_DTYPES and not is_constant(value) for value in _get_data_inputs(edge))
        for edge in dataflow.traverse_edges([result], lambda _: True, backward=True)
    )


def _get_data_inputs(edge: DataflowEdge) -> Sequence[ir.Value | None]:
    """Return the inputs of the node that produces the source of `edge`, if it may turn integers into floats."""
    producer = edge.source.producer()
    return producer.inputs if producer and get_known_op_type(producer) in ("Cast", "Gather", "OneHot") else ()


def _trace_cycle(
    dataflow: DataflowGraph, source: ir.Value, result: ir.Value, before: Mapping[ir.Value, PathLength]
) -> _Cycle:
    after = dataflow.compute_distances(result, backward=True)
    layer_counts = {
        edge: before[edge.source].layer_count
        + (get_known_op_type(edge.node) in COMPUTE_BOUND_OPS)
        + after[edge.result].layer_count
        for edge in dataflow.traverse_edges([source], lambda edge: edge.result in after)
    }
    return _Cycle(source, result, before[result], layer_counts)


def _select_nodes(dataflow: DataflowGraph, cycle: _Cycle, *, is_confirmed: bool) -> Recurrence | None:
    """Return the part of `cycle` that must stay in fp32, or None if no arithmetic is in it."""
    if is_confirmed:
        limit = max(cycle.distance.layer_count, _MAX_CELL_LAYER_COUNT if _is_recurrent_cell(cycle.get_nodes()) else 1)
        edges = [edge for edge, count in cycle.layer_counts.items() if count <= limit]
    else:
        edges = dataflow.traverse_edges(
            [cycle.input], lambda edge: cycle.layer_counts.get(edge) == 0 and not is_normalizing(edge.node)
        )
    arithmetic = {get_known_op_type(node) for node in get_nodes(edges) if is_arithmetic(node)}
    if not arithmetic or not any(edge.result is cycle.output for edge in edges):
        return None
    operands = dataflow.traverse_edges([edge.result for edge in edges], _is_elementwise, backward=True)
    is_integrator = is_confirmed and arithmetic.isdisjoint((*_GATE_OPS, *_RECURRENT_OPS))
    may_grow = is_integrator and len(edges) == len(cycle.layer_counts)
    return Recurrence(cycle.input, cycle.output, get_nodes([*edges, *operands]), is_integrator, may_grow)


def _may_be_state(value: ir.Value, graph: ir.Graph) -> bool:
    """An input with a default value may be an initial state, unless it is one of many overridable weights."""
    is_fused_cache = all(get_known_op_type(node) in _CACHE_READER_OPS for node in value.consumers())
    if value.dtype not in FLOAT_DTYPES or is_fused_cache:
        return False
    return not value.is_initializer() or any(value.shape == output.shape for output in graph.outputs)


def _has_state_name(value: ir.Value) -> bool:
    return _STATE_NAME_PATTERN.search((value.name or "").lower()) is not None


def _is_elementwise(edge: DataflowEdge) -> bool:
    """Whether `edge` passes neither a layer nor an embedding table."""
    node = edge.node
    return node is None or not is_compute_bound(node) or get_known_op_type(node) in DATA_MOVEMENT_OPS - {"Gather"}


def _match_pairs(graph: ir.Graph, distances: _Distances) -> list[tuple[ir.Value, ir.Value]]:
    """Match each output to its nearest input of a compatible shape, and to any other that is as many layers away."""
    candidates = [
        (source, result)
        for source, reached in distances.items()
        for result in graph.outputs
        if result in reached and _have_compatible_shapes(source, result)
    ]
    candidates.sort(key=lambda pair: distances[pair[0]][pair[1]])
    matched_inputs: set[ir.Value] = set()
    matched_costs: dict[ir.Value, PathLength] = {}
    pairs = []
    for source, result in candidates:
        cost = distances[source][result]
        if source in matched_inputs:
            continue
        if result not in matched_costs:
            matched_inputs.add(source)
            matched_costs[result] = cost
        if cost.layer_count == matched_costs[result].layer_count:
            pairs.append((source, result))
    return pairs


def _have_compatible_shapes(source: ir.Value, result: ir.Value) -> bool:
    expected, actual = traversal.get_static_sizes(source), traversal.get_static_sizes(result)
    if expected is None or actual is None:
        return True
    return len(expected) == len(actual) and all(a == b or None in (a, b) for a, b in zip(expected, actual, strict=True))


def _is_confirmed_recurrence(cycle: _Cycle, *, has_readout: bool) -> bool:
    """Whether the model is recurrent rather than feed-forward. `has_readout`: another output depends on the input."""
    nodes, is_short = cycle.get_nodes(), cycle.distance.layer_count <= 1
    if _has_state_name(cycle.input):
        return True
    direct = (edge for edge, count in cycle.layer_counts.items() if count <= 1)
    if recurrent := [
        (node, source) for source, _, node in direct if node and get_known_op_type(node) in _RECURRENT_OPS
    ]:
        return any(source in node.inputs[_INITIAL_STATE_INDEX:] for node, source in recurrent)
    if has_readout:
        return is_short or _is_recurrent_cell(nodes)
    # The state is the only output: a gate multiplies it, Tanh bounds it, or its transition matrix barely decays.
    is_gated = "Mul" in map(get_known_op_type, cycle.get_nodes(0)) or traversal.is_op(cycle.output.producer(), "Tanh")
    if is_gated and _is_recurrent_cell(nodes) and not any("Conv" in node.op_type for node in nodes):
        return True
    return is_short and any(map(_is_marginally_stable, cycle.get_nodes(1)))


def _is_recurrent_cell(cycle: Sequence[ir.Node]) -> bool:
    """Whether `cycle` is gated, with at most `_MAX_CELL_LAYER_COUNT` layers in sequence."""
    members, depths = set(cycle), dict[ir.Node, int]()
    for graph in {node.graph for node in cycle}:
        for node in filter(members.__contains__, graph or ()):
            depth = max((depths.get(each, 0) for each in node.predecessors()), default=0)
            depths[node] = depth + (get_known_op_type(node) in COMPUTE_BOUND_OPS)
    return any(get_known_op_type(node) in _GATE_OPS for node in cycle) and max(depths.values()) <= _MAX_CELL_LAYER_COUNT


def _is_marginally_stable(node: ir.Node) -> bool:
    """Whether `node` multiplies by a square matrix whose largest eigenvalue is just inside the unit circle."""
    low, high = _MARGINAL_SPECTRAL_RADII
    for tensor in map(traversal.get_constant, node.inputs[:2] if get_known_op_type(node) in ("Gemm", "MatMul") else ()):
        is_square = tensor is not None and len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1]
        if tensor is not None and is_square and 0 < tensor.size <= _MAX_TRANSITION_SIZE**2:
            eigenvalues = np.linalg.eigvals(np.nan_to_num(tensor.numpy()).astype(np.float64))
            return bool(low <= np.abs(eigenvalues).max() <= high)
    return False

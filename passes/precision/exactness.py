"""Slice backwards from the inputs that need full fp32 precision to the nodes that compute them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from ..graph import inference, traversal
from . import operators
from .mac_count import get_reduction_length
from .operators import SELECTION_OPS, SHAPE_QUERY_OPS, SIZE_INPUT_INDICES, get_known_op_type, is_compute_bound, is_fp32
from .reasons import Fp32Reason
from .value_provenance import Provenance, Provenances, is_data_dependent, iter_dataflow

_MAX_OUTER_PRODUCT_LENGTH = 4

type _NodeFilter = Callable[[ir.Node], bool]


def find_precision_sensitive_nodes(
    graph: ir.Graph, provenances: Provenances, integer_derived: Collection[ir.Value]
) -> dict[ir.Node, Fp32Reason]:
    """Return the nodes whose result must be exact, each with its strongest reason."""
    return _BackwardSlicer(graph, provenances, integer_derived).find_fp32_reasons()


class _BackwardSlicer:
    def __init__(self, graph: ir.Graph, provenances: Provenances, integer_derived: Collection[ir.Value]) -> None:
        self._nodes = list(traversal.iter_nodes(graph))
        self._provenances, self._integer_derived_values = provenances, integer_derived
        self._boundary_sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node, sources, results in iter_dataflow(graph):
            if node is None:
                for value in results:
                    self._boundary_sources[value] += sources
        self._loop_carried_values: list[ir.Value] = []
        for node in self._nodes:
            for _, entries, results, _ in inference.iter_control_flow_paths(node):
                if entries and results:
                    self._boundary_sources[entries[0]] += results
                    self._loop_carried_values += results

    def find_fp32_reasons(self) -> dict[ir.Node, Fp32Reason]:
        # A shape must not change, so its slice crosses layers. The others stop at a layer, whose error is measured.
        traversals: list[tuple[Fp32Reason, Callable[[ir.Node], Iterable[ir.Value | None]], _NodeFilter]] = [
            (Fp32Reason.SHAPE_COMPUTATION, _get_size_inputs, lambda node: get_known_op_type(node) not in SELECTION_OPS),
            (Fp32Reason.POSITION, _get_position_inputs, self._may_compute_positions),
            (Fp32Reason.DISCONTINUOUS, _get_discretized_inputs, _is_memory_bound),
            (
                Fp32Reason.ILL_CONDITIONED,
                self._get_ill_conditioned_inputs,
                lambda node: _is_memory_bound(node) and get_known_op_type(node) not in operators.SUMMATION_OPS,
            ),
            (Fp32Reason.INPUT_PREPROCESSING, self._get_preprocessing_outputs, _is_memory_bound),
        ]
        fp32_reasons: dict[ir.Node, Fp32Reason] = {}
        for reason, starts, node_filter in traversals:
            start_values = [value for consumer in self._nodes for value in starts(consumer)]
            for node in self._iter_upstream_nodes(start_values, node_filter, reason):
                fp32_reasons.setdefault(node, reason)
        for node in self._iter_upstream_nodes(self._loop_carried_values, _is_memory_bound, Fp32Reason.LOOP_CARRIED):
            fp32_reasons.setdefault(node, Fp32Reason.LOOP_CARRIED)
        return fp32_reasons

    def _iter_upstream_nodes(
        self, starts: Iterable[ir.Value | None], node_filter: _NodeFilter, reason: Fp32Reason
    ) -> Iterator[ir.Node]:
        pending = [value for value in starts if value is not None]
        visited: set[ir.Value] = set()
        while pending:
            value = pending.pop()
            if value in visited or (reason is not Fp32Reason.SHAPE_COMPUTATION and not is_fp32(value)):
                continue
            visited.add(value)
            node = value.producer()
            if value in self._boundary_sources:
                pending += self._boundary_sources[value]
            elif node is not None and _reads_tensor_data(node) and node_filter(node):
                yield node
                pending += (each for each in _get_data_inputs(node) if each is not None)

    def _may_compute_positions(self, node: ir.Node) -> bool:
        """Rotary and Fourier features multiply positions by frequencies with a MatMul, which is then no layer."""
        if get_known_op_type(node) not in operators.COMPUTE_BOUND_OPS:
            return _is_memory_bound(node)
        inputs = [value for _, value in operators.iter_fp32_inputs(node)]
        if any(self._provenances.get(value) is Provenance.LEARNED for value in inputs):
            return False
        is_outer_product = node.op_type != "Conv" and get_reduction_length(node, {}) <= _MAX_OUTER_PRODUCT_LENGTH
        return is_outer_product or any(value in self._integer_derived_values for value in inputs)

    def _get_ill_conditioned_inputs(self, node: ir.Node) -> Iterator[ir.Value | None]:
        if get_known_op_type(node) in operators.ILL_CONDITIONED_OPS:
            yield node.inputs[0]
        elif get_known_op_type(node) == "Div" and is_data_dependent(node.inputs[1], self._provenances):
            yield node.inputs[1]

    def _get_preprocessing_outputs(self, node: ir.Node) -> Iterator[ir.Value]:
        is_arithmetic = get_known_op_type(node) in operators.ARITHMETIC_OPS
        if is_arithmetic and self._provenances[node.outputs[0]] is Provenance.FLOAT_INPUT:
            yield node.outputs[0]


def _is_memory_bound(node: ir.Node) -> bool:
    return not is_compute_bound(node)


def _reads_tensor_data(node: ir.Node) -> bool:
    return get_known_op_type(node) not in (*SHAPE_QUERY_OPS, "EyeLike", "RandomNormalLike", "RandomUniformLike")


def _get_data_inputs(node: ir.Node) -> Iterable[ir.Value | None]:
    return node.inputs[:1] if get_known_op_type(node) == "CastLike" else node.inputs


def _get_size_inputs(node: ir.Node) -> Iterator[ir.Value | None]:
    return (traversal.get_optional_input(node, index) for index in SIZE_INPUT_INDICES.get(get_known_op_type(node), ()))


def _get_position_inputs(node: ir.Node) -> Iterator[ir.Value | None]:
    if get_known_op_type(node) in operators.PERIODIC_OPS:
        yield node.inputs[0]
    elif get_known_op_type(node) in operators.POSITION_INPUT_INDICES:
        yield traversal.get_optional_input(node, operators.POSITION_INPUT_INDICES[get_known_op_type(node)])


def _get_discretized_inputs(node: ir.Node) -> Iterable[ir.Value | None]:
    dtype = node.outputs[0].dtype if traversal.is_op(node, "Cast", "CastLike") else None
    if dtype is not None and not dtype.is_floating_point():
        return node.inputs[:1]
    return node.inputs if get_known_op_type(node) in operators.DISCONTINUOUS_OPS else ()

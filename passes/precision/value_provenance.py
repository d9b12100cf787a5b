"""Classify each value as derived from constants, from graph inputs, or from learned layers."""

from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum

import onnx_ir as ir

from ..graph import inference, lazy_tensors, traversal
from .operators import COMPUTE_BOUND_OPS, FLOAT_DTYPES, SHAPE_QUERY_OPS, get_known_op_type, is_compute_bound


class Provenance(IntEnum):
    """A value has the highest provenance among its sources."""

    CONSTANT = 0
    """Derived from constants and shapes."""
    DISCRETE_INPUT = 1
    """Derived from integer or boolean inputs."""
    FLOAT_INPUT = 2
    """Derived from floating-point inputs, whose range nothing bounds."""
    LEARNED = 3
    """Derived from a compute-bound operator or an embedding."""


type Provenances = Mapping[ir.Value, Provenance]


def iter_dataflow(graph: ir.Graph) -> Iterator[tuple[ir.Node | None, list[ir.Value], list[ir.Value]]]:
    """Yield `(node, sources, results)` in topological order. `node` is None across a subgraph boundary."""
    for node in graph:
        bodies = traversal.get_subgraphs(node)
        paths = list(inference.iter_control_flow_paths(node)) if bodies else []
        for index, entries, _, _ in paths:
            if index is not None:
                yield None, _filter_none([node.inputs[index]]), entries
        for body in bodies:
            yield from iter_dataflow(body)
        for _, _, results, index in paths:
            if index is not None:
                yield None, results, list(node.outputs[index : index + 1])
        if not paths:
            yield node, _filter_none(node.inputs), list(node.outputs)


def compute_provenances(graph: ir.Graph) -> dict[ir.Value, Provenance]:
    provenances: dict[ir.Value, Provenance] = {}
    for each in traversal.iter_graphs(graph):
        provenances |= dict.fromkeys(each.initializers.values(), Provenance.CONSTANT)
        provenances |= {
            value: Provenance.FLOAT_INPUT if value.dtype in FLOAT_DTYPES else Provenance.DISCRETE_INPUT
            for value in traversal.get_required_graph_inputs(each)
        }
    for node, sources, results in iter_dataflow(graph):
        provenance = max([Provenance.CONSTANT, *(provenances.get(value, Provenance.FLOAT_INPUT) for value in sources)])
        if node is None:  # A loop's state may start as a constant and still change.
            provenance = max(provenance, Provenance.DISCRETE_INPUT)
        elif get_known_op_type(node) in SHAPE_QUERY_OPS:
            provenance = Provenance.CONSTANT
        elif get_known_op_type(node) in traversal.RANDOM_OPERATORS:
            provenance = Provenance.FLOAT_INPUT
        elif get_known_op_type(node) in COMPUTE_BOUND_OPS or (provenance > Provenance.CONSTANT and _is_embedding(node)):
            provenance = Provenance.LEARNED
        provenances |= dict.fromkeys(results, provenance)
    return provenances


def is_data_dependent(value: ir.Value | None, provenances: Provenances) -> bool:
    """Whether `value` depends on the elements of a graph input."""
    return value is not None and provenances.get(value) is not Provenance.CONSTANT


def _is_embedding(node: ir.Node) -> bool:
    """Whether `node` gathers from a large table, which is float or quantized."""
    if not traversal.is_op(node, "Gather"):
        return get_known_op_type(node) == "GatherBlockQuantized"
    table = traversal.get_constant(node.inputs[0])
    is_int8_table = table is not None and table.dtype == ir.DataType.INT8 and lazy_tensors.is_large(table)
    return is_int8_table or is_compute_bound(node)


def _filter_none(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None]

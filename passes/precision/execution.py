"""Find the nodes whose results no batch carried to an output, so that no metric has measured their error."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from ..context import PassEvaluator
from ..graph import traversal
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import ProbeModel, Reduction
from .operators import SHAPE_QUERY_OPS, SIZE_INPUT_INDICES

_EMPTY_OUTPUT_OPS = (SIZE_INPUT_INDICES.keys() - {"Gather", "GRU", "LSTM", "Reshape", "RNN"}) | {
    "Compress",
    "NonMaxSuppression",
    "NonZero",
}
"""The operators whose result may be empty when none of their inputs is."""


@dataclass(frozen=True)
class ExecutionCoverage:
    """The parts of a model that the batches did not reach."""

    unexecuted_graphs: list[ir.Graph] = field(default_factory=list)
    empty_values: set[ir.Value] = field(default_factory=set)
    """The values of executed graphs that had no element on any batch."""


def observe_execution(model: ir.Model, evaluator: PassEvaluator) -> ExecutionCoverage:
    """Run batches until every subgraph has been executed and every value has had an element, or none is left."""
    if _has_fixed_coverage(model, evaluator):
        return ExecutionCoverage()
    markers = {graph: _list_tensors(graph) for graph in traversal.iter_graphs(model.graph)}
    probed_values = {value for values in markers.values() for value in values if _may_be_empty(value)}
    del markers[model.graph]
    probed_values.update(values[0] for values in markers.values() if values)
    if not probed_values:
        return ExecutionCoverage()
    probe = ProbeModel(model, (Reduction(value, _count_elements_plus_one) for value in probed_values))
    pending = {reduction.value: name for reduction, name in probe.reduction_names.items()}
    executed: set[ir.Value] = set()
    batches = [*range(evaluator.batch_count), *evaluator.coverage_batches]
    for counts in evaluator.collect_tensors(probe.model, list(pending.values()), batches, repeatable=False):
        executed.update(value for value, name in pending.items() if counts[name] > 0)
        pending = {value: name for value, name in pending.items() if counts[name] <= 1}
        # An empty constant, such as a merged decoder's placeholder, is empty on every other batch too.
        if all(value in executed and is_copied_constant(value) for value in pending):
            break
    unexecuted = [graph for graph, values in markers.items() if values and values[0] not in executed]
    return ExecutionCoverage(unexecuted, executed.intersection(pending))


def find_contributing_nodes(
    graph: ir.Graph, skipped_graphs: Collection[ir.Graph] = (), skipped_values: Collection[ir.Value] = ()
) -> set[ir.Node]:
    """Return the nodes whose numbers reach an output of `graph` without passing a skipped graph or value."""
    nodes: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(graph.outputs)
    while pending:
        value = pending.pop()
        node = None if value is None or value in skipped_values else value.producer()
        if node is None or node in nodes or traversal.is_op(node, *SHAPE_QUERY_OPS):
            continue
        nodes.add(node)
        pending += node.inputs
        bodies = (body for body in traversal.get_subgraphs(node) if body not in skipped_graphs)
        pending += (output for body in bodies for output in body.outputs)
    return nodes


def is_copied_constant(value: ir.Value) -> bool:
    """Whether `value` is a constant or the Identity of one, which is how a subgraph returns a constant twice."""
    node = value.producer()
    source = node.inputs[0] if node is not None and traversal.is_op(node, "Identity") else value
    return traversal.get_constant(source) is not None


def _list_tensors(graph: ir.Graph) -> list[ir.Value]:
    values = (*traversal.get_required_graph_inputs(graph), *(value for node in graph for value in node.outputs))
    return [value for value in values if value.name and isinstance(value.type, ir.TensorType)]


def _may_be_empty(value: ir.Value) -> bool:
    sizes = traversal.get_static_sizes(value)
    return sizes is None or not all(sizes)


def _has_fixed_coverage(model: ir.Model, evaluator: PassEvaluator) -> bool:
    """Whether the model has no subgraph, and no tensor is empty on the first batch."""
    if any(traversal.get_subgraphs(node) for node in model.graph):
        return False
    if any(getattr(array, "size", 0) == 0 for array in evaluator.get_feed(0).values()):
        return False
    resizing = (node for node in model.graph if node.domain != "" or node.op_type in _EMPTY_OUTPUT_OPS)
    origins = [value for node in resizing for value in node.outputs if value.name and _may_be_empty(value)]
    if not origins or not all(isinstance(value.type, ir.TensorType) for value in origins):
        return not origins
    # A probe on these alone loads several times faster than one on every value.
    probe = ProbeModel(model, (Reduction(value, _count_elements_plus_one) for value in origins))
    feeds = evaluator.collect_tensors(probe.model, probe.output_names, [0], repeatable=False)
    return any(all(count > 1 for count in counts.values()) for counts in feeds)


def _count_elements_plus_one(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    """The offset distinguishes an empty tensor from one that was not computed."""
    return builder.add_op("Add", builder.add_cast(builder.add_op("Size", value), ir.DataType.FLOAT), 1.0)

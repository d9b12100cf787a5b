"""The nodes that a lossy pass leaves at full precision because one forward pass on the data does not verify them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from ..base import Coverage
from ..context import PassEvaluator
from ..graph import traversal
from .dataflow import DataflowGraph, get_nodes, is_arithmetic
from .execution import find_contributing_nodes, is_copied_constant, observe_execution
from .operators import get_node_name, is_fp32_compute_node
from .reasons import Fp32Reason
from .recurrence import Recurrence, find_recurrences


@dataclass
class CoverageGaps:
    """What the data does not verify, by node of the analyzed model."""

    fp32_reasons: dict[ir.Node, Fp32Reason] = field(default_factory=dict)
    """Nodes that keep their arithmetic and their weights in fp32."""
    unknown_range_nodes: set[ir.Node] = field(default_factory=set)
    """Nodes whose inputs may exceed the observed range. Rounding their weights is verified; a fixed range is not."""
    integrator_input_nodes: set[ir.Node] = field(default_factory=set)
    """Nodes that reach the outputs only through an integrator, where one step shows a fraction of their error."""
    state_values: set[ir.Value] = field(default_factory=set)
    """The graph inputs and outputs that carry state."""
    records: list[Coverage] = field(default_factory=list)
    """For `Outcome.coverage`."""

    def add_record(
        self, kind: Literal["branch", "state", "empty_output"], reason: Fp32Reason, text: str, nodes: Iterable[ir.Node]
    ) -> None:
        if added := [node for node in nodes if is_fp32_compute_node(node) and node not in self.fp32_reasons]:
            self.fp32_reasons |= dict.fromkeys(added, reason)
            self.records.append(Coverage(kind, "full_precision", text, tuple(map(get_node_name, added))))


def find_coverage_gaps(model: ir.Model, evaluator: PassEvaluator | None) -> CoverageGaps:
    """Analyze a flat, annotated `model`. If `evaluator` is None, only fed-back state is found."""
    result, dataflow = CoverageGaps(), DataflowGraph(model.graph)
    if evaluator is not None:
        _add_unexecuted(result, model, evaluator, dataflow)
    for recurrence in find_recurrences(model.graph, dataflow):
        _add_recurrence(result, model.graph, recurrence, dataflow)
    return result


def _add_unexecuted(result: CoverageGaps, model: ir.Model, evaluator: PassEvaluator, dataflow: DataflowGraph) -> None:
    execution = observe_execution(model, evaluator)
    unexecuted, empty = set(execution.unexecuted_graphs), execution.empty_values
    if not unexecuted and not empty:
        return
    nodes = list(traversal.iter_nodes(model.graph))
    for node in nodes:
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH and (body := attribute.as_graph()) in unexecuted:
                text = f"No sample executed `{name}` of the {node.op_type} node {node.name!r}."
                inner = list(traversal.iter_nodes(body))
                result.add_record("branch", Fp32Reason.UNEXECUTED, text, inner)
                if any(is_fp32_compute_node(each) and is_arithmetic(each) for each in inner):
                    result.unknown_range_nodes.update(dataflow.find_unnormalized_consumers(body.outputs))
    contributing = find_contributing_nodes(model.graph)
    executed = find_contributing_nodes(model.graph, unexecuted)
    text = "The results of these nodes are read only by subgraphs that no sample executed."
    result.add_record("branch", Fp32Reason.UNEXECUTED, text, filter((contributing - executed).__contains__, nodes))
    unverified = executed - find_contributing_nodes(model.graph, unexecuted, empty)
    unverified = {node for node in unverified if not is_copied_constant(node.outputs[0])}
    outputs = ", ".join(repr(value.name) for value in model.graph.outputs if value in empty)
    text = f"On every sample, {f'the output {outputs}' if outputs else 'an intermediate tensor'} had no element."
    result.add_record("empty_output", Fp32Reason.EMPTY_TENSOR, text, filter(unverified.__contains__, nodes))
    result.unknown_range_nodes -= result.fp32_reasons.keys()


def _add_recurrence(result: CoverageGaps, graph: ir.Graph, recurrence: Recurrence, dataflow: DataflowGraph) -> None:
    source, output = recurrence.input, recurrence.output
    text = f"The output {output.name!r} may be fed back as the input {source.name!r}, and the data covers single steps."
    result.add_record("state", Fp32Reason.RECURRENT_STATE, text, recurrence.nodes)
    result.state_values |= {source, output}
    if recurrence.may_grow:
        result.unknown_range_nodes.update(dataflow.find_unnormalized_consumers([source]))
    if recurrence.is_integrator:
        members = set(recurrence.nodes)
        upstream = dataflow.traverse_edges([output], lambda _: True, backward=True)
        bypassing = dataflow.traverse_edges(graph.outputs, lambda edge: edge.node not in members, backward=True)
        downstream = dataflow.traverse_edges([source], lambda _: True)
        result.integrator_input_nodes |= set(get_nodes(upstream)) - set(get_nodes([*bypassing, *downstream])) - members

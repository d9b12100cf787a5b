"""Inline the selected branch of an If with a constant condition."""

from collections import Counter

import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import get_graph
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import get_attribute
from .rule import define_rule


def _count_value_names(rewriter: Rewriter) -> Counter[str | None]:
    graphs = traversal.iter_graphs(rewriter.model.graph)
    return Counter(value.name for graph in graphs for value in traversal.iter_defined_values(graph))


@define_rule("constant_if", "If")
def inline_constant_if(rewriter: Rewriter, node: ir.Node) -> bool:
    condition = rewriter.analysis.get_scalar(node.inputs[0])
    branch: ir.Graph = get_attribute(node, "then_branch" if condition else "else_branch")
    name_counts = rewriter.get_cached_analysis(_count_value_names)
    for inner in traversal.get_subgraphs(node):
        if inner is not branch:
            name_counts.subtract(value.name for value in traversal.iter_defined_values(inner))
    for value in traversal.iter_defined_values(branch):
        if name_counts[value.name] > 1:  # Sibling subgraphs may use the same names.
            value.name = rewriter.names.create_unique_name(value.name or "")

    graph, results, moved = get_graph(node), list(branch.outputs), list(branch)
    branch.outputs.clear()
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    branch.remove(moved)
    # Through an Identity each, the outputs keep their names and stay after the nodes that make them.
    copies = [rewriter.create_identity(node, value) for value in results]
    graph.insert_after(node, [*moved, *copies])
    for output, copy in zip(node.outputs, copies, strict=True):
        rewriter.replace_uses(output, copy.outputs[0])
        rewriter.transfer_identity(output, copy.outputs[0])
    rewriter.remove_node(node)
    return True

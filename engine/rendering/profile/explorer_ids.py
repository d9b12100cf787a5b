"""The ids that Model Explorer's ONNX adapter (model-explorer-onnx) gives to graphs and nodes."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from burnish.passes import normalization, traversal

from .node_data import ExplorerId


def compute_explorer_ids(model: ir.Model, raw_model: ir.Model) -> dict[str, ExplorerId]:
    """Return the adapter's id of each node of the normalized `model`, by node name.

    `raw_model` is the same model with the names and the node order of the file that the user will open.
    """
    ids = dict(_iter_node_ids(raw_model.graph, raw_model.graph.name or "<main>", "", Counter(), in_main_view=True))
    return {node.name or "": ids[raw] for node, raw in _iter_node_pairs(model.graph, raw_model.graph) if raw in ids}


def _iter_node_pairs(graph: ir.Graph, raw_graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Normalizing renames, sorts and drops nodes, but each keeps its outputs."""
    by_outputs = {tuple(map(normalization.get_name_in_file, node.outputs)): node for node in raw_graph}
    for node in graph:
        raw_node = by_outputs[tuple(map(normalization.get_name_in_file, node.outputs))]
        yield node, raw_node
        for subgraphs in zip(traversal.get_subgraphs(node), traversal.get_subgraphs(raw_node), strict=True):
            yield from _iter_node_pairs(*subgraphs)


def _iter_node_ids(
    graph: ir.Graph, graph_id: str | None, prefix: str, suffixes: Counter[str], *, in_main_view: bool
) -> Iterator[tuple[ir.Node, ExplorerId]]:
    """The branches of an If are drawn inline. Other subgraphs have a separate view, one level deep."""
    used_names: set[str] = set()
    for node in graph:
        # Names are unique within a graph, but their numeric suffixes are counted across the model.
        name = base_name = node.name or "node"
        while name in used_names:
            suffixes[base_name] += 1
            name = f"{base_name}_{suffixes[base_name]}"
        used_names.add(name)
        if graph_id is not None:
            yield node, ExplorerId(graph_id, prefix + name)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                subgraph, path = attribute.as_graph(), f"{prefix}{name}/{attribute.name}"
                if traversal.is_op(node, "If"):
                    yield from _iter_node_ids(subgraph, graph_id, f"{path}/", suffixes, in_main_view=in_main_view)
                else:
                    yield from _iter_node_ids(
                        subgraph, path if in_main_view else None, "", suffixes, in_main_view=False
                    )

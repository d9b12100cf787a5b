"""Bring a model into the form that passes rely on: unique names, and weights as initializers."""

import onnx_ir as ir

from . import lazy_tensors, traversal

_FILE_NAME_KEY = "burnish.name_in_file"


def normalize_model(model: ir.Model) -> None:
    """Bring `model` into the form that passes rely on, without changing its results.

    Node and node output names are unique, large constants are initializers, and a weight is listed as an input only
    if callers can override it (IR version 3 had to list them all, and runtimes treat those as constants).
    """
    graphs = list(traversal.iter_graphs(model.graph))
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in graphs:
            graph.inputs[:] = traversal.get_required_graph_inputs(graph)
    for graph in graphs:
        _lift_large_constants(graph)
    name_nodes(model)
    if len(graphs) > 1:
        _rename_repeated_outputs(model, graphs)


def get_name_in_file(value: ir.Value) -> str | None:
    """Return the name that `value` had before `normalize_model`."""
    name: str | None = value.meta.get(_FILE_NAME_KEY, value.name)
    return name


def _rename_repeated_outputs(model: ir.Model, graphs: list[ir.Graph]) -> None:
    """ONNX's data propagation keys its results by name, so it would apply one branch's shapes to its sibling."""
    names, seen = traversal.NameGenerator(model), set[str]()
    for value in (value for graph in graphs for node in graph for value in node.outputs):
        if value.name and value.name in seen:
            value.meta[_FILE_NAME_KEY], value.name = value.name, names.create_unique_name(value.name)
        seen.add(value.name or "")


def name_nodes(model: ir.Model) -> None:
    """Assign a unique name to each unnamed node, and to each node that repeats an earlier name."""
    names = traversal.NameGenerator(model)
    seen: set[str] = set()
    for index, node in enumerate(traversal.iter_nodes(model.graph)):
        if not node.name or node.name in seen:
            node.name = names.create_unique_name(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)


def rename_shadowing_values(
    graph: ir.Graph, names: traversal.NameGenerator, outer_scopes: tuple[set[str | None], ...] = ()
) -> None:
    """Rename subgraph values that shadow a name of an enclosing graph, so that every outer value is accessible."""
    if outer_scopes:
        for value in traversal.iter_defined_values(graph):
            if any(value.name in scope_names for scope_names in outer_scopes):
                value.name = names.create_unique_name(value.name or "")
    inner = [subgraph for node in graph for subgraph in traversal.get_subgraphs(node)]
    if inner:
        outer_scopes = (*outer_scopes, {value.name for value in traversal.iter_defined_values(graph)})
    for subgraph in inner:
        rename_shadowing_values(subgraph, names, outer_scopes)


def _lift_large_constants(graph: ir.Graph) -> None:
    """Convert the Constant nodes of `graph` whose tensor is large to initializers."""
    lifted, replacements = [], {}
    for node in graph:
        if traversal.is_op(node, "Constant") and "value" in node.attributes and not node.outputs[0].is_graph_output():
            tensor, output = node.attributes["value"].value, node.outputs[0]
            if output.name and lazy_tensors.is_large(tensor):
                replacements[output] = traversal.add_initializer(graph, output.name, tensor)
                lifted.append(node)
    traversal.replace_uses(replacements)
    graph.remove(lifted, safe=True)

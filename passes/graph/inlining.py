"""Inline local functions, with the checks that onnx-ir's inliner lacks."""

import graphlib
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..base import BurnishError
from . import normalization, traversal

MAX_INLINED_NODES = 1_000_000
"""Nested calls can expand a small file to an exponential number of nodes."""

_CALLER_KEY = "burnish.caller"


def create_inlined_copy(model: ir.Model) -> ir.Model:
    """Return a normalized clone of `model` with local functions inlined, since their types vary by call site."""
    copy = model.clone()
    normalization.normalize_model(copy)
    if copy.functions:
        for node in traversal.iter_nodes(copy.graph):
            if node.op_identifier() in copy.functions:
                node.metadata_props[_CALLER_KEY] = node.name or ""
        inline_functions(copy)
    copy.opset_imports.setdefault("", 17)
    return copy


def get_caller_name(node: ir.Node) -> str | None:
    """Return the name of the call node that `create_inlined_copy` expanded to `node`."""
    return node.metadata_props.get(_CALLER_KEY)


def has_graph_parameters(model: ir.Model) -> bool:
    """Return whether a function has a graph attribute parameter, which `inline_functions` does not support."""
    nodes = (node for function in model.functions.values() for node in traversal.iter_nodes(function.graph))
    return any(
        attribute.is_ref() and attribute.type in traversal.GRAPH_ATTRIBUTE_TYPES
        for node in nodes
        for attribute in node.attributes.values()
    )


def inline_functions(model: ir.Model, keep: Callable[[ir.Function], bool] = lambda function: False) -> int:
    """Inline and remove the functions for which `keep` is false, and return their count."""
    inlined_keys = [key for key, function in model.functions.items() if not keep(function)]
    if not inlined_keys:
        return 0
    if has_graph_parameters(model):
        raise BurnishError(
            "A local function of the model takes a subgraph as an attribute, so it cannot be inlined. "
            "Export the model without local functions.",
            "graph_attribute_function",
        )
    check_inlined_size(model)
    for function in model.functions.values():
        # A valid function may name another opset than the model's only where its operators are the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    for node in traversal.iter_nodes(model.graph):
        if node.op_identifier() in model.functions and not keep(model.functions[node.op_identifier()]):
            for value in node.outputs:
                value.name = value.name or None  # The body would take over the empty name, and may need the value.
    InlinePass(lambda function: not keep(function))(model)
    for key in inlined_keys:
        model.functions.pop(key, None)
    # An input of a Loop in a function may have the name of a value that the call has passed in.
    normalization.rename_shadowing_values(model.graph, traversal.NameGenerator(model))
    normalization.normalize_model(model)
    _remove_unused_imports(model, {domain for domain, _, _ in inlined_keys})
    return len(inlined_keys)


def check_inlined_size(model: ir.Model) -> None:
    """Reject recursive or oversized local functions. ONNX's checker and ONNX Runtime expand them without a limit."""
    if not model.functions:
        return
    calls = {key: _list_operators(function.graph) for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            if key in calls:
                sizes[key] = sum(sizes.get(callee, 1) for callee in calls[key])
    except graphlib.CycleError as error:
        message = f"The local function {error.args[1][0][1]!r} calls itself. Export the model again."
        raise BurnishError(message, "recursive_function") from None
    if max(*sizes.values(), sum(sizes.get(callee, 0) for callee in _list_operators(model.graph))) > MAX_INLINED_NODES:
        raise BurnishError(
            f"The model's local functions expand to more than {MAX_INLINED_NODES:,} nodes, which is Burnish's limit. "
            "Export repeated calls as a Loop.",
            "too_many_inlined_nodes",
        )


def _list_operators(graph: ir.Graph) -> list[ir.OperatorIdentifier]:
    return [node.op_identifier() for node in traversal.iter_nodes(graph)]


def _remove_unused_imports(model: ir.Model, domains: set[str]) -> None:
    """Remove the opset imports of those `domains` that no node or function uses."""
    used = {domain for body in traversal.get_root_graphs(model) for domain, _, _ in _list_operators(body)}
    for domain in domains - used - {"", *(function.domain for function in model.functions.values())}:
        model.opset_imports.pop(domain, None)

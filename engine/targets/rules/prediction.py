"""Predict which nodes of a model a target runs, from its operator support rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from burnish.passes import capabilities, inference, traversal

from ..registry import Target, load_rule_set
from .folding import is_constant, iter_unfolded_nodes

_SHAPE_REASON = capabilities.UnsupportedReason(
    "ONNX Runtime keeps computations on shapes on the CPU, where they are faster", "shape_subgraph", "fix_shapes"
)
_MAX_SMALL_CONSTANT_SIZE = 100
_HOST_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile"), slice(1, None)),
    **dict.fromkeys(("CumSum", "OneHot", "TopK", "Trilu", "Unsqueeze"), slice(1, 2)),
}
"""The inputs that a GPU kernel reads from host memory."""


@dataclass(frozen=True)
class SupportPrediction:
    nodes: Mapping[str, ir.Node]
    """The nodes that remain after constant folding, by name."""
    reasons: Mapping[str, list[capabilities.UnsupportedReason]]
    """The reasons of each node that the target does not run."""


def predict_support(model: ir.Model, target: Target) -> SupportPrediction:
    """Annotate `model` in place with types and shapes, and apply the rules of `target`, which must have some."""
    assert target.rules is not None
    inference.annotate_model(model)
    nodes = {node.name or "": node for node in iter_unfolded_nodes(model)}
    for node in nodes.values():
        node.version = model.opset_imports.get(node.domain)
    reasons = {name: found for name, node in nodes.items() if (found := target.find_unsupported_reasons(node))}
    if load_rule_set(target.rules).kernel_table and not target.is_cpu:
        reasons |= {name: [_SHAPE_REASON] for name in _find_shape_subgraphs(nodes, reasons, target)}
    return SupportPrediction(nodes, reasons)


def _find_shape_subgraphs(nodes: Mapping[str, ir.Node], unsupported: Collection[str], target: Target) -> list[str]:
    """Follow ONNX Runtime's `GetCpuPreferredNodes`: a node stays on the CPU if its inputs derive from shapes."""
    host_values: set[ir.Value | None] = set()
    names = []
    for name, node in nodes.items():
        reads_host_value = not host_values.isdisjoint(node.inputs)
        if name in unsupported:  # For a plugin, the search stops at a node without a kernel.
            is_on_host = reads_host_value and not target.plugin_module
        elif reads_host_value and _prefers_cpu(node, host_values):
            is_on_host = True
            names.append(name)
        else:
            is_on_host = traversal.is_op(node, "Shape", "Size")
        if is_on_host:
            host_values.update(node.outputs)
    return names


def _prefers_cpu(node: ir.Node, host_values: Collection[ir.Value | None]) -> bool:
    if any(value in host_values for value in node.inputs[_HOST_INPUTS.get(node.op_type, slice(0))]):
        return False
    return all(
        value is None or value in host_values or value.is_graph_input() or _is_small_constant(value)
        for value in node.inputs
    )


def _is_small_constant(value: ir.Value) -> bool:
    tensor = traversal.get_constant(value)
    return is_constant(value) if tensor is None else tensor.size <= _MAX_SMALL_CONSTANT_SIZE

"""Prepare a model for ONNX's version converter, which raises opsets, and lowers them below 11."""

import numpy as np
import onnx
import onnx_ir as ir

from . import traversal
from .builder import NodeBuilder
from .failure import MatchFailure
from .opset_adapters import LOWERINGS, create_conversion_error, replace_with_adapter
from .rewriter import Rewriter
from .value_analysis import ValueAnalysis, get_attribute, normalize_axis

_CONVERTED_DOMAIN = "burnish.converted"
"""The temporary domain of nodes that are already in the new opset. ONNX's converter skips unknown domains."""


def _upgrade_resize(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node) -> None:
    """In opset 10, ONNX Runtime's nearest mode rounds down when it upsamples and up when it downsamples."""
    if get_attribute(node, "mode", "nearest") != "nearest":
        return
    x, scales = node.inputs[0], analysis.get_array(node.inputs[1])
    empty_roi = np.array([], np.float32)
    for rounding, factors in (("ceil", np.minimum(scales, 1)), ("floor", np.maximum(scales, 1))):
        if (factors != 1).any():
            x = builder.add_op(
                "Resize", x, empty_roi, factors, nearest_mode=rounding, coordinate_transformation_mode="asymmetric"
            )


def adapt_nodes(rewriter: Rewriter, version: int) -> None:
    """Convert the nodes that ONNX's converter must skip, and reject those that opset `version` cannot express."""
    model, source = rewriter.model, rewriter.analysis.opset
    for node in [node for node in traversal.iter_nodes(model.graph) if node.domain == ""]:
        if onnx.defs.has(node.op_type, source) and not onnx.defs.has(node.op_type, version):
            raise create_conversion_error(node, version, f"That opset has no {node.op_type}")
        try:
            _adapt_node(rewriter, node, version)
        except MatchFailure as failure:
            raise create_conversion_error(node, version, failure) from None
    rewriter.remove_unused_initializers()
    model.opset_imports[_CONVERTED_DOMAIN] = 1


def _adapt_node(rewriter: Rewriter, node: ir.Node, version: int) -> None:
    analysis, source = rewriter.analysis, rewriter.analysis.opset
    builder = NodeBuilder(rewriter.names, version, node.name)
    if node.op_type in ("Hardmax", "LogSoftmax", "Softmax") and version < 11 <= source:
        axis = normalize_axis(get_attribute(node, "axis", 1), analysis.get_rank(node.inputs[0]))
        builder.add_op(node.op_type, *node.inputs, axis=axis)
    elif node.op_type == "Resize" and source == 10 < version:
        _upgrade_resize(builder, analysis, node)
    elif node.op_type == "Scan" and min(source, version) < 9:
        raise create_conversion_error(node, version, "In opset 8 alone, its inputs and outputs have a batch axis")
    elif node.op_type == "Constant":  # The converter reads only the `value` attribute.
        LOWERINGS["Constant"][1](builder, analysis, node)
    elif not onnx.defs.has(node.op_type, source):
        node.domain = _CONVERTED_DOMAIN  # ONNX Runtime has operators of its own in the standard domain.
    if builder.nodes:
        for new_node in builder.nodes:
            new_node.domain = _CONVERTED_DOMAIN
        replace_with_adapter(rewriter, builder, node)


def restore_domains(model: ir.Model) -> None:
    """Return the adapted nodes to the standard domain."""
    del model.opset_imports[_CONVERTED_DOMAIN]
    for node in traversal.iter_nodes(model.graph):
        if node.domain == _CONVERTED_DOMAIN:
            node.domain = ""

"""Fuse Gelu in its erf, tanh and sigmoid forms, with the bias before it. Each form keeps its own formula."""

import onnx_ir as ir

from ..graph import traversal
from ..graph.failure import MatchFailure
from ..graph.formulas import GELU, GELU_ERF, GELU_SOURCE
from ..graph.operators import CONVOLUTION_OPS
from ..graph.patterns import AnyOf, Input, Op, Scalar, match_pattern
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import get_attribute
from .kind import FusionContext, define_kind
from .operands import add_fused_node, split_bias

_STANDARD_GELU_OPSET = 20

_X, _ALPHA = Input(), Scalar()
_SCALED = Op("Mul", _X, _ALPHA)
_QUICK_GELU = Op("Mul", _X, Op("Sigmoid", AnyOf(_SCALED, _X)))


def _match_gelu(rewriter: Rewriter, node: ir.Node) -> tuple[ir.Value, bool, int]:
    """Return the input of the Gelu that `node` ends, whether it is the tanh form, and how often it reads the input."""
    if node.op_type in ("Div", "Mul"):
        match = match_pattern(GELU, rewriter, node)
        source = match[GELU_SOURCE]
        return source, GELU_ERF not in match, _count_uses_within(rewriter, node, source)
    if node.domain not in ("", "com.microsoft") or traversal.get_optional_input(node, 1) is not None:
        raise MatchFailure(t"{node} is a custom operator, or already has a bias")
    uses_tanh = node.op_type == "FastGelu" or get_attribute(node, "approximate") == "tanh"
    return traversal.get_required_input(node, 0), uses_tanh, 1


def _count_uses_within(rewriter: Rewriter, node: ir.Node, source: ir.Value) -> int:
    """Count the uses of `source` by `node` and by the nodes that only `node` depends on."""
    inner = (item.producer() for item in node.inputs if item and item is not source and rewriter.use_counts[item] == 1)
    return node.inputs.count(source) + sum(_count_uses_within(rewriter, each, source) for each in filter(None, inner))


@define_kind("gelu", "Div", "FastGelu", "Gelu", "Mul")
def fuse_gelu(context: FusionContext, node: ir.Node) -> bool:
    rewriter = context.rewriter
    source, was_tanh, use_count = _match_gelu(rewriter, node)
    dtype, uses_tanh = rewriter.analysis.get_dtype(source), was_tanh or context.options.approximate_gelu
    operator, bias = "com.microsoft.FastGelu" if uses_tanh else "com.microsoft.BiasGelu", None
    if context.has_operator(operator, dtype) and rewriter.use_counts[source] == use_count:
        source, bias = split_bias(rewriter, source)
    if bias is None:
        if node.op_type.endswith("Gelu") and uses_tanh == was_tanh:
            return False
        standard = ["Gelu"] if rewriter.analysis.opset >= _STANDARD_GELU_OPSET else []
        operator = context.select_operator(dtype, *standard, operator if uses_tanh else "com.microsoft.Gelu")
    with rewriter.create_builder(node) as builder:
        approximate = "tanh" if uses_tanh and operator == "Gelu" else None
        fused = add_fused_node(builder, operator, source, bias, approximate=approximate)
        return rewriter.replace_subgraph(builder, {node.outputs[0]: fused.outputs[0]})


@define_kind("gelu", "Mul")
def fuse_quick_gelu(context: FusionContext, node: ir.Node) -> bool:
    """Fuse `x * sigmoid(alpha * x)`, which is SiLU if alpha is 1."""
    rewriter = context.rewriter
    match = match_pattern(_QUICK_GELU, rewriter, node)
    source = match[_X]
    if traversal.is_op(source.producer(), *CONVOLUTION_OPS):  # Providers and int8 fuse that with the convolution.
        return False
    operator = context.select_operator(rewriter.analysis.get_dtype(source), "com.microsoft.QuickGelu")
    with rewriter.create_builder(node) as builder:
        fused = add_fused_node(builder, operator, source, alpha=match[_ALPHA] if _SCALED in match else 1.0)
        return rewriter.replace_subgraph(builder, {node.outputs[0]: fused.outputs[0]})

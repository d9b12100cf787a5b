"""Fuse decomposed fp32 normalizations and activations into the standard operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import Operand
from ..graph.dimensions import Dimension, require_static
from ..graph.failure import MatchFailure
from ..graph.formulas import GELU, GELU_ERF, GELU_SOURCE, NormFormula
from ..graph.lazy_tensors import Array
from ..graph.patterns import Input, Match, Op, Pattern, match_pattern
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import get_attribute
from .rule import define_rule

_MAX_NORMALIZED_SIZE = 1 << 16
"""Bounds the weight of ones that a norm without a scale needs."""

_NORM, _WEIGHT = NormFormula(), Input()

_NORM_OPS = ("LayerNormalization", "RMSNormalization")
_FUSED_NORM = Op(_NORM_OPS)
_WEIGHTED_NORM = Op(("Mul", "Add"), _FUSED_NORM, _WEIGHT)


def _match_fp32(pattern: Pattern[Any], rewriter: Rewriter, root: ir.Node, min_opset: int) -> Match:
    if rewriter.analysis.opset < min_opset:
        raise MatchFailure(t"the fused operator needs opset {min_opset}")
    if rewriter.analysis.get_dtype(root.outputs[0]) != ir.DataType.FLOAT:
        raise MatchFailure(t"{root} is not fp32")
    return match_pattern(pattern, rewriter, root)


def _replace_root(rewriter: Rewriter, root: ir.Node, op_type: str, *inputs: Operand | None, **arguments: Any) -> bool:
    with rewriter.create_builder(root) as builder:
        fused = builder.add_op(op_type, *inputs, **{"name": root.name, **arguments})
        return rewriter.replace_subgraph(builder, {root.outputs[0]: fused})


def _create_weight(shape: Sequence[Dimension], fill_value: float) -> Array:
    sizes = require_static(shape)
    if not 0 < math.prod(sizes) <= _MAX_NORMALIZED_SIZE:
        raise MatchFailure(t"the normalized shape {sizes} is empty or has more than {_MAX_NORMALIZED_SIZE} elements")
    return np.full(sizes, fill_value, np.float32)


def _fuse_trailing_norm(match: Match, root: ir.Node, op_type: str, source: ir.Value, axes: list[int]) -> bool:
    shape, axis = match.rewriter.analysis.get_shape(source), -len(axes)
    if not axes or axes != list(range(len(shape)))[axis:]:
        raise MatchFailure(t"axes {axes} are not the last axes of {source}")
    scale = _create_weight(shape[axis:], 1)
    return _replace_root(match.rewriter, root, op_type, source, scale, axis=axis, epsilon=match[_NORM.epsilon])


@define_rule("layer_norm", "Div", "Mul")
def fuse_layer_norm(rewriter: Rewriter, node: ir.Node) -> bool:
    match = _match_fp32(_NORM.root, rewriter, node, min_opset=17)
    return _fuse_trailing_norm(
        match, node, "LayerNormalization", match[_NORM.source], _NORM.get_axes(match, _NORM.variance, _NORM.mean)
    )


@define_rule("instance_norm", "Div", "Mul")
def fuse_instance_norm(rewriter: Rewriter, node: ir.Node) -> bool:
    """Fuse a layer norm over all spatial axes, if one of them is dynamic."""
    shape = rewriter.analysis.get_shape(node.outputs[0])
    if all(isinstance(size, int) for size in shape[2:]) or not isinstance(shape[1], int):
        raise MatchFailure(t"{node} has no dynamic spatial axis, or has a dynamic channel axis")
    match = _match_fp32(_NORM.root, rewriter, node, min_opset=1)
    if (axes := _NORM.get_axes(match, _NORM.variance, _NORM.mean)) != list(range(2, len(shape))):
        raise MatchFailure(t"axes {axes} are not the spatial axes of {match[_NORM.source]}")
    scale, bias = _create_weight(shape[1:2], 1), _create_weight(shape[1:2], 0)
    return _replace_root(
        rewriter, node, "InstanceNormalization", match[_NORM.source], scale, bias, epsilon=match[_NORM.epsilon]
    )


@define_rule("rms_norm", "Div", "Mul")
def fuse_rms_norm(rewriter: Rewriter, node: ir.Node) -> bool:
    match = _match_fp32(_NORM.root, rewriter, node, min_opset=23)
    return _fuse_trailing_norm(
        match, node, "RMSNormalization", match[_NORM.numerator], _NORM.get_axes(match, _NORM.variance)
    )


@define_rule("norm_weights", "Mul", "Add")
def fuse_norm_weights(rewriter: Rewriter, node: ir.Node) -> bool:
    """Fold a scale or a bias into the preceding norm, if that has none."""
    if not any(value is not None and traversal.is_op(value.producer(), *_NORM_OPS) for value in node.inputs):
        raise MatchFailure(t"{node} does not follow {_NORM_OPS}")  # The common case, without the cost of a match.
    match = _match_fp32(_WEIGHTED_NORM, rewriter, node, min_opset=1)
    analysis, norm, weight = rewriter.analysis, match[_FUSED_NORM], match[_WEIGHT]
    if analysis.get_shape(weight) != analysis.get_shape(norm.outputs[0])[get_attribute(norm, "axis", -1) :]:
        raise MatchFailure(t"{weight} does not have the normalized shape of {norm}")
    source, scale = norm.inputs[:2]
    is_bias = node.op_type == "Add"
    is_vacant = norm.op_type == "LayerNormalization" if is_bias else (analysis.get_tensor(scale).numpy() == 1).all()
    if not is_vacant or traversal.get_optional_input(norm, 2):
        raise MatchFailure(t"{norm} has no free input for {weight}")
    weights = [scale, weight] if is_bias else [weight]
    return _replace_root(rewriter, node, norm.op_type, source, *weights, name=norm.name, **norm.attributes)


@define_rule("gelu", "Mul", "Div")
def fuse_gelu(rewriter: Rewriter, node: ir.Node) -> bool:
    match = _match_fp32(GELU, rewriter, node, min_opset=20)
    return _replace_root(rewriter, node, "Gelu", match[GELU_SOURCE], approximate=None if GELU_ERF in match else "tanh")

"""Fuse layer norms and RMS norms over the last axis, alone or with the residual Add before them."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import Operand
from ..graph.failure import MatchFailure
from ..graph.formulas import NormFormula
from ..graph.patterns import match_pattern
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import get_attribute
from .kind import FusionContext, FusionDeclined, define_kind
from .operands import Upcast, absorb_vector, add_fused_node, find_sole_consumer, split_bias, strip_upcasts

_FORMULA = NormFormula(Upcast)
_FORMULA_ROOTS = ("Div", "Mul")
_FUSED_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_RMS_NORM_OPSET = 23
_DEFAULT_EPSILON = 1e-5


@dataclass(frozen=True)
class NormMatch:
    """A norm over the last axis. `source` has the type of `output`."""

    source: ir.Value
    output: ir.Value
    centering: ir.Node | None
    """The node that subtracts the mean. An RMS norm has none."""
    epsilon: float
    weight: Operand | None = None
    bias: Operand | None = None


def _match_formula(rewriter: Rewriter, node: ir.Node, expects_centered: bool | None) -> NormMatch:
    """Match a decomposed norm whose division is `node`, with the Cast, weight and bias after it."""
    analysis, match = rewriter.analysis, match_pattern(_FORMULA.root, rewriter, node)
    is_centered, source = _FORMULA.centered in match, match[_FORMULA.source]
    if expects_centered not in (None, is_centered):
        raise MatchFailure(t"{node} is part of the other kind of norm")
    axes = _FORMULA.get_axes(match, _FORMULA.variance, *([_FORMULA.mean] if is_centered else []))
    shape = analysis.get_shape(source)
    if axes != [len(shape) - 1] or not isinstance(shape[-1], int):
        reason = "the normalized axes are not one last axis of a fixed size"
        raise MatchFailure(reason) if expects_centered is None else FusionDeclined(reason, "normalized_axes")
    output = node.outputs[0]
    cast = find_sole_consumer(rewriter, output, "Cast")
    if cast is not None and analysis.get_dtype(cast.outputs[0]) == analysis.get_dtype(source):
        output = cast.outputs[0]
    elif analysis.get_dtype(output) != analysis.get_dtype(source):  # The weight is applied in fp32.
        source = traversal.get_required_input(match[_FORMULA.centered], 0) if is_centered else match[_FORMULA.numerator]
    if analysis.get_dtype(source) != analysis.get_dtype(output):
        raise MatchFailure(t"{source} and {output} have different types")
    output, weight = absorb_vector(rewriter, output, "Mul")
    output, bias = absorb_vector(rewriter, output, "Add") if is_centered else (output, None)
    return NormMatch(
        source, output, match[_FORMULA.centered] if is_centered else None, match[_FORMULA.epsilon], weight, bias
    )


def _match_norm(rewriter: Rewriter, node: ir.Node, expects_centered: bool | None = None) -> NormMatch:
    """Match a fused or a decomposed norm. A missing weight becomes ones."""
    analysis = rewriter.analysis
    if node.op_type in _FORMULA_ROOTS:
        norm = _match_formula(rewriter, node, expects_centered)
        size, dtype = analysis.get_shape(norm.source)[-1], analysis.get_dtype(norm.source)
        assert isinstance(size, int)
        return replace(norm, weight=np.ones(size, dtype.numpy())) if norm.weight is None else norm
    source, weight = traversal.get_required_input(node, 0), node.inputs[1]
    shape, bias = analysis.get_shape(source), traversal.get_optional_input(node, 2)
    if node.domain or get_attribute(node, "axis", -1) not in (-1, len(shape) - 1):
        raise MatchFailure(t"{node} does not normalize the last axis alone")
    if any(map(rewriter.is_live, node.outputs[1:])) or analysis.get_dtype(weight) != analysis.get_dtype(source):
        raise MatchFailure(t"{node} outputs its statistics, or has a weight of another type")
    if any(analysis.get_shape(vector) != shape[-1:] for vector in filter(None, (weight, bias))):
        raise MatchFailure(t"a weight of {node} is broadcast")
    is_centered, epsilon = node.op_type == "LayerNormalization", get_attribute(node, "epsilon", _DEFAULT_EPSILON)
    return NormMatch(source, node.outputs[0], node if is_centered else None, epsilon, weight, bias)


def _check_cancellation(context: FusionContext, norm: NormMatch) -> None:
    if norm.centering is not None and norm.centering.name in context.cancelling_norms:
        reason = "the input's mean is so large that a fused kernel's variance, E[x^2] - E[x]^2, would cancel"
        raise FusionDeclined(reason, "variance_cancellation")


def _fuse_norm(context: FusionContext, node: ir.Node, *operators: str, is_centered: bool) -> bool:
    rewriter, norm = context.rewriter, _match_norm(context.rewriter, node, is_centered)
    operator = context.select_operator(rewriter.analysis.get_dtype(norm.source), *operators)
    _check_cancellation(context, norm)
    with rewriter.create_builder(node) as builder:
        fused = add_fused_node(builder, operator, norm.source, norm.weight, norm.bias, axis=-1, epsilon=norm.epsilon)
        return rewriter.replace_subgraph(builder, {norm.output: fused.outputs[0]})


@define_kind("layer_norm", *_FORMULA_ROOTS)
def fuse_layer_norm(context: FusionContext, node: ir.Node) -> bool:
    """ONNX Runtime also defines LayerNormalization for the opsets before 17, which standardized it."""
    return _fuse_norm(context, node, "LayerNormalization", is_centered=True)


@define_kind("rms_norm", *_FORMULA_ROOTS)
def fuse_rms_norm(context: FusionContext, node: ir.Node) -> bool:
    standard = ["RMSNormalization"] if context.rewriter.analysis.opset >= _RMS_NORM_OPSET else []
    return _fuse_norm(context, node, *standard, "SimplifiedLayerNormalization", is_centered=False)


@define_kind("skip_norm", *_FORMULA_ROOTS, *_FUSED_NORMS)
def fuse_skip_norm(context: FusionContext, node: ir.Node) -> bool:
    rewriter, analysis = context.rewriter, context.rewriter.analysis
    norm = _match_norm(rewriter, node)
    total, dtype = strip_upcasts(rewriter, norm.source), analysis.get_dtype(norm.source)
    reshape = total.producer() if traversal.is_op(total.producer(), "Reshape") else None
    if reshape is not None and analysis.get_shape(reshape.inputs[0])[-1:] == analysis.get_shape(total)[-1:]:
        total = traversal.get_required_input(reshape, 0)  # It only regroups the rows, so it can follow the norm.
    residual, shape = rewriter.get_producer(total, "Add"), analysis.get_shape(total)
    if residual.graph is not node.graph or any(analysis.get_shape(term) != shape for term in residual.inputs):
        raise MatchFailure(t"{residual} broadcasts an operand, or is in another graph")
    if analysis.get_dtype(total) != dtype:
        raise FusionDeclined("the norm's weight has another type than the residual sum", "mixed_types")
    if len(shape) not in (2, 3):
        raise FusionDeclined(t"the input has rank {len(shape)}, and the kernels take 2 or 3", "unsupported_rank")
    name = "SkipLayerNormalization" if norm.centering is not None else "SkipSimplifiedLayerNormalization"
    operator = context.select_operator(dtype, f"com.microsoft.{name}")
    context.require_faster("skip_norm")
    _check_cancellation(context, norm)
    terms, bias = [traversal.get_required_input(residual, index) for index in range(2)], None
    for index, term in enumerate(terms):
        if bias is None and rewriter.use_counts[term] == 1:
            terms[index], bias = split_bias(rewriter, term)
    weights = [norm.weight, norm.bias, bias] if norm.centering is not None else [norm.weight, bias]
    with rewriter.create_builder(node) as builder:
        fused = add_fused_node(builder, operator, *terms, *weights, epsilon=norm.epsilon, output_count=4)
        output, mean, inverse_deviation, new_total = fused.outputs
        mean.name = inverse_deviation.name = ""
        output = (
            output if reshape is None else builder.add_op("Reshape", output, reshape.inputs[1], **reshape.attributes)
        )
        rewriter.replace_subgraph(builder, {norm.output: output, total: new_total})
    if not rewriter.is_live(new_total):
        fused.resize_outputs(1)
    return True

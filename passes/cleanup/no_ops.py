"""Remove nodes whose output equals their input."""

import numpy as np
import onnx_ir as ir

from ..graph import operands, operators, propagation, shape_rules, traversal
from ..graph.dimensions import is_at_least
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES
from .rule import define_rule


def _is_shape_unchanged(rewriter: Rewriter, node: ir.Node, index: int = 0) -> bool:
    return rewriter.analysis.get_shape(node.outputs[0]) == rewriter.analysis.get_shape(node.inputs[index])


@define_rule("identity", "Identity")
def remove_identity(rewriter: Rewriter, node: ir.Node) -> bool:
    (source,), (output,) = node.inputs, node.outputs
    if source is None or (output.is_graph_output() and not rewriter.can_become_output(output, source)):
        return False
    return not _defers_prepacking(output) and rewriter.replace_node(node, source)


def _defers_prepacking(value: ir.Value) -> bool:
    """Without graph optimization, the CPU's MatMulNBits is wrong if its levels are constant and its scales are not."""
    return any(
        node.op_type == "MatMulNBits" and index == 1 and traversal.get_constant(node.inputs[2]) is None
        for node, index in value.uses()
    )


@define_rule("inference_dropout", "Dropout")
def remove_inference_dropout(rewriter: Rewriter, node: ir.Node) -> bool:
    training = traversal.get_optional_input(node, 2)
    is_training = training is not None and rewriter.analysis.get_scalar(training)
    is_mask_used = any(map(rewriter.is_live, node.outputs[1:]))
    return not is_training and not is_mask_used and rewriter.replace_node(node, node.inputs[0])


@define_rule("no_op_cast", "Cast", "CastLike")
def remove_no_op_cast(rewriter: Rewriter, node: ir.Node) -> bool:
    source_dtype, output_dtype = map(rewriter.analysis.get_dtype, (node.inputs[0], node.outputs[0]))
    return source_dtype == output_dtype and rewriter.replace_node(node, node.inputs[0])


@define_rule("no_op_reshape", *operators.RESHAPE_OPS, "Expand", "Tile")
def remove_no_op_reshape(rewriter: Rewriter, node: ir.Node) -> bool:
    return _is_shape_unchanged(rewriter, node) and rewriter.replace_node(node, node.inputs[0])


@define_rule("no_op_transpose", "Transpose")
def remove_no_op_transpose(rewriter: Rewriter, node: ir.Node) -> bool:
    permutation = operands.get_permutation(rewriter.analysis, node)
    return permutation == sorted(permutation) and rewriter.replace_node(node, node.inputs[0])


@define_rule("no_op_slice", "Slice")
def remove_no_op_slice(rewriter: Rewriter, node: ir.Node) -> bool:
    ranges = operands.get_slice_ranges(rewriter.analysis, node)
    has_positive_steps = all(is_at_least(slice_range.step, 1) for slice_range in ranges.values())
    return has_positive_steps and _is_shape_unchanged(rewriter, node) and rewriter.replace_node(node, node.inputs[0])


@define_rule("no_op_pad", "Pad")
def remove_no_op_pad(rewriter: Rewriter, node: ir.Node) -> bool:
    pads = operands.get_pads(rewriter.analysis, node)
    return all(amount == 0 for amount in pads) and rewriter.replace_node(node, node.inputs[0])


@define_rule("single_operand", "Concat", "Max", "Mean", "Min", "Split", "Sum")
def remove_single_operand_op(rewriter: Rewriter, node: ir.Node) -> bool:
    has_single_operand = len(node.outputs if node.op_type == "Split" else node.inputs) == 1
    return has_single_operand and rewriter.replace_node(node, node.inputs[0])


@define_rule("empty_concat_input", "Concat")
def remove_empty_concat_inputs(rewriter: Rewriter, node: ir.Node) -> bool:
    axis = operands.get_axis(rewriter.analysis, node)
    non_empty_inputs = [value for value in node.inputs if rewriter.analysis.get_shape(value)[axis : axis + 1] != (0,)]
    return 0 < len(non_empty_inputs) < len(node.inputs) and rewriter.set_inputs(node, non_empty_inputs)


@define_rule("constant_where", "Where")
def resolve_constant_where(rewriter: Rewriter, node: ir.Node) -> bool:
    condition = rewriter.analysis.get_array(node.inputs[0])
    index = 1 if condition.all() else 2
    is_uniform = condition.all() == condition.any()
    return is_uniform and _is_shape_unchanged(rewriter, node, index) and rewriter.replace_node(node, node.inputs[index])


_NEUTRAL_ELEMENTS = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Pow": 1, "Sub": 0}
_MAX_NEUTRAL_BYTES = 1 << 18
"""Enough for any bias. Larger weights are not read to find out."""


def _is_filled_with(rewriter: Rewriter, value: ir.Value | None, fill_value: int) -> bool:
    info = rewriter.analysis.get_info(value)
    if info.tensor is None or info.get_byte_count() > _MAX_NEUTRAL_BYTES:
        return False
    array = rewriter.analysis.get_array(value) if info.get_byte_count() <= MAX_EVALUATED_BYTES else info.tensor.numpy()
    return bool((array == fill_value).all())


@define_rule("neutral_operand", *_NEUTRAL_ELEMENTS)
def remove_neutral_operand(rewriter: Rewriter, node: ir.Node) -> bool:
    """Remove an operation with its identity element, such as x + 0 or x * 1."""
    analysis = rewriter.analysis
    for kept_index in (0, 1) if node.op_type in operators.COMMUTATIVE_OPS else (0,):
        other = node.inputs[1 - kept_index]
        if not _is_filled_with(rewriter, other, _NEUTRAL_ELEMENTS[node.op_type]):
            continue
        adds_zero = _NEUTRAL_ELEMENTS[node.op_type] == 0 and analysis.get_dtype(other).is_floating_point()
        if adds_zero and node.outputs[0] not in rewriter.get_cached_analysis(_find_zero_sign_invariant_values):
            return False
        if analysis.get_rank(other) == 0 or _is_shape_unchanged(rewriter, node, kept_index):
            return rewriter.replace_node(node, node.inputs[kept_index])
    return False


_SHAPE_OPS = {"Shape", "Size"}
_SIGN_INVARIANT_OPS = operators.COMPARISON_OPS | _SHAPE_OPS | {"Abs", "Cos", "Exp", "LogSoftmax", "Sigmoid", "Softmax"}
_ZERO_SIGN_PROPAGATING_OPS = (shape_rules.SHAPE_RULES.keys() | {"GlobalAveragePool", "Split"}) - {"Reciprocal"}


def _find_zero_sign_invariant_values(rewriter: Rewriter) -> set[ir.Value]:
    """The values in which -0 may stand for +0.

    Adding zero turns -0 into +0. The two are equal, but dividing by them gives opposite infinities.
    """
    invariant_values: set[ir.Value] = set()
    sensitive_values: set[ir.Value | None] = set()
    for node in reversed(list(traversal.iter_nodes(rewriter.model.graph))):
        is_in_subgraph = node.graph is not rewriter.model.graph
        sensitive_values.update(value for value in node.outputs if is_in_subgraph and value.is_graph_output())
        invariant_outputs = [value for value in node.outputs if value not in sensitive_values]
        invariant_values.update(invariant_outputs)
        if node.domain == "" and node.op_type in _SIGN_INVARIANT_OPS:
            continue
        has_sensitive_output = len(invariant_outputs) < len(node.outputs)
        propagates_sign = has_sensitive_output and not _has_positive_operand(rewriter, node, "Add")
        if propagates_sign or node.domain != "" or node.op_type not in _ZERO_SIGN_PROPAGATING_OPS:
            sensitive_values.update(node.inputs)
        elif node.op_type == "Div":
            sensitive_values.add(node.inputs[1])
        elif node.op_type == "Pow" and not _has_positive_operand(rewriter, node, "Pow"):
            sensitive_values.add(node.inputs[0])
    return invariant_values


def _has_positive_operand(rewriter: Rewriter, node: ir.Node, op_type: str) -> bool:
    try:
        return node.op_type == op_type and bool(np.all(rewriter.analysis.get_array(node.inputs[1]) > 0))
    except MatchFailure:
        return False


_MAX_BROADCAST_INPUTS = 32
"""`needless_expand` broadcasts all inputs once for each Expand, which is quadratic in the inputs of a Max or Min."""


@define_rule("needless_expand", *operators.BROADCASTING_OPS)
def remove_redundant_expand(rewriter: Rewriter, node: ir.Node) -> bool:
    """Bypass an Expand whose consumer broadcasts to the same shape without it."""
    analysis = rewriter.analysis
    for index, value in enumerate(node.inputs if len(node.inputs) <= _MAX_BROADCAST_INPUTS else ()):
        if value is None or not traversal.is_op(value.producer(), "Expand"):
            continue
        inputs = [*node.inputs[:index], rewriter.get_producer(value, "Expand").inputs[0], *node.inputs[index + 1 :]]
        if tuple(shape_rules.broadcast_values(analysis, inputs)) == analysis.get_shape(node.outputs[0]):
            return rewriter.set_inputs(node, inputs)
    return False


@define_rule("cast_like", "CastLike")
def replace_cast_like(rewriter: Rewriter, node: ir.Node) -> bool:
    """Replace a CastLike whose target type is known with a Cast, whose elements the analysis can evaluate."""
    attributes = {**node.attributes, "to": int(rewriter.analysis.get_dtype(node.inputs[1]))}
    if not rewriter.rewrite_node(node, "Cast", node.inputs[:1], attributes):
        return False
    propagation.infer_node(rewriter.analysis, node)
    return True

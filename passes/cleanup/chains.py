"""Merge pairs of consecutive nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import kernels, operands, operators, traversal
from ..graph.dimensions import is_at_least, require_static
from ..graph.failure import MatchFailure
from ..graph.operands import SLICE_END, SliceRange
from ..graph.rewriter import InputSource, Rewriter, make_int64_tensor
from ..graph.value_analysis import get_attribute
from .rule import define_rule
from .symbolic import create_reshape_target

_MAX_CONCAT_INPUTS = 32


def _rewrite_with_list_operands(
    rewriter: Rewriter, node: ir.Node, data: InputSource, lists: Mapping[str, Sequence[Any]]
) -> bool:
    """Rewrite a node whose lists are attributes in old opsets and inputs in new ones."""
    if not operators.takes_list_inputs(node.op_type, rewriter.analysis.opset):
        return rewriter.rewrite_node(node, node.op_type, [data], lists)
    return rewriter.rewrite_node(node, node.op_type, [data, *map(make_int64_tensor, lists.values())])


@define_rule("cast_chain", "Cast")
def merge_casts(rewriter: Rewriter, node: ir.Node) -> bool:
    """Bypass a preceding Cast that is lossless."""
    source = rewriter.get_producer(node.inputs[0], "Cast").inputs[0]
    first, middle, last = map(rewriter.analysis.get_dtype, (source, node.inputs[0], node.outputs[0]))
    if not kernels.CASTABLE_TYPES.issuperset((first, middle, last)) or not _is_lossless_cast(middle, first):
        return False
    # Out of range, an integer wraps around, and the cast of a float is undefined.
    if first.is_integer() and middle.is_floating_point() and last.is_integer() and not _is_lossless_cast(last, first):
        return False
    return rewriter.set_inputs(node, [source])


def _is_lossless_cast(target_dtype: ir.DataType, source_dtype: ir.DataType) -> bool:
    if source_dtype.is_integer() and target_dtype.is_floating_point():
        return source_dtype.bitwidth <= np.finfo(target_dtype.numpy()).nmant + 1  # NumPy calls int64 to float64 safe.
    return bool(np.can_cast(source_dtype.numpy(), target_dtype.numpy(), "safe"))


@define_rule("transpose_chain", "Transpose")
def merge_transposes(rewriter: Rewriter, node: ir.Node) -> bool:
    first = rewriter.get_producer(node.inputs[0], "Transpose")
    permutation = _compose_permutations(rewriter, first, node)
    return rewriter.rewrite_node(node, "Transpose", first.inputs, {"perm": permutation})


def _compose_permutations(rewriter: Rewriter, first: ir.Node, second: ir.Node) -> list[int]:
    inner, outer = (operands.get_permutation(rewriter.analysis, node) for node in (first, second))
    if len(inner) != len(outer):
        raise MatchFailure(t"{first} and {second} differ in rank")
    return [inner[axis] for axis in outer]


@define_rule("reshape_chain", *operators.RESHAPE_OPS)
def merge_reshapes(rewriter: Rewriter, node: ir.Node) -> bool:
    analysis, output = rewriter.analysis, node.outputs[0]
    first = rewriter.get_producer(node.inputs[0], *operators.RESHAPE_OPS)
    source = first.inputs[0]
    source_shape = analysis.get_info(source).shape
    if source_shape is not None and source_shape == analysis.get_info(output).shape:
        return rewriter.replace_node(node, source)
    if node.op_type == "Reshape":
        target = analysis.get_dimensions(node.inputs[1])
        # A 0 in the target would copy a dimension from a different tensor.
        if get_attribute(node, "allowzero") or all(size == -1 or is_at_least(size, 1) for size in target):
            return rewriter.set_inputs(node, [source, node.inputs[1]])
    rewriter.get_exclusive_producer(node.inputs[0], *operators.RESHAPE_OPS)
    if first.op_type == node.op_type == "Unsqueeze":
        added = operands.get_inserted_axes(analysis, node)
        kept = [axis for axis in range(analysis.get_rank(output)) if axis not in added]
        axes = sorted(added + [kept[axis] for axis in operands.get_inserted_axes(analysis, first)])
        return _rewrite_with_list_operands(rewriter, node, source, {"axes": axes})
    if first.op_type == node.op_type == "Squeeze" and all(operands.get_axes(analysis, item) for item in (first, node)):
        removed = operands.get_axes(analysis, first)
        kept = [axis for axis in range(analysis.get_rank(source)) if axis not in removed]
        axes = sorted(removed + [kept[axis] for axis in operands.get_axes(analysis, node)])
        return _rewrite_with_list_operands(rewriter, node, source, {"axes": axes})
    constant = create_reshape_target(source_shape, analysis.get_shape(output))
    return rewriter.rewrite_node(node, "Reshape", [source, constant])


@define_rule("slice_chain", "Slice")
def merge_slices(rewriter: Rewriter, node: ir.Node) -> bool:
    first = rewriter.get_exclusive_producer(node.inputs[0], "Slice")
    ranges = operands.get_slice_ranges(rewriter.analysis, first)
    for axis, inner in operands.get_slice_ranges(rewriter.analysis, node).items():
        ranges[axis] = _compose_slice_ranges(ranges[axis], inner) if axis in ranges else inner
    starts, ends, steps = (require_static(column) for column in zip(*ranges.values(), strict=True))
    lists = {"starts": starts, "ends": ends, "axes": list(ranges)} | ({"steps": steps} if set(steps) != {1} else {})
    return _rewrite_with_list_operands(rewriter, node, first.inputs[0], lists)


def _compose_slice_ranges(outer: SliceRange, inner: SliceRange) -> SliceRange:
    (start, end, step), (inner_start, inner_end, inner_step) = require_static(outer), require_static(inner)
    if step != 1 or inner_step < 1 or min(start, end, inner_start, inner_end) < 0:
        raise MatchFailure("the slices have a negative bound or an unsupported step")
    return SliceRange(min(start + inner_start, SLICE_END), min(start + inner_end, end), inner_step)


@define_rule("pad_chain", "Pad")
def merge_pads(rewriter: Rewriter, node: ir.Node) -> bool:
    analysis, first = rewriter.analysis, rewriter.get_exclusive_producer(node.inputs[0], "Pad")
    inner, outer = (require_static(operands.get_pads(analysis, pad_node)) for pad_node in (first, node))
    pad_values = {repr(operands.get_pad_value(analysis, pad_node) * 1.0) for pad_node in (first, node)}
    if len(pad_values) > 1 or operands.get_pad_value(analysis, first) != operands.get_pad_value(analysis, node):
        return False
    if len(inner) != len(outer) or min(inner + outer, default=-1) < 0:
        return False
    pads = [before + after for before, after in zip(inner, outer, strict=True)]
    if not operators.takes_list_inputs("Pad", analysis.opset):
        return rewriter.rewrite_node(node, "Pad", first.inputs, {**node.attributes, "pads": pads})
    return rewriter.set_inputs(node, [first.inputs[0], make_int64_tensor(pads), traversal.get_optional_input(node, 2)])


@define_rule("concat_chain", "Concat")
def merge_concats(rewriter: Rewriter, node: ir.Node) -> bool:
    inputs: list[ir.Value | None] = []
    for value in node.inputs:
        try:
            inner = rewriter.get_exclusive_producer(value, "Concat")
            is_same_axis = operands.get_axis(rewriter.analysis, inner) == operands.get_axis(rewriter.analysis, node)
            inputs += inner.inputs if is_same_axis else [value]
        except MatchFailure:
            inputs.append(value)
    return len(node.inputs) < len(inputs) <= _MAX_CONCAT_INPUTS and rewriter.set_inputs(node, inputs)


@define_rule("gather_unsqueeze", "Unsqueeze")
def merge_gather_unsqueeze(rewriter: Rewriter, node: ir.Node) -> bool:
    """Gather with `[i]` instead of `i`, which keeps the axis that the Unsqueeze would insert."""
    analysis, gather = rewriter.analysis, rewriter.get_exclusive_producer(node.inputs[0], "Gather")
    index = analysis.get_array(gather.inputs[1])
    if index.ndim or operands.get_inserted_axes(analysis, node) != [operands.get_axis(analysis, gather)]:
        return False
    inputs: list[InputSource] = [gather.inputs[0], ir.Tensor(index.reshape(1))]
    return rewriter.rewrite_node(node, "Gather", inputs, gather.attributes, gather.name)


@define_rule("negation_chain", "Neg", "Not", "Where")
def cancel_negations(rewriter: Rewriter, node: ir.Node) -> bool:
    """Cancel a double negation, or swap the branches of a Where whose condition is negated."""
    if traversal.is_op(node, "Where"):
        condition = rewriter.get_exclusive_producer(node.inputs[0], "Not").inputs[0]
        return rewriter.set_inputs(node, [condition, node.inputs[2], node.inputs[1]])
    return rewriter.replace_node(node, rewriter.get_producer(node.inputs[0], node.op_type).inputs[0])


@define_rule("sequence_element", "SequenceAt")
def resolve_sequence_element(rewriter: Rewriter, node: ir.Node) -> bool:
    parts = rewriter.get_producer(node.inputs[0], "SequenceConstruct").inputs
    position = rewriter.analysis.get_scalar(node.inputs[1])
    return -len(parts) <= position < len(parts) and rewriter.replace_node(node, parts[position])

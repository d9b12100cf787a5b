"""Trace the elements along the last axes of a tensor, whatever operators slice, reorder and combine them.

A trace is an object array over the trailing axes of a value. The leading axes are the same for all its elements.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph import operands, traversal
from ..graph.dimensions import require_static
from ..graph.failure import MatchFailure
from ..graph.lazy_tensors import Array
from ..graph.operators import RESHAPE_OPS, UNARY_ELEMENTWISE_OPS
from ..graph.value_analysis import ValueAnalysis

_MAX_DEPTH = 12
_MAX_CHANNELS = 4096

type _Tracer = Callable[[ir.Value, int], Array]
"""Returns the trace of a value over that many trailing axes."""


class Channel(NamedTuple):
    """One element, by flat index, of the last `rank` axes of `value`."""

    value: ir.Value
    rank: int
    offset: int


type Monomial = tuple[int, tuple[Channel, ...]]
"""A sign, and the channels that it multiplies."""


def get_trailing_shape(analysis: ValueAnalysis, value: ir.Value, rank: int) -> tuple[int, ...]:
    shape = analysis.get_shape(value)
    sizes = require_static(shape[len(shape) - rank :])
    if rank > len(shape) or math.prod(sizes) > _MAX_CHANNELS:
        raise MatchFailure(t"{value} has fewer than {rank} axes, or more than {_MAX_CHANNELS} channels")
    return sizes


def _create_trace(shape: tuple[int, ...], create_element: Callable[[int], object]) -> Array:
    return np.fromiter(map(create_element, range(math.prod(shape))), object).reshape(shape)


def _trace_movement(
    analysis: ValueAnalysis, value: ir.Value, rank: int, trace: _Tracer, *, keeps_leading_axes: bool
) -> Array:
    """Trace `value` through its producer, or raise `MatchFailure` if that is no data movement on the trailing axes."""
    node, shape = value.producer(), get_trailing_shape(analysis, value, rank)
    if node is None or node.domain or not node.inputs:
        raise MatchFailure(t"{value} is not computed by a standard operator")
    source = traversal.get_required_input(node, 0)
    source_shape, leading_rank = analysis.get_shape(source), analysis.get_rank(value) - rank
    leading_shape = analysis.get_shape(value)[:leading_rank]
    if node.op_type in RESHAPE_OPS and not keeps_leading_axes:
        ranks = range(len(source_shape) + 1)
        source_rank = next(
            (n for n in ranks if math.prod(get_trailing_shape(analysis, source, n)) == math.prod(shape)), -1
        )
    else:
        source_rank = len(source_shape) - leading_rank
    if source_rank < 0 or (keeps_leading_axes and source_shape[:leading_rank] != leading_shape):
        raise MatchFailure(t"{node} changes the leading axes")
    match node.op_type:
        case op_type if op_type in RESHAPE_OPS or op_type == "Identity":
            return trace(source, source_rank).reshape(shape)
        case "Cast" if analysis.get_dtype(source) == analysis.get_dtype(value):
            return trace(source, rank)
        case "Expand" if source_rank == rank:
            return np.broadcast_to(trace(source, rank), shape)
        case "Tile":
            return np.tile(trace(source, rank), analysis.get_int_operand(node, "repeats", 1)[leading_rank:])
        case "Slice":
            ranges, sizes = operands.get_slice_ranges(analysis, node), get_trailing_shape(analysis, source, rank)
            if min(ranges) >= leading_rank:
                axes = enumerate(sizes, leading_rank)
                slices = [ranges[axis].to_slice(size) if axis in ranges else slice(None) for axis, size in axes]
                return trace(source, rank)[*slices]
        case "Concat" | "Gather" | "Split" if (axis := operands.get_axis(analysis, node) - leading_rank) >= 0:
            if node.op_type == "Concat":
                return np.concatenate([trace(part, rank) for part in filter(None, node.inputs)], axis)
            if node.op_type == "Gather":
                return np.take(trace(source, source_rank), analysis.get_array(node.inputs[1]).ravel(), axis).reshape(
                    shape
                )
            start = sum(get_trailing_shape(analysis, part, rank)[axis] for part in node.outputs[: value.index()])
            return np.take(trace(source, rank), range(start, start + shape[axis]), axis)
    raise MatchFailure(t"{node} does not only move elements along the trailing axes")


def _negate_terms(terms: tuple[Monomial, ...]) -> tuple[Monomial, ...]:
    return tuple((-sign, factors) for sign, factors in terms)


def _multiply_terms(left: tuple[Monomial, ...], right: tuple[Monomial, ...]) -> tuple[Monomial, ...]:
    return tuple((first[0] * second[0], first[1] + second[1]) for first in left for second in right)


def trace_terms(
    analysis: ValueAnalysis, value: ir.Value, rank: int = 1, depth: int = _MAX_DEPTH, *, is_factor: bool = False
) -> Array:
    """Return each channel of `value` as a tuple of monomials, which it is the sum of.

    Only the outermost sums and products are expanded. In a factor or a slice, only signs and movement are followed.
    """
    node, shape = value.producer(), get_trailing_shape(analysis, value, rank)
    if node is not None and depth:
        is_inner_factor = is_factor or node.op_type in ("Gather", "Mul", "Slice", "Split")

        def trace_input(source: ir.Value, source_rank: int) -> Array:
            return trace_terms(analysis, source, source_rank, depth - 1, is_factor=is_inner_factor)

        with suppress(MatchFailure):
            if (negated := _find_negated(analysis, node)) is not None:
                terms = trace_input(negated, rank).ravel()
                return _create_trace(shape, lambda index: _negate_terms(terms[index]))
            if is_factor or not traversal.is_op(node, "Add", "Mul", "Sub"):
                return _trace_movement(analysis, value, rank, trace_input, keeps_leading_axes=True)
            left, right = (
                np.broadcast_to(trace_input(each, rank), shape).ravel() for each in filter(None, node.inputs)
            )
            if node.op_type == "Mul":
                return _create_trace(shape, lambda index: _multiply_terms(left[index], right[index]))
            convert_right = _negate_terms if node.op_type == "Sub" else tuple
            return _create_trace(shape, lambda index: left[index] + convert_right(right[index]))
    return _create_trace(shape, lambda index: ((1, (Channel(value, rank, index),)),))


def _find_scalar_operand(analysis: ValueAnalysis, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return the other operand and the scalar of a binary `node` that has a scalar constant."""
    for other, scalar in (node.inputs, node.inputs[::-1]):
        tensor = analysis.get_info(scalar).tensor
        if other and tensor is not None and tensor.size == 1 and analysis.get_rank(scalar) <= analysis.get_rank(other):
            return other, float(analysis.get_scalar(scalar))
    return None


def _find_negated(analysis: ValueAnalysis, node: ir.Node) -> ir.Value | None:
    if traversal.is_op(node, "Mul") and (scaled := _find_scalar_operand(analysis, node)):
        return scaled[0] if scaled[1] == -1 else None
    return node.inputs[0] if traversal.is_op(node, "Neg") else None


def trace_identities(analysis: ValueAnalysis, value: ir.Value, rank: int = 1, depth: int = _MAX_DEPTH) -> Array:
    """Return a key for each channel of `value`. Channels with equal keys have equal elements in every run."""
    node, shape = value.producer(), get_trailing_shape(analysis, value, rank)
    if (tensor := analysis.get_info(value).tensor) is not None:
        columns = tensor.numpy().reshape(-1, math.prod(shape))
        return _create_trace(shape, lambda index: (value, columns[:, index].tobytes()))
    if node is not None and depth:

        def trace_input(source: ir.Value, source_rank: int) -> Array:
            return trace_identities(analysis, source, source_rank, depth - 1)

        with suppress(MatchFailure):
            if (source := _find_uniform_source(analysis, node, rank)) is not None:
                # Keys are tagged, so that a Concat does not equate channels that were transformed differently.
                keys = trace_input(source, rank).ravel()
                return _create_trace(shape, lambda index: (value, keys[index]))
            return _trace_movement(analysis, value, rank, trace_input, keeps_leading_axes=False)
    return _create_trace(shape, lambda index: Channel(value, rank, index))


def _find_uniform_source(analysis: ValueAnalysis, node: ir.Node, rank: int) -> ir.Value | None:
    """Return the input of `node`, if the node applies the same function to each of its channels."""
    source = traversal.get_optional_input(node, 0)
    if traversal.is_op(node, "Div", "Mul") and (scaled := _find_scalar_operand(analysis, node)):
        return scaled[0]
    if traversal.is_op(node, "Gather") and operands.get_axis(analysis, node) < analysis.get_rank(source) - rank:
        return source
    if traversal.is_op(node, "Transpose"):
        order = operands.get_permutation(analysis, node)
        return source if order[len(order) - rank :] == list(range(len(order) - rank, len(order))) else None
    if (
        traversal.is_op(node, "Slice")
        and max(operands.get_slice_ranges(analysis, node)) < analysis.get_rank(source) - rank
    ):
        return source
    return source if traversal.is_op(node, *UNARY_ELEMENTWISE_OPS) else None

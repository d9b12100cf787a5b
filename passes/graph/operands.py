"""Opset-independent accessors for the axes, ranges and pads of operators. Returned axes are non-negative."""

from typing import NamedTuple

import onnx_ir as ir

from . import traversal
from .dimensions import Dimension, require_static
from .failure import MatchFailure
from .value_analysis import ValueAnalysis, get_attribute, normalize_axis

SLICE_END = (1 << 31) - 1
"""Exporters write this index, or a larger one, to slice to the end of an axis."""


class SliceRange(NamedTuple):
    """The range that a Slice selects on one axis."""

    start: Dimension | None
    end: Dimension | None
    step: Dimension | None

    def to_slice(self, size: int) -> slice:
        start, end, step = require_static(self)
        # Runtimes and the specification disagree on a negative step with start < -size or end >= SLICE_END.
        if step == 0 or (step < 0 and (start < -size or end >= SLICE_END)):
            raise MatchFailure(t"the slice range {self} is not portable for a dimension of {size}")
        return slice(start, end, step)


def get_slice_ranges(analysis: ValueAnalysis, node: ir.Node) -> dict[int, SliceRange]:
    """Return the ranges of a Slice, by axis."""
    starts, ends = analysis.get_list_operand(node, "starts", 1) or [], analysis.get_list_operand(node, "ends", 2) or []
    steps = analysis.get_list_operand(node, "steps", 4) or [1] * len(starts)
    sliced_axes = get_axes(analysis, node, 3) or range(len(starts))
    if not 0 < len(starts) == len(ends) == len(steps) == len(set(sliced_axes)):
        raise MatchFailure(t"the starts, ends, steps and axes of {node} are empty or inconsistent")
    return dict(zip(sliced_axes, map(SliceRange, starts, ends, steps, strict=False), strict=True))


def get_axes(analysis: ValueAnalysis, node: ir.Node, index: int = 1) -> list[int]:
    """Return the `axes` attribute, or the input at `index`, as axes of the first input."""
    return [
        axis if axis >= 0 else normalize_axis(axis, analysis.get_rank(node.inputs[0]))
        for axis in analysis.get_int_operand(node, "axes", index)
    ]


def get_axis(analysis: ValueAnalysis, node: ir.Node) -> int:
    """Return the `axis` of a Concat, Gather or Split."""
    return normalize_axis(get_attribute(node, "axis", 0), analysis.get_rank(node.inputs[0]))


def get_inserted_axes(analysis: ValueAnalysis, node: ir.Node) -> list[int]:
    """Return the output axes that an Unsqueeze inserts, in ascending order."""
    axes = analysis.get_int_operand(node, "axes", 1)
    return sorted(normalize_axis(axis, analysis.get_rank(node.inputs[0]) + len(axes)) for axis in axes)


def get_reduced_axes(analysis: ValueAnalysis, node: ir.Node) -> list[int]:
    axes = get_axes(analysis, node)
    is_explicit = axes or get_attribute(node, "noop_with_empty_axes")
    return sorted(axes if is_explicit else range(analysis.get_rank(node.inputs[0])))


def get_permutation(analysis: ValueAnalysis, node: ir.Node) -> list[int]:
    order = list(get_attribute(node, "perm") or reversed(range(analysis.get_rank(node.inputs[0]))))
    if sorted(order) != list(range(len(order))):
        raise MatchFailure(t"`perm` of {node} is not a permutation")
    return order


def get_pads(analysis: ValueAnalysis, node: ir.Node) -> list[Dimension | None]:
    """Return the leading pad of every axis of a Pad, followed by the trailing pad of every axis."""
    pads = analysis.get_list_operand(node, "pads", 1) or []
    if traversal.get_optional_input(node, 3) is None:
        return pads
    rank, padded_axes = analysis.get_rank(node.inputs[0]), get_axes(analysis, node, 3)
    amounts = dict(zip([*padded_axes, *(rank + axis for axis in padded_axes)], pads, strict=False))
    return [amounts.get(index, 0) for index in range(2 * rank)]


def get_pad_value(analysis: ValueAnalysis, node: ir.Node) -> float:
    """Return the fill value of a Pad in constant mode."""
    if get_attribute(node, "mode", "constant") != "constant":
        raise MatchFailure(t"`mode` of {node} is not constant")
    value_input = traversal.get_optional_input(node, 2)
    value: float = get_attribute(node, "value", 0) if value_input is None else analysis.get_scalar(value_input)
    return value

"""Trace the query, key, value and output of a block through layout operators, head repetition and the KV cache."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from math import isfinite

import onnx_ir as ir

from ...graph import traversal
from ...graph.dimensions import multiply_dimensions, require_int
from ...graph.failure import MatchFailure
from ...graph.operands import get_axis, get_slice_ranges
from ...graph.value_analysis import ValueAnalysis, get_attribute
from . import layouts
from .layouts import Axis, View

_NORM_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_MAX_TRACE_LENGTH = 32


@dataclass(frozen=True)
class Source:
    """One value from which an operand can be rebuilt: apply `head_ops` to `view`, then multiply by `scale`."""

    view: View
    scale: float = 1.0
    head_ops: tuple[ir.Node, ...] = ()
    """Slices, QK norms and rotary embeddings, which act on each head's channels in any layout."""
    saved_copies: int = 0
    """The number of copying nodes between `view` and the operand, which a rewrite from here removes."""
    part: int | None = None
    """The operand's index on the axis P, if `view` packs several operands."""


@dataclass(frozen=True)
class CacheUpdate:
    """`present = Concat(past, new)` along the key positions, in the layout [B, H, T, D]."""

    past: ir.Value
    present: ir.Value
    new: tuple[Source, ...]


def find_scalar_factor(analysis: ValueAnalysis, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return the other operand and the factor, if `node` multiplies or divides by a positive scalar constant."""
    if traversal.is_op(node, "Mul", "Div"):
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            with suppress(MatchFailure):
                other, factor = traversal.get_required_input(node, 1 - index), analysis.get_scalar(node.inputs[index])
                if (
                    factor > 0
                    and isfinite(factor)
                    and analysis.get_rank(node.inputs[index]) <= analysis.get_rank(other)
                ):
                    return other, float(factor) if node.op_type == "Mul" else 1 / float(factor)
    return None


def find_repeat_count(analysis: ValueAnalysis, value: ir.Value) -> int:
    """Return how many times the nearest Expand or Tile before `value` repeats its input, or 1 if there is none."""
    while (node := value.producer()) is not None:
        if traversal.is_op(node, "Expand", "Tile"):
            before, after = (multiply_dimensions(analysis.get_shape(item)) for item in (node.inputs[0], value))
            if isinstance(count := analysis.symbols.floor_divide(after, before), int) and count > 1:
                return count
        if scaled := find_scalar_factor(analysis, node):
            value = scaled[0]
        elif layouts.is_layout_op(analysis, node) or traversal.is_op(node, "Expand"):
            value = traversal.get_required_input(node, 0)
        else:
            break
    return 1


def trace_operand(analysis: ValueAnalysis, view: View, *, folds_scale: bool) -> tuple[Source, ...]:
    """Return the sources of the operand `view`, from itself to the farthest."""
    sources = [Source(view)]
    with suppress(MatchFailure):
        while len(sources) < _MAX_TRACE_LENGTH:
            sources.append(_trace_producer(analysis, sources[-1], folds_scale))
    return tuple(source for source in sources if source.part is None or find_part_axis(source.view) is not None)


def find_part_axis(view: View) -> int | None:
    """Return the axis of `view.shape` that is P alone, if there is one."""
    with suppress(MatchFailure, ValueError):
        return [[axis.label for axis in group] for group in view.group_axes()].index(["P"])
    return None


def _trace_selection(analysis: ValueAnalysis, source: Source, node: ir.Node) -> Source:
    """Trace a Gather, Slice or Split that takes one index of an axis of a packed tensor."""
    value = traversal.get_required_input(node, 0)
    shape, groups = analysis.get_shape(value), source.view.group_axes()
    if node.op_type == "Slice":
        (axis, bounds), *other_axes = get_slice_ranges(analysis, node).items()
        part = None if other_axes else bounds.start
    elif node.op_type == "Gather":
        axis, part = get_axis(analysis, node), analysis.get_scalar(node.inputs[1])
    else:
        axis = get_axis(analysis, node)
        part = node.outputs.index(source.view.value) if shape[axis] == len(node.outputs) else None
    if len(groups) == len(shape) - 1:
        groups.insert(axis, ())
    if not isinstance(part, int) or shape[axis] not in (2, 3) or len(groups) != len(shape) or groups[axis]:
        raise MatchFailure(t"{node} does not select one of two or three packed operands")
    groups[axis] = (Axis("P", shape[axis]),)
    return replace(source, view=View(value, shape, tuple(chain(*groups))), part=part)


def _trace_producer(analysis: ValueAnalysis, source: Source, folds_scale: bool) -> Source:
    view = source.view
    node = view.value.producer()
    if node is not None and source.part is None and find_channel_range(analysis, node) and _is_channel_last(view):
        value = traversal.get_required_input(node, 0)
        shape = analysis.get_shape(value)
        upstream = View(value, shape, (*view.axes[:-1], Axis(view.axes[-1].label, shape[-1])))
        return replace(source, view=upstream, head_ops=(node, *source.head_ops))
    if node is not None and traversal.is_op(node, "Gather", "Slice", "Split") and source.part is None:
        return _trace_selection(analysis, source, node)
    if node is None or node.outputs[0] is not view.value or not node.inputs:
        raise MatchFailure(t"{view.value} is not computed from another value")
    if layouts.is_layout_op(analysis, node):
        saved_copies = source.saved_copies + (node.op_type == "Transpose")
        return replace(source, view=layouts.follow_layout_op(analysis, view, node), saved_copies=saved_copies)
    if source.part is not None:
        raise MatchFailure(t"{node} computes the packed operands")
    if folds_scale and not source.head_ops and (scaled := find_scalar_factor(analysis, node)):
        return Source(replace(view, value=scaled[0]), source.scale * scaled[1], (), source.saved_copies + 1)
    value = traversal.get_required_input(node, 0)
    upstream = replace(view, value=value, shape=analysis.get_shape(value))
    if traversal.is_op(node, "Expand", "Tile") and len(upstream.shape) == len(view.shape):
        axes: list[Axis] = []
        for before, after, group in zip(upstream.shape, view.shape, view.group_axes(), strict=True):
            if before == after:
                axes += group
            elif before != 1 or [axis.label for axis in group] != ["G"]:
                raise MatchFailure(t"{node} does not repeat each key/value head")
        return replace(source, view=replace(upstream, axes=tuple(axes)), saved_copies=source.saved_copies + 1)
    if _is_head_op(analysis, node, view):
        return replace(source, view=upstream, head_ops=(node, *source.head_ops))
    raise MatchFailure(t"{node} computes the operand")


def _is_head_op(analysis: ValueAnalysis, node: ir.Node, view: View) -> bool:
    if len(node.outputs) > 1 or view.value.is_graph_output() or len(layouts.list_data_consumers(view.value)) > 1:
        return False
    if node.op_type == "RotaryEmbedding":
        return view.has_layout("B HG ST DE")
    if not traversal.is_op(node, *_NORM_OPS) or get_attribute(node, "axis", -1) not in (-1, len(view.shape) - 1):
        return False
    has_vector_weights = all(value is None or analysis.get_rank(value) == 1 for value in node.inputs[1:])
    return has_vector_weights and _is_channel_last(view)


def _is_channel_last(view: View) -> bool:
    return [axis.label for axis in view.group_axes()[-1]] in (["D"], ["E"])


def find_channel_range(analysis: ValueAnalysis, node: ir.Node) -> range | None:
    """Return the indices that `node` selects, if it is a Slice of the last axis alone."""
    if traversal.is_op(node, "Slice"):
        with suppress(MatchFailure):
            shape, ranges = analysis.get_shape(node.inputs[0]), get_slice_ranges(analysis, node)
            if list(ranges) == [len(shape) - 1] and ranges[len(shape) - 1].step == 1:
                return range(size := require_int(shape[-1]))[ranges[len(shape) - 1].to_slice(size)]
    return None


def find_cache_update(analysis: ValueAnalysis, source: Source) -> CacheUpdate | None:
    """Return the update of a KV cache that produces `source`, if there is one."""
    view, node = source.view, source.view.value.producer()
    if (
        node is None
        or not traversal.is_op(node, "Concat")
        or len(node.inputs) != 2
        or source.head_ops
        or source.part is not None
    ):
        return None
    if not view.has_layout("B HG T DE") or get_axis(analysis, node) != 2:
        return None
    past, new = (traversal.get_required_input(node, index) for index in range(2))
    past_shape, new_shape = analysis.get_shape(past), analysis.get_shape(new)
    if (
        past_shape[0] != new_shape[0]
    ):  # ONNX Runtime's Concat accepts an empty past of any shape, and attention does not.
        return None
    axes = [Axis("T", new_shape[2]) if axis.label == "T" else axis for axis in view.axes]
    new_view = View(new, new_shape, tuple(axis for axis in axes if axis.size != 1))
    return CacheUpdate(past, view.value, trace_operand(analysis, new_view, folds_scale=False))


def iter_output_views(analysis: ValueAnalysis, view: View) -> Iterator[Source]:
    """Yield `view` and each later view of the output that a rewrite can replace instead."""
    saved_copies = 0
    yield Source(view)
    with suppress(MatchFailure):
        for node in layouts.iter_layout_consumers(analysis, view.value):
            view = layouts.follow_layout_op(analysis, view, node)
            saved_copies += node.op_type == "Transpose"
            yield Source(view, saved_copies=saved_copies)

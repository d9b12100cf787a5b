"""Track the logical axes of attention through Reshape and Transpose, whatever their number and order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import onnx_ir as ir

from ...graph import operands, operators, traversal
from ...graph.dimensions import Dimension, Polynomial, Shape, multiply_dimensions
from ...graph.failure import MatchFailure
from ...graph.value_analysis import ValueAnalysis

type Label = Literal["B", "H", "G", "S", "T", "D", "E", "P"]
"""Batch, key/value head, query head within its group, query position, key position, key channel, value channel, and
the part of a packed tensor that holds queries, keys and values."""


class Axis(NamedTuple):
    label: Label
    size: Dimension


@dataclass(frozen=True)
class View:
    """A tensor whose elements, in row-major order, are indexed by `axes`. Axes of size 1 are omitted."""

    value: ir.Value
    shape: Shape
    axes: tuple[Axis, ...]

    @property
    def labels(self) -> str:
        return "".join(axis.label for axis in self.axes)

    def group_axes(self) -> list[tuple[Axis, ...]]:
        """Return the logical axes that each axis of `shape` merges."""
        groups, end = [], 0
        for size in self.shape:
            start = end
            while multiply_dimensions(axis.size for axis in self.axes[start:end]) != size:
                if (end := end + 1) > len(self.axes):
                    raise MatchFailure(t"the shape of {self.value} splits a batch, head, sequence or channel axis")
            groups.append(self.axes[start:end])
        if end < len(self.axes):
            raise MatchFailure(t"the element count of {self.value} is not proved")
        return groups

    def has_layout(self, layout: str) -> bool:
        """Return whether the axes of `shape` are those of `layout`, such as "B S HD"."""
        try:
            actual = ["".join(axis.label for axis in group) for group in self.group_axes()]
        except MatchFailure:
            return False
        return actual == ["".join(label for label in group if label in self.labels) for group in layout.split()]


def is_copy(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Return whether the first output of `node` equals its first input."""
    if traversal.is_op(node, "Cast", "CastLike"):
        return analysis.get_dtype(node.inputs[0]) == analysis.get_dtype(node.outputs[0])
    return traversal.is_op(node, "Identity", "Dropout") and not traversal.is_random(node)


def is_layout_op(analysis: ValueAnalysis, node: ir.Node) -> bool:
    return traversal.is_op(node, "Transpose", *operators.RESHAPE_OPS) or is_copy(analysis, node)


def follow_layout_op(analysis: ValueAnalysis, view: View, node: ir.Node) -> View:
    """Return the view of the input of the layout operator `node`, given that of its output, or the reverse."""
    is_upstream = view.value is node.outputs[0]
    value = traversal.get_required_input(node, 0) if is_upstream else node.outputs[0]
    result = replace(view, value=value, shape=analysis.get_shape(value))
    if node.op_type != "Transpose":
        return result
    groups, order = view.group_axes(), operands.get_permutation(analysis, node)
    if is_upstream:
        order = [order.index(index) for index in range(len(order))]
    return replace(result, axes=tuple(axis for index in order for axis in groups[index]))


def list_data_consumers(value: ir.Value) -> list[ir.Node]:
    """Return the consumers of `value` that read more than its shape."""
    return [node for node in value.consumers() if not traversal.is_op(node, "Shape")]


def iter_layout_consumers(analysis: ValueAnalysis, value: ir.Value) -> Iterator[ir.Node]:
    """Yield the chain of layout operators after `value`, as long as each is the only consumer of its input."""
    while not value.is_graph_output() and len(consumers := list_data_consumers(value)) == 1:
        node = consumers[0]
        if node.inputs[0] is not value or node.graph is not value.graph or not is_layout_op(analysis, node):
            return
        yield node
        value = node.outputs[0]


def divide_exactly(size: Dimension, divisor: int) -> Dimension | None:
    """Return `size / divisor`, or None unless `size` is a multiple of `divisor` in every run."""
    if isinstance(size, int):
        return None if size % divisor else size // divisor
    if any(coefficient % divisor for _, coefficient in size.terms):
        return None
    return Polynomial((symbols, coefficient // divisor) for symbols, coefficient in size.terms)


def split_batch_dimensions(sizes: Sequence[Dimension], kv_head_count: int, group_size: int) -> list[tuple[Axis, ...]]:
    """Return the logical axes of each of `sizes`, which together hold the axes B, H and G in that order."""
    pending = [Axis(*item) for item in (("H", kv_head_count), ("G", group_size)) if item[1] != 1]
    groups: list[tuple[Axis, ...]] = []
    for size in reversed(sizes):
        group: tuple[Axis, ...] = ()
        while pending and size != 1:
            assert isinstance(pending[-1].size, int)
            if (quotient := divide_exactly(size, pending[-1].size)) is None:
                raise MatchFailure("the head axis is not the last batch axis of the scores")
            size, group = quotient, (pending.pop(), *group)
        groups.insert(0, group if size == 1 else (Axis("B", size), *group))
    if pending:
        raise MatchFailure("the scores have fewer heads than the queries")
    return groups


def create_view(value: ir.Value, shape: Shape, groups: Sequence[Sequence[Axis]]) -> View:
    """Return the view of an operand, given the logical axes of each of its axes. It lacks those it broadcasts over."""
    axes: list[Axis] = []
    for size, group in zip(shape, groups, strict=True):
        if size == 1:
            continue
        if not group:
            raise MatchFailure(t"{value} has more batch elements than the scores")
        # A dynamic size may be spelled with another symbol in each operand.
        first, *others = group
        first_size = divide_exactly(size, int(multiply_dimensions(axis.size for axis in others)))  # type: ignore[arg-type]
        if first_size is None:
            raise MatchFailure(t"the head axis of {value} is not proved")
        if axes and axes[-1].label == first.label:
            first_size *= axes.pop().size
        axes += [Axis(first.label, first_size), *others]
    labels = [axis.label for axis in axes]
    broadcast = {axis.label for size, group in zip(shape, groups, strict=True) if size == 1 for axis in group}
    if len(set(labels)) != len(labels) or broadcast.intersection(labels):
        raise MatchFailure(t"{value} covers only a part of the batch axes")
    return View(value, shape, tuple(axis for axis in axes if axis.size != 1))

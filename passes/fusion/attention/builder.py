"""Emit the nodes that bring a view into another layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.builder import NodeBuilder
from ...graph.dimensions import Dimension, Shape, multiply_dimensions, require_int
from ...graph.failure import MatchFailure
from ...graph.rewriter import Rewriter
from .layouts import Axis, Label, View
from .operands import Source, find_channel_range, find_part_axis
from .sizes import SizeIndex


class LayoutBuilder(NodeBuilder):
    """A builder for one attention block, with the logical axes `sizes`, whose Softmax is `anchor`."""

    def __init__(self, rewriter: Rewriter, anchor: ir.Node, sizes: Mapping[Label, Dimension]) -> None:
        super().__init__(rewriter.names, rewriter.analysis.opset, anchor.name)
        self.analysis, self.sizes, self.anchor = rewriter.analysis, sizes, anchor
        self._size_index = rewriter.get_cached_analysis(SizeIndex)
        self._parts: dict[ir.Value, list[ir.Value]] = {}

    def create_scalar(self, number: float, dtype: ir.DataType) -> ir.Value:
        with np.errstate(over="ignore"):
            return self.create_constant(ir.Tensor(np.array(number, np.float64).astype(dtype.numpy()), dtype))

    def add_cast(self, value: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        return value if source == target else self.add_op("Cast", value, to=target.value)

    def build_shape(self, sizes: Sequence[Dimension]) -> ir.Value:
        return self._size_index.build_shape(self, sizes, self.anchor)

    def add_reshape(self, value: ir.Value, source: Shape, target: Shape) -> ir.Value:
        """Reshape `value` from `source` to `target`, with a constant target wherever that is possible."""
        if source == target:
            return value
        sizes = [
            0 if not isinstance(size, int) and source[index : index + 1] == (size,) else size
            for index, size in enumerate(target)
        ]
        dynamic_indices = [index for index, size in enumerate(sizes) if not isinstance(size, int)]
        if dynamic_indices:
            sizes[dynamic_indices[-1]] = -1
        return self.add_op("Reshape", value, self.build_shape(sizes))

    def create_view(self, value: ir.Value, layout: str, sizes: Mapping[Label, Dimension] | None = None) -> View:
        """Return the view of `value` in `layout`, such as "B S HD". `sizes` override those of the block."""
        all_sizes = {**self.sizes, **(sizes or {})}
        groups = [[Axis(label, all_sizes[label]) for label in group] for group in layout.split()]  # type: ignore[index,arg-type]
        shape = tuple(multiply_dimensions(axis.size for axis in group) for group in groups)
        return View(value, shape, tuple(axis for axis in chain(*groups) if axis.size != 1))

    def convert_layout(self, view: View, layout: str) -> View:
        """Return `view` in `layout`, repeated along each batch or head axis that it lacks."""
        sizes: dict[Label, Dimension] = {"S": 1, "T": 1, "D": 1, "E": 1}
        target = self.create_view(view.value, layout, sizes | dict(view.axes))
        return View(self.convert_view(view, target), target.shape, target.axes)

    def convert_view(self, view: View, target: View) -> ir.Value:
        """Return a value that has the elements of `view` and the layout of `target`."""
        value, shape = view.value, view.shape
        present = [axis for axis in target.axes if axis.label in view.labels]
        order = "".join(axis.label for axis in present)
        if order != view.labels:
            groups = _find_permutable_groups(view, order)
            grouped = tuple(multiply_dimensions(axis.size for axis in group) for group in groups)
            # An axis of size 1 can go anywhere.
            permutation = sorted(range(len(groups)), key=lambda i: order.index(groups[i][0].label) if groups[i] else -1)
            value = self.add_op("Transpose", self.add_reshape(value, shape, grouped), perm=permutation)
            shape = tuple(grouped[index] for index in permutation)
        if len(present) < len(target.axes):
            padded = tuple(axis.size if axis in present else 1 for axis in target.axes)
            repeats = [1 if axis in present else axis.size for axis in target.axes]
            value = self.add_op("Expand", self.add_reshape(value, shape, padded), self.build_shape(repeats))
            shape = tuple(axis.size for axis in target.axes)
        return self.add_reshape(value, shape, target.shape)

    def build_source(self, source: Source) -> View:
        """Apply the operators of `source` with the heads after the positions, where they need no Transpose."""
        view = source.view if source.part is None else self._select_part(source.view, source.part)
        position = "T" if "T" in view.labels else "S"
        heads, channel = "HG" if "G" in view.labels else "H", "E" if "E" in view.labels else "D"
        for node in source.head_ops:
            view = self.convert_layout(
                view, f"B {position} {heads}{' ' * (node.op_type != 'RotaryEmbedding')}{channel}"
            )
            if channels := find_channel_range(self.analysis, node):
                value = self.add_list_op("Slice", view.value, starts=[channels.start], ends=[channels.stop], axes=[3])
                axes = (*view.axes[:-1], view.axes[-1]._replace(size=len(channels)))
                view = View(value, (*view.shape[:3], len(channels)), axes)
            elif node.op_type == "RotaryEmbedding":
                head_count = require_int(view.shape[2]) // require_int(view.axes[-1].size)
                view = replace(view, value=self._copy_node(node, view.value, num_heads=head_count))
            else:
                view = replace(view, value=self._copy_node(node, view.value, axis=-1))
        return view

    def _select_part(self, view: View, part: int) -> View:
        """Return the operand at index `part` of the axis P of `view`. The operands share one Split."""
        axis = find_part_axis(view)
        assert axis is not None
        if view.value not in self._parts:
            self._parts[view.value] = self.add_split(view.value, require_int(view.shape[axis]), axis)
        shape = (*view.shape[:axis], 1, *view.shape[axis + 1 :])
        return View(self._parts[view.value][part], shape, tuple(item for item in view.axes if item.label != "P"))

    def _copy_node(self, node: ir.Node, first_input: ir.Value, **attributes: Any) -> ir.Value:
        """Append a copy of `node` with another first input, and with `attributes` changed."""
        original = {name: attribute.value for name, attribute in node.attributes.items()}
        return self.add_op(node.op_type, first_input, *node.inputs[1:], domain=node.domain, **original | attributes)


def _find_permutable_groups(view: View, order: str) -> list[tuple[Axis, ...]]:
    """Return the axes of `view` if a Transpose of them reaches `order`, or else its logical axes."""
    try:
        groups = view.group_axes()
    except MatchFailure:
        groups = [view.axes]
    if all("".join(axis.label for axis in group) in order for group in groups):
        return groups
    return [(axis,) for axis in view.axes]

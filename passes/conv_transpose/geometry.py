"""A ConvTranspose node as ONNX Runtime computes it.

Along one axis, input `i` and tap `j` add to element `i * stride + j * dilation` of a full result, whose length is
`stride * (size - 1) + (kernel - 1) * dilation + 1`. Whatever `auto_pad`, `pads`, `output_padding` and `output_shape`
say, the output is one window on that result, which is zero beyond its end.
"""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from ..graph import traversal
from ..graph.failure import MatchFailure

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_MAX_SIZE_RATIO = 64
_MIN_ELEMENT_LIMIT = 1 << 22


class InvalidNodeFailure(MatchFailure):
    """The current ONNX Runtime rejects the node."""


@dataclass(frozen=True)
class SpatialAxis:
    kernel_size: int
    stride: int
    dilation: int
    begin: int = 0
    """The elements cut from the start of the full result."""
    end: int = 0
    """The elements cut from its end. A negative number adds zeros there."""

    @property
    def dilated_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    def get_output_length(self, size: int) -> int:
        return self.stride * (size - 1) + self.dilated_kernel_size - self.begin - self.end


@dataclass(frozen=True)
class DynamicCrop:
    """A crop whose offset depends on the runtime input size, because of `output_shape` on a dynamic axis."""

    axis: int
    length: int
    trailing_zero_count: int
    """The zeros at the end of the uncut result that do not count towards the padding."""
    extra_pad_at_start: bool
    """An odd padding takes its extra element from the start."""


@dataclass(frozen=True)
class ConvTransposeLayer:
    """A ConvTranspose node with its padding attributes resolved."""

    node: ir.Node
    data: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    dtype: ir.DataType
    weight_shape: tuple[int, ...]
    group_count: int
    axes: tuple[SpatialAxis, ...]
    dynamic_crops: tuple[DynamicCrop, ...]
    is_misinferred: bool
    """ONNX's shape inference gives this node another output shape than ONNX Runtime computes."""

    @property
    def output_channel_count(self) -> int:
        return self.weight_shape[1] * self.group_count

    @property
    def strides(self) -> list[int]:
        return [axis.stride for axis in self.axes]

    def check_element_count(self, element_count: int) -> None:
        """Raise `MatchFailure` if a new tensor of `element_count` elements is out of proportion to the weight."""
        limit = max(_MAX_SIZE_RATIO * math.prod(self.weight_shape), _MIN_ELEMENT_LIMIT)
        if element_count > limit:
            raise MatchFailure(f"it would need a constant of {element_count:,} elements, and the limit is {limit:,}")

    @property
    def implied_input_shape(self) -> list[int | None]:
        return [None, self.weight_shape[0], *[None] * len(self.axes)]

    @property
    def has_uniform_pads(self) -> bool:
        """The node has only `pads` to say where its output lies, and they are all one number."""
        attributes = self.node.attributes
        return (
            len(set(attributes.get_ints("pads", ()))) == 1
            and "output_shape" not in attributes
            and not any(attributes.get_ints("output_padding", ()))
        )


def parse_layer(node: ir.Node) -> ConvTransposeLayer:
    """Raises `MatchFailure` where ONNX Runtime cannot run the node, and so there is no result to match."""
    data, weight, bias = (*node.inputs, None, None)[:3]
    if data is None or weight is None:
        raise _create_invalid_node_failure("it lacks its input or its weight")
    if weight.shape is None or weight.dtype is None or not traversal.is_static(weight):
        raise MatchFailure("the shape of its weight is dynamic")
    weight_shape, groups = weight.shape.numpy(), node.attributes.get_int("group", 1)
    kernel_shape = weight_shape[2:]
    if not kernel_shape or min(weight_shape) < 1 or groups < 1 or weight_shape[0] % groups:
        raise _create_invalid_node_failure(f"a weight of shape {list(weight_shape)} does not fit `group` {groups}")
    if tuple(node.attributes.get_ints("kernel_shape", kernel_shape)) != kernel_shape:
        raise _create_invalid_node_failure("`kernel_shape` differs from the weight's shape")
    if data.shape is not None and len(data.shape) != len(weight_shape):
        raise _create_invalid_node_failure("its input and its weight differ in rank")
    count = len(kernel_shape)
    sizes = (traversal.get_static_sizes(data) or [None] * len(weight_shape))[2:]
    strides, dilations = (_get_axis_values(node, name, count, 1) for name in ("strides", "dilations"))
    padding = _PaddingAttributes(node, count)
    full_axes = map(SpatialAxis, kernel_shape, strides, dilations, strict=True)
    resolved_axes = [padding.resolve_axis(index, axis, sizes[index]) for index, axis in enumerate(full_axes)]
    axes = tuple(axis for axis, _ in resolved_axes)
    crops = tuple(crop for _, crop in resolved_axes if crop is not None)
    misinferred = any(padding.is_axis_misinferred(index, axes[index], sizes[index]) for index in range(count))
    return ConvTransposeLayer(node, data, weight, bias, weight.dtype, weight_shape, groups, axes, crops, misinferred)


type _ResolvedAxis = tuple[SpatialAxis, DynamicCrop | None]


class _PaddingAttributes:
    """The four attributes that determine the output window."""

    def __init__(self, node: ir.Node, count: int) -> None:
        self._auto_pad = node.attributes.get_string("auto_pad") or "NOTSET"
        if self._auto_pad not in _AUTO_PADS:
            raise _create_invalid_node_failure(f"`auto_pad` is {self._auto_pad!r}")
        if self._auto_pad != "NOTSET" and "pads" in node.attributes:
            raise _create_invalid_node_failure("it has both `pads` and `auto_pad`")
        pads = _get_axis_values(node, "pads", 2 * count, 0)
        self._begins, self._ends = pads[:count], pads[count:]
        self._output_padding = _get_axis_values(node, "output_padding", count, 0)
        has_shape = "output_shape" in node.attributes
        self._output_shape = _get_axis_values(node, "output_shape", count, 1) if has_shape else None

    def resolve_axis(self, index: int, full_axis: SpatialAxis, size: int | None) -> _ResolvedAxis:
        output_padding = self._output_padding[index]
        if output_padding >= full_axis.stride:
            raise _create_invalid_node_failure("`output_padding` is not less than the stride")
        if self._output_shape is not None:
            return self._resolve_from_length(index, full_axis, size, self._output_shape[index])
        if self._auto_pad.startswith("SAME"):
            # The aim is size * stride, but the output is never lengthened to reach it.
            total = max(0, full_axis.dilated_kernel_size + output_padding - full_axis.stride)
            begin = self._get_begin_pad(total)
            return replace(full_axis, begin=begin, end=total - begin - output_padding), None
        axis = replace(full_axis, begin=self._begins[index], end=self._ends[index] - output_padding)
        if size is not None and axis.get_output_length(size) < 1:
            raise _create_invalid_node_failure("its `pads` leave no output")
        return axis, None

    def _resolve_from_length(self, index: int, full_axis: SpatialAxis, size: int | None, length: int) -> _ResolvedAxis:
        output_padding, max_zero_count = self._output_padding[index], full_axis.stride - 1
        if size is None:
            crop = DynamicCrop(index + 2, length, max_zero_count - output_padding, self._auto_pad != "SAME_UPPER")
            return replace(full_axis, end=-max_zero_count), crop
        excess_length = full_axis.get_output_length(size) - length
        if -excess_length > max_zero_count:
            raise _create_invalid_node_failure("`output_shape` exceeds the full result by a stride or more")
        begin = self._get_begin_pad(max(0, excess_length + output_padding))
        return replace(full_axis, begin=begin, end=excess_length - begin), None

    def _get_begin_pad(self, total: int) -> int:
        return total // 2 if self._auto_pad == "SAME_UPPER" else total - total // 2

    def is_axis_misinferred(self, index: int, axis: SpatialAxis, size: int | None) -> bool:
        if self._output_shape is not None:
            return size is not None and self._output_shape[index] < size
        padding = self._output_padding[index]
        return self._auto_pad.startswith("SAME") and padding > 0 and axis.dilated_kernel_size + padding > axis.stride


def _get_axis_values(node: ir.Node, name: str, count: int, minimum: int) -> tuple[int, ...]:
    """Return the `count` integers of the attribute `name`. `minimum` is both their lower bound and their default."""
    values = tuple(node.attributes.get_ints(name) or [minimum] * count)
    if len(values) != count or min(values) < minimum:
        raise _create_invalid_node_failure(f"`{name}` must be {count} numbers of at least {minimum}")
    return values


def _create_invalid_node_failure(cause: str) -> MatchFailure:
    return InvalidNodeFailure(f"ONNX Runtime cannot run it, as {cause}")

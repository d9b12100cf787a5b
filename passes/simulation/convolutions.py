"""Convolutions with fp16 accumulators. The WebGPU provider picks a kernel by shape, and they differ in precision."""

import math

import onnx_ir as ir

from ..graph import traversal
from ..graph.probe_builder import Operand, ProbeBuilder
from .products import DotProductSimulator, WeightAxes, split_range, split_static_range


class ConvSimulator(DotProductSimulator):
    """Devices lay images out with channels last, so a sum runs over the channels of one tap after another."""

    _OUTPUT_AXIS, _INPUT_AXIS = 0, 1

    def simulate_accumulation(self) -> ir.Value:
        if not self._accumulates_in_fp32():
            return super().simulate_accumulation()
        builder, op, result, bias = self._builder, self._builder.add_op, self._node.outputs[0], self._get_bias()
        if bias is not None:
            # The accumulator is rounded before the bias is added.
            result = op("Add", builder.add_fp16_rounding(op("Sub", result, bias)), bias)
        if not self._may_overflow:
            return result
        # The kernel for some Intel GPUs accumulates in fp16, so an overflow of a partial sum still counts.
        pixel_squares = op("ReduceMax", builder.add_list_op("ReduceSumSquare", self._left, axes=[1]), keepdims=0)
        filter_squares = builder.add_list_op("ReduceSumSquare", self._right, axes=[*range(1, len(self._right_shape))])
        weight_bound = op("Mul", op("ReduceMax", filter_squares, keepdims=0), float(self._count_taps()))
        return op("Add", result, self._detect_overflow(op("Mul", pixel_squares, weight_bound)))

    @property
    def _group_count(self) -> int:
        return self._node.attributes.get_int("group", 1)

    def _count_taps(self) -> int:
        """0 if the kernel's shape is unknown."""
        return math.prod(size or 0 for size in self._right_shape[2:]) if self._right_shape else 0

    def _accumulates_in_fp32(self) -> bool:
        """True of ungrouped 1-D and 2-D convolutions, except those that the provider runs as a MatMul."""
        if self._group_count != 1 or len(self._right_shape) > 4 or not self._count_taps():
            return False
        attributes = self._node.attributes
        spatial_rank = len(self._right_shape) - 2
        has_leading_padding = any(attributes.get_ints("pads", [])[:spatial_rank])
        is_pointwise = self._count_taps() == 1 and math.prod(attributes.get_ints("strides", [])) == 1
        covers_input = (traversal.get_static_sizes(self._left) or ())[2:] == self._right_shape[2:]
        return has_leading_padding or not (is_pointwise or covers_input)

    def _compute_depth(self, builder: ProbeBuilder) -> ir.Value:
        weight_count = builder.add_op("Size", self._right)
        return builder.add_op("Div", weight_count, builder.add_axis_size(self._right, self._OUTPUT_AXIS))

    def _get_static_depth(self) -> int | None:
        return self._count_taps() * (self._right_shape[1] or 0) or None if self._right_shape else None

    def _get_weight_axes(self) -> WeightAxes | None:
        if not self._right_shape or self._group_count != 1:
            return None
        return WeightAxes(self._OUTPUT_AXIS, [self._INPUT_AXIS, *range(2, len(self._right_shape))])

    def _get_row_axis(self) -> int | None:
        attributes = self._node.attributes
        keeps_size = math.prod(attributes.get_ints("strides", [])) == 1 and not any(attributes.get_ints("pads", []))
        return 1 if self._count_taps() == 1 and keeps_size and self._builder.opset >= 8 else None

    def _get_terms_per_rounding(self) -> float:
        # The 3-D kernel adds dot products of up to 4 channels.
        return float(min(self._right_shape[1] or 1, 3)) if len(self._right_shape) == 5 else 1.0

    def _assign_segments(self, builder: ProbeBuilder) -> tuple[int, Operand]:
        op = builder.add_op
        filter_sizes = [1 if axis == self._OUTPUT_AXIS else size or 0 for axis, size in enumerate(self._right_shape)]
        if filter_sizes and all(filter_sizes):
            segments = split_static_range(math.prod(filter_sizes))
            return 1, segments.reshape(-1, filter_sizes[self._INPUT_AXIS]).T.reshape(filter_sizes)
        one_filter = op("Gather", self._right, [0], axis=self._OUTPUT_AXIS)
        by_tap = op("Concat", [-1], op("Gather", op("Shape", one_filter), [self._INPUT_AXIS]), axis=0)
        by_channel = op("Transpose", op("Reshape", split_range(builder, op("Size", one_filter)), by_tap))
        return 1, op("Reshape", by_channel, op("Shape", one_filter))

    def _get_bias(self) -> ir.Value | None:
        bias = traversal.get_optional_input(self._node, 2)
        if bias is None or not self._right_shape:
            return None
        return self._builder.add_op("Reshape", bias, self._get_channel_shape())

    def _get_channel_shape(self) -> list[int]:
        return [-1, *(1 for _ in self._right_shape[2:])]


class ConvTransposeSimulator(ConvSimulator):
    """Each output sums one phase of the taps, over the input channels of one group."""

    _OUTPUT_AXIS, _INPUT_AXIS = 1, 0

    def _count_partitions(self) -> int:
        return math.prod(self._node.attributes.get_ints("strides", [])) * self._group_count

    def _accumulates_in_fp32(self) -> bool:
        return False

    def _compute_depth(self, builder: ProbeBuilder) -> ir.Value:
        count = self._count_partitions()
        return builder.add_op("Div", builder.add_op("Add", super()._compute_depth(builder), count - 1), count)

    def _get_static_depth(self) -> int | None:
        filter_size = self._count_taps() * (self._right_shape[0] or 0) if self._right_shape else 0
        return math.ceil(filter_size / self._count_partitions()) or None

    def _get_row_axis(self) -> None:
        return None

    def _get_terms_per_rounding(self) -> float:
        return 1.0

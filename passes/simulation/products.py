"""Matrix products and convolutions with fp16 accumulators.

Adding K terms one by one would take K times the memory traffic of the product, so the error is sampled from
`error_model` instead. Overflow is not left to statistics: where a bound says that a partial sum might leave fp16's
range, a Loop adds the terms in the device's order, one segment at a time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph import traversal
from ..graph.lazy_tensors import Array
from ..graph.probe_builder import Operand, ProbeBuilder
from .error_model import ROUNDING_VARIANCE, compute_relative_variance, compute_sign, sample_error
from .float_format import FP16

_FLOAT, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
_SEGMENT_COUNT = 32
"""More segments would bound the partial sums more tightly, and cost more."""
_MIN_STAGNATION_DEPTH = 512
"""In shorter sums, stagnation is smaller than the random error."""
_EPSILON = 1e-30


class WeightAxes(NamedTuple):
    """The axes of the right input."""

    output: int
    reduced: list[int]


class _TermStatistics(NamedTuple):
    """Each broadcasts to the result. See `error_model` for Q and `relative_variance`."""

    half_sum_of_squares: ir.Value
    """Q / 2."""
    relative_variance: ir.Value
    build_bound: Callable[[], ir.Value]
    """Adds the nodes of a scalar that no squared partial sum exceeds."""


class WeightStatistics(NamedTuple):
    """The factors of a rank-1 approximation of the squared weights."""

    term_fractions: Operand
    """Each term's fraction of the squared weights. Shaped as the weights of one output channel."""
    half_channel_squares: Operand
    """Half the squared L2 norm of each output channel's weights. Broadcasts to the result."""
    max_channel_squares: Operand


def _sum_squared_weights(tensor: ir.TensorProtocol, axes: WeightAxes) -> tuple[Array, Array]:
    """The sums of squares by term and by output channel. Cached, because trial models share their tensors."""
    key = f"burnish.squared_weight_sums_{axes.output}"
    if key not in tensor.meta:
        # An infinite weight already makes the result infinite. Clamping it spares NumPy's warnings.
        squares = np.square(np.clip(tensor.numpy(), -FP16.largest, FP16.largest), dtype=np.float32)
        tensor.meta[key] = squares.sum(axes.output, keepdims=True), squares.sum(tuple(axes.reduced), keepdims=True)
    sums: tuple[Array, Array] = tensor.meta[key]
    return sums


def create_weight_statistics(
    by_term: Array, by_channel: Array, axes: WeightAxes, channel_shape: list[int] | None
) -> WeightStatistics:
    """From the sums of the squared weights by term and by output channel."""
    fractions = (by_term + _EPSILON) / (by_term + _EPSILON).sum(tuple(axes.reduced), keepdims=True)
    return WeightStatistics(
        fractions, by_channel.reshape(channel_shape or by_channel.shape) / 2, float(by_channel.max())
    )


class DotProductSimulator(ABC):
    """A node that sums products of its first two inputs."""

    def __init__(self, node: ir.Node, builder: ProbeBuilder, *, may_overflow: bool) -> None:
        self._node, self._builder, self._may_overflow = node, builder, may_overflow
        self._left, self._right = traversal.get_required_input(node, 0), traversal.get_required_input(node, 1)
        self._right_shape = traversal.get_static_sizes(self._right) or ()

    def simulate_accumulation(self) -> ir.Value:
        """The node's result, with the error and the overflows of its accumulators."""
        op, result, bias = self._builder.add_op, self._node.outputs[0], self._get_bias()
        total = result if bias is None else op("Sub", result, bias)
        axes = self._get_weight_axes()
        statistics = self._compute_statistics() if axes is None else self._estimate_statistics(axes)
        half_squares = statistics.half_sum_of_squares
        if (alpha := self._node.attributes.get_float("alpha", 1.0)) != 1:
            half_squares = op("Mul", half_squares, alpha**2)
        squared_total = op("Mul", total, total)
        error = sample_error(self._builder, op("Add", squared_total, half_squares), statistics.relative_variance)
        if (self._get_static_depth() or math.inf) >= _MIN_STAGNATION_DEPTH:
            result = op("Div", total, self._compute_stagnation(squared_total, half_squares))
            result = result if bias is None else op("Add", result, bias)
        result = op("Add", result, error)
        return op("Add", result, self._detect_overflow(statistics.build_bound())) if self._may_overflow else result

    @abstractmethod
    def _compute_depth(self, builder: ProbeBuilder) -> ir.Value:
        """The number of terms in each sum, as an int64 scalar."""

    @abstractmethod
    def _get_weight_axes(self) -> WeightAxes | None:
        """None unless every output channel reads the same elements of the left input."""

    @abstractmethod
    def _assign_segments(self, builder: ProbeBuilder) -> tuple[int, Operand]:
        """The index of an input, and the segment in which each of its elements is added."""

    def _get_row_axis(self) -> int | None:
        """The axis of the left input, if each sum runs along that axis alone and the result has the same layout."""
        return None

    def _get_static_depth(self) -> int | None:
        axes = self._get_weight_axes()
        if axes is None or not self._right_shape:
            return None
        return math.prod(self._right_shape[axis] or 0 for axis in axes.reduced) or None

    def _get_depth(self) -> float | ir.Value:
        depth = self._get_static_depth()
        return float(depth) if depth else self._builder.add_cast(self._compute_depth(self._builder), _FLOAT)

    def _get_bias(self) -> ir.Value | None:
        return None

    def _get_terms_per_rounding(self) -> float:
        return 1.0

    def _get_channel_shape(self) -> list[int] | None:
        """The shape in which a value per output channel broadcasts over the result, or None if that of the weights."""
        return None

    def _compute_weight_statistics(self, axes: WeightAxes) -> WeightStatistics:
        builder, op, shape = self._builder, self._builder.add_op, self._get_channel_shape()
        if (tensor := traversal.get_constant(self._right)) is not None and tensor.size:
            # The runtime would fold the nodes below, which takes most of the time to load a simulation.
            return create_weight_statistics(*_sum_squared_weights(tensor, axes), axes, shape)
        term_squares = op("Add", builder.add_list_op("ReduceSumSquare", self._right, axes=[axes.output]), _EPSILON)
        channel_squares = builder.add_list_op("ReduceSumSquare", self._right, axes=axes.reduced)
        return WeightStatistics(
            op("Div", term_squares, builder.add_list_op("ReduceSum", term_squares, axes=axes.reduced)),
            op("Mul", op("Reshape", channel_squares, shape) if shape else channel_squares, 0.5),
            op("ReduceMax", channel_squares, keepdims=0),
        )

    def _multiply_inputs(self, builder: ProbeBuilder, left: ir.Value, right: Operand) -> ir.Value:
        """The node's own sums, of other inputs."""
        attributes = {name: attribute.value for name, attribute in self._node.attributes.items()}
        return builder.add_op(self._node.op_type, left, right, **attributes)

    def _compute_statistics(self) -> _TermStatistics:
        """From a second product of the same size. The bound is the Cauchy-Schwarz inequality."""
        builder, op, depth = self._builder, self._builder.add_op, self._get_depth()
        left_squares, right_squares = op("Mul", self._left, self._left), op("Mul", self._right, self._right)
        half_squares = self._multiply_inputs(builder, left_squares, op("Mul", right_squares, 0.5))
        # Rounding each term, and the total before its bias, costs as much as 3 additions. A depthwise sum has only 9.
        rounding_count = op("Add", op("Div", depth, self._get_terms_per_rounding()), 3.0)
        variance = compute_relative_variance(builder, rounding_count)
        return _TermStatistics(
            half_squares, variance, lambda: op("Mul", op("ReduceMax", half_squares, keepdims=0), op("Mul", depth, 2.0))
        )

    def _estimate_statistics(self, axes: WeightAxes) -> _TermStatistics:
        """From a rank-1 approximation of the squared weights, which costs one output channel instead of all."""
        builder, op = self._builder, self._builder.add_op
        squares = op("Mul", self._left, self._left)
        term_fractions, half_channel_squares, max_channel_squares = self._compute_weight_statistics(axes)
        # The weighted mean square of the inputs of each sum.
        mean_square = op("Add", self._multiply_inputs(builder, squares, term_fractions), _EPSILON)
        if (row_axis := self._get_row_axis()) is None:
            ones = op("Add", op("Mul", term_fractions, 0.0), 1.0)
            sum_input_squares = partial(self._multiply_inputs, builder, squares, ones)
            # Adding zero is exact.
            nonzero_count = self._multiply_inputs(builder, compute_sign(builder, squares), ones)
            rounding_count = nonzero_count
            if (term_count := self._get_terms_per_rounding()) > 1 and builder.opset >= 8:
                rounding_count = op("Min", nonzero_count, op("Div", self._get_depth(), term_count))
            variance = compute_relative_variance(builder, rounding_count)
        else:
            sum_input_squares = partial(builder.add_list_op, "ReduceSum", squares, axes=[row_axis])
            variance = op("Div", self._estimate_row_variance(axes, row_axis, squares, term_fractions), mean_square)
        return _TermStatistics(
            op("Mul", mean_square, half_channel_squares),
            variance,
            lambda: op("Mul", op("ReduceMax", sum_input_squares(), keepdims=0), max_channel_squares),
        )

    def _estimate_row_variance(
        self, axes: WeightAxes, row_axis: int, squares: ir.Value, term_fractions: Operand
    ) -> ir.Value:
        """The error variance of each row's sums, divided by 1.5 times the squared norm of the channel's weights.

        A term enlarges only the partial sums after it, so an early outlier costs more than a late one. The error of an
        addition is at most its term, so zeros and negligible terms (after Relu or Softmax) cost nothing.
        """
        builder, op, depth = self._builder, self._builder.add_op, self._get_depth()
        trailing_axes = [1] * (len(self._right_shape) - 1 - axes.reduced[0] % len(self._right_shape))
        step_weights: Operand
        if isinstance(depth, float) and isinstance(term_fractions, np.ndarray):
            remaining = np.arange(depth, 0, -1, dtype=np.float32).reshape(-1, *trailing_axes)
            step_weights = term_fractions * remaining * ROUNDING_VARIANCE
        else:
            counts = op("Sub", depth, builder.add_cast(builder.add_range(self._compute_depth(builder)), _FLOAT))
            step_weights = op("Mul", term_fractions, op("Reshape", counts, [-1, *trailing_axes]))
            step_weights = op("Mul", step_weights, ROUNDING_VARIANCE)
        step_variance = self._multiply_inputs(builder, squares, step_weights)
        variance = builder.add_list_op("ReduceMean", op("Min", squares, step_variance), axes=[row_axis])
        if (term_count := self._get_terms_per_rounding()) > 1:
            variance = op("Min", variance, op("Div", step_variance, term_count))
        return op("Mul", variance, 1 / 1.5)

    def _compute_stagnation(self, squared_total: ir.Value, half_squares: ir.Value) -> ir.Value:
        """The factor by which a long sum of one sign falls short, because a term below half a ULP adds nothing.

        With r the size of half a ULP in typical terms, it is near sqrt(1 + r^2 / 6): a fit to the WebGPU provider.
        """
        op, depth = self._builder.add_op, self._get_depth()
        # Terms that are added n at a time are n times as large, and there are n times fewer.
        scale = FP16.max_exact_integer**-2 / 12 / self._get_terms_per_rounding() ** 2
        coherence = op("Div", squared_total, op("Add", half_squares, _EPSILON))
        coefficient = depth * scale if isinstance(depth, float) else op("Mul", depth, scale)
        return op("Sqrt", op("Add", op("Mul", coherence, coefficient), 1.0))

    def _detect_overflow(self, squared_bound: ir.Value) -> ir.Value:
        """Infinite where a partial sum overflows, and 0 elsewhere. The Loop runs only if `squared_bound` allows it.

        Within a segment a partial sum can move by no more than the sum of the segment's terms of one sign.
        """
        builder, body = self._builder, self._builder.create_subgraph_builder()
        op = body.add_op
        segment, condition = body.create_subgraph_input(_INT64, []), body.create_subgraph_input(_BOOL, [])
        partial_sum, overflow = body.create_subgraph_input(_FLOAT), body.create_subgraph_input(_FLOAT)
        segment_sum, absolute_sum = self._sum_segment(body, segment)
        next_sum = op("Add", partial_sum, segment_sum)
        twice_abs_max = op("Add", op("Abs", op("Add", partial_sum, next_sum)), absolute_sum)
        # 1 / 0 where the abs max is out of range, and 0 / 1 elsewhere.
        exceeds = op("Greater", twice_abs_max, 2 * FP16.largest)
        infinities = op("Div", body.add_cast(exceeds, _FLOAT), body.add_cast(op("Not", exceeds), _FLOAT))
        results = [op("Identity", condition), next_sum, op("Add", overflow, infinities)]
        graph = body.build_subgraph([segment, condition, partial_sum, overflow], results)
        # An infinite input has already made the result infinite.
        is_finite = builder.add_op("Less", squared_bound, math.inf)
        may_overflow = builder.add_op("And", builder.add_op("Greater", squared_bound, FP16.largest**2), is_finite)
        zero = builder.to_value(0.0)
        return builder.add_node("Loop", _SEGMENT_COUNT, may_overflow, zero, zero, output_count=2, body=graph).outputs[1]

    def _sum_segment(self, body: ProbeBuilder, segment: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The sum of the terms in `segment`, and the sum of their absolute values."""
        op, inputs = body.add_op, [self._left, self._right]
        masked_index, segments = self._assign_segments(body)
        inputs[masked_index] = op("Mul", inputs[masked_index], body.add_cast(op("Equal", segments, segment), _FLOAT))
        magnitudes = (op("Abs", value) for value in inputs)
        return self._multiply_inputs(body, *inputs), self._multiply_inputs(body, *magnitudes)

    def _split_terms(self, builder: ProbeBuilder, shape: list[int]) -> Operand:
        """The segment of each term, reshaped to `shape`."""
        if depth := self._get_static_depth():
            return split_static_range(depth).reshape(shape)
        return builder.add_op("Reshape", split_range(builder, self._compute_depth(builder)), shape)


def split_range(builder: ProbeBuilder, count: ir.Value) -> ir.Value:
    """The segment of each of `count` consecutive terms."""
    return builder.add_op("Div", builder.add_op("Mul", builder.add_range(count), _SEGMENT_COUNT), count)


def split_static_range(count: int) -> NDArray[np.int64]:
    """`split_range` as a constant, which spares the runtime from folding it."""
    return np.arange(count, dtype=np.int64) * _SEGMENT_COUNT // count


class MatMulSimulator(DotProductSimulator):
    def _compute_depth(self, builder: ProbeBuilder) -> ir.Value:
        return builder.add_axis_size(self._left, -1)

    def _get_weight_axes(self) -> WeightAxes | None:
        rank = len(self._right_shape)
        has_rows = rank == 2 or (rank > 2 and len(self._left.shape or ()) >= 2)
        return WeightAxes(rank - 1, [rank - 2]) if has_rows else None

    def _get_row_axis(self) -> int | None:
        return -1 if self._builder.opset >= 8 else None  # Min broadcasts since opset 8.

    def _get_channel_shape(self) -> list[int] | None:
        return [-1] if len(self._right_shape) == 2 else None

    def _assign_segments(self, builder: ProbeBuilder) -> tuple[int, Operand]:
        # Masking the weights keeps the runtime from packing a second copy of them for the Loop.
        if self._get_weight_axes():
            return 1, self._split_terms(builder, [-1, 1])
        return 0, self._split_terms(builder, [-1])


class GemmSimulator(DotProductSimulator):
    @property
    def _is_transposed(self) -> bool:
        return bool(self._node.attributes.get_int("transB", 0))

    def _compute_depth(self, builder: ProbeBuilder) -> ir.Value:
        return builder.add_axis_size(self._right, int(self._is_transposed))

    def _get_weight_axes(self) -> WeightAxes:
        return WeightAxes(0, [1]) if self._is_transposed else WeightAxes(1, [0])

    def _get_channel_shape(self) -> list[int]:
        return [-1]

    def _get_row_axis(self) -> int | None:
        has_rows = self._right_shape and not self._node.attributes.get_int("transA", 0)
        return 1 if has_rows and self._builder.opset >= 8 else None

    def _assign_segments(self, builder: ProbeBuilder) -> tuple[int, Operand]:
        return 1, self._split_terms(builder, [1, -1] if self._is_transposed else [-1, 1])

    def _get_bias(self) -> ir.Value | None:
        bias, beta = traversal.get_optional_input(self._node, 2), self._node.attributes.get_float("beta", 1.0)
        return bias if bias is None or beta == 1 else self._builder.add_op("Mul", bias, beta)

    def _get_terms_per_rounding(self) -> float:
        # Transposed weights are read as vectors of 4 if the depth allows. Their dot products are rounded too.
        return 3.6 if self._is_transposed and (self._get_static_depth() or 1) % 4 == 0 else 1.0

    def _multiply_inputs(self, builder: ProbeBuilder, left: ir.Value, right: Operand) -> ir.Value:
        transposes = {name: self._node.attributes.get_int(name, 0) for name in ("transA", "transB")}
        return builder.add_op("Gemm", left, right, 0.0, **transposes)

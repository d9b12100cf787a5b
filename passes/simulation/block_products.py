"""MatMulNBits with fp16 accumulators."""

from collections.abc import Iterator
from typing import override

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..graph.probe_builder import Operand, ProbeBuilder
from .products import MatMulSimulator, WeightAxes, WeightStatistics, create_weight_statistics

_TERMS_PER_ROUNDING = 8.0
"""The prefill kernel adds two dot products of 4 terms to one accumulator. The decode kernel is more accurate."""
_SUMS_META_KEY = "burnish.squared_block_weight_sums"


class MatMulNBitsSimulator(MatMulSimulator):
    """Models the node as a MatMul by its dequantized (K, N) weight, of which it keeps only statistics."""

    def __init__(self, node: ir.Node, builder: ProbeBuilder, *, may_overflow: bool) -> None:
        super().__init__(node, builder, may_overflow=may_overflow)
        self._right_shape = [node.attributes["K"].as_int(), node.attributes["N"].as_int()]

    @override
    def simulate_accumulation(self) -> ir.Value:
        has_constants = all(traversal.get_constant(value) for value in self._node.inputs[1:4] if value is not None)
        return super().simulate_accumulation() if has_constants else self._node.outputs[0]

    @override
    def _get_terms_per_rounding(self) -> float:
        return _TERMS_PER_ROUNDING

    @override
    def _get_bias(self) -> ir.Value | None:
        return traversal.get_optional_input(self._node, 5)

    @override
    def _multiply_inputs(self, builder: ProbeBuilder, left: ir.Value, right: Operand) -> ir.Value:
        return builder.add_op("MatMul", left, right)

    @override
    def _compute_weight_statistics(self, axes: WeightAxes) -> WeightStatistics:
        return create_weight_statistics(*self._sum_squared_weights(), axes, [-1])

    @override
    def _sum_segment(self, body: ProbeBuilder, segment: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The sum of absolute terms is from the rank-1 approximation of the weights."""
        op, node = body.add_op, self._node
        masked = op(
            "Mul", self._left, body.add_cast(op("Equal", self._split_terms(body, [-1]), segment), ir.DataType.FLOAT)
        )
        total = op(node.op_type, masked, *node.inputs[1:5], domain=node.domain, **node.attributes)
        by_term, by_channel = self._sum_squared_weights()
        mean_magnitude = op(
            "MatMul", op("Abs", masked), np.sqrt(by_term / max(by_term.sum(), np.finfo(np.float32).tiny))
        )
        return total, op("Mul", mean_magnitude, np.sqrt(by_channel).reshape(-1))

    def _sum_squared_weights(self) -> tuple[Array, Array]:
        """The sums of squares by term and by output channel. Cached, because trial models share their tensors."""
        levels = traversal.get_constant(self._right)
        assert levels is not None
        if _SUMS_META_KEY not in levels.meta:
            squares = map(np.square, _iter_dequantized_rows(self._node))
            by_term, by_channel = zip(*((rows.sum(0), rows.sum(1)) for rows in squares), strict=True)
            levels.meta[_SUMS_META_KEY] = np.sum(by_term, 0)[:, None], np.concatenate(by_channel)[None]
        sums: tuple[Array, Array] = levels.meta[_SUMS_META_KEY]
        return sums


def _iter_dequantized_rows(node: ir.Node) -> Iterator[Array]:
    """Yield the weight as blocks of rows, one row of K elements for each output channel."""
    depth, channel_count, block_size = (node.attributes[name].as_int() for name in ("K", "N", "block_size"))
    bits, block_count = node.attributes.get_int("bits", 4), -(-depth // block_size)
    arrays = (traversal.get_constant_array(traversal.get_optional_input(node, index)) for index in (1, 2, 3))
    levels, scales, zero_points = (None if array is None else array.reshape(channel_count, -1) for array in arrays)
    assert levels is not None and scales is not None

    def unpack_levels(packed: Array) -> Array:
        fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
        return np.asarray(fields.reshape(len(packed), -1), np.float32)

    if zero_points is None:
        zero_points = np.full(scales.shape, 2 ** (bits - 1), np.float32)
    elif zero_points.dtype == np.uint8:
        zero_points = unpack_levels(zero_points)[:, :block_count]
    step = max(lazy_tensors.BLOCK_ELEMENTS // depth, 1)
    for rows in (slice(start, start + step) for start in range(0, channel_count, step)):
        blocks = unpack_levels(levels[rows]).reshape(-1, block_count, block_size)
        weights = (blocks - zero_points[rows, :, None]) * scales[rows, :, None]
        yield weights.reshape(len(blocks), -1)[:, :depth].astype(np.float32)

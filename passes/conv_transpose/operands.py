"""Weights and biases in the order that a new decomposition needs, still stored as they were.

A constant is rearranged when it is read. So is one behind a Cast or a DequantizeLinear, which is then repeated, so
that fp16 and quantized weights keep their size. Anything else is rearranged by nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import Operand
from ..graph.lazy_tensors import Array, create_lazy_tensor
from .replacement_builder import ReplacementBuilder


@dataclass(frozen=True)
class Rearrangement:
    """Reshape to `grouped_shape`, gather along the last axis, transpose by `permutation`, and reshape to `shape`.

    The gather replaces the last axis with the two axes of `gather_indices`. The index past the end denotes a zero.
    """

    grouped_shape: tuple[int, ...]
    gather_indices: tuple[tuple[int, ...], ...]
    permutation: tuple[int, ...]
    shape: tuple[int, ...]

    def apply_to_array(self, array: Array, pad_mode: Literal["constant", "edge"] = "constant") -> Array:
        widths = [(0, 0)] * (len(self.grouped_shape) - 1) + [(0, 1)]
        padded = np.pad(array.reshape(self.grouped_shape), widths, pad_mode)
        return np.take(padded, self.gather_indices, axis=-1).transpose(self.permutation).reshape(self.shape)

    def apply_to_value(self, builder: ReplacementBuilder, value: ir.Value) -> ir.Value:
        gather_indices = np.array(self.gather_indices, np.int64)
        valid_mask = gather_indices < self.grouped_shape[-1]
        grouped = builder.add_reshape(value, self.grouped_shape)
        gathered = builder.add_op("Gather", grouped, gather_indices * valid_mask, axis=len(self.grouped_shape) - 1)
        if not valid_mask.all():
            gathered = builder.add_op("Mul", gathered, valid_mask.astype(builder.dtype.numpy()))
        return builder.add_reshape(builder.add_op("Transpose", gathered, perm=self.permutation), self.shape)


def is_constant_operand(value: ir.Value) -> bool:
    """Whether the value is a constant, or one that only a Cast or a DequantizeLinear has been applied to."""
    producer = value.producer()
    sources = producer.inputs if producer and traversal.is_op(producer, "Cast", "DequantizeLinear") else [value]
    return all(source is None or traversal.get_constant(source) is not None for source in sources)


def rearrange_operand(builder: ReplacementBuilder, value: ir.Value, rearrangement: Rearrangement) -> ir.Value:
    tensor, producer = traversal.get_constant(value), value.producer()
    if tensor is not None:
        lazy = create_lazy_tensor(
            lambda: rearrangement.apply_to_array(tensor.numpy()), tensor.dtype, rearrangement.shape
        )
        return builder.get_weight((value, rearrangement), lazy)
    if producer is not None and is_constant_operand(value) and (source := producer.inputs[0]) is not None:
        if not traversal.is_dequantized(value):
            rearranged = rearrange_operand(builder, source, rearrangement)
            return builder.add_op("Cast", rearranged, to=producer.attributes.get_int("to"))
        if (dequantized := _rearrange_quantized(builder, producer, rearrangement)) is not None:
            return dequantized
    return rearrangement.apply_to_value(builder, value)


def _rearrange_quantized(builder: ReplacementBuilder, node: ir.Node, rearrangement: Rearrangement) -> ir.Value | None:
    """None where the scales would no longer lie along one axis."""
    quantized, scale, zero_point = (traversal.get_constant(value) for value in (*node.inputs, None)[:3])
    if quantized is None or scale is None or not quantized.dtype.is_integer() or node.attributes.get_int("block_size"):
        return None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    parameters: list[Operand | None] = list(node.inputs[1:])
    old_zeros = new_zeros = np.zeros((), np.int64) if zero_point is None else zero_point.numpy().astype(np.int64)
    if scale.size > 1:
        old_axis = node.attributes.get_int("axis", 1) % len(quantized.shape)
        moved = _map_channel_axis(quantized.shape.numpy(), old_axis, rearrangement)
        if moved is None:
            return None
        attributes["axis"], channels = moved
        parameters = [tensor.numpy()[channels] for tensor in (scale, zero_point) if tensor is not None]
        if zero_point is not None:
            new_zeros = _reshape_to_axis(old_zeros[channels], attributes["axis"], len(rearrangement.shape))
            old_zeros = _reshape_to_axis(old_zeros, old_axis, len(quantized.shape))

    def compute() -> Array:
        # An inserted zero is stored as the zero point.
        return np.add(rearrangement.apply_to_array(quantized.numpy().astype(np.int64) - old_zeros), new_zeros)

    key = (*node.inputs, node.attributes.get_int("axis"), rearrangement)
    new_quantized = builder.get_weight(key, create_lazy_tensor(compute, quantized.dtype, rearrangement.shape))
    return builder.add_op("DequantizeLinear", new_quantized, *parameters, **attributes)


def _map_channel_axis(shape: Sequence[int], axis: int, rearrangement: Rearrangement) -> tuple[int, Array] | None:
    """The axis along which the channels of `axis` end up, and the source channel of each index on it."""
    if axis > 1:
        return None
    channel_indices = _reshape_to_axis(np.arange(shape[axis], dtype=np.int32), axis, len(shape))
    moved = rearrangement.apply_to_array(np.broadcast_to(channel_indices, shape), "edge")
    # Integer kernels want their scales on the output channels, so stay there if both axes would do.
    for new_axis in sorted(range(min(2, moved.ndim)), key=lambda candidate: moved.shape[candidate] == 1):
        rows = np.moveaxis(moved, new_axis, 0).reshape(moved.shape[new_axis], -1)
        if (rows == rows[:, :1]).all():
            return new_axis, rows[:, 0]
    return None


def _reshape_to_axis(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])

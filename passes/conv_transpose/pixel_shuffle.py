"""Moving elements between the channels and the spatial axes, one axis at a time.

With fixed spatial sizes, no tensor's rank is above 4 or the layer's own. With dynamic ones it is one above the layer's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from .replacement_builder import ReplacementBuilder


@dataclass(frozen=True)
class PixelShuffleBuilder:
    builder: ReplacementBuilder
    strides: Sequence[int]
    basic_ops_only: bool
    """Use only constant shapes, and no Pad, for targets with few operators."""

    @property
    def _tensor_rank(self) -> int:
        return len(self.strides) + 2

    def interleave_channels(self, value: ir.Value, channels: int) -> ir.Value:
        """Spread `channels * prod(strides)` channels, in which the last axis's phase varies fastest, over space."""
        builder, rank = self.builder, self._tensor_rank
        for axis, stride in reversed(self._get_strided_axes()):
            remaining_channels = channels * math.prod(self.strides[: axis - 2])
            if split_sizes := _get_split_sizes(value, axis):
                split = builder.add_reshape(value, [-1, stride, *split_sizes])
                permutation = [0, 2, 1, 3]
            else:
                unsqueezed = builder.add_list_op("Unsqueeze", value, axes=[2])
                split = builder.add_reshape(unsqueezed, [0, remaining_channels, stride, *[0] * (rank - 2)])
                permutation = [0, 1, *range(3, axis + 2), 2, *range(axis + 2, rank + 1)]
            phase_split = builder.add_op("Transpose", split, perm=permutation)
            value = self._merge_phase_axis(phase_split, value, remaining_channels, axis)
        return value

    def insert_zeros(self, value: ir.Value, channels: int) -> ir.Value:
        """Follow each element with `stride - 1` zeros along each spatial axis."""
        for axis, stride in self._get_strided_axes():
            if split_sizes := _get_split_sizes(value, axis):
                split = self.builder.add_reshape(value, [-1, split_sizes[0], 1, split_sizes[1]])
                phase_split = self._pad_unit_axis(split, 2, 4, stride)
            else:
                unsqueezed = self.builder.add_list_op("Unsqueeze", value, axes=[axis + 1])
                phase_split = self._pad_unit_axis(unsqueezed, axis + 1, self._tensor_rank + 1, stride)
            value = self._merge_phase_axis(phase_split, value, channels, axis)
        return value

    def _get_strided_axes(self) -> list[tuple[int, int]]:
        return [(axis, stride) for axis, stride in enumerate(self.strides, 2) if stride > 1]

    def _pad_unit_axis(self, value: ir.Value, axis: int, rank: int, length: int) -> ir.Value:
        """Lengthen an axis of one element."""
        if not self.basic_ops_only:
            return self.builder.append_zeros(value, [length - 1 if index == axis else 0 for index in range(rank)])
        one_hot_mask = (np.arange(length) == 0).astype(self.builder.dtype.numpy())
        return self.builder.add_op("Mul", value, one_hot_mask.reshape(-1, *[1] * (rank - 1 - axis)))

    def _merge_phase_axis(self, phase_split: ir.Value, source: ir.Value, channels: int, axis: int) -> ir.Value:
        """Merge the phase axis of `phase_split` into `axis`. The other spatial sizes are those of `source`."""
        builder = self.builder
        factors = [self.strides[axis - 2] if index == axis else 1 for index in range(2, self._tensor_rank)]
        if sizes := _get_static_spatial_sizes(source):
            return builder.add_reshape(phase_split, [-1, channels, *np.multiply(sizes, factors)])
        # Reshape cannot infer a -1 in an empty batch, as when a detector has found nothing.
        if not self.basic_ops_only and not (traversal.get_static_sizes(source) or [None])[0]:
            shape = builder.add_op("Mul", builder.add_op("Shape", source), [0, 0, *factors])
            return builder.add_op("Reshape", phase_split, shape)
        trailing_axis_count = self._tensor_rank - 1 - axis
        if not trailing_axis_count:
            return builder.add_reshape(phase_split, [*[0] * axis, -1])
        # A 0 copies the size at its own position, so the later axes must not move yet.
        merged = builder.add_reshape(phase_split, [*[0] * axis, -1, 1, *[0] * trailing_axis_count])
        return builder.add_list_op("Squeeze", merged, axes=[axis + 1])


def _get_static_spatial_sizes(value: ir.Value) -> list[int]:
    """The spatial sizes, or none unless all are known."""
    sizes = (traversal.get_static_sizes(value) or [])[2:]
    return list(filter(None, sizes)) if all(sizes) else []


def _get_split_sizes(value: ir.Value, axis: int) -> tuple[int, int] | None:
    """The products of the fixed spatial sizes up to and with `axis`, and after it."""
    sizes = _get_static_spatial_sizes(value)
    return (math.prod(sizes[: axis - 1]), math.prod(sizes[axis - 1 :])) if sizes else None

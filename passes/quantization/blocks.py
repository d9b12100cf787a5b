"""Block-wise quantization grids. Weights have the shape [input channels, outputs], and blocks run along axis 0."""

from dataclasses import dataclass

import numpy as np

from ..graph.lazy_tensors import Array
from .gptq import GptqQuantizer

_CLIPPING_RATIOS = (1.0, 0.95, 0.9, 0.84)
_CACHE_ELEMENTS = 1 << 16
"""The clipping search reads each element about 30 times, so it works on slices that fit in the L2 cache."""


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `(level - zero_point) * scale`, for an unsigned level of `bits` bits."""

    bits: int
    block_size: int
    symmetric: bool
    """The zero point is 2^(bits - 1), and is not stored."""
    scale_type: type[np.floating] = np.float16
    allows_negative_scales: bool = True
    """A symmetric grid has one more level on its negative side, which a negative scale moves to the other side."""

    @property
    def max_level(self) -> int:
        return (1 << self.bits) - 1

    @property
    def default_zero_point(self) -> int:
        return 1 << (self.bits - 1)

    def count_blocks(self, channel_count: int) -> int:
        return -(-channel_count // self.block_size)


@dataclass(frozen=True)
class BlockGrid:
    """fp32 arrays of shape [blocks, outputs]. The scales are representable in the format's `scale_type`."""

    format: BlockFormat
    scales: Array
    zero_points: Array

    def quantize_weights(self, weights: Array, gptq: GptqQuantizer | None = None) -> Array:
        """Return uint8 levels of shape [blocks, block size, outputs]. Padding dequantizes to 0."""
        if gptq is not None:
            lowest, highest = -self.zero_points, self.format.max_level - self.zero_points

            def round_channel(channel: int, target: Array) -> Array:
                block = channel // self.format.block_size
                steps: Array = np.rint(target / self.scales[block])
                np.maximum(steps, lowest[block], out=steps)
                np.minimum(steps, highest[block], out=steps)
                rounded: Array = steps * self.scales[block]
                return rounded

            weights = gptq.round_weights(weights, round_channel)
        levels = split_blocks(weights, self.format.block_size) / self.scales[:, None]
        np.rint(levels, out=levels)
        levels += self.zero_points[:, None]
        return np.asarray(levels.clip(0, self.format.max_level, out=levels), np.uint8)


def split_blocks(weights: Array, block_size: int) -> Array:
    """Reshape `weights` to [blocks, block_size, outputs], with zeros after the last channel."""
    if padding := -len(weights) % block_size:
        weights = np.pad(weights, ((0, padding), (0, 0)))
    return weights.reshape(-1, block_size, weights.shape[1])


def fit_covering_grid(weights: Array, block_format: BlockFormat) -> BlockGrid:
    """Return the symmetric grid that clips nothing. At 8 bits, a search of the range gains almost nothing over it."""
    abs_max = np.abs(split_blocks(weights, block_format.block_size)).max(1)
    scales = _round_scales(abs_max / (block_format.default_zero_point - 1), block_format)
    return BlockGrid(block_format, scales, np.full_like(scales, block_format.default_zero_point))


def search_grid(weights: Array, error_weights: Array, block_format: BlockFormat) -> tuple[BlockGrid, float]:
    """Search each block's clipping range for the least squared error, weighted by channel. Return that error too."""
    blocks = split_blocks(weights, block_format.block_size)
    importance = split_blocks(error_weights[:, None].astype(np.float32), block_format.block_size).transpose(0, 2, 1)
    step = max(_CACHE_ELEMENTS // blocks[0].size, 1)
    parts = [
        _search_blocks(blocks[start : start + step], importance[start : start + step], block_format)
        for start in range(0, len(blocks), step)
    ]
    scales, zero_points, errors = map(np.concatenate, zip(*parts, strict=True))
    return BlockGrid(block_format, scales[:, 0], zero_points[:, 0]), float(errors.sum(dtype=np.float64))


def _search_blocks(blocks: Array, importance: Array, block_format: BlockFormat) -> tuple[Array, Array, Array]:
    """Each range fixes the levels, and the scale is then their weighted least-squares fit."""
    low, high = np.minimum(blocks.min(1, keepdims=True), 0), np.maximum(blocks.max(1, keepdims=True), 0)
    max_level, middle = block_format.max_level, block_format.default_zero_point
    if not block_format.symmetric:
        full_scales = (high - low) / (max_level - 0.5)
    elif block_format.allows_negative_scales:
        full_scales = np.where(high > -low, -high, -low) / (middle - 0.75)
    else:
        full_scales = np.maximum(high / (middle - 1.25), -low / (middle - 0.25))
    full_scales[full_scales == 0] = 1
    steps, products = np.empty_like(blocks), np.empty_like(blocks)
    energy = importance @ np.square(blocks, out=products)
    best_scales, best_errors = full_scales.copy(), np.full_like(low, np.inf)
    zero_points, best_zero_points = np.full_like(low, middle), np.full_like(low, middle)
    for ratio in _CLIPPING_RATIOS:
        scales = full_scales * ratio
        if not block_format.symmetric:
            zero_points = np.rint((max_level - (high + low) / scales) / 2).clip(0, max_level)
        np.rint(np.divide(blocks, scales, out=steps), out=steps)
        np.maximum(steps, -zero_points, out=steps)
        np.minimum(steps, max_level - zero_points, out=steps)
        correlation = importance @ np.multiply(steps, blocks, out=products)
        np.divide(correlation, importance @ np.square(steps, out=products), out=scales, where=correlation != 0)
        errors = energy - scales * correlation
        is_better = errors < best_errors
        best_errors = np.where(is_better, errors, best_errors)
        best_scales = np.where(is_better, scales, best_scales)
        best_zero_points = np.where(is_better, zero_points, best_zero_points)
    return _round_scales(best_scales, block_format), best_zero_points, np.maximum(best_errors, 0)


def _round_scales(scales: Array, block_format: BlockFormat) -> Array:
    """A block of zeros gets a scale that is positive in every float type."""
    rounded = scales.astype(block_format.scale_type).astype(np.float32)
    return np.where(rounded == 0, np.float32(np.finfo(np.float16).tiny), rounded)

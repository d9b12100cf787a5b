"""Quantize one weight, a chunk of outputs at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors
from ..graph.lazy_tensors import Array
from ..quantization.blocks import BlockFormat, fit_covering_grid, search_grid
from ..quantization.gptq import GptqQuantizer
from ..quantization.packing import pack_levels, unpack_levels
from .weights import Weight


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """The tensors of MatMulNBits. Every candidate model shares these objects, so each is written to disk once."""

    weight: Weight
    format: BlockFormat
    levels: ir.TensorProtocol
    """uint8, of shape [outputs, blocks, bytes per block]."""
    scales: ir.TensorProtocol
    """Of shape [outputs, blocks]."""
    zero_points: ir.TensorProtocol | None
    channel_scales: Array | None
    """The weight was multiplied by these, so its input must be divided by them."""

    @cached_property
    def signed_levels(self) -> ir.TensorProtocol:
        """The symmetric levels as int4 or int8 for DequantizeLinear: [channels, outputs], or a table's transpose."""
        weight, dtype = self.weight, ir.DataType.INT4 if self.format.bits == 4 else ir.DataType.INT8

        def compute_levels() -> Array:
            unsigned = unpack_levels(self.levels.numpy(), self.format.bits).reshape(weight.output_count, -1)
            signed = (unsigned - np.uint8(self.format.default_zero_point)).view(np.int8)
            return signed if weight.is_table else signed.T

        shape = (weight.channel_count, weight.output_count)
        return lazy_tensors.create_lazy_tensor(compute_levels, dtype, shape[::-1] if weight.is_table else shape)

    @cached_property
    def qdq_scales(self) -> ir.TensorProtocol:
        """In the weight's type: [blocks, outputs] at 4 bits, and a vector at 8 bits."""
        scales = self.scales.numpy().astype(self.weight.tensor.dtype.numpy())
        return ir.Tensor(np.ascontiguousarray(scales.T if self.format.bits == 4 else scales[:, 0]))

    def iter_errors(self) -> Iterator[Array]:
        """Yield the dequantized weight minus the original, in the chunks of `Weight.iter_chunks`."""
        levels, scales, start = self.levels.numpy(), self.scales.numpy(), 0
        for chunk in self.weight.iter_chunks():
            outputs = slice(start, start := start + chunk.shape[1])
            steps = unpack_levels(levels[outputs], self.format.bits).astype(np.float32)
            if self.zero_points is None:
                steps -= self.format.default_zero_point
            else:
                steps -= unpack_levels(self.zero_points.numpy()[outputs], self.format.bits)[:, : steps.shape[1], None]
            steps *= scales[outputs, :, None]
            restored = steps.reshape(len(steps), -1).T[: len(chunk)]
            yield (restored if self.channel_scales is None else restored / self.channel_scales[:, None]) - chunk


def round_with_search(
    weight: Weight, block_format: BlockFormat, gptq: GptqQuantizer | None = None, channel_scales: Array | None = None
) -> QuantizedWeight:
    """Search the clipping ranges, and round with `gptq` or else to nearest. `gptq` is for the scaled channels."""
    error_weights = np.ones(weight.channel_count) if gptq is None else gptq.error_weights / gptq.error_weights.mean()
    parts = []
    for chunk in weight.iter_chunks(channel_scales):
        grid = search_grid(chunk, error_weights, block_format)[0]
        levels = pack_levels(grid.quantize_weights(chunk, gptq).transpose(2, 0, 1), block_format.bits)
        zero_points = pack_levels(grid.zero_points.T.astype(np.uint8), block_format.bits)
        parts.append((levels, grid.scales.T.astype(block_format.scale_type, order="C"), zero_points))
    tensors = [ir.Tensor(np.concatenate(arrays)) for arrays in zip(*parts, strict=True)]
    stored_zero_points = None if block_format.symmetric else tensors[2]
    return QuantizedWeight(weight, block_format, tensors[0], tensors[1], stored_zero_points, channel_scales)


def round_to_nearest(weight: Weight, block_format: BlockFormat, channel_scales: Array | None) -> QuantizedWeight:
    """Round on the covering grid. The levels are computed when they are read, so they take no memory."""

    def iter_levels() -> Iterator[Array]:
        for chunk in weight.iter_chunks(channel_scales):
            levels = fit_covering_grid(chunk, block_format).quantize_weights(chunk)
            yield pack_levels(levels.transpose(2, 0, 1), block_format.bits).reshape(-1)

    grids = (fit_covering_grid(chunk, block_format) for chunk in weight.iter_chunks(channel_scales))
    scales = np.concatenate([grid.scales.T.astype(block_format.scale_type, order="C") for grid in grids])
    shape = (*scales.shape, block_format.block_size * block_format.bits // 8)
    levels = lazy_tensors.StreamedTensor(iter_levels, ir.DataType.UINT8, shape)
    return QuantizedWeight(weight, block_format, levels, ir.Tensor(scales), None, channel_scales)

"""The storage formats that the target and the options select."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..base import PassError
from ..capabilities import TargetCapabilities
from ..quantization.blocks import BlockFormat
from .weights import Weight

if TYPE_CHECKING:
    from . import Int4

FLOAT_BITS = 32
"""The width that stands for an unquantized weight, whatever its type."""

_FP16_SCALE_RANGE = (2.0**-8, 2.0**12)
"""A weight whose largest magnitude is in this range has fp16 scales, also after activation-aware scaling.

The QDQ form stores them in the weight's type. A later `fp16` pass then rounds none to 0, which TensorRT would reject.
"""


@dataclass(frozen=True)
class WeightOnlyScheme:
    is_qdq: bool
    block_size: int
    symmetric: bool
    symmetric_lookups: bool
    """For a table that no product reads. Zero points slow only products, so by default it has them on every target."""
    accuracy_level: int
    has_block_gather: bool

    def get_format(self, weight: Weight, bits: int) -> BlockFormat:
        """8-bit weights are always symmetric. In the QDQ form they have one scale per output."""
        fits_fp16 = _FP16_SCALE_RANGE[0] <= weight.abs_max <= _FP16_SCALE_RANGE[1]
        scale_type = np.float16 if fits_fp16 or weight.tensor.dtype == ir.DataType.FLOAT16 else np.float32
        block_size = weight.channel_count if self.is_qdq and bits == 8 else self.block_size
        symmetric = bits == 8 or (self.symmetric if weight.products else self.symmetric_lookups)
        # WebGPU's GatherBlockQuantized rejects packed zero points for an odd number of blocks.
        symmetric |= weight.is_table and math.ceil(weight.channel_count / block_size) % 2 == 1
        return BlockFormat(bits, block_size, symmetric, scale_type, not self.is_qdq)

    def list_widths(self, weight: Weight) -> tuple[int, ...]:
        """Return the widths in which `weight` can be stored, in ascending order."""
        needs_byte_gather = weight.is_table and not self.has_block_gather
        has_partial_block = self.is_qdq and weight.channel_count % self.block_size
        return (8, FLOAT_BITS) if needs_byte_gather or has_partial_block else (4, 8, FLOAT_BITS)

    def count_bytes(self, weight: Weight, bits: int) -> int:
        """Return the size of the levels, scales and zero points of `weight`."""
        if bits == FLOAT_BITS:
            return weight.stored_bytes
        block_format = self.get_format(weight, bits)
        block_count = block_format.count_blocks(weight.channel_count)
        scale_type = weight.tensor.dtype.numpy() if self.is_qdq else np.dtype(block_format.scale_type)
        block_bytes = block_format.block_size * bits // 8 + scale_type.itemsize
        zero_point_bytes = 0 if block_format.symmetric else -(-block_count // 2)
        return weight.output_count * (block_count * block_bytes + zero_point_bytes)


def select_scheme(target: TargetCapabilities, options: Int4) -> WeightOnlyScheme:
    support = target.weight_only
    form = support.form if options.form == "auto" else options.form
    if form is None:
        message = (
            f"int4: {target.name} has no kernels for block-quantized weights. Use `int8: {{aim: size}}` or `fp16`."
        )
        raise PassError(message, "weight_only_unsupported")
    if options.symmetric is False and form == "qdq":
        message = "int4: the QDQ form takes no zero points. Remove `symmetric: false`."
        raise PassError(message, "zero_points_unsupported")
    if options.bits != "auto" and options.max_size_mb is not None:
        message = f"int4: `bits: {options.bits}` fixes the size, so `max_size_mb` has no effect. Remove one of them."
        raise PassError(message, "conflicting_options")
    return WeightOnlyScheme(
        is_qdq=form == "qdq",
        block_size=support.block_size if options.block_size == "auto" else options.block_size,
        symmetric=form == "qdq" or (support.prefers_symmetric if options.symmetric is None else options.symmetric),
        symmetric_lookups=form == "qdq" or bool(options.symmetric),
        accuracy_level=support.accuracy_level if options.accuracy_level is None else options.accuracy_level,
        has_block_gather=form == "nbits" and support.has_block_gather,
    )

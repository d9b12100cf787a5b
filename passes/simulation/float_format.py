"""Reduced-precision floating-point formats, as data."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class FloatFormat:
    name: str
    dtype: ir.DataType
    largest: float
    smallest_normal: float
    """Some devices flush smaller magnitudes to 0."""
    precision_bits: int
    """The bits of the significand, including the implicit one."""
    mask_limit: float
    """The magnitude to which an attention mask is clamped: three masks and a score add up without overflow."""
    is_accumulator_type: bool
    """Some kernels keep their running sums in this format."""

    @property
    def max_exact_integer(self) -> int:
        """Also the number of equal terms after which a running sum stagnates."""
        return 1 << self.precision_bits

    @property
    def has_fp32_range(self) -> bool:
        return self.largest > 2.0**127

    def overflows(self, abs_max: float) -> bool:
        return abs_max > self.largest

    def underflows(self, abs_max: float) -> bool:
        return 0 < abs_max < self.smallest_normal


FP16 = FloatFormat(
    "fp16", ir.DataType.FLOAT16, 65504.0, 2.0**-14, precision_bits=11, mask_limit=2.0**14, is_accumulator_type=True
)
BF16 = FloatFormat(
    "bf16",
    ir.DataType.BFLOAT16,
    2.0**128 - 2.0**120,
    2.0**-126,
    precision_bits=8,
    mask_limit=1e30,
    is_accumulator_type=False,
)
FLOAT_FORMATS = (FP16, BF16)

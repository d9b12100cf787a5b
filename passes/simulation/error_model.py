"""The rounding error of an fp16 accumulator, as a statistical model.

The partial sums of n terms with total T and sum of squares Q form a Brownian bridge from 0 to T, whose mean square is
(T^2 + Q / 2) / 3. Each addition makes an independent error in proportion to its partial sum, so the error of the total
has variance ROUNDING_VARIANCE * n * (T^2 + Q / 2) / 3.
"""

import onnx_ir as ir

from ..graph.probe_builder import Operand, ProbeBuilder
from .float_format import FP16

ROUNDING_VARIANCE = (0.43008 / FP16.max_exact_integer) ** 2
"""The variance of the relative error of one rounding to fp16."""

_SUBNORMAL_SQUARE = 3 * (2 * FP16.smallest_normal / FP16.max_exact_integer) ** 2 / 12 / ROUNDING_VARIANCE
"""Added to T^2 + Q / 2, this gives each addition the absolute error of a subnormal result, whose ULP is 2^-24."""


def compute_sign(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    """The sign of a `value` that is 0 or normal. ONNX Runtime's Sign kernel is not vectorized, and slower than this."""
    return builder.add_clip(builder.add_op("Mul", value, 1e38), 1.0)


def sample_error(builder: ProbeBuilder, squared_magnitude: ir.Value, relative_variance: Operand) -> ir.Value:
    """An error with variance `squared_magnitude * relative_variance`. `squared_magnitude` is T^2 + Q / 2.

    Its absolute value is exactly the standard deviation, so an output that a few elements dominate gets a stable
    estimate. Its sign is a hash of the magnitude: as on a device, equal inputs give equal errors, in any batch.
    """
    op = builder.add_op
    magnitude = op("Sqrt", op("Add", squared_magnitude, _SUBNORMAL_SQUARE))
    sign = compute_sign(builder, builder.add_rounding_error(magnitude))
    return op("Mul", op("Mul", magnitude, sign), op("Sqrt", relative_variance))


def compute_relative_variance(builder: ProbeBuilder, rounding_count: Operand) -> ir.Value:
    """The `relative_variance` of `sample_error` for a sum of similar terms that is rounded `rounding_count` times."""
    return builder.add_op("Mul", rounding_count, ROUNDING_VARIANCE / 3)

"""Choose the constant zero point of each input that is quantized with one scale per row.

The row scale always covers the row, so no choice clips. A skewed input, such as a GELU's result, gains up to 0.8 bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ..context import PassEvaluator
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import ProbeModel, Reduction
from .dynamic import MAX_LEVEL, is_non_negative

_ZERO_POINTS = np.arange(32, 225, 16)
"""Either sign keeps at least 32 levels, for rows whose skew differs from that of the calibration data."""


@dataclass(frozen=True)
class RowQuantization:
    zero_point: int
    rms_scale: float
    """The root mean square of the row scales on the calibration data."""


def calibrate_zero_points(
    model: ir.Model,
    smoothing: Mapping[ir.Value, ir.TensorProtocol | None],
    evaluator: PassEvaluator,
    batches: Sequence[int],
) -> dict[ir.Value, RowQuantization]:
    """Minimize the mean squared row scale of each key of `smoothing`, after multiplying it by its factors."""
    if not smoothing:
        return {}
    reductions = {value: Reduction(value, partial(_reduce_rows, factors=item)) for value, item in smoothing.items()}
    probe = ProbeModel(model, reductions.values())
    candidates = {value: np.zeros(1, int) if is_non_negative(value) else _ZERO_POINTS for value in smoothing}
    squared_scales = {value: np.zeros(len(zero_points)) for value, zero_points in candidates.items()}
    row_counts = dict.fromkeys(smoothing, 0)
    for observed in evaluator.collect_tensors(probe.model, probe.output_names, batches):
        for value, zero_points in candidates.items():
            minima, maxima = observed[probe.reduction_names[reductions[value]]].reshape(2, -1, 1)
            scales = np.maximum(maxima / (MAX_LEVEL - zero_points), -minima / np.maximum(zero_points, 1))
            squared_scales[value] += np.square(scales).sum(0)
            row_counts[value] += len(scales)
    return {
        value: RowQuantization(int(candidates[value][sums.argmin()]), float(np.sqrt(sums.min() / row_counts[value])))
        for value, sums in squared_scales.items()
        if sums.any()
    }


def _reduce_rows(builder: ProbeBuilder, value: ir.Value, factors: ir.TensorProtocol | None) -> ir.Value:
    """Return the row minima of `value * factors`, followed by the row maxima."""
    rows = value if factors is None else builder.add_op("Mul", value, factors.numpy())
    extrema = [builder.add_list_op(op_type, rows, axes=[-1]) for op_type in ("ReduceMin", "ReduceMax")]
    return builder.add_op("Concat", *extrema, axis=0)

"""Calibration statistics of activations. Probes reduce them in the graph, so memory does not grow with the data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from ..context import PassEvaluator
from ..graph import traversal
from ..graph.lazy_tensors import Array
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import ProbeModel, Reduction, flatten_with_zero
from ..precision.mac_count import find_dynamic_shape_values
from .layers import QuantizableLayer

_MAX_HESSIAN_BYTES = 128 << 20
"""The memory budget for Hessians, and for the weights that GPTQ quantizes with them."""
_MAX_HESSIAN_CHANNELS = 4096
"""Calibration and GPTQ hold about four copies of the widest matrix, which is 64 MB at this width."""
_PATCH_CHANNEL_LIMIT, _MAX_PATCH_SIZE = 16, 256
"""A convolution with fewer input channels gets the Hessian of its whole patch, up to this patch size."""
_ELEMENTS_PER_OUTLIER = 10_000


@dataclass(frozen=True)
class ChannelLayout:
    """The channel axis and channel count of a value. The default treats the whole tensor as one channel."""

    axis: int = 0
    count: int = 1


StatisticsKey = tuple[ir.Value, ChannelLayout]


@dataclass
class ObservedRange:
    """The largest negative and positive magnitude of each channel. Row 0 has the even samples, and row 1 the odd."""

    negative_max: Array
    positive_max: Array
    sample_count: int = 0

    def add_samples(self, minima: Array, maxima: Array) -> None:
        for low, high in zip(minima, maxima, strict=True):
            parity = self.sample_count % 2
            negative_max: Array = self.negative_max[parity]
            positive_max: Array = self.positive_max[parity]
            np.maximum(negative_max, -low, out=negative_max)
            np.maximum(positive_max, high, out=positive_max)
            self.sample_count += 1

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.negative_max).all() and np.isfinite(self.positive_max).all())

    @property
    def is_all_zero(self) -> bool:
        return not self.negative_max.any() and not self.positive_max.any()


@dataclass(frozen=True)
class InputMoments:
    """The per-channel first and second moments of a layer's input, over `row_count` positions."""

    row_count: int
    mean: Array
    mean_square: Array
    hessian: Array | None
    """The mean outer product of the channels, or of all kernel taps of all channels."""

    def divide_by_scales(self, scales: Array) -> InputMoments:
        hessian = self.hessian
        if hessian is not None:
            repeated = np.repeat(scales, len(hessian) // len(scales))
            hessian = hessian / repeated
            hessian /= repeated[:, None]
        return InputMoments(self.row_count, self.mean / scales, self.mean_square / scales**2, hessian)


@dataclass
class CalibrationStatistics:
    observed_ranges: dict[StatisticsKey, ObservedRange] = field(default_factory=dict)
    moments: dict[StatisticsKey, InputMoments] = field(default_factory=dict)
    shapes: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)


def get_input_key(layer: QuantizableLayer) -> StatisticsKey:
    return layer.input_value, ChannelLayout(layer.channel_axis, layer.channel_count)


def collect_statistics(
    model: ir.Model,
    layers: Sequence[QuantizableLayer],
    keys: Sequence[StatisticsKey],
    evaluator: PassEvaluator,
    batches: Sequence[int],
    *,
    moment_batches: Sequence[int],
    trim_outliers: bool,
) -> CalibrationStatistics:
    """Measure the ranges of `keys` and of the inputs of `layers`, all in the main graph, on `batches`.

    Input moments and dynamic shapes come from the subset `moment_batches`. With `trim_outliers`, per-tensor ranges
    exclude the outliers of each batch.
    """
    inputs = dict.fromkeys(map(get_input_key, layers))
    observed_keys = dict.fromkeys((*keys, *inputs))
    ranges = {key: ObservedRange(*np.zeros((2, 2, key[1].count), np.float32)) for key in observed_keys}
    statistics = CalibrationStatistics(ranges)
    reductions = {
        (key, "range"): partial(_reduce_channels, channels=key[1], op_types=("ReduceMin", "ReduceMax"))
        for key in ranges
    }
    if trim_outliers:
        reductions |= {(key, "range"): partial(_reduce_to_percentiles) for key in ranges if key[1] == ChannelLayout()}
    range_reductions = dict(reductions)
    for key in inputs:
        reductions[key, "sums"] = partial(_reduce_channels, channels=key[1], op_types=("ReduceSum", "ReduceSumSquare"))
        reductions[key, "size"] = partial(lambda builder, value: builder.add_op("Size", value))
    for key, patch_layer in _select_hessian_inputs(layers).items():
        reductions[key, "hessian"] = partial(_reduce_to_hessian, channels=key[1], patch_layer=patch_layer)
    totals = _accumulate_statistics(statistics, model, reductions, evaluator, moment_batches)
    if remaining_batches := [batch for batch in batches if batch not in moment_batches]:
        _accumulate_statistics(statistics, model, range_reductions, evaluator, remaining_batches)
    for key in inputs:
        row_count, (sums, squares) = int(totals[key, "size"]) // key[1].count, totals[key, "sums"]
        hessian = totals.pop((key, "hessian"), None)
        if row_count and np.isfinite(squares).all():
            if hessian is not None:
                hessian /= row_count
            statistics.moments[key] = InputMoments(row_count, sums / row_count, squares / row_count, hessian)
    return statistics


def _accumulate_statistics(
    statistics: CalibrationStatistics,
    model: ir.Model,
    builders: Mapping[tuple[StatisticsKey, str], partial[ir.Value]],
    evaluator: PassEvaluator,
    batches: Sequence[int],
) -> dict[tuple[StatisticsKey, str], Array]:
    """Update the ranges and shapes of `statistics`, and return the totals of the other reductions over `batches`."""
    reductions = {(key, kind): Reduction(key[0], build_nodes) for (key, kind), build_nodes in builders.items()}
    probe = ProbeModel(model, reductions.values(), find_dynamic_shape_values(model.graph))
    totals: dict[tuple[StatisticsKey, str], Array] = {}
    for observed in evaluator.collect_tensors(probe.model, probe.output_names, batches):
        shapes = {value: tuple(map(int, observed[name])) for value, name in probe.shape_names.items()}
        statistics.shapes = statistics.shapes or shapes
        for (key, kind), reduction in reductions.items():
            array = observed[probe.reduction_names[reduction]]
            if kind == "range":
                statistics.observed_ranges[key].add_samples(*array.reshape(2, -1, key[1].count))
                continue
            total = array.reshape(2, -1, key[1].count).sum(1) if kind == "sums" else array
            if (key, kind) in totals:
                totals[key, kind] += total
            else:
                totals[key, kind] = total.copy()
    return totals


def _select_hessian_inputs(layers: Sequence[QuantizableLayer]) -> dict[StatisticsKey, QuantizableLayer | None]:
    """Select the inputs whose Hessians fit the budget, narrowest first, with the layer if its patch is used."""
    consumer_counts, remaining_bytes = Counter(map(get_input_key, layers)), _MAX_HESSIAN_BYTES
    selected: dict[StatisticsKey, QuantizableLayer | None] = {}
    for layer in sorted(layers, key=lambda layer: layer.channel_count):
        if layer.group_count == 1 and not layer.has_shared_weight and layer.channel_count <= _MAX_HESSIAN_CHANNELS:
            key, (_, channels, tap_count) = get_input_key(layer), layer.canonical_shape
            remaining_bytes -= layer.weight_tensor.size + (0 if key in selected else 4 * channels**2)
            if remaining_bytes < 0:
                break
            uses_patch = channels < _PATCH_CHANNEL_LIMIT and channels < channels * tap_count <= _MAX_PATCH_SIZE
            uses_patch = uses_patch and consumer_counts[key] == 1 and traversal.is_op(layer.node, "Conv")
            selected[key] = layer if uses_patch else None
    return selected


def _reduce_channels(
    builder: ProbeBuilder, value: ir.Value, channels: ChannelLayout, op_types: Sequence[str]
) -> ir.Value:
    """Concatenate the per-channel results of `op_types`: one per batch if channels are last, else one per sample."""
    matrix = builder.add_op("Flatten", value, axis=2 if channels.axis == 1 else channels.axis)
    results = [builder.add_list_op(op_type, matrix, axes=[0 if channels.axis == -1 else 1]) for op_type in op_types]
    return builder.add_op("Concat", *results, axis=0)


def _reduce_to_hessian(
    builder: ProbeBuilder, value: ir.Value, channels: ChannelLayout, patch_layer: QuantizableLayer | None
) -> ir.Value:
    add_op, count = builder.add_op, channels.count
    if channels.axis == -1:
        columns = add_op("Flatten", value, axis=-1)
        return add_op("Gemm", columns, columns, transA=1)
    if patch_layer is not None:
        count *= patch_layer.canonical_shape[2]
        identity_kernel = np.eye(count, dtype=np.float32).reshape(count, *patch_layer.weight_tensor.shape.numpy()[1:])
        value = add_op("Conv", value, identity_kernel, **patch_layer.node.attributes)
    flat = builder.add_list_op("Unsqueeze", add_op("Flatten", value, axis=2), axes=[0])
    rows = add_op("Flatten", add_op("Transpose", add_op("Reshape", flat, [-1, count, 0]), perm=[1, 0, 2]), axis=1)
    return add_op("Gemm", rows, rows, transB=1)


def _reduce_to_percentiles(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    add_op, flat = builder.add_op, flatten_with_zero(builder, value)
    count = add_op("Add", add_op("Div", add_op("Shape", flat), [_ELEMENTS_PER_OUTLIER]), [1])
    lowest, highest = (add_op("TopK", flat, count, output_count=2, largest=side) for side in (0, 1))
    return add_op("Concat", add_op("ReduceMax", lowest), add_op("ReduceMin", highest), axis=0)

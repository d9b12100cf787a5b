"""Estimate activation ranges, channel scales and int8 weights once, for all candidate models."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..context import Context, PassEvaluator
from ..graph import traversal
from ..graph.lazy_tensors import Array
from ..precision.constants import compute_abs_max
from . import calibration, ranges, whole_graph
from .calibration import CalibrationStatistics, ChannelLayout, InputMoments, StatisticsKey, get_input_key
from .channel_scaling import estimate_relative_errors, find_channel_scales
from .cross_layer_equalization import EqualizationGroup, equalize_channels, find_equalization_groups
from .dynamic import MAX_LEVEL, SYMMETRIC_ZERO_POINT, DynamicWeights, has_single_row, is_non_negative
from .gates import is_self_gate, restore_gate_input
from .layers import QuantizableLayer
from .masks import limit_attention_masks
from .mixed_scales import find_output_values, has_mixed_scales
from .ranges import ChannelBounds, QuantizationParameters, get_observed_bounds
from .reasons import Int8SkipReason
from .recurrent import QuantizedLstm, quantize_lstm_nodes
from .regions import StaticRegion, find_static_region, get_fused_output, is_foldable_gate
from .rewriter import Int8Rewriter
from .schemes import QuantizationScheme
from .static import StaticWeights, compute_min_weight_scales, create_static_weights
from .tied_weights import find_layers_with_fp32_weight, group_by_weight, list_tied_uses
from .weight_quantization import Int8Weight, quantize_weight
from .zero_points import RowQuantization, calibrate_zero_points

if TYPE_CHECKING:
    from . import Int8

_MIN_SMOOTHING_GAIN = 1.5
"""SmoothQuant adds a Mul to a dynamic layer, so it must reduce the squared error by this factor."""
_MIN_GATED_GAIN = 2.0
"""The same for equalization through a gate, where the Mul reads a large convolution result."""
_MAX_ZERO_POINT_BATCHES = 8
"""A zero point is one of 13 values, which the rows of a few batches determine. No choice clips."""


def _sample_evenly(batches: Sequence[int], max_count: int) -> Sequence[int]:
    return batches[:: -(-len(batches) // max_count)]


class Int8ParameterEstimator:
    """Equalizes `model` in place, and stores the quantization parameters of its layers."""

    def __init__(
        self,
        model: ir.Model,
        layers: Sequence[QuantizableLayer],
        excluded_nodes: Collection[ir.Node],
        scheme: QuantizationScheme,
        options: Int8,
        target: TargetCapabilities,
    ) -> None:
        self.layers = list(layers)
        self.skip_reasons: dict[ir.Node, Int8SkipReason] = {}
        """The layers that calibration or a shared weight excludes."""
        self.activation_parameters: dict[ir.DataType, dict[ir.Value, QuantizationParameters]] = {}
        self.static_weights: dict[QuantizableLayer, dict[ir.DataType, StaticWeights]] = {}
        """For each type that the input of the layer may have. Only the bias depends on it."""
        self.dynamic_weights: dict[QuantizableLayer, DynamicWeights] = {}
        self.lstm_layers: list[QuantizedLstm] = []
        self.estimated_errors: dict[QuantizableLayer, float] = {}
        """The estimated relative squared error of each calibrated layer."""
        self.shapes: Mapping[ir.Value, tuple[int, ...]] = {}
        self.scaled_activation_count = 0
        """The number of activations that were equalized or smoothed."""
        self._model, self._scheme, self._options, self._target = model, scheme, options, target
        self._excluded_nodes = set(excluded_nodes)
        self._statistics = CalibrationStatistics()
        self._smoothing: dict[ir.Value, tuple[Array, ir.TensorProtocol]] = {}
        self._row_quantization: dict[ir.Value, RowQuantization] = {}
        self._remove_skipped_layers()

    def find_static_region(self, layers: Collection[QuantizableLayer]) -> StaticRegion:
        """Return the static region of a model in which only `layers` are quantized."""
        static = [layer for layer in self.layers if layer.is_static and layer in layers]
        if self._scheme.wide_dtype is not None:
            tied_nodes = (node for group in group_by_weight(static).values() for node, _ in list_tied_uses(group))
            excluded_nodes = {*self._excluded_nodes, *tied_nodes}
            return whole_graph.find_whole_region(self._model.graph, static, excluded_nodes, self._target)
        return find_static_region(self._model.graph, static, self._excluded_nodes, self._scheme)

    def calibrate_activations(self, context: Context, batches: Sequence[int]) -> None:
        """Calibrate on `batches` of real data. With static layers, this must precede `quantize_weights`."""
        assert context.bench is not None
        graph, method = self._model.graph, self._options.calibration
        static = [layer for layer in self.layers if layer.is_static]
        is_whole_graph = self._scheme.wide_dtype is not None
        equalizes = method == "auto" and self._scheme.activation_dtype.bitwidth == 8
        groups = find_equalization_groups(static, self._excluded_nodes) if equalizes else []
        channels = {value: ChannelLayout(1, group.channel_count) for group in groups for value in group.values}
        region = self.find_static_region(set(static))
        activations = (value for value in region.quantized_values if traversal.get_constant(value) is None)
        observed_layouts = {value: channels.get(value, ChannelLayout()) for value in activations}
        main_graph_layers = [layer for layer in self.layers if layer.node.graph is graph]
        output_keys = {} if is_whole_graph else self._list_output_keys(region)
        moment_batches = _sample_evenly(batches, self._options.calibration_batches)
        self._statistics = calibration.collect_statistics(
            self._model,
            main_graph_layers,
            [*observed_layouts.items(), *output_keys.values()],
            context.bench,
            batches,
            moment_batches=moment_batches,
            trim_outliers=method == "percentile",
        )
        self.shapes = self._statistics.shapes
        observed_ranges = {key[0]: self._statistics.observed_ranges[key] for key in observed_layouts.items()}
        mask_bounds = limit_attention_masks(self._model, observed_ranges) if is_whole_graph else {}
        observed_ranges = {value: observed for value, observed in observed_ranges.items() if value not in mask_bounds}
        unusable = {
            value: Int8SkipReason.ALL_ZERO if observed.is_finite else Int8SkipReason.NOT_FINITE
            for value, observed in observed_ranges.items()
            if observed.is_all_zero or not observed.is_finite
        }
        for node, key in output_keys.items():
            if has_mixed_scales(get_observed_bounds(self._statistics.observed_ranges[key]).abs_max):
                self.skip_reasons[node] = Int8SkipReason.MIXED_SCALE
        self._skip_unusable_nodes(region, unusable)
        compute_bounds = ranges.estimate_bounds if method == "auto" else get_observed_bounds
        bounds = {
            value: compute_bounds(observed) for value, observed in observed_ranges.items() if value not in unusable
        }
        context.set_status("int8: cross-layer equalization and SmoothQuant")
        bounds = ranges.trim_dead_zones(bounds) | mask_bounds
        self._equalize_groups(list(filter(self._can_equalize, groups)), bounds)
        if self._scheme.folds_hard_sigmoid:
            self._isolate_hard_gates(bounds)
        self._compute_activation_parameters(bounds)
        dynamic = [layer for layer in main_graph_layers if not layer.is_static and layer.node not in self.skip_reasons]
        self._smooth_inputs(dynamic)
        self._fit_zero_points(dynamic, context.bench, _sample_evenly(moment_batches, _MAX_ZERO_POINT_BATCHES))

    def quantize_weights(self) -> None:
        """Quantize the weight of every layer, once for all layers that share it."""
        layers_by_weight: dict[tuple[ir.Value, bool, int, int], list[QuantizableLayer]] = defaultdict(list)
        for layer in self.layers:
            layers_by_weight[layer.weight, layer.is_static, layer.stored_axis, layer.kernel_axis].append(layer)
        for group in layers_by_weight.values():
            if group[0].is_static:
                self._quantize_static_group(group)
            else:
                self._quantize_dynamic_group(group)
        if self._scheme.has_lstm_kernel and self._scheme.supports_dynamic:
            self.lstm_layers = quantize_lstm_nodes(self._model, self._excluded_nodes, self._scheme)
        self._statistics = CalibrationStatistics()

    def _skip_unusable_nodes(self, region: StaticRegion, unusable: Mapping[ir.Value, Int8SkipReason]) -> None:
        for node in region.operands:
            values = [*region.get_operand_values(node), *node.outputs, get_fused_output(node, self._excluded_nodes)]
            constants = filter(None, map(traversal.get_constant, values))
            if reason := next((unusable[value] for value in values if value in unusable), None):
                self.skip_reasons[node] = reason
            elif not all(np.isfinite(compute_abs_max(tensor)) for tensor in constants):
                self.skip_reasons[node] = Int8SkipReason.NOT_FINITE
        for result, node in region.results.items():  # The input of a fused Relu has no observed range.
            if node in self.skip_reasons and (activation := result.producer()) is not None:
                self.skip_reasons[activation] = self.skip_reasons[node]
        for layer in self.layers:
            if (observed := self._statistics.observed_ranges.get(get_input_key(layer))) and not observed.is_finite:
                self.skip_reasons[layer.node] = Int8SkipReason.NOT_FINITE
        self._remove_skipped_layers()

    def _remove_skipped_layers(self) -> None:
        """Remove the layers in `skip_reasons`, and those whose weight must also be stored in fp32."""
        self._excluded_nodes.update(self.skip_reasons)
        remaining = [layer for layer in self.layers if layer.node not in self.skip_reasons]
        for layer in find_layers_with_fp32_weight(remaining, self._excluded_nodes):
            self.skip_reasons[layer.node] = Int8SkipReason.SHARED_WEIGHT
        self._excluded_nodes.update(self.skip_reasons)
        self.layers = [layer for layer in remaining if layer.node not in self.skip_reasons]

    def _list_output_keys(self, region: StaticRegion) -> dict[ir.Node, StatisticsKey]:
        """Return the per-channel key of each layer result that is quantized and reaches a model output."""
        output_values = find_output_values(self._model.graph)
        results = {node: value for value, node in region.results.items() if value in output_values}
        return {
            layer.node: (results[layer.node], ChannelLayout(layer.channel_axis, layer.canonical_shape[0]))
            for layer in self.layers
            if layer.node in results
        }

    def _get_moments(self, layer: QuantizableLayer) -> InputMoments | None:
        return self._statistics.moments.get(get_input_key(layer))

    def _can_equalize(self, group: EqualizationGroup) -> bool:
        is_skipped = any(layer.node in self.skip_reasons for layer in (*group.producers, *group.consumers))
        return not is_skipped and all(map(self._get_moments, group.consumers))

    def _select_channel_scales(
        self,
        bounds: Sequence[ChannelBounds],
        consumers: Sequence[QuantizableLayer],
        min_gain: float,
        *,
        quantized: bool = False,
    ) -> Array | None:
        """Return the scales if they reduce the error by over `min_gain`, and rescale the moments of `consumers`.

        `quantized` scales are exact in 8 bits.
        """
        moments = self._statistics.moments
        scaling = find_channel_scales(bounds, [(layer, moments[get_input_key(layer)]) for layer in consumers])
        if scaling.error_reduction <= min_gain:
            return None
        step = scaling.scales.max() / MAX_LEVEL
        scales = np.ceil(scaling.scales / step).clip(1, MAX_LEVEL) * step if quantized else scaling.scales
        for key in dict.fromkeys(map(get_input_key, consumers)):
            moments[key] = moments[key].divide_by_scales(scales)
        self.scaled_activation_count += len(bounds)
        return scales

    def _equalize_groups(self, groups: Sequence[EqualizationGroup], bounds: dict[ir.Value, ChannelBounds]) -> None:
        scaled_groups = []
        for group in groups:
            values = [value for value in group.values if value in bounds]
            group_bounds, min_gain = [bounds[value] for value in values], _MIN_GATED_GAIN if group.gates else 1
            scales = self._select_channel_scales(group_bounds, group.consumers, min_gain, quantized=bool(group.gates))
            if scales is not None:
                bounds |= {value: bounds[value].divide_by_scales(scales) for value in values}
                scaled_groups.append((group, scales))
        rewriter = Int8Rewriter(self._model)
        for group, scales in scaled_groups:
            spatial_axes = [1] * (len(group.producers[0].weight_tensor.shape) - 2)
            for gate in group.gates:
                bounds |= ranges.get_gate_bounds(restore_gate_input(rewriter, gate, scales.reshape(-1, *spatial_axes)))
        equalize_channels(rewriter, scaled_groups)

    def _isolate_hard_gates(self, bounds: dict[ir.Value, ChannelBounds]) -> None:
        """Give each int8 HardSigmoid an input of its own, whose range is the interval in which the gate is linear."""
        region = self.find_static_region(set(self.layers))
        if gates := [node for node in region.operands if traversal.is_op(node, "HardSigmoid", "HardSwish")]:
            rewriter = Int8Rewriter(self._model)
            for gate in gates:
                if is_self_gate(gate):
                    bounds |= ranges.get_gate_bounds(restore_gate_input(rewriter, gate, np.ones(())))
                elif is_foldable_gate(gate, region):
                    bounds |= ranges.get_gate_bounds(gate)

    def _compute_activation_parameters(self, bounds: Mapping[ir.Value, ChannelBounds]) -> None:
        region, scheme = self.find_static_region(set(self.layers)), self._scheme
        constants = {value: tensor for value in region.quantized_values if (tensor := traversal.get_constant(value))}
        for dtype in scheme.activation_dtypes:
            symmetric_values = whole_graph.find_symmetric_values(region) if dtype.bitwidth == 16 else set()
            is_symmetric = scheme.symmetric or dtype == ir.DataType.INT16
            parameters = {value: ranges.compute_constant_parameters(each, dtype) for value, each in constants.items()}
            for value, entry in bounds.items():
                symmetric = is_symmetric or value in symmetric_values
                parameters[value] = ranges.compute_quantization_parameters(value, entry, dtype, symmetric=symmetric)
            parameters |= {value: parameters[whole_graph.find_scale_source(value, region)] for value in region.results}
            self.activation_parameters[dtype] = parameters
        for layer in self.layers:
            if layer.is_static:
                scale = self.activation_parameters[scheme.activation_dtypes[-1]][layer.input_value].scale
                self._estimate_error(layer, 255 * float(scale))

    def _smooth_inputs(self, layers: Sequence[QuantizableLayer]) -> None:
        consumers = defaultdict(list)
        for layer in filter(self._get_moments, layers):
            consumers[layer.input_value].append(layer)
        for input_value, group in consumers.items():
            keys = set(map(get_input_key, group))
            bounds = get_observed_bounds(self._statistics.observed_ranges[get_input_key(group[0])])
            can_smooth = len(keys) == 1 and not any(layer.has_shared_weight for layer in group)
            scales = self._select_channel_scales([bounds], group, _MIN_SMOOTHING_GAIN) if can_smooth else None
            if scales is not None:
                self._smoothing[input_value], bounds = (scales, ir.Tensor(1 / scales)), bounds.divide_by_scales(scales)
            for layer in group:
                self._estimate_error(layer, bounds.range_width, scales)

    def _fit_zero_points(
        self, layers: Sequence[QuantizableLayer], evaluator: PassEvaluator, batches: Sequence[int]
    ) -> None:
        layers = [layer for layer in layers if self._get_moments(layer) and not has_single_row(layer.input_value)]
        smoothing = {layer.input_value: self._smoothing.get(layer.input_value, (None, None)) for layer in layers}
        factors = {input_value: tensor for input_value, (_, tensor) in smoothing.items()}
        self._row_quantization = calibrate_zero_points(self._model, factors, evaluator, batches)
        for layer in layers:
            if row_quantization := self._row_quantization.get(layer.input_value):
                self._estimate_error(layer, MAX_LEVEL * row_quantization.rms_scale, smoothing[layer.input_value][0])

    def _get_zero_point(self, input_value: ir.Value) -> int:
        if row_quantization := self._row_quantization.get(input_value):
            return row_quantization.zero_point
        return 0 if is_non_negative(input_value) else SYMMETRIC_ZERO_POINT

    def _estimate_error(self, layer: QuantizableLayer, width: float, smoothing: Array | None = None) -> None:
        if moments := self._get_moments(layer):
            scales = np.ones(layer.channel_count, np.float32) if smoothing is None else smoothing
            unsmoothed = replace(moments, mean_square=moments.mean_square * scales**2)
            errors = estimate_relative_errors(layer, unsmoothed, scales[None], np.array([width]))
            self.estimated_errors[layer] = float(errors[0])

    def _quantize_layer_weight(
        self, layer: QuantizableLayer, smoothing: Array | None = None, min_scales: Array | float = 0.0
    ) -> Int8Weight:
        moments = None if layer.has_shared_weight else self._get_moments(layer)
        return quantize_weight(layer, self._scheme, moments, smoothing, min_scales)

    def _quantize_static_group(self, group: Sequence[QuantizableLayer]) -> None:
        inputs = [
            (layer, dtype, parameters[layer.input_value])
            for layer in group
            for dtype, parameters in self.activation_parameters.items()
        ]
        min_scales = np.max([compute_min_weight_scales(layer, parameters) for layer, _, parameters in inputs], axis=0)
        quantized = self._quantize_layer_weight(group[0], min_scales=min_scales)
        for layer, dtype, parameters in inputs:
            constants = create_static_weights(layer, quantized, parameters, self._scheme)
            self.static_weights.setdefault(layer, {})[dtype] = constants

    def _quantize_dynamic_group(self, group: Sequence[QuantizableLayer]) -> None:
        first = group[0]
        is_smoothed = first.input_value in self._smoothing and self._get_moments(first) and not first.has_shared_weight
        scales, factors = self._smoothing[first.input_value] if is_smoothed else (None, None)
        quantized = self._quantize_layer_weight(first, scales)
        weight_scales = ir.Tensor(quantized.scales)
        for layer in group:
            zero_point = self._get_zero_point(layer.input_value)
            self.dynamic_weights[layer] = DynamicWeights(quantized.tensor, weight_scales, factors, zero_point)

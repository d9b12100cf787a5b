"""Write static int8 as QuantizeLinear and DequantizeLinear nodes, in the pattern that providers fuse into kernels."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.builder import NodeBuilder
from ..graph.lazy_tensors import Array
from ..graph.operators import CONVOLUTION_OPS
from .layers import QuantizableLayer
from .ranges import ParametersByType, QuantizationParameters
from .regions import StaticRegion, get_fused_output, is_data_movement, is_foldable_gate, is_unsupported_pool
from .rewriter import Int8Rewriter
from .schemes import QuantizationScheme
from .weight_quantization import Int8Weight

_MAX_QUANTIZED_BIAS = 1 << 30
"""Half of int32, which leaves the other half for the sum of products."""


@dataclass(frozen=True)
class StaticWeights:
    """The constants of a static layer, shared by all candidate models."""

    quantized_weight: ir.TensorProtocol
    scales: ir.TensorProtocol
    zero_points: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    bias_scales: ir.TensorProtocol | None


def compute_min_weight_scales(layer: QuantizableLayer, parameters: QuantizationParameters) -> Array:
    """Return the weight scales below which the int32 bias, with scale input scale * weight scale, would overflow."""
    return np.abs(_get_bias_array(layer)).astype(np.float64) / float(parameters.scale) / _MAX_QUANTIZED_BIAS


def create_static_weights(
    layer: QuantizableLayer, quantized: Int8Weight, parameters: QuantizationParameters, scheme: QuantizationScheme
) -> StaticWeights:
    bias = bias_scales = None
    # Each output of a ConvTranspose uses only some kernel taps, so `mean_error` does not apply to it.
    corrected = _get_bias_array(layer) - (0 if traversal.is_op(layer.node, "ConvTranspose") else quantized.mean_error)
    if not traversal.is_op(layer.node, "MatMul") and (layer.bias is not None or corrected.any()):
        if scheme.quantizes_outputs:
            bias_scales = ir.Tensor(np.asarray(quantized.scales * parameters.scale))
            bias = ir.Tensor(np.rint(corrected / bias_scales.numpy()).astype(np.int32))
        else:
            bias = ir.Tensor(corrected)
    zero_points = ir.Tensor(np.full(quantized.scales.shape, scheme.weight_zero_point, scheme.weight_dtype.numpy()))
    return StaticWeights(quantized.tensor, ir.Tensor(quantized.scales), zero_points, bias, bias_scales)


def _get_bias_array(layer: QuantizableLayer) -> Array:
    bias = traversal.get_constant_array(layer.bias)
    return np.zeros(layer.canonical_shape[0], np.float32) if bias is None else bias.reshape(-1)


def write_static_layers(
    rewriter: Int8Rewriter,
    region: StaticRegion,
    layers: Mapping[QuantizableLayer, Mapping[ir.DataType, StaticWeights]],
    parameters: ParametersByType,
    scheme: QuantizationScheme,
) -> None:
    """Write `region`. `layers` has the constants of each of its layers for each type of their input."""
    values = region.quantized_values
    for node in _find_fusable_float_nodes(region, set(values)):
        # ONNX Runtime would quantize a float node between two QDQ pairs. Max(x, x) prevents that match.
        clone, builder = rewriter.nodes[node.name], rewriter.create_builder(node)
        barrier = builder.add_op("Max", clone.inputs[0], clone.inputs[0])
        rewriter.insert_nodes(builder, clone, before=True)
        rewriter.set_input(clone, 0, barrier)
    dtypes = {node: scheme.activation_dtypes[-1 if node in region.wide_nodes else 0] for node in region.operands}
    use_dtypes = {
        (rewriter.nodes[node.name], index): dtypes[node]
        for node, indices in region.operands.items()
        for index in indices
    }
    for value in values:
        cloned_value, producer = rewriter.values[value.name or ""], region.results.get(value)
        uses_by_dtype: dict[ir.DataType, list[tuple[ir.Node, int]]] = defaultdict(list)
        for use in cloned_value.uses():
            if use in use_dtypes:
                uses_by_dtype[use_dtypes[use]].append(use)
            elif producer is not None:
                uses_by_dtype[dtypes[producer]].append(use)
            elif not scheme.quantizes_outputs and traversal.is_op(use.node, "Add"):
                # TensorRT fuses a residual Add into the preceding convolution if the other term is int8.
                uses_by_dtype[scheme.activation_dtype].append(use)
        source = cloned_value
        if producer is not None:
            source = _insert_qdq_pair(rewriter, cloned_value, parameters[dtypes[producer]][value])
        for dtype, uses in uses_by_dtype.items():
            is_result_type = producer is not None and dtype == dtypes[producer]
            quantized = source if is_result_type else _insert_qdq_pair(rewriter, source, parameters[dtype][value])
            for consumer, index in uses:
                rewriter.set_input(consumer, index, quantized)
        if producer is not None and cloned_value.is_graph_output():
            rewriter.transfer_identity(cloned_value, source)
            cloned_value.name = rewriter.names.create_unique_name(f"{value.name}/unrounded")
    for layer, constants in layers.items():
        _write_weights(rewriter, layer, constants[dtypes[layer.node]])
    for node in region.operands if scheme.folds_hard_sigmoid else ():
        if is_foldable_gate(node, region):
            _fold_hard_sigmoid(rewriter, rewriter.nodes[node.name])


def _fold_hard_sigmoid(rewriter: Int8Rewriter, gate: ir.Node) -> None:
    """Dequantize the levels of the input as those of the result. With `ranges.get_gate_bounds`, they are equal."""
    quantized_input = traversal.get_required_input(next(iter(gate.predecessors())), 0)
    (quantize,) = gate.successors()
    (dequantize,) = quantize.successors()
    rewriter.replace_node(quantize, quantized_input)
    dequantize.name = gate.name


def _find_fusable_float_nodes(region: StaticRegion, quantized: set[ir.Value]) -> list[ir.Node]:
    """Return the fp32 nodes that have QDQ pairs on both sides, disregarding data movement."""
    matches, worklist = [], list(region.results)
    for value in worklist:
        for node, index in value.uses():
            if index == 0 and node not in region.operands:
                if is_data_movement(node):
                    worklist.append(node.outputs[0])
                elif traversal.is_op(node, "Gemm", *CONVOLUTION_OPS) or is_unsupported_pool(node):
                    result = get_fused_output(node)
                    is_quantized = result in quantized or node.outputs[0] in quantized
                    if is_quantized or any(map(is_data_movement, result.consumers())):
                        matches.append(node)
    return matches


def _insert_qdq_pair(rewriter: Int8Rewriter, value: ir.Value, parameters: QuantizationParameters) -> ir.Value:
    """Return `value` quantized and dequantized. A constant is stored quantized."""
    scale = rewriter.add_constant(f"{value.name}/scale", ir.Tensor(parameters.scale))
    zero_point = rewriter.add_constant(f"{value.name}/zero_point", ir.Tensor(parameters.zero_point))
    builder, producer = NodeBuilder(rewriter.names, rewriter.analysis.opset, value.name), value.producer()
    if (tensor := traversal.get_constant(value)) is None:
        quantized = builder.add_op("QuantizeLinear", value, scale, zero_point)
    else:
        dtype = ir.DataType.from_numpy(parameters.zero_point.dtype)
        key = f"burnish.quantized_{dtype}_{parameters.scale}_{parameters.zero_point}"
        if key not in tensor.meta:  # Cached, so that candidate models share one stored copy.
            tensor.meta[key] = lazy_tensors.map_elements(tensor, parameters.quantize_array, dtype)
        quantized = rewriter.add_constant(f"{value.name}/{dtype.name.lower()}", tensor.meta[key])
    dequantized = builder.add_op("DequantizeLinear", quantized, scale, zero_point)
    rewriter.insert_nodes(builder, producer or rewriter.model.graph[0], before=producer is None)
    return dequantized


def _write_weights(rewriter: Int8Rewriter, layer: QuantizableLayer, constants: StaticWeights) -> None:
    node, builder = rewriter.nodes[layer.name], rewriter.create_builder(layer.node)

    def dequantize_input(index: int, role: str, axis: int, **tensors: ir.TensorProtocol) -> None:
        inputs = [rewriter.add_constant(f"{layer.name}/{role}_{part}", tensor) for part, tensor in tensors.items()]
        result = builder.add_op("DequantizeLinear", *inputs, axis=axis if len(constants.scales.shape) else None)
        rewriter.insert_nodes(builder, node, before=True)
        rewriter.set_input(node, index, result)

    parts = {"int8": constants.quantized_weight, "scale": constants.scales, "zero_point": constants.zero_points}
    dequantize_input(1, "weight", layer.kernel_axis, **parts)
    if constants.bias is not None and constants.bias_scales is not None:
        dequantize_input(2, "bias", 0, int32=constants.bias, scale=constants.bias_scales)
    elif constants.bias is not None:
        rewriter.set_input(node, 2, rewriter.add_constant(f"{layer.name}/corrected_bias", constants.bias))

"""The convolutions and matrix products that can compute in int8."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..graph.operators import CONVOLUTION_OPS, MATMUL_OPS
from ..graph.traversal import get_required_input
from ..precision.operators import COMPUTE_BOUND_OPS, get_known_op_type, get_node_name
from .reasons import AnySkipReason, Int8SkipReason
from .schemes import QuantizationScheme


@dataclass(frozen=True, eq=False)
class QuantizableLayer:
    """A node that multiplies its first input by a constant weight."""

    node: ir.Node
    is_static: bool
    has_shared_weight: bool = False
    """The weight has another consumer, so GPTQ and smoothing do not apply to it."""

    @property
    def name(self) -> str:
        return get_node_name(self.node)

    @property
    def input_value(self) -> ir.Value:
        return get_required_input(self.node, 0)

    @property
    def weight(self) -> ir.Value:
        """The constant, which a MatMul may consume through a Transpose."""
        return _get_untransposed_weight(self.node)

    @property
    def weight_tensor(self) -> ir.TensorProtocol:
        tensor = traversal.get_constant(self.weight)
        assert tensor is not None
        return tensor

    @property
    def bias(self) -> ir.Value | None:
        return traversal.get_optional_input(self.node, 2)

    @property
    def is_convolution(self) -> bool:
        return traversal.is_op(self.node, *CONVOLUTION_OPS)

    @property
    def stored_axis(self) -> int:
        """The output channel axis of `weight_tensor`."""
        transposed = self.weight is not self.node.inputs[1] or self.node.attributes.get_int("transB", 0) != 0
        return 0 if transposed or traversal.is_op(self.node, "Conv") else 1

    @property
    def kernel_axis(self) -> int:
        """The output channel axis of the weight that the int8 operator consumes."""
        return self.stored_axis if self.is_static and not traversal.is_op(self.node, "MatMul") else 1

    @property
    def channel_axis(self) -> int:
        """The channel axis of `input_value`."""
        return -1 if traversal.is_op(self.node, "MatMul") else 1

    @property
    def group_count(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.canonical_shape[1] == 1 and self.group_count == self.canonical_shape[0] > 1

    @property
    def canonical_shape(self) -> tuple[int, int, int]:
        """The weight's shape as (output channels, input channels per group, kernel taps)."""
        sizes = self.weight_tensor.shape.numpy()
        return sizes[self.stored_axis], sizes[1 - self.stored_axis], math.prod(sizes[2:])

    @property
    def channel_count(self) -> int:
        return self.canonical_shape[1] * self.group_count

    def iter_weight_blocks(self) -> Iterator[tuple[slice, Array, Array]]:
        """Yield blocks of output channels: their slice, their weights, and the input channel of each weight."""
        output_count, input_count, tap_count = self.canonical_shape
        array = np.moveaxis(self.weight_tensor.numpy(), self.stored_axis, 0).reshape(self.canonical_shape)
        step = max(4 * lazy_tensors.BLOCK_ELEMENTS // (input_count * tap_count), 1)
        for start in range(0, output_count, step):
            rows = slice(start, min(start + step, output_count))
            indices = np.arange(output_count)[rows] if self.group_count > 1 else np.zeros(1, int)
            groups = indices // (output_count // self.group_count)
            yield rows, array[rows], (groups[:, None] * input_count + np.arange(input_count))[:, :, None]

    def to_operator_layout(self, array: Array, axis: int) -> Array:
        """Convert `array` from `canonical_shape` to the operator's layout, with output channels on `axis`."""
        shape = *self.canonical_shape[:2], *self.weight_tensor.shape.numpy()[2:]
        return np.ascontiguousarray(np.moveaxis(array.reshape(shape), 0, axis))


def find_quantizable_layers(
    model: ir.Model,
    static_types: Collection[str],
    excluded_nodes: Mapping[ir.Node, AnySkipReason],
    scheme: QuantizationScheme,
) -> tuple[list[QuantizableLayer], dict[ir.Node, AnySkipReason]]:
    """Return the layers in graph order, and the skip reason of every other compute-bound node."""
    nodes, reasons = [], {}
    for node in traversal.iter_nodes(model.graph):
        if get_known_op_type(node) not in COMPUTE_BOUND_OPS:
            continue
        reason = excluded_nodes.get(node) or _find_skip_reason(node, node.op_type in static_types, model.graph, scheme)
        if reason:
            reasons[node] = reason
        else:
            nodes.append(node)
    shared = {weight for weight in set(map(_get_untransposed_weight, nodes)) if len(list_weight_uses(weight)) > 1}
    layers = [
        QuantizableLayer(node, node.op_type in static_types, _get_untransposed_weight(node) in shared) for node in nodes
    ]
    return layers, reasons


def list_weight_uses(weight: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the consumers of `weight` with their input indices. A Transpose is replaced by its own consumers."""
    uses: list[tuple[ir.Node, int]] = []
    for node, index in weight.uses():
        is_internal_transpose = traversal.is_op(node, "Transpose") and not node.outputs[0].is_graph_output()
        uses += node.outputs[0].uses() if is_internal_transpose else [(node, index)]
    return uses


def _find_skip_reason(
    node: ir.Node, is_static: bool, main_graph: ir.Graph, scheme: QuantizationScheme
) -> Int8SkipReason | None:
    if traversal.is_op(node, "LSTM") and scheme.has_lstm_kernel and scheme.supports_dynamic:
        return Int8SkipReason.UNSUPPORTED_FORM  # `quantize_lstm_nodes` takes those that have a supported form.
    if not traversal.is_op(node, "Conv", *MATMUL_OPS, *(CONVOLUTION_OPS if scheme.supports_conv_transpose else ())):
        return Int8SkipReason.NO_KERNEL
    tensor = traversal.get_constant(_get_untransposed_weight(node))
    if tensor is None:
        return Int8SkipReason.NO_WEIGHT
    if tensor.dtype != ir.DataType.FLOAT:
        return Int8SkipReason.NOT_FP32
    if not _has_supported_form(QuantizableLayer(node, is_static)):
        return Int8SkipReason.UNSUPPORTED_FORM
    if is_static and node.graph is not main_graph:
        return Int8SkipReason.SUBGRAPH
    if not is_static and traversal.is_op(node, *CONVOLUTION_OPS):
        return Int8SkipReason.NEEDS_RANGES
    is_finite = all(np.isfinite(block).all() for block in lazy_tensors.iter_blocks(tensor))
    return None if is_finite else Int8SkipReason.NOT_FINITE


def _has_supported_form(layer: QuantizableLayer) -> bool:
    node, tensor = layer.node, layer.weight_tensor
    if tensor.size == 0 or traversal.get_constant(layer.input_value) is not None:
        return False
    if not layer.is_convolution and len(tensor.shape) != 2:
        return False
    if traversal.is_op(node, "ConvTranspose") and layer.group_count > 1:
        return False
    if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return False
    if layer.is_static and layer.bias is not None:
        bias, count = traversal.get_constant_array(layer.bias), layer.canonical_shape[0]
        if bias is None or bias.shape not in ((count,), (1, count)) or not np.isfinite(bias).all():
            return False
    return not node.attributes.get_int("transA", 0)


def _get_untransposed_weight(node: ir.Node) -> ir.Value:
    value = get_required_input(node, 1)
    producer = value.producer()
    if producer is None or not traversal.is_op(node, "MatMul") or not traversal.is_op(producer, "Transpose"):
        return value
    return get_required_input(producer, 0) if tuple(producer.attributes.get_ints("perm", (1, 0))) == (1, 0) else value

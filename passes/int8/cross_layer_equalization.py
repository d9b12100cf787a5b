"""Cross-layer equalization: fold a scale for each channel into the static layers that produce and consume it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..graph.operators import GLOBAL_POOL_OPS
from .gates import get_gated_value, is_self_gate
from .layers import QuantizableLayer
from .rewriter import Int8Rewriter

_SCALE_EQUIVARIANT_OPS = ("AveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu", *GLOBAL_POOL_OPS)
"""f(x / s) = f(x) / s, for a positive s that may differ from channel to channel."""


@dataclass(frozen=True)
class EqualizationGroup:
    """Values with the same channels, such as the sums of a residual stage, with the layers at their boundary."""

    values: Sequence[ir.Value]
    producers: Sequence[QuantizableLayer]
    consumers: Sequence[QuantizableLayer]
    gates: Sequence[ir.Node]
    """The self-gates among the consumers of `values`, which must read the unscaled channels."""

    @property
    def channel_count(self) -> int:
        return self.producers[0].canonical_shape[0]


def find_equalization_groups(
    layers: Sequence[QuantizableLayer], excluded_nodes: Collection[ir.Node]
) -> list[EqualizationGroup]:
    """Return the groups whose values only `layers` and scale-equivariant operators produce and consume."""
    boundary_layers = {layer.node: layer for layer in layers if layer.channel_axis == 1 and not layer.has_shared_weight}
    equalization_groups = []
    seen: set[ir.Value] = set()
    for start in (node.outputs[0] for node in boundary_layers):
        if start not in seen:
            group, is_closed = _trace_group(start, boundary_layers, excluded_nodes)
            seen.update(group.values)
            counts = {layer.canonical_shape[0] for layer in group.producers}
            counts |= {layer.channel_count for layer in group.consumers}
            # A sum of values of two ranks would broadcast the channels of one along another axis.
            ranks = {len(layer.weight_tensor.shape) for layer in group.producers}
            if is_closed and group.consumers and len(counts) == len(ranks) == 1:
                equalization_groups.append(group)
    return equalization_groups


def _trace_group(
    start: ir.Value, boundary_layers: Mapping[ir.Node, QuantizableLayer], excluded_nodes: Collection[ir.Node]
) -> tuple[EqualizationGroup, bool]:
    values, visited, is_closed = [start], {start}, True
    producers: list[QuantizableLayer] = []
    consumers: list[QuantizableLayer] = []
    gates: dict[ir.Node, None] = {}
    for value in values:
        is_closed = is_closed and not value.is_graph_output()
        for node, index in ((value.producer(), None), *value.uses()):
            if node is not None and node in boundary_layers and index in (None, 0):
                (producers if index is None else consumers).append(boundary_layers[node])
            elif (
                node
                and node not in excluded_nodes
                and node.graph is start.graph
                and value in (connected := _list_scaled_values(node))
            ):
                gates |= {node: None} if is_self_gate(node) else {}
                new_values = [each for each in dict.fromkeys(connected) if each and each not in visited]
                visited.update(new_values)
                values.extend(new_values)
            else:
                is_closed = False
    return EqualizationGroup(values, producers, consumers, list(gates)), is_closed


def _list_scaled_values(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs and the output of `node` that can be divided by the same channel scales."""
    if traversal.is_op(node, "HardSwish") or _is_scale_equivariant(node):
        return (*node.inputs, node.outputs[0])
    if is_self_gate(node):
        return node.inputs
    return (gated, node.outputs[0]) if (gated := get_gated_value(node)) else ()


def _is_scale_equivariant(node: ir.Node) -> bool:
    if traversal.is_op(node, "Flatten"):
        follows_global_pool = all(traversal.is_op(predecessor, *GLOBAL_POOL_OPS) for predecessor in node.predecessors())
        feeds_only_gemm = all(traversal.is_op(successor, "Gemm") for successor in node.successors())
        return follows_global_pool and feeds_only_gemm and node.attributes.get_int("axis", 1) == 1
    return traversal.is_op(node, "Add", *_SCALE_EQUIVARIANT_OPS)


def equalize_channels(rewriter: Int8Rewriter, scaled_groups: Sequence[tuple[EqualizationGroup, Array]]) -> None:
    """Divide the channels of each group by its scales, and rename its values, whose contents change."""
    outputs = {layer: scales for group, scales in scaled_groups for layer in group.producers}
    inputs = {layer: scales for group, scales in scaled_groups for layer in group.consumers}
    for layer in dict.fromkeys((*outputs, *inputs)):
        output_scales = outputs.get(layer, np.ones(layer.canonical_shape[0], np.float32))
        input_scales = inputs.get(layer, np.ones(layer.channel_count, np.float32))
        if layer in outputs and (bias := traversal.get_constant_array(layer.bias)) is not None:
            scaled_bias = rewriter.add_constant(f"{layer.name}/equalized_bias", ir.Tensor(bias / output_scales))
            rewriter.set_input(layer.node, 2, scaled_bias)
        tensor = _rescale_weight(layer, input_scales, output_scales)
        rewriter.set_input(layer.node, 1, rewriter.add_constant(f"{layer.name}/equalized_weight", tensor))
    rewriter.remove_unused_initializers()
    for group, _ in scaled_groups:
        for value in group.values:
            value.name = rewriter.names.create_unique_name(f"{value.name}{traversal.RESCALED_SUFFIX}")


def _rescale_weight(layer: QuantizableLayer, input_scales: Array, output_scales: Array) -> ir.TensorProtocol:
    tensor, axis, groups = layer.weight_tensor, layer.stored_axis, layer.group_count

    def compute_weight() -> Array:
        factors = np.repeat(input_scales.reshape(groups, -1), len(output_scales) // groups, 0) / output_scales[:, None]
        array = tensor.numpy()
        rescaled: Array = array * np.moveaxis(factors, 0, axis).reshape(array.shape[:2] + (1,) * (array.ndim - 2))
        return rescaled

    return lazy_tensors.create_lazy_tensor(compute_weight, tensor.dtype, tensor.shape.numpy())

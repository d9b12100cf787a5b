"""Select the memory-bound nodes between static layers that stay in int8, which avoids requantization."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ..graph import traversal
from ..graph.operators import RESHAPE_OPS
from ..graph.traversal import get_required_input
from .gates import get_gate_cutoffs, is_gate_scaling
from .layers import QuantizableLayer
from .schemes import QuantizationScheme

_SCALE_PRESERVING_OPS = RESHAPE_OPS | {"DepthToSpace", "MaxPool", "Resize", "Slice", "Transpose"}
_UNARY_OPS = ("AveragePool", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid")
"""ONNX Runtime computes HardSigmoid and HardSwish in fp32, but their quantized results keep the next nodes in int8."""
_MULTI_INPUT_OPS = ("Add", "Concat", "Mul")


@dataclass(frozen=True)
class StaticRegion:
    """The statically quantized part of a model."""

    operands: Mapping[ir.Node, Sequence[int]]
    """The int8 activation input indices of each int8 node, in graph order."""
    results: Mapping[ir.Value, ir.Node]
    """The values that exist only in int8, with the node that computes each."""
    wide_nodes: Collection[ir.Node] = field(default_factory=frozenset)
    """The nodes whose operands and results have the scheme's `wide_dtype`."""

    def get_operand_values(self, node: ir.Node) -> list[ir.Value]:
        return [get_required_input(node, index) for index in self.operands[node]]

    @property
    def quantized_values(self) -> list[ir.Value]:
        """Every activation that gets a QDQ pair, and every constant operand that is stored quantized."""
        operands = (value for node in self.operands for value in self.get_operand_values(node))
        return list(dict.fromkeys((*operands, *self.results)))


def find_static_region(
    graph: ir.Graph, layers: Sequence[QuantizableLayer], excluded_nodes: Collection[ir.Node], scheme: QuantizationScheme
) -> StaticRegion:
    """Extend `layers` by the nodes whose inputs are all int8 and whose result reaches an int8 layer."""
    layers_by_node = {layer.node: layer for layer in layers}
    required_values = {layer.input_value for layer in layers}
    if not scheme.quantizes_outputs:
        return StaticRegion(dict.fromkeys(layers_by_node, (0,)), {})
    candidates: dict[ir.Node, Sequence[int]] = {}
    produced_values: set[ir.Value] = set()
    for node in graph:
        indices = (0,) if node in layers_by_node else () if node in excluded_nodes else _get_activation_indices(node)
        values = [get_required_input(node, index) for index in indices]
        activations = values[:1] if is_gate_scaling(node) else values
        has_int8_inputs = all(value in produced_values or value in required_values for value in activations)
        if node in layers_by_node or (has_int8_inputs and not produced_values.isdisjoint(values)):
            candidates[node] = indices
            produced_values.add(get_fused_output(node, excluded_nodes))
    members, results = set(layers_by_node), {}
    for node in reversed(candidates):
        result, layer = get_fused_output(node, excluded_nodes), layers_by_node.get(node)
        if result in required_values or (layer and (layer.is_convolution or not scheme.allows_float_matmul_output)):
            members.add(node)
            results[result] = node
            required_values.update(get_required_input(node, index) for index in candidates[node])
    return StaticRegion({node: indices for node, indices in candidates.items() if node in members}, results)


def is_foldable_gate(node: ir.Node, region: StaticRegion) -> bool:
    """Return whether `node` is a HardSigmoid whose input and result in `region` have parameters of their own."""
    if not traversal.is_op(node, "HardSigmoid") or node.outputs[0] not in region.results:
        return False
    value = get_required_input(node, 0)
    producer = value.producer()
    if producer is None or region.results.get(value) is not producer:
        return False
    has_own_range = not is_data_movement(producer) and not traversal.is_op(producer, "HardSigmoid")
    return has_own_range and len(value.uses()) == 1 and not value.is_graph_output() and get_gate_cutoffs(node)[0] > 0


def get_fused_output(node: ir.Node, excluded_nodes: Collection[ir.Node | None] = ()) -> ir.Value:
    """Return the output of `node`, or that of a following Relu, which quantization with a minimum of 0 implements."""
    output = node.outputs[0]
    consumers = output.consumers()
    if len(consumers) != 1 or output.is_graph_output() or is_data_movement(node):
        return output
    (consumer,) = consumers
    is_fusable = consumer.graph is node.graph and consumer not in excluded_nodes
    return consumer.outputs[0] if is_fusable and get_relu_upper_bound(consumer) is not None else output


def get_relu_upper_bound(node: ir.Node | None) -> float | None:
    """Return the upper bound of a Relu, or of a Clip with a minimum of 0, and None for any other node."""
    if traversal.is_op(node, "Relu"):
        return float("inf")
    if node is None or not traversal.is_op(node, "Clip"):
        return None
    low, high = (traversal.get_constant_array(traversal.get_optional_input(node, index)) for index in (1, 2))
    return high.item() if low is not None and high is not None and low.item() == 0 < high.item() else None


def is_data_movement(node: ir.Node) -> bool:
    """Return whether `node` only selects or rearranges elements, so that its output keeps the input's scale."""
    if not traversal.is_op(node, *_SCALE_PRESERVING_OPS) or any(value.name for value in node.outputs[1:]):
        return False
    is_crop = node.attributes.get_string("coordinate_transformation_mode", "") == "tf_crop_and_resize"
    return node.op_type != "Resize" or (node.attributes.get_string("mode", "nearest") == "nearest" and not is_crop)


def is_unsupported_pool(node: ir.Node) -> bool:
    """ONNX Runtime's int8 AveragePool has no dilations, and miscounts windows that extend past the padding."""
    exceeds_padding = all(node.attributes.get_int(name, 0) for name in ("ceil_mode", "count_include_pad"))
    return traversal.is_op(node, "AveragePool") and (exceeds_padding or "dilations" in node.attributes)


def _get_activation_indices(node: ir.Node) -> Sequence[int]:
    if traversal.is_op(node, *_MULTI_INPUT_OPS):
        return range(len(node.inputs))
    is_supported_unary = traversal.is_op(node, *_UNARY_OPS) and not is_unsupported_pool(node)
    return (0,) if is_supported_unary or is_data_movement(node) else ()

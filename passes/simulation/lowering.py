"""Simulate a provider that computes fp32 nodes in a narrower format: TF32 on NVIDIA GPUs, or fp16 on NPUs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import inference, lazy_tensors, traversal
from ..graph.inlining import create_inlined_copy
from ..graph.probe_builder import ProbeBuilder, record_result_names
from .approximate_kernels import add_kernel_error, find_kernel_calls
from .float_format import FP16

_FLOAT = ir.DataType.FLOAT
_PRECISION_BITS = {"tf32": 11, "bf16": 8}
"""The formats with the range of fp32, which apply only to the operands of products."""
_PRODUCT_OPS = frozenset(
    ("Attention", "Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedMatMul", "Gemm", "MatMul", "MultiHeadAttention")
)
_UNROUNDED_OPS = ("Constant", "DequantizeLinear", "QuantizeLinear", "Shape", "Size")
_HOST_INPUTS = {"Resize": slice(1, None), "Upsample": slice(1, None)}
"""A provider reads these float inputs when it builds the graph."""


def lower_fp32_nodes(model: ir.Model, target: TargetCapabilities, fp32_format: str) -> ir.Model:
    """Return a copy of `model` whose fp32 nodes round to `fp32_format`, or `model` itself if none does.

    Nodes that fall back to the CPU, and nodes that `target` runs as integer kernels, are not rounded.
    """
    if fp32_format == "fp32":
        return model
    lowered = create_inlined_copy(model)
    inference.annotate_model(lowered)
    nodes = [node for node in traversal.iter_nodes(lowered.graph) if is_lowered(node, target, fp32_format)]
    inserter = _Fp32NodeRounder(lowered, nodes, target, fp32_format)
    for node in nodes:
        inserter.round_node(node)
    return lowered if nodes else model


def describe_lowering(fp32_format: str) -> str:
    """One sentence for the report."""
    if fp32_format in _PRECISION_BITS:
        return f"The operands of fp32 MatMul and Conv nodes are rounded to {fp32_format}."
    return f"The inputs and results of fp32 nodes are rounded to {fp32_format}."


def is_lowered(node: ir.Node, target: TargetCapabilities, fp32_format: str) -> bool:
    """Whether `target` computes the annotated `node` in `fp32_format`."""
    if fp32_format in _PRECISION_BITS and node.op_type not in _PRODUCT_OPS:
        return False
    if traversal.is_op(node, *_UNROUNDED_OPS) or traversal.get_subgraphs(node):
        return False
    if not any(map(_is_fp32_tensor, (*node.inputs, *node.outputs))) or _is_integer_kernel(node, target):
        return False
    return all(reason.fatal for reason in target.find_unsupported_reasons(node))


def _is_fp32_tensor(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and isinstance(value.type, ir.TensorType) and value.dtype == _FLOAT


def _is_integer_kernel(node: ir.Node, target: TargetCapabilities) -> bool:
    if _is_folded_activation(node):
        producer = traversal.get_required_input(node, 0).producer()
        if producer is not None and any(map(traversal.is_dequantized, producer.inputs)):
            return True
    operands = [node.inputs[index] for index in _list_rounded_inputs(node)]
    if not operands or not all(map(traversal.is_dequantized, operands[:2])):
        return False
    return not target.quantization.quantizes_outputs or all(
        traversal.is_op(consumer, "QuantizeLinear") or _is_folded_activation(consumer) for consumer in node.successors()
    )


def _is_folded_activation(node: ir.Node) -> bool:
    consumers = node.successors()
    return traversal.is_op(node, "Clip", "Relu") and len(consumers) == 1 and consumers[0].op_type == "QuantizeLinear"


def _list_rounded_inputs(node: ir.Node) -> list[int]:
    host_indices = range(len(node.inputs))[_HOST_INPUTS.get(node.op_type, slice(0))]
    return [index for index, value in enumerate(node.inputs) if _is_fp32_tensor(value) and index not in host_indices]


class _Fp32NodeRounder:
    def __init__(self, model: ir.Model, nodes: list[ir.Node], target: TargetCapabilities, fp32_format: str) -> None:
        self._target = target
        self._kernel_calls = find_kernel_calls(model, nodes, target) if fp32_format == "fp16" else {}
        self._format, self._precision_bits = fp32_format, _PRECISION_BITS.get(fp32_format)
        self._names, self._opset = traversal.NameGenerator(model), model.opset_imports.setdefault("", 17)
        self._rounded: dict[ir.Value, ir.Value] = {}

    def round_node(self, node: ir.Node) -> None:
        for index in _list_rounded_inputs(node):
            if self._precision_bits is None or index < 2:
                value = traversal.get_required_input(node, index)
                node.replace_input_with(index, self._get_rounded_value(value))
                if value.is_initializer():
                    traversal.remove_if_unused(value)
        if self._precision_bits is None:
            record_result_names(node)
            for output in filter(_is_fp32_tensor, node.outputs):
                self._round_output(node, output)

    def _round_output(self, node: ir.Node, output: ir.Value) -> None:
        """Move the consumers and the name of `output` to its rounded form."""
        uses = list(output.uses())
        builder = ProbeBuilder(self._names, self._opset, output.name)
        call = self._kernel_calls.get(node) if output is node.outputs[0] else None
        rounded = builder.add_fp16_rounding(add_kernel_error(builder, node, output, call, self._target))
        rounded.shape, self._rounded[rounded] = output.shape, rounded
        node.append(builder.nodes)
        for consumer, index in uses:
            consumer.replace_input_with(index, rounded)
        rounded.name, output.name = output.name, rounded.name
        if output.graph is not None and output.is_graph_output():
            output.graph.outputs[:] = [rounded if value is output else value for value in output.graph.outputs]

    def _get_rounded_value(self, value: ir.Value) -> ir.Value:
        if value not in self._rounded:
            rounded = self._rounded[value] = self._create_rounded_value(value)
            self._rounded[rounded] = rounded
        return self._rounded[value]

    def _create_rounded_value(self, value: ir.Value) -> ir.Value:
        graph, producer = value.graph, value.producer()
        assert graph is not None
        if (tensor := traversal.get_constant(value)) is not None:
            key = f"burnish.as_{self._format}"  # Cached, so that candidate models share one stored copy.
            if key not in tensor.meta:
                tensor.meta[key] = lazy_tensors.map_elements(tensor, _ROUNDING_FUNCTIONS[self._format], _FLOAT)
            name = self._names.create_unique_name(f"{value.name}/burnish/{self._format}")
            return traversal.add_initializer(graph, name, tensor.meta[key])
        builder = ProbeBuilder(self._names, self._opset, value.name)
        if self._precision_bits is None:
            rounded = builder.add_fp16_rounding(value)
        else:  # Veltkamp's splitting keeps the leading bits.
            scaled = builder.add_op("Mul", value, 2.0 ** (24 - self._precision_bits) + 1)
            rounded = builder.add_op("Sub", scaled, builder.add_op("Sub", scaled, value))
        rounded.dtype, rounded.shape = _FLOAT, value.shape
        if producer is None:
            graph.insert_before(graph[0], builder.nodes)
        else:
            producer.append(builder.nodes)
        return rounded


def _round_significand(block: lazy_tensors.Array, precision_bits: int) -> lazy_tensors.Array:
    significand, exponent = np.frexp(block)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.round(significand * 2**precision_bits), exponent - precision_bits), np.float32)


def _round_to_fp16(block: lazy_tensors.Array) -> lazy_tensors.Array:
    """Providers saturate finite constants, such as that of an attention mask."""
    saturated = np.where(np.isfinite(block), np.clip(block, -FP16.largest, FP16.largest), block)
    return saturated.astype(np.float16).astype(np.float32)


_ROUNDING_FUNCTIONS: dict[str, Callable[[lazy_tensors.Array], lazy_tensors.Array]] = {
    "fp16": _round_to_fp16,
    **{name: partial(_round_significand, precision_bits=bits) for name, bits in _PRECISION_BITS.items()},
}

"""Simulate fp16 and bf16 on the CPU provider, which computes most fp16 operators in fp32 and has few bf16 kernels.

Each 16-bit node becomes an fp32 node followed by Casts to its format and back. Graph inputs and outputs, sequences
and subgraph boundaries keep their types.
"""

from collections.abc import Collection

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import decompositions, inference, lazy_tensors, operators, traversal
from ..graph.inlining import create_inlined_copy, get_caller_name
from ..graph.probe_builder import ProbeBuilder, record_result_names
from .approximate_kernels import add_kernel_error, find_kernel_calls
from .float_format import BF16, FP16
from .format_detection import TYPE_ATTRIBUTES, find_float_formats, has_16_bit_floats
from .fused import simulate_kernel

_FLOAT = ir.DataType.FLOAT
_CPU = TargetCapabilities()

_NATIVE_FP16_OPS = ("BitCast", "Cast", "CastLike", "Constant", "ConstantOfShape")
"""The CPU provider runs these on real fp16 tensors."""

_EXACT_OPS = (
    *operators.DATA_MOVEMENT_OPS,
    *("Abs", "Ceil", "Clip", "EyeLike", "Floor", "GlobalMaxPool", "Max", "MaxPool", "MaxUnpool", "Min", "Neg"),
    *("OneHot", "ReduceMax", "ReduceMin", "Relu", "Round", "Sign", "ThresholdedRelu", "TopK", "Unique"),
)
"""Their outputs are representable in any format that represents their inputs."""


def describe_assumptions(target: TargetCapabilities, model: ir.Model | None = None) -> str:
    """Return one sentence for the report, on the formats of `model`."""
    float_formats = find_float_formats(model) if model else [FP16]
    name = " or ".join(float_format.name for float_format in float_formats)
    sums = "sums inside a node are kept in fp32"
    if target.accumulates_fp16 and FP16 in float_formats:
        sums = "accumulators are fp16 where WebGPU's kernels keep them in fp16, by a statistical model"
    return f"Each {name} node's result is rounded to {name}, no nodes are fused, and {sums}."


def simulate_rounding(
    model: ir.Model,
    target: TargetCapabilities,
    node_names: Collection[str] | None = None,
) -> ir.Model:
    """Return a copy of `model`, with the same interface and names, whose fp16 and bf16 nodes round on the CPU.

    `node_names` restricts this to the nodes that fell back from a device to the CPU, which accumulates in fp32.
    """
    model = create_inlined_copy(model)
    inference.annotate_model(model)
    names = set(node_names or ())
    for float_format in find_float_formats(model):
        nodes = _find_upcast_nodes(model, float_format.dtype)
        if node_names is not None:
            nodes = [node for node in nodes if node.name in names or get_caller_name(node) in names]
        accumulates = target.accumulates_fp16 and float_format.is_accumulator_type and node_names is None
        device = target if float_format is FP16 and node_names is None else _CPU
        _RoundingInserter(model, nodes, float_format.dtype, device, accumulates=accumulates).insert_rounding()
    return model


def create_cpu_model(model: ir.Model) -> ir.Model:
    """Return `model`, or a copy that the CPU provider can load.

    In the copy, fused nodes without a CPU kernel are decomposed, and bf16 nodes compute in fp32 as fp16 nodes do.
    """
    if has_16_bit_floats(model, BF16):
        model = create_inlined_copy(model)
        inference.annotate_model(model)
        _RoundingInserter(model, _find_upcast_nodes(model, BF16.dtype), BF16.dtype, rounds=False).insert_rounding()
    return decompositions.create_cpu_model(model)


def _find_upcast_nodes(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    return [node for node in traversal.iter_nodes(model.graph) if _needs_upcast(node, dtype)]


def _needs_upcast(node: ir.Node, dtype: ir.DataType) -> bool:
    fp16_values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.dtype == dtype]
    if not fp16_values or traversal.is_op(node, *_NATIVE_FP16_OPS) or traversal.get_subgraphs(node):
        return False
    # Rows of an embedding table are upcast after the Gather, which spares a copy of the table.
    if traversal.is_op(node, "Gather") and fp16_values[0].is_initializer():
        return False
    return all(isinstance(value.type, ir.TensorType) for value in fp16_values)


def is_exact_in_fp16(node: ir.Node) -> bool:
    """Whether the outputs of `node` are fp16 numbers whenever its inputs are."""
    if traversal.is_op(node, "Resize", "Upsample"):
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if traversal.is_op(node, "ScatterElements", "ScatterND"):
        return node.attributes.get_string("reduction", "none") in ("none", "max", "min")
    # Old opsets give the bounds of Clip and the fill value of Pad as fp32 attributes.
    has_float_attribute = any(attribute.type == ir.AttributeType.FLOAT for attribute in node.attributes.values())
    return traversal.is_op(node, *_EXACT_OPS) and not has_float_attribute


class _RoundingInserter:
    """Turns `nodes`, which are in graph order, into fp32 nodes whose outputs are rounded to `dtype`.

    Without `rounds`, an output is rounded only for the consumers that are not among `nodes`.
    """

    def __init__(
        self,
        model: ir.Model,
        nodes: list[ir.Node],
        dtype: ir.DataType,
        target: TargetCapabilities = _CPU,
        *,
        accumulates: bool = False,
        rounds: bool = True,
    ) -> None:
        self._dtype, self._accumulates, self._rounds = dtype, accumulates, rounds
        self._names = traversal.NameGenerator(model)
        self._opset = model.opset_imports[""]
        self._nodes = dict.fromkeys(nodes)
        self._target, self._kernel_calls = target, find_kernel_calls(model, nodes, target)
        self._fp32_values: dict[ir.Value, ir.Value] = {}
        """The upcast of each fp16 value."""

    def insert_rounding(self) -> None:
        for node in self._nodes:
            for index, value in enumerate(node.inputs):
                if value is not None and value.dtype == self._dtype:
                    node.replace_input_with(index, self._get_fp32_value(value))
            for name in TYPE_ATTRIBUTES:
                if name in node.attributes and node.attributes[name].value == self._dtype:
                    node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))
            self._round_outputs(node)
        for value in self._fp32_values:
            if value.is_initializer():
                traversal.remove_if_unused(value)

    def _get_fp32_value(self, value: ir.Value) -> ir.Value:
        if value not in self._fp32_values:
            graph, producer = value.graph, value.producer()
            assert graph is not None
            if producer is None and value.const_value is not None and not value.is_graph_input():
                name = self._names.create_unique_name(f"{value.name}/burnish/fp32")
                tensor = lazy_tensors.cast_tensor(value.const_value, _FLOAT)
                self._fp32_values[value] = traversal.add_initializer(graph, name, tensor)
            else:
                builder = ProbeBuilder(self._names, self._opset, value.name)
                self._fp32_values[value] = builder.add_cast(value, _FLOAT)
                self._fp32_values[value].shape = value.shape
                if producer is None:
                    graph.insert_before(graph[0], builder.nodes)
                else:
                    producer.append(builder.nodes)
        return self._fp32_values[value]

    def _round_outputs(self, node: ir.Node) -> None:
        record_result_names(node)
        builder = ProbeBuilder(self._names, self._opset, node.name)
        for output in node.outputs:
            if output.name and output.dtype == self._dtype:
                self._round_output(node, output, builder)
        node.append(builder.nodes)

    def _round_output(self, node: ir.Node, output: ir.Value, builder: ProbeBuilder) -> None:
        """Move the consumers and the name of `output` to its rounded value: fp32 for simulated consumers, else fp16."""
        uses, exact = list(output.uses()), not self._rounds or is_exact_in_fp16(node)
        stays_fp16 = output.is_graph_output() or any(use.node not in self._nodes for use in uses)
        output.type = ir.TensorType(_FLOAT)
        is_result = self._rounds and output is node.outputs[0]
        unrounded = simulate_kernel(node, builder, self._dtype, accumulates=self._accumulates) if is_result else output
        if is_result:
            unrounded = add_kernel_error(builder, node, unrounded, self._kernel_calls.get(node), self._target)
        fp16_value = builder.add_cast(unrounded, self._dtype) if stays_fp16 or not exact else output
        needs_fp32 = not stays_fp16 or any(use.node in self._nodes for use in uses)
        fp32_value = builder.add_cast(fp16_value, _FLOAT) if needs_fp32 and not exact else output
        for use in uses:
            use.node.replace_input_with(use.idx, fp32_value if use.node in self._nodes else fp16_value)
        named = fp16_value if stays_fp16 else fp32_value
        fp16_value.shape = fp32_value.shape = output.shape
        named.name, output.name = output.name, named.name
        if output.graph is not None and output.is_graph_output():
            for index, value in enumerate(output.graph.outputs):
                if value is output:
                    output.graph.outputs[index] = fp16_value

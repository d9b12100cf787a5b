"""Instrumentation nodes, which exist only while a model is evaluated and are never written to the output model."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import onnx_ir as ir

from . import traversal
from .builder import NodeBuilder
from .builder import Operand as Operand

_HELPER_KEY = "burnish.helper"
_RESULT_NAMES_KEY = "burnish.results"


def is_helper_node(node: ir.Node) -> bool:
    """Return whether a `ProbeBuilder` created `node`."""
    return _HELPER_KEY in node.meta


def get_result_names(node: ir.Node) -> tuple[str, ...]:
    """Return the original output names of `node`, which simulation moves to the rounded values."""
    names: tuple[str, ...] = node.meta.get(_RESULT_NAMES_KEY) or tuple(value.name or "" for value in node.outputs)
    return names


def record_result_names(node: ir.Node) -> None:
    """Store the output names of `node` for `get_result_names`. Call it before they are moved."""
    node.meta[_RESULT_NAMES_KEY] = get_result_names(node)


class ProbeBuilder(NodeBuilder):
    """Builds instrumentation nodes for the caller to insert. Its constants are Constant nodes in `nodes`."""

    def __init__(self, names: traversal.NameGenerator, opset: int, owner_name: str | None) -> None:
        super().__init__(names, opset, f"{owner_name}/burnish")
        self.owner_name = owner_name

    def create_subgraph_builder(self) -> ProbeBuilder:
        return ProbeBuilder(self.names, self.opset, self.owner_name)

    @override
    def add_node(self, op_type: str, *operands: Operand | None, **arguments: Any) -> ir.Node:
        node = super().add_node(op_type, *operands, **arguments)
        node.meta[_HELPER_KEY] = True
        return node

    @override
    def create_constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        return self.add_op("Constant", value=ir.AttrTensor("value", tensor))

    def add_cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.add_op("Cast", value, to=int(dtype))
        result.dtype = dtype
        return result

    def add_fp16_rounding(self, value: ir.Value) -> ir.Value:
        """Round `value` to fp16 and back. ONNX Runtime removes only the casts that it inserted itself."""
        return self.add_cast(self.add_cast(value, ir.DataType.FLOAT16), ir.DataType.FLOAT)

    def add_rounding_error(self, value: ir.Value) -> ir.Value:
        """Return the fp16 rounding error of `value`, which is infinite on overflow."""
        return self.add_op("Sub", self.add_fp16_rounding(value), value)

    def add_clip(self, value: ir.Value, limit: float) -> ir.Value:
        """Clamp the fp32 `value` to [-`limit`, `limit`]."""
        if self.opset < 11:
            return self.add_op("Clip", value, min=-limit, max=limit)
        return self.add_op("Clip", value, -limit, limit)

    def add_axis_size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add_op("Gather", self.add_op("Shape", value), axis)

    def create_subgraph_input(self, dtype: ir.DataType, shape: Sequence[int] | None = None) -> ir.Value:
        name = self.names.create_unique_name(f"{self.owner_name}/burnish/input")
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape))

    def build_subgraph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        name = self.names.create_unique_name(f"{self.owner_name}/burnish/body")
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=name)

    def attach_as_probes(self, graph: ir.Graph) -> None:
        """Append `nodes` to `graph`, in an order that extends the lifetime of no activation.

        ONNX Runtime schedules depth-first from the last sink node. With the probe of the earliest value last, it runs
        each probe as soon as its input is computed, and then frees that input.
        """
        indices: dict[ir.Node | None, int] = {node: index for index, node in enumerate(graph)}
        for node in self.nodes:
            indices[node] = max((indices.get(value.producer(), -1) for value in node.inputs if value), default=-1)
        for node in reversed(self.nodes):  # The nodes of a probe of several values stay together, and in order.
            if indices[node] >= 0:
                indices[node] = max(indices.get(each, -1) for each in (node, *node.successors()))
        # Constants are shared between probes, so they stay in front.
        graph.extend(sorted(self.nodes, key=lambda node: (indices[node] >= 0, -indices[node])))

    def add_range(self, count: ir.Value) -> ir.Value:
        """Return the int64 range from 0 to the scalar `count`, exclusive."""
        if self.opset >= 11:
            return self.add_op("Range", 0, count, 1)
        body = self.create_subgraph_builder()
        iteration = body.create_subgraph_input(ir.DataType.INT64, [])
        # Before opset 11 a Loop has to carry a value, so it carries the condition a second time.
        condition, carried = (body.create_subgraph_input(ir.DataType.BOOL, []) for _ in range(2))
        results = [body.add_op("Identity", value) for value in (condition, carried, iteration)]
        graph, true = body.build_subgraph([iteration, condition, carried], results), np.array(True)
        loop = self.add_node("Loop", count, true, true, output_count=2, body=graph)
        return self.add_op("Reshape", loop.outputs[1], [-1])

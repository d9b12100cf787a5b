"""Construct nodes outside the graph, and then insert or discard them."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from . import lazy_tensors, traversal
from .operators import takes_list_inputs

type Operand = ir.Value | ir.TensorProtocol | lazy_tensors.Array | int | float | Sequence[int]
"""A node input. All but a value become constants: a Python float as float32, and Python integers as int64."""


class NodeBuilder:
    """Collects new nodes for `opset` in topological order, with unique names that start with `prefix`.

    A new node counts as a consumer of its inputs at once. As a context manager, the builder detaches the nodes that
    were not inserted, so that a declined rewrite leaves the graph unchanged.
    """

    def __init__(self, names: traversal.NameGenerator, opset: int, prefix: str | None) -> None:
        self.names, self.opset, self.prefix = names, opset, prefix
        self.nodes: list[ir.Node] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for node in self.nodes:
            traversal.set_inputs(node, ())

    def add_node(
        self,
        op_type: str,
        *operands: Operand | None,
        output_count: int = 1,
        domain: str = "",
        name: str | None = None,
        **attributes: Any,
    ) -> ir.Node:
        """Append a node. None is an omitted input. `name` is used verbatim, to inherit that of a replaced node."""
        inputs = [None if operand is None else self.to_value(operand) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = name or self.names.create_unique_name(f"{self.prefix}/{op_type}")
        output_names = [self.names.create_unique_name(f"{name}_output_{index}") for index in range(output_count)]
        outputs = [ir.Value(name=output_name) for output_name in output_names]
        converted = [_to_attribute(key, value) for key, value in attributes.items() if value is not None]
        node = ir.Node(domain, op_type, inputs, converted, outputs=outputs, name=name)
        self.nodes.append(node)
        return node

    def add_op(self, op_type: str, *operands: Operand | None, **attributes: Any) -> ir.Value:
        """Append a node as `add_node` does, and return its first output."""
        return self.add_node(op_type, *operands, **attributes).outputs[0]

    def add_list_op(self, op_type: str, data: Operand | None, **arguments: Any) -> ir.Value:
        """Append an operator whose lists are attributes in old opsets and inputs in new ones.

        Pass the lists by attribute name, in input order. Other `arguments` go to `add_node`.
        """
        keys = [key for key, argument in arguments.items() if isinstance(argument, list | tuple)]
        lists = [arguments.pop(key) for key in keys] if takes_list_inputs(op_type, self.opset) else []
        return self.add_op(op_type, data, *lists, **arguments)

    def add_split(self, data: ir.Value, sizes: list[int] | int, axis: int) -> list[ir.Value]:
        """Split `data` into parts of `sizes`, or into that many equal parts."""
        if isinstance(sizes, int):
            part_count = sizes if self.opset >= 18 else None
            self.add_op("Split", data, axis=axis, num_outputs=part_count, output_count=sizes)
        else:
            self.add_list_op("Split", data, split=sizes, axis=axis, output_count=len(sizes))
        return list(self.nodes[-1].outputs)

    def discard_unused_nodes(self, results: Collection[ir.Value | None], start: int = 0) -> None:
        """Detach and drop the nodes from the index `start` on that do not contribute to `results`."""
        for index in reversed(range(start, len(self.nodes))):
            if not any(value.uses() or value in results for value in self.nodes[index].outputs):
                traversal.set_inputs(self.nodes.pop(index), ())

    def to_value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, int | float | Sequence):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.create_constant(ir.Tensor(operand) if isinstance(operand, np.ndarray) else operand)

    def create_constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Return an unnamed constant. `insert_nodes` makes it an initializer when it inserts its first consumer."""
        return traversal.create_constant_value(tensor)

    def insert_nodes(self, anchor: ir.Node, *, before: bool = False) -> None:
        """Move the nodes and their constants into the graph of `anchor`, after it or `before` it."""
        for node in self.nodes:
            for value in node.inputs:
                if value is not None and value.name is None:
                    value.name = self.names.create_unique_name(f"{node.name}_constant")
                    get_graph(anchor).register_initializer(value)
        (anchor.prepend if before else anchor.append)(self.nodes)
        self.nodes = []


def _to_attribute(name: str, value: Any) -> ir.Attr:
    """Convert lists and graphs directly. onnx-ir would first test them against protocols, which is slow."""
    if isinstance(value, ir.Graph):
        return ir.AttrGraph(name, value)
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)


def get_graph(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph

"""The rewriter of int8 models, which stores each constant once for all its consumers."""

from collections.abc import Hashable
from typing import override

import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.rewriter import Rewriter


class Int8Rewriter(Rewriter):
    """`model` may be a clone of the calibrated model. `nodes` and `values` find the counterparts by name."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.nodes = {node.name: node for node in traversal.iter_nodes(model.graph)}
        self.values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._constants: dict[Hashable, ir.Value] = {}

    def add_constant(self, name: str, tensor: ir.TensorProtocol, key: Hashable = None) -> ir.Value:
        """Return the main-graph initializer for `key`, which defaults to the identity of `tensor`."""
        key = key or id(tensor)
        if key not in self._constants:
            name = self.names.create_unique_name(name)
            self._constants[key] = traversal.add_initializer(self.model.graph, name, tensor)
        return self._constants[key]

    @override
    def create_builder(self, node: ir.Node) -> NodeBuilder:
        return _SharedLiteralBuilder(self, node)

    def set_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        """Replace or append input `index` of `node`."""
        self.set_inputs(node, [*node.inputs[:index], value, *node.inputs[index + 1 :]])


class _SharedLiteralBuilder(NodeBuilder):
    def __init__(self, rewriter: Int8Rewriter, node: ir.Node) -> None:
        super().__init__(rewriter.names, rewriter.analysis.opset, node.name)
        self._rewriter = rewriter

    @override
    def create_constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        return self._rewriter.add_constant("int8/literal", tensor, (tensor.dtype, *tensor.shape, tensor.tobytes()))

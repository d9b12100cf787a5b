"""The builder of the nodes that replace one ConvTranspose."""

from collections.abc import Hashable, Sequence
from typing import Any, override

import numpy as np
import onnx
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder, Operand
from ..graph.failure import MatchFailure
from ..graph.onnx_inference import infer_output_types
from .geometry import ConvTransposeLayer

type WeightCache = dict[Hashable, ir.Value]
"""New weights by their derivation, so that nodes which shared a weight still do."""

_MIN_OPSETS = {"Reshape": 5, "Add": 7, "Div": 7, "Mul": 7}
"""The opsets from which these operators broadcast, or take a shape as an input."""
_SLICE_END = np.iinfo(np.int64).max


class ReplacementBuilder(NodeBuilder):
    """Annotates each new node by ONNX's inference, which gives the shapes that a provider will see."""

    def __init__(
        self, names: traversal.NameGenerator, opset: int, layer: ConvTransposeLayer, weight_cache: WeightCache
    ) -> None:
        super().__init__(names, opset, layer.node.name)
        self.dtype = layer.dtype
        self._layer, self._weight_cache = layer, weight_cache

    @override
    def add_node(self, op_type: str, *operands: Operand | None, **arguments: Any) -> ir.Node:
        if self.opset < _MIN_OPSETS.get(op_type, 1):
            raise MatchFailure(f"it would need {op_type} from opset {_MIN_OPSETS[op_type]}; run `opset` first")
        name = self._layer.node.name if op_type in ("Conv", "ConvTranspose") else None
        node = super().add_node(op_type, *operands, name=name, **arguments)
        node.version = self.opset
        for value, proto in infer_output_types(node, {"": self.opset}, self._get_type, _get_index_tensor).items():
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)
        return node

    def get_weight(self, key: Hashable, tensor: ir.TensorProtocol) -> ir.Value:
        """Return a constant for the lazy `tensor`, shared by all calls with the same `key` in one graph."""
        key = (id(self._layer.node.graph), key)
        if key not in self._weight_cache:
            self._weight_cache[key] = self.create_constant(tensor)
        return self._weight_cache[key]

    def add_reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.add_op("Reshape", value, shape)

    def append_zeros(self, value: ir.Value, counts: Sequence[int]) -> ir.Value:
        """Pad the end of each axis of `value` with its entry of `counts`."""
        return self.add_list_op("Pad", value, pads=[0] * len(counts) + list(counts)) if any(counts) else value

    def add_crop(self, value: ir.Value, margins: Sequence[tuple[int, int]]) -> ir.Value:
        """Remove `margins` elements from the start and the end of each spatial axis of `value`."""
        bounds = [(begin, -end or _SLICE_END, axis) for axis, (begin, end) in enumerate(margins, 2) if begin or end]
        if not bounds:
            return value
        starts, ends, axes = zip(*bounds, strict=True)
        return self.add_list_op("Slice", value, starts=starts, ends=ends, axes=axes)

    def _get_type(self, value: ir.Value) -> onnx.TypeProto:
        """The weight implies the element type of every input, and the rank of the data."""
        shape = traversal.get_static_sizes(value)
        if shape is None and value is self._layer.data:
            shape = self._layer.implied_input_shape
        return onnx.helper.make_tensor_type_proto(int(value.dtype or self.dtype), shape)


def _get_index_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    return traversal.get_constant(value) if value.dtype == ir.DataType.INT64 else None

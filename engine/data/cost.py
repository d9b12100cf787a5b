"""Estimate the memory cost of an inference from the input shapes, without running the model."""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from burnish.passes import serialization

MAX_ACTIVATION_BYTES = 2 << 30
"""Generated inputs that produce a larger tensor are refused."""
PREFERRED_ACTIVATION_BYTES = 256 << 20
"""Where Burnish chooses the size of an axis, it keeps every tensor of one sample below this."""

_MAX_PROPAGATED_LENGTH = 1 << 20
"""ONNX's data propagation allocates a protobuf message for each element of a 1-D tensor."""

InputShapes = Mapping[str, Sequence[int]]


def estimate_largest_activation(model: ir.Model, input_shapes: InputShapes) -> int | None:
    """Return the size in bytes of the largest input or input-dependent tensor, or None if no size can be inferred.

    This is a lower bound: tensors whose shape depends on the input values are not counted.
    """
    return ShapeInferenceProbe(model).estimate_largest_activation(input_shapes)


class ShapeInferenceProbe:
    """Runs ONNX shape inference on one model at different input shapes."""

    def __init__(self, model: ir.Model) -> None:
        self._proto = serialization.serialize_without_weights(model)
        _clear_inferred_shapes(self._proto.graph)

    def accepts_shapes(self, input_shapes: InputShapes) -> bool:
        """Whether strict shape inference finds no conflict."""
        return self._infer_shapes(input_shapes, strict=True, propagate=True) is not None

    def estimate_largest_activation(self, input_shapes: InputShapes) -> int | None:
        tensors: list[tuple[list[int], int]] = []
        for propagate in (False, True):
            if graph := self._infer_shapes(input_shapes, strict=False, propagate=propagate):
                tensors += _list_activations(graph, set(input_shapes))
            if any(len(shape) == 1 and shape[0] > _MAX_PROPAGATED_LENGTH for shape, _ in tensors):
                break
        return max((math.ceil(math.prod(shape) * bits / 8) for shape, bits in tensors), default=None)

    def _infer_shapes(self, input_shapes: InputShapes, *, strict: bool, propagate: bool) -> onnx.GraphProto | None:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        for value in proto.graph.input:
            if value.name in input_shapes and value.type.HasField("tensor_type"):
                element_type = value.type.tensor_type.elem_type
                sizes = [int(size) for size in input_shapes[value.name]]
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, sizes))
        try:
            return onnx.shape_inference.infer_shapes(proto, strict_mode=strict, data_prop=propagate).graph
        except onnx.shape_inference.InferenceError, onnx.checker.ValidationError:
            return None


def _list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _clear_inferred_shapes(graph: onnx.GraphProto) -> None:
    """Remove the declared shapes of intermediates and outputs, which may hold for one input shape only."""
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for subgraph in _list_subgraphs(node):
            _clear_inferred_shapes(subgraph)


def _list_activations(graph: onnx.GraphProto, dependent_names: set[str]) -> Iterator[tuple[list[int], int]]:
    """Yield the shape and element bit width of each tensor computed from `dependent_names`, which is extended."""
    for node in graph.node:
        subgraphs = _list_subgraphs(node)
        for subgraph in subgraphs:
            dependent_names.update(value.name for value in subgraph.input)
            yield from _list_activations(subgraph, dependent_names)
        if subgraphs or not dependent_names.isdisjoint(node.input):
            dependent_names.update(filter(None, node.output))
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        is_static = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        if is_static and value.name in dependent_names and tensor.elem_type not in (0, onnx.TensorProto.STRING):
            yield [max(0, dim.dim_value) for dim in tensor.shape.dim], ir.DataType(tensor.elem_type).bitwidth

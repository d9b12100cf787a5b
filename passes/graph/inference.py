"""Annotate the values of a graph with element types and shapes.

ONNX's inference does most of the work. It stops at unknown operators and at shapes that it cannot infer, so a second
traversal resumes from each such node.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy

import onnx
import onnx_ir as ir

from . import lazy_tensors, schemas, serialization, traversal
from .failure import MatchFailure
from .fused_shapes import infer_fused_shapes
from .onnx_inference import ONNX_INFERENCE_ERRORS, infer_output_types
from .operators import is_shape_preserving
from .propagation import analyze_model
from .value_analysis import ValueAnalysis


def annotate_model(model: ir.Model) -> None:
    """Annotate each value with its inferred type and shape. The model's interface is unchanged.

    Existing annotations may be stale, so they are replaced. A size is a number, the name of an input's axis, or
    unknown. An output that has consumers and whose declaration contradicts the inference gets an Identity, so that
    its consumers read a correctly annotated value.
    """
    _discard_unverified_shapes(model)
    declared_shapes = {value: value.shape for value in model.graph.outputs if value.producer()}
    subgraph_shapes = {
        value: value.shape
        for graph in traversal.iter_graphs(model.graph)
        for value in (*graph.inputs, *graph.outputs)
        if graph is not model.graph and not value.is_initializer()
    }
    for node in traversal.iter_nodes(model.graph):
        if _is_known_operator(node, model):
            for value in node.outputs:
                value.type, value.shape = value.type if value.is_graph_output() else None, None
    annotator = _Annotator(model)
    proto = serialization.serialize_without_weights(model)
    _clear_unverified_declarations(proto.graph)
    # Data propagation fails on some valid models, such as those with a large table of indices.
    for propagate_data in (True, False):
        with suppress(*ONNX_INFERENCE_ERRORS):
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=propagate_data)
            break
    annotator.copy_annotations(proto.graph, model.graph)
    annotator.complete_annotations(model.graph)
    for value, declared in subgraph_shapes.items():
        value.shape = _merge_shapes(value.shape, declared)
    stale = {value: value.shape for value, shape in declared_shapes.items() if _has_shape_conflict(shape, value.shape)}
    for value, declared in declared_shapes.items():
        value.shape = declared
    traversal.isolate_outputs(model, stale)
    for value, inferred in stale.items():
        if not value.is_graph_output():
            value.shape = inferred


def _discard_unverified_shapes(model: ir.Model) -> None:
    """Verify the annotations that ONNX's inference does not recompute: subgraph interfaces and unknown operators."""
    nodes = [
        node
        for node in traversal.iter_nodes(model.graph)
        if traversal.get_subgraphs(node) or not _is_known_operator(node, model)
    ]
    analysis = analyze_model(model) if any(traversal.is_op(node, "Loop") for node in nodes) else ValueAnalysis(model)
    for node in nodes:
        analysis.discard_unverified_sizes(node)


def _merge_shapes(inferred: ir.Shape | None, verified: ir.Shape | None) -> ir.Shape | None:
    """Return `inferred`, with its unknown sizes taken from `verified`."""
    if inferred is None or verified is None or len(inferred) != len(verified):
        return verified if inferred is None else inferred
    return ir.Shape([verified[axis] if inferred.is_unknown_dim(axis) else size for axis, size in enumerate(inferred)])


def _has_shape_conflict(declared: ir.Shape | None, inferred: ir.Shape | None) -> bool:
    """Return whether `declared` has another rank, or a fixed size where `inferred` has another size or an axis name."""
    if declared is None or inferred is None:
        return False
    return len(declared) != len(inferred) or any(
        isinstance(size, int) and size >= 0 and size != inferred[axis] and not inferred.is_unknown_dim(axis)
        for axis, size in enumerate(declared)
    )


def iter_control_flow_paths(node: ir.Node) -> Iterator[tuple[int | None, list[ir.Value], list[ir.Value], int | None]]:
    """Yield the data paths through an If, Loop or Scan along which the element type is constant.

    Each is the node's input index, its subgraphs' inputs, its subgraphs' outputs and the node's output index.
    """
    bodies = traversal.get_subgraphs(node)
    if traversal.is_op(node, "If"):
        for index in range(len(node.outputs)):
            yield None, [], [body.outputs[index] for body in bodies], index
    elif traversal.is_op(node, "Loop", "Scan"):
        body = bodies[0]
        # A Loop's first two inputs, and the first of a Scan in opset 8, only count the iterations.
        input_offset = len(node.inputs) - len(body.inputs)
        first, results = (2, body.outputs[1:]) if node.op_type == "Loop" else (0, body.outputs[:])
        scan_input_count = node.attributes.get_int("num_scan_inputs", 0)
        state_count = len(body.inputs) - first - scan_input_count
        for index, body_input in enumerate(body.inputs[first:]):
            if index < state_count:
                yield input_offset + first + index, [body_input], [results[index]], index
            else:
                yield input_offset + first + index, [body_input], [], None
        for index in range(state_count, len(results)):
            yield None, [], [results[index]], index


def _is_known_operator(node: ir.Node, model: ir.Model) -> bool:
    return node.op_identifier() in model.functions or schemas.get_signature(node, model.opset_imports) is not None


def _clear_unverified_declarations(graph: onnx.GraphProto) -> None:
    """Remove what inference would take as fact: declared output shapes, sizes of -1, and defaults of inputs."""
    inputs = {info.name for info in graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in inputs:
            del graph.initializer[index]
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for info in graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or (dim.HasField("dim_param") and not traversal.is_axis_name(dim.dim_param)):
                dim.Clear()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _clear_unverified_declarations(attribute.g)


class _Annotator:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._axis_names = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
        self._shape_cache: dict[bytes, ir.Shape] = {}
        self._completed: set[ir.Value] = set()

    def copy_annotations(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        """Copy the results of ONNX's inference from `proto` to `graph`."""
        types = {info.name: info.type for info in (*proto.value_info, *proto.input, *proto.output)}
        for value in graph.inputs:
            if (value.type is None or graph is not self._model.graph) and value.name in types:
                self._set_annotation(value, types[value.name])
        for node_proto, node in zip(proto.node, graph, strict=True):
            for value in node.outputs:
                if value.shape is None and value.name in types:
                    self._set_annotation(value, types[value.name])
            for attribute in node_proto.attribute:
                if attribute.HasField("g"):
                    self.copy_annotations(attribute.g, node.attributes[attribute.name].as_graph())

    def complete_annotations(self, graph: ir.Graph) -> None:
        """Infer again each node that has an untyped output, or that consumes a value that was inferred again."""
        for node in graph:
            if traversal.get_subgraphs(node):
                self._complete_control_flow(node)
                continue
            untyped = [value for value in node.outputs if value.name and value.type is None]
            if not untyped and self._completed.isdisjoint(node.inputs):
                continue
            signature = schemas.get_signature(node, self._model.opset_imports)
            if signature is None:
                continue
            inferred = self._infer_node(node)
            for index, value in enumerate(node.outputs):
                if value.type is not None and value.shape is not None:
                    continue
                if value in inferred:
                    self._set_annotation(value, inferred[value])
                if value.name and value.type is None:
                    value.type = _infer_type_from_signature(node, signature, index)
                    if index == 0 and is_shape_preserving(node) and node.inputs[0] is not None:
                        value.shape = node.inputs[0].shape
            for value, sizes in infer_fused_shapes(node, _get_declared_sizes).items():
                value.shape = ir.Shape(sizes) if value.shape is None else value.shape
            self._completed.update(node.outputs)

    def _complete_control_flow(self, node: ir.Node) -> None:
        paths = list(iter_control_flow_paths(node))
        for index, body_inputs, _, _ in paths:
            if index is not None:
                self._propagate_type(node.inputs[index], body_inputs)
        for body in traversal.get_subgraphs(node):
            self.complete_annotations(body)
        for _, _, results, index in paths:
            if index is not None:
                for result in results:
                    self._propagate_type(result, node.outputs[index : index + 1])

    def _propagate_type(self, source: ir.Value | None, values: Sequence[ir.Value]) -> None:
        for value in values:
            if value.type is None and source is not None and source.type is not None:
                value.type = deepcopy(source.type)
                self._completed.add(value)

    def _infer_node(self, node: ir.Node) -> Mapping[ir.Value, onnx.TypeProto]:
        def get_tensor(value: ir.Value) -> ir.TensorProtocol | None:
            tensor = traversal.get_constant(value)
            return None if tensor is None or lazy_tensors.is_large(tensor) else tensor

        if all(value is None or value.type is not None for value in node.inputs):
            with suppress(MatchFailure):
                return infer_output_types(
                    node, self._model.opset_imports, lambda value: ir.serde.serialize_value(value).type, get_tensor
                )
        return {}

    def _set_annotation(self, value: ir.Value, proto: onnx.TypeProto) -> None:
        if proto.tensor_type.elem_type:
            value.type = ir.TensorType(ir.DataType(proto.tensor_type.elem_type))
            value.shape = self._convert_shape(proto.tensor_type.shape) if proto.tensor_type.HasField("shape") else None
        elif proto.WhichOneof("value") in ("sequence_type", "optional_type"):
            # The in-memory graph has no type for a sequence of maps, which stays untyped.
            with suppress(ir.serde.SerdeError):
                value.type = ir.serde.deserialize_type_proto_for_type(proto)

    def _convert_shape(self, proto: onnx.TensorShapeProto) -> ir.Shape:
        # Inference names each unknown size `unk__N`, which may be the name of another size in the model's outputs.
        key = proto.SerializeToString()
        if key not in self._shape_cache:
            self._shape_cache[key] = ir.Shape([self._convert_dimension(dim) for dim in proto.dim], frozen=True)
        return self._shape_cache[key]

    def _convert_dimension(self, dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return dim.dim_param if dim.dim_param in self._axis_names else None


def _infer_type_from_signature(
    node: ir.Node, signature: schemas.OperatorSignature, index: int
) -> ir.TypeProtocol | None:
    """Return the type of an input with the type variable of output `index`, or else the only allowed type."""
    output = signature.get_output(index)
    for input_index, value in enumerate(node.inputs):
        if value and value.type and signature.get_input(input_index).type_variable == output.type_variable:
            return deepcopy(value.type)
    dtypes = [dtype for dtype in ir.DataType if schemas.format_type(ir.TensorType(dtype)) in output.allowed_types]
    return ir.TensorType(dtypes[0]) if len(dtypes) == len(output.allowed_types) == 1 else None


def _get_declared_sizes(value: ir.Value) -> tuple[int | ir.SymbolicDim, ...] | None:
    return None if value.shape is None else value.shape.dims

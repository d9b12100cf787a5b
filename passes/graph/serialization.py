"""Convert between the in-memory graph and ONNX's protobuf messages."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from ..base import BurnishError
from . import lazy_tensors, traversal

_MAP_DOMAIN = "burnish.map"

type _TensorLocator = Callable[[ir.TensorProtocol], tuple[str, int]]
"""Returns the external data location and offset of a large tensor."""


def serialize_without_weights(model: ir.Model, locate: _TensorLocator | None = None) -> onnx.ModelProto:
    """Serialize `model` with its large initializers as external data references, without reading them.

    By default they point at a name starting with "#", which ONNX's checker takes to mean "held in memory".
    """
    stored = [(value, tensor, value.type, value.shape) for value, tensor in traversal.iter_initializers(model)]
    try:
        for value, tensor, _, _ in stored:
            if lazy_tensors.is_large(tensor):
                location, offset = locate(tensor) if locate else ("#weights", 0)
                shape = ir.Shape(lazy_tensors.get_dims(tensor))
                value.const_value = ir.ExternalTensor(
                    location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
                )
            if not (value.is_graph_input() or value.is_graph_output() or value.doc_string or value.metadata_props):
                # onnx-ir would write them a second time, as `value_info`.
                value.type, value.shape = None, None
        return to_proto(model)
    finally:
        for value, tensor, value_type, declared in stored:
            value.const_value, value.type, value.shape = tensor, value_type, declared


def to_proto(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        message = f"The model is invalid and cannot be serialized: {format_root_cause(error)}. Export it again."
        raise BurnishError(message, "serialization_failed") from error
    for declared in _iter_non_tensor_types(proto):
        _decode_map_types(declared)
    return proto


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`. The result shares its tensors."""
    try:
        for declared in _iter_non_tensor_types(proto):
            _encode_map_types(declared)
        return ir.serde.deserialize_model(proto)
    finally:
        for declared in _iter_non_tensor_types(proto):
            _decode_map_types(declared)


def _iter_non_tensor_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    declared = (info.type for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info))
    return (type_proto for type_proto in declared if not type_proto.HasField("tensor_type"))


def _encode_map_types(declared: onnx.TypeProto) -> None:
    """onnx-ir has no map type, which classifiers' ZipMap outputs have, so it is carried as an opaque one."""
    if declared.HasField("sequence_type"):
        _encode_map_types(declared.sequence_type.elem_type)
    elif declared.HasField("map_type"):
        encoded = declared.SerializeToString().hex()
        declared.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_MAP_DOMAIN, name=encoded))


def _decode_map_types(declared: onnx.TypeProto) -> None:
    if declared.HasField("sequence_type"):
        _decode_map_types(declared.sequence_type.elem_type)
    elif declared.opaque_type.domain == _MAP_DOMAIN:
        declared.ParseFromString(bytes.fromhex(declared.opaque_type.name))


def format_root_cause(error: BaseException) -> str:
    """Return the message of the innermost cause. onnx-ir wraps an error once for each level of the graph."""
    while error.__cause__:
        error = error.__cause__
    return str(error)[:300]

"""Write a model, one weight at a time."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from burnish.passes import lazy_tensors, serialization, traversal

from . import protobuf_wire

PROTOBUF_LIMIT = 2**31 - 1

_PAGE_ALIGNMENT = 1 << 16  # Windows maps files in steps of 64 kB, the largest of any system.
_VECTOR_ALIGNMENT = 64
_PREFETCH_THREAD_COUNT, _MAX_PREFETCH_BYTES = 3, 16 << 20


@dataclass(frozen=True)
class ExternalDataFormat:
    """The files that hold the weights of a model that is too large for one protobuf message."""

    suffix: str = ".data"
    """Appended to the model's file name. Further files get `_1`, `_2` and so on after it."""
    max_file_bytes: float = math.inf


def write_model(
    model: ir.Model,
    path: Path,
    *,
    inline_limit: int | None = None,
    external_data: ExternalDataFormat = ExternalDataFormat(),
) -> list[Path]:
    """Write `path`, with `<path>.data` beside it if one file cannot hold the model. Returns the files."""
    _clear_constant_names(model)
    proto = serialization.serialize_without_weights(model)
    if estimate_serialized_size(model, proto) <= (PROTOBUF_LIMIT if inline_limit is None else inline_limit):
        with path.open("wb") as file:
            _write_inline(model, proto, file)
        return [path]
    files = [path]
    locations: dict[int, tuple[str, int]] = {}
    for index, tensors in enumerate(_group_tensors(model, external_data)):
        files.append(path.with_name(path.name + external_data.suffix + (f"_{index}" if index else "")))
        offsets = write_data_file(files[-1], tensors)
        locations |= {id(tensor): (files[-1].name, offset) for tensor, offset in zip(tensors, offsets, strict=True)}
    path.write_bytes(
        serialization.serialize_without_weights(model, lambda item: locations[id(item)]).SerializeToString()
    )
    return files


def count_data_files(model: ir.Model, external_data: ExternalDataFormat) -> int:
    """Return the number of files that `write_model` writes beside the model."""
    is_inline = estimate_serialized_size(model, serialization.serialize_without_weights(model)) <= PROTOBUF_LIMIT
    return 0 if is_inline else len(_group_tensors(model, external_data))


def _group_tensors(model: ir.Model, external_data: ExternalDataFormat) -> list[list[ir.TensorProtocol]]:
    groups: list[list[ir.TensorProtocol]] = [[]]
    byte_count = 0
    for tensor in {id(tensor): tensor for _, tensor in traversal.get_large_initializers(model)}.values():
        if groups[-1] and byte_count + tensor.nbytes > external_data.max_file_bytes:
            groups.append([])
            byte_count = 0
        groups[-1].append(tensor)
        byte_count += tensor.nbytes + _PAGE_ALIGNMENT
    return groups


def _clear_constant_names(model: ir.Model) -> None:
    """Model copies share tensors, so a rejected pass may have left a name on one."""
    for node in traversal.iter_nodes(model.graph):
        value = node.attributes.get("value") if traversal.is_op(node, "Constant") else None
        if value is not None and value.type == ir.AttributeType.TENSOR:
            value.value.name = None


def estimate_serialized_size(model: ir.Model, proto: onnx.ModelProto) -> int:
    """Return an upper bound on the size as one file: each external data reference adds about 50 bytes."""
    return proto.ByteSize() + sum(tensor.nbytes for _, tensor in traversal.get_large_initializers(model))


def write_data_file(path: Path, tensors: Sequence[ir.TensorProtocol]) -> list[int]:
    """Write the tensors, aligned so that a runtime can map them. Returns their offsets."""
    offsets = []
    with path.open("wb") as file:
        for tensor in _prefetch_tensors(tensors):
            alignment = _PAGE_ALIGNMENT if tensor.nbytes >= 64 * _PAGE_ALIGNMENT else _VECTOR_ALIGNMENT
            file.write(bytes(-file.tell() % alignment))
            offsets.append(file.tell())
            _write_tensor(file, tensor)
    return offsets


def _prefetch_tensors(tensors: Sequence[ir.TensorProtocol]) -> Generator[ir.TensorProtocol]:
    """Yield `tensors` in order, while worker threads read and convert the next ones up to `_MAX_PREFETCH_BYTES`."""

    def materialize_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, lazy_tensors.StreamedTensor) or tensor.nbytes > _MAX_PREFETCH_BYTES:
            return tensor
        blocks = list(tensor.read_blocks())
        return lazy_tensors.StreamedTensor(lambda: iter(blocks), tensor.dtype, tensor.shape.numpy())

    with ThreadPoolExecutor(_PREFETCH_THREAD_COUNT) as executor:
        yield from executor.map(materialize_tensor, tensors, buffersize=_PREFETCH_THREAD_COUNT)


def _write_tensor(file: BinaryIO, tensor: ir.TensorProtocol) -> None:
    if isinstance(tensor, ir.LazyTensor | ir.Tensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())


def _write_inline(model: ir.Model, proto: onnx.ModelProto, file: BinaryIO) -> None:
    # A message's fields may come in any order, so the initializers can follow the rest of the graph.
    _inline_subgraph_weights(model.graph, proto.graph)
    segments: list[tuple[bytes, ir.TensorProtocol | None]] = []
    for initializer in proto.graph.initializer:
        tensor = _detach_external_data(initializer, model.graph)
        header = initializer.SerializeToString()
        if tensor is not None:
            header += protobuf_wire.encode_field_header(protobuf_wire.TENSOR_RAW_DATA, tensor.nbytes)
        length = len(header) + (0 if tensor is None else tensor.nbytes)
        segments.append((protobuf_wire.encode_field_header(protobuf_wire.GRAPH_INITIALIZER, length) + header, tensor))
    proto.graph.ClearField("initializer")
    segments.insert(0, (proto.graph.SerializeToString(), None))
    proto.ClearField("graph")

    length = sum(len(header) + (0 if tensor is None else tensor.nbytes) for header, tensor in segments)
    file.write(proto.SerializeToString() + protobuf_wire.encode_field_header(protobuf_wire.MODEL_GRAPH, length))
    contents = _prefetch_tensors([tensor for _, tensor in segments if tensor is not None])
    with closing(contents):
        for header, tensor in segments:
            file.write(header)
            if tensor is not None:
                _write_tensor(file, next(contents))


def _inline_subgraph_weights(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    for node, node_proto in zip(graph, proto.node, strict=True):
        if inner_graphs := traversal.get_subgraphs(node):
            inner_protos = [g for a in node_proto.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]
            for inner, inner_proto in zip(inner_graphs, inner_protos, strict=True):
                for initializer in inner_proto.initializer:
                    if (tensor := _detach_external_data(initializer, inner)) is not None:
                        initializer.raw_data = tensor.tobytes()
                _inline_subgraph_weights(inner, inner_proto)


def _detach_external_data(initializer: onnx.TensorProto, graph: ir.Graph) -> ir.TensorProtocol | None:
    """Remove the external data reference of `initializer`, and return the referenced tensor."""
    if initializer.data_location != onnx.TensorProto.EXTERNAL:
        return None
    initializer.ClearField("data_location")
    initializer.ClearField("external_data")
    return graph.initializers[initializer.name].const_value

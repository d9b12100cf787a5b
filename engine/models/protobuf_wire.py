"""Scan protobuf's wire format to skip a model's weights without reading them.

The protobuf library can only parse or write a whole message, which would hold every weight in memory twice.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from burnish.passes import lazy_tensors

INLINE_LOCATION = "#inline"
"""The external-data location that stands for the model file itself."""

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
_TENSOR_FLOAT_DATA = 4
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_DEPTH = 100  # The protobuf library's own limit.

# For each message of onnx.proto, the numbers of the fields that can lead to a large tensor.
_NESTED_MESSAGE_FIELDS = {
    "model": {MODEL_GRAPH: "graph"},
    "graph": {1: "node", GRAPH_INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class _WireField(NamedTuple):
    number: int
    start: int
    payload_start: int
    end: int


def encode_field_header(field_number: int, length: int) -> bytes:
    """Return the tag and length that precede the payload of a length-delimited field."""
    encoded = bytearray()
    for value in (field_number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def parse_without_weights(path: Path) -> onnx.ModelProto:
    """Parse the model at `path`, replacing each large tensor by a reference to its byte range in the file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return onnx.ModelProto.FromString(_rewrite_message(mapped, 0, len(mapped), "model", 0))


def _rewrite_message(file: mmap.mmap, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("its graphs are nested too deeply")
    if message == "tensor":
        return _rewrite_tensor(file, start, end)
    parts, copied_offset = [], start
    for field in _scan_large_fields(file, start, end):
        if nested_message := _NESTED_MESSAGE_FIELDS[message].get(field.number):
            payload = _rewrite_message(file, field.payload_start, field.end, nested_message, depth + 1)
            parts += [file[copied_offset : field.start], encode_field_header(field.number, len(payload)), payload]
            copied_offset = field.end
    return b"".join([*parts, file[copied_offset:end]])


def _rewrite_tensor(file: mmap.mmap, start: int, end: int) -> bytes:
    # Packed `float_data` has the same bytes as `raw_data`.
    data = [f for f in _scan_large_fields(file, start, end) if f.number in (TENSOR_RAW_DATA, _TENSOR_FLOAT_DATA)]
    if len(data) != 1:
        return file[start:end]
    (field,) = data
    tensor = onnx.TensorProto.FromString(file[start : field.start] + file[field.end : end])
    if tensor.float_data or tensor.data_location == onnx.TensorProto.EXTERNAL:
        return file[start:end]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    entries = {"location": INLINE_LOCATION, "offset": field.payload_start, "length": field.end - field.payload_start}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _scan_large_fields(file: mmap.mmap, offset: int, end: int) -> Iterator[_WireField]:
    while offset < end:
        start = offset
        tag, offset = _read_varint(file, offset, end)
        field_number, wire_type, length = tag >> 3, tag & 7, 0
        if wire_type == _LENGTH_DELIMITED:
            length, offset = _read_varint(file, offset, end)
        elif wire_type == _VARINT:
            _, offset = _read_varint(file, offset, end)
        else:
            length = _FIXED_WIDTHS.get(wire_type, -1)
        if field_number == 0 or length < 0:
            raise DecodeError(f"byte {start} does not start a protobuf field")
        if offset + length > end:
            raise DecodeError(f"the field at byte {start} needs {offset + length - end:,} more bytes than there are")
        if length > lazy_tensors.MAX_INLINE_BYTES:
            yield _WireField(field_number, start, offset, offset + length)
        offset += length


def _read_varint(file: mmap.mmap, offset: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while offset < end and shift < 70:
        byte = file[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
        shift += 7
    raise DecodeError(f"truncated varint at byte {offset}")


def list_external_data_locations(model: Path) -> list[str]:
    """Return the external data locations of `model`, or none if it is corrupt, which the reader reports."""
    try:
        proto = parse_without_weights(model)
    except OSError, ValueError, DecodeError:
        return []
    tensors = list(proto.graph.initializer)
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                tensors.append(attribute.t)
            elif attribute.type == onnx.AttributeProto.GRAPH:
                tensors += attribute.g.initializer
                nodes += attribute.g.node
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return sorted(locations - {INLINE_LOCATION})

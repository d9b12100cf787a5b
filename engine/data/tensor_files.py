"""The ONNX test-data layout: directories of `input_K.pb` and `output_K.pb`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..support.errors import DataError
from .batching import DataRequest, LazyDataset
from .discovery import DataSource, list_numbered_files
from .feeds import RawFeed, open_indexed_feeds
from .label_tables import read_member_labels
from .labels import LabelEncoder


def open_test_sets(source: DataSource, request: DataRequest) -> LazyDataset:
    graph, labels = request.inputs.model.graph, read_member_labels(source, LabelEncoder.from_request(request))
    # File indices count the inputs without a default value first.
    inputs = sorted(graph.inputs, key=lambda value: value.is_initializer())

    def read_feed(index: int) -> RawFeed:
        directory = source.path / source.members[index]
        feed = read_values(directory, "input", inputs)
        expected = read_values(directory, "output", graph.outputs) or None
        return RawFeed(feed, directory.name, str(directory), [labels[index]] if labels else None, expected)

    return open_indexed_feeds(read_feed, len(source.members), source.path.name, request)


def read_values(directory: Path, prefix: str, declared: Sequence[ir.Value]) -> dict[str, Any]:
    """Read the files `<prefix>_K.pb` by name. An unnamed value belongs to `declared[K]`."""
    values: dict[str, Any] = {}
    for file_index, file in enumerate(list_numbered_files(directory, prefix)):
        if int(file.stem.rpartition("_")[2]) != file_index:
            raise DataError(f"{directory} has {file.name} but no {prefix}_{file_index}.pb. Number the files from 0.")
        if file_index >= len(declared):
            raise DataError(f"The model has only {len(declared)} {prefix}s. Remove {file}.")
        name, data = _read_value(file, declared[file_index].type)
        name = name or declared[file_index].name or ""
        if name in values:
            raise DataError(f"{file} repeats the name '{name}' of an earlier file. Rename one.")
        values[name] = data
    return values


def _read_value(file: Path, declared: ir.TypeProtocol | None) -> tuple[str, Any]:
    try:
        content = file.read_bytes()
        if isinstance(declared, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, [_convert_to_array(tensor) for tensor in sequence.tensor_values]
        if isinstance(declared, ir.OptionalType):
            optional = onnx.OptionalProto.FromString(content)
            if optional.HasField("sequence_value"):
                return optional.name, [_convert_to_array(tensor) for tensor in optional.sequence_value.tensor_values]
            has_tensor = optional.HasField("tensor_value")
            return optional.name, _convert_to_array(optional.tensor_value) if has_tensor else None
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, _convert_to_array(tensor)
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from error
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise DataError(f"{file} is damaged, or is not an ONNX tensor ({error}). Write it again.") from error


def _convert_to_array(tensor: onnx.TensorProto) -> Any:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return onnx.numpy_helper.to_array(tensor)

"""Read a model's graph, and leave its weights on disk until they are needed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from burnish.passes import base, inlining, lazy_tensors, normalization, serialization, traversal

from ..support.errors import ModelError
from ..support.files import LFS_POINTER_PREFIX, read_signature
from . import protobuf_wire

MAX_GRAPH_NESTING = 24

_FILES_META_KEY = "burnish.files"


def read_model(path: Path) -> ir.Model:
    """Read a model, sorted topologically and normalized as passes require."""
    model = read_raw_model(path)
    _sort_topologically(model, path)
    normalization.normalize_model(model)
    return model


def read_raw_model(path: Path) -> ir.Model:
    """Read a model without changing its node order or names."""
    files = _ExternalDataResolver(path)
    proto = _parse_model_file(path)
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{path} is truncated or not an ONNX model: it has no outputs or no opset.", "truncated_model")
    _check_structure(proto.graph, path)
    try:
        model = serialization.from_proto(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause = serialization.format_root_cause(error)
        raise ModelError(f"{path} is not a valid ONNX model: {cause}. Export it again.") from error
    try:
        inlining.check_inlined_size(model)
    except base.BurnishError as error:
        raise ModelError(f"{path}: {error}") from error
    for graph in traversal.get_root_graphs(model):
        _attach_weights(graph, files)
    for file, signature in files.signatures.items():
        _check_unchanged(file, file, signature)
    model.meta[_FILES_META_KEY] = tuple(dict.fromkeys([path, *files.paths_by_location.values()]))
    return model


def read_proto_without_weights(path: Path) -> onnx.ModelProto:
    """Read the proto for ONNX's checker, with the large weights marked as in memory."""
    proto = _parse_model_file(path)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = protobuf_wire.INLINE_LOCATION
    return proto


def get_model_files(model: ir.Model) -> tuple[Path, ...]:
    """Return the file that `model` was read from, followed by its external data files."""
    files: tuple[Path, ...] = model.meta[_FILES_META_KEY]
    return files


def _parse_model_file(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise ModelError(f"{path} is a directory. Name the .onnx file in it.")
    try:
        if not _read_header(path):
            raise ModelError(f"{path} is empty. Download or export the model again.", "empty_model")
        return protobuf_wire.parse_without_weights(path)
    except FileNotFoundError:
        hint = "" if path.suffix.lower() == ".onnx" else " For the hub, write hf://org/repo."
        raise ModelError(f"There is no model at {path}. Check the path.{hint}") from None
    except OSError as error:
        raise ModelError(f"The model {path} cannot be read: {error.strerror}.") from error
    except DecodeError as error:
        if path.suffix.lower() not in ("", ".onnx"):
            raise ModelError(
                f"{path} is not an ONNX model. Give an .onnx file: a checkpoint must be exported first, "
                "and a recipe goes to `burnish run`."
            ) from error
        raise ModelError(
            f"{path} is truncated or not an ONNX model ({error}). Download or export it again.", "truncated_model"
        ) from error


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        if (header := file.read(len(LFS_POINTER_PREFIX))) == LFS_POINTER_PREFIX:
            raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the file.", "lfs_pointer")
    return header


def _check_structure(graph: onnx.GraphProto, path: Path, depth: int = 0) -> None:
    if depth > MAX_GRAPH_NESTING:
        raise ModelError(f"{path} nests its subgraphs more than {MAX_GRAPH_NESTING} deep, which is Burnish's limit.")
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise ModelError(f"{path}: the initializer {name!r} is sparse, which Burnish cannot read. Save it dense.")
    for node in graph.node:
        # The protobuf library gives bytes for a string that is not UTF-8.
        if bytes in map(type, (node.name, node.op_type, node.domain, *node.output)):
            raise ModelError(f"{path} is damaged: the node {node.name!r} has a name that is not text. Export it again.")
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _check_structure(attribute.g, path, depth + 1)


def _sort_topologically(model: ir.Model, path: Path) -> None:
    """Runtimes accept nodes in any order, so files with unsorted nodes are in use."""
    visited: set[ir.Node | None] = {None}
    is_sorted = True
    for node in traversal.iter_nodes(model.graph):
        for value in filter(None, node.inputs):
            producer = value.producer()
            is_sorted = is_sorted and producer in visited
            if producer is None and not value.is_graph_input() and not value.is_initializer():
                raise ModelError(
                    f"{path}: input {value.name!r} of node {node.name or node.op_type!r} is not a graph input, "
                    "initializer or node output. Export the model again."
                )
        visited.add(node)
    if not is_sorted:
        try:
            model.graph.sort()
        except ValueError as error:
            raise ModelError(f"{path}: its graph has a cycle. Export the model again.") from error


class _ExternalDataResolver:
    """Resolves external data locations to files, and rejects those outside the model's directory."""

    def __init__(self, model_path: Path) -> None:
        self.model_path = model_path
        self.paths_by_location: dict[str, Path] = {protobuf_wire.INLINE_LOCATION: model_path}
        self.signatures = {model_path: read_signature(model_path)}

    def resolve_location(self, location: str) -> Path:
        if location not in self.paths_by_location:
            path = self.paths_by_location[location] = self._validate_location(location)
            self.signatures.setdefault(path, read_signature(path))
        return self.paths_by_location[location]

    def _validate_location(self, location: str) -> Path:
        path = self.model_path.parent / location
        directories = (self.model_path.parent.resolve(), *_find_link_directories(self.model_path))
        if "\0" in location or not any(map(path.resolve().is_relative_to, directories)):
            raise ModelError(
                f"{self.model_path} has external data outside its own directory ({location!r}). "
                "Save the model with its data beside it.",
                "external_data_outside",
            )
        try:
            _read_header(path)
        except OSError as error:
            raise ModelError(
                f"{self.model_path} keeps its weights in {path}, which cannot be read ({error.strerror}). "
                "Put that file beside the model.",
                "external_data_missing",
            ) from error
        return path


def _find_link_directories(model_path: Path) -> Iterator[Path]:
    """Yield the other directories into which the model's files may be symlinks."""
    yield model_path.resolve().parent
    for directory in model_path.parent.resolve().parents:
        if directory.name == "snapshots" and (repository := directory.parent).name.startswith("models--"):
            # The hub's cache has a blob store for each repository, and a shared one for Xet downloads.
            yield from (repository / "blobs", repository.parent / "blobs")


def _check_unchanged(path: Path, file: Path | int, signature: tuple[int, ...] | None) -> None:
    """Weights are read on demand, so a file that is replaced during a run would mix two models."""
    if signature is not None and read_signature(file) != signature:
        raise ModelError(
            f"{path} was modified during the run. Run again once it is completely written.", "model_modified"
        )


def _attach_weights(root: ir.Graph, files: _ExternalDataResolver) -> None:
    for graph in traversal.iter_graphs(root):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _create_lazy_tensor(value.const_value, files)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _create_lazy_tensor(attribute.value, files))


def _create_lazy_tensor(tensor: ir.ExternalTensor, files: _ExternalDataResolver) -> ir.TensorProtocol:
    """Return a tensor that rereads its bytes on each access. A memory map would keep all weights resident."""
    path = files.resolve_location(str(tensor.location))
    offset, dtype, dims = tensor.offset or 0, tensor.dtype, tensor.shape.numpy()
    if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or min((offset, *dims)) < 0:
        raise ModelError(f"{files.model_path}: the tensor {tensor.name!r} is damaged. Export the model again.")
    size, length, signature = tensor.size, tensor.nbytes, files.signatures[path]
    if tensor.length not in (None, length) or offset + length > path.stat().st_size:
        raise ModelError(f"{path} is truncated: it lacks the {length:,} bytes of {tensor.name!r}. Download it again.")

    def read_tensor() -> ir.TensorProtocol:
        raw = np.fromfile(path, np.uint8, length, offset=offset).tobytes()
        _check_unchanged(path, path, signature)
        return ir.serde.TensorProtoTensor(onnx.TensorProto(name=tensor.name, dims=dims, data_type=dtype, raw_data=raw))

    if not lazy_tensors.is_large(tensor):
        return read_tensor()
    if dtype.bitwidth % 8:
        return ir.LazyTensor(read_tensor, dtype, ir.Shape(dims))
    read_blocks = partial(read_file_blocks, path, offset, dtype=dtype, signature=signature)
    return lazy_tensors.StreamedTensor(partial(read_blocks, size), dtype, dims, lambda count: next(read_blocks(count)))


def read_file_blocks(
    path: Path, offset: int, size: int, dtype: ir.DataType, signature: tuple[int, ...] | None = None
) -> Iterator[lazy_tensors.Array]:
    """Yield `size` elements from byte `offset` of `path`, which must still have `signature`, if provided."""
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, size, lazy_tensors.BLOCK_ELEMENTS):
            count = min(lazy_tensors.BLOCK_ELEMENTS, size - start)
            block = np.fromfile(file, np.uint8, count * dtype.bitwidth // 8)
            _check_unchanged(path, file.fileno(), signature)
            yield block.view(dtype.numpy())

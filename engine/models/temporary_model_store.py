"""Write in-memory models to files that ONNX Runtime can open."""

import hashlib
import uuid
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import onnx_ir as ir

from burnish.passes import lazy_tensors, serialization, traversal

from .reader import read_file_blocks
from .writer import write_data_file


class TemporaryModelStore:
    """A temporary directory in which each weight is written once, however many trial models use it.

    A written weight is read from `directory` afterwards, so it must outlive the models written to it.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._location_key = f"burnish.staged.{uuid.uuid4().hex}"
        self._data_file_count = 0
        self._frozen_paths: WeakKeyDictionary[ir.Model, Path | None] = WeakKeyDictionary()

    def freeze_model(self, model: ir.Model) -> None:
        """Declare that `model` will not change, so that `write_model` serializes it only once."""
        self._frozen_paths.setdefault(model, None)

    def write_model(self, model: ir.Model) -> Path:
        """Return a file for `model`. The same graph with the same tensor objects always gets the same path."""
        if model not in self._frozen_paths:
            return self._serialize_model(model)
        path = self._frozen_paths[model] = self._frozen_paths[model] or self._serialize_model(model)
        return path

    def _serialize_model(self, model: ir.Model) -> Path:
        self._write_tensors([tensor for _, tensor in traversal.get_large_initializers(model)])
        proto = serialization.serialize_without_weights(model, lambda tensor: tensor.meta[self._location_key])
        content = proto.SerializeToString()
        path = self._directory / f"{hashlib.sha256(content).hexdigest()[:32]}.onnx"
        if not path.exists():
            path.write_bytes(content)
        return path

    def _write_tensors(self, tensors: list[ir.TensorProtocol]) -> None:
        new_tensors = list({id(tensor): tensor for tensor in tensors if self._location_key not in tensor.meta}.values())
        if not new_tensors:
            return
        # A new file each time, because Windows cannot extend one that a session has mapped.
        self._data_file_count += 1
        path = self._directory / f"weights-{self._data_file_count}.data"
        for tensor, offset in zip(new_tensors, write_data_file(path, new_tensors), strict=True):
            tensor.meta[self._location_key] = (path.name, offset)
            if isinstance(tensor, lazy_tensors.StreamedTensor):
                tensor.set_block_reader(partial(read_file_blocks, path, offset, tensor.size, tensor.dtype))

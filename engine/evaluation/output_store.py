"""Cache the outputs of models on disk, so that no batch runs twice and memory does not grow with the data."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from ..data.dataset import DataBatch
from ..metrics.functions import Array, is_float
from ..metrics.scoring import convert_to_array
from ..support.indexed_file import IndexedFile
from ..support.progress import Progress
from .batch_runner import BatchRunner
from .session_pool import SessionSpec

type Outputs = Mapping[str, Array]


class OutputStore:
    def __init__(self, runner: BatchRunner, directory: Path, progress: Progress) -> None:
        self._runner, self._progress = runner, progress
        self._files: dict[Hashable, IndexedFile[Outputs]] = defaultdict(lambda: IndexedFile(directory))

    def get_outputs(
        self, spec: SessionSpec, index: int, get_known_outputs: Callable[[], Outputs | None] = lambda: None
    ) -> Outputs:
        """Run the batch unless its outputs are cached or `get_known_outputs` has them."""
        if index in (file := self._files[spec.cache_key]):
            return file[index]
        return self._store_outputs(spec, index, get_known_outputs() or self._runner.run_batch(spec, index))

    def iter_outputs(
        self, spec: SessionSpec, indices: Sequence[int], store: bool = True
    ) -> Generator[tuple[DataBatch, Outputs]]:
        """Yield each batch with its outputs. New outputs are cached if `store`."""
        file = self._files[spec.cache_key]
        with closing(self._runner.run_batches(spec, [index for index in indices if index not in file])) as runs:
            for index in indices:
                if index in file:
                    yield self._runner.get_batch(index), file[index]
                else:
                    batch, outputs = next(runs)
                    yield batch, self._store_outputs(spec, index, outputs) if store else outputs

    def record_outputs(self, spec: SessionSpec, indices: Sequence[int], description: str) -> None:
        """Run and cache the batches in `indices` that are not cached yet."""
        pending = [index for index in indices if index not in self._files[spec.cache_key]]
        for _ in self._progress.track_items(self.iter_outputs(spec, pending), description, len(pending)):
            pass

    def _store_outputs(self, spec: SessionSpec, index: int, outputs: Outputs) -> Outputs:
        arrays = {name: _to_builtin_dtype(convert_to_array(value)) for name, value in outputs.items()}
        self._files[spec.cache_key][index] = arrays
        return arrays


def _to_builtin_dtype(tensor: Array) -> Array:
    if tensor.dtype.kind == "O":
        return tensor.astype(str)
    if tensor.dtype.isbuiltin == 2:  # An extension type: bfloat16, 8-bit floats or 4-bit integers.
        return tensor.astype(np.float32 if is_float(tensor) else np.int16)
    return tensor

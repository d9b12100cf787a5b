"""Datasets whose samples are the sequences of chunks that a streaming model runs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..data.coverage_feeds import CoverageCase
from ..data.dataset import DataBatch, Dataset
from .streaming import StreamingTask

GENERATED_CHUNK_COUNT = 256
DEFAULT_CHUNK_SIZE = 512

_SEQUENCE_COUNT = 4
"""Consecutive chunks are divided so that a search has a holdout."""
_MIN_STEP_COUNT, _MAX_STEP_COUNT, _MAX_COVERAGE_STEP_COUNT = 16, 1024, 4096
_TIME_AXIS = "samples"


def create_data_model(task: StreamingTask, model: ir.Model, *, is_audio: bool) -> tuple[ir.Model, int | None]:
    """Return a copy of `model` whose required inputs are those of the data, and its fixed chunk size for audio.

    With `is_audio`, the copy takes a whole waveform.
    """
    model, chunk_size = model.clone(), None
    for value in model.graph.inputs:
        if value.name in task.state_pairs:
            value.const_value = ir.tensor(np.zeros(0, np.float32), name=value.name)
            model.graph.register_initializer(value)
        elif is_audio and value.shape and value.dtype and value.dtype.is_floating_point() and chunk_size is None:
            *leading, last = value.shape
            value.shape, chunk_size = ir.Shape([*leading, _TIME_AXIS]), last if isinstance(last, int) else 0
    return model, chunk_size or None


@dataclass(frozen=True)
class SequenceDataset:
    """Each batch is one sequence, whose feed has a list of chunks for each input."""

    chunks: Dataset
    task: StreamingTask
    chunk_size: int | None
    """The length into which each waveform of `chunks` is cut. With None, its batches are consecutive chunks."""
    labelled: bool = False
    sorted_classes: int = 0
    iter_alternatives: Callable[[], Iterable[Dataset]] = tuple

    @property
    def description(self) -> str:
        if self.chunk_size:
            return f"{self.chunks.description}; streamed in chunks of {self.chunk_size:,}"
        sequences = f"{len(self):,} sequence{'s' * (len(self) != 1)} of up to {self._step_count:,} steps"
        return f"{self.chunks.description}; streamed as {sequences}"

    @property
    def sample_count(self) -> int:
        return len(self)

    @property
    def generated(self) -> bool:
        return self.chunks.generated

    @property
    def unscaled_inputs(self) -> tuple[str, ...]:
        return self.chunks.unscaled_inputs

    @property
    def extreme_feeds(self) -> Mapping[str, Mapping[str, Any]]:
        feeds = {} if self.chunk_size else self.chunks.extreme_feeds
        return {description: self._join_chunks([feed] * _MIN_STEP_COUNT) for description, feed in feeds.items()}

    def __len__(self) -> int:
        return len(self.chunks) if self.chunk_size else math.ceil(len(self.chunks) / self._step_count)

    def __getitem__(self, index: int) -> DataBatch:
        if self.chunk_size:
            batch = self.chunks[index]
            return DataBatch(self._join_chunks(_cut_waveform(batch.feed, self.chunk_size)), batch.sample_names[:1])
        start = range(0, len(self.chunks), self._step_count)[index]
        batches = [self.chunks[step] for step in range(start, min(start + self._step_count, len(self.chunks)))]
        name = f"{batches[0].sample_names[0]} to {batches[-1].sample_names[-1]}"
        # The state has the batch size of the first chunk, so a partial last batch cannot follow it.
        feeds = [batch.feed for batch in batches if batch.row_count == batches[0].row_count]
        return DataBatch(self._join_chunks(feeds), (name,))

    @property
    def _step_count(self) -> int:
        step_count = max(math.ceil(len(self.chunks) / _SEQUENCE_COUNT), _MIN_STEP_COUNT)
        return min(step_count, _MAX_STEP_COUNT, len(self.chunks))

    def _join_chunks(self, feeds: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        return {name: [feed[name] for feed in feeds] for name in feeds[0] if name not in self.task.state_pairs}


def derive_long_sequence(dataset: Dataset, batches: Sequence[int]) -> Iterator[CoverageCase]:
    """Yield a sequence several times as long as the first of `batches`, on which a drift of the state shows."""
    feed = dataset[batches[0]].feed
    step_count = len(next(iter(feed.values())))
    if (repeat_count := min(_SEQUENCE_COUNT, _MAX_COVERAGE_STEP_COUNT // step_count)) > 1:
        batch = DataBatch(
            {name: chunks * repeat_count for name, chunks in feed.items()}, (f"{repeat_count * step_count:,} steps",)
        )
        yield CoverageCase("axis_size", "a longer sequence", iter([batch]), (batches[0],))


def _cut_waveform(feed: Mapping[str, Any], chunk_size: int) -> list[dict[str, Any]]:
    """The last chunk is padded with silence. The other inputs are the same at every step."""
    name = max(feed, key=lambda name: np.size(feed[name]))
    padding = [(0, 0)] * (feed[name].ndim - 1) + [(0, -feed[name].shape[-1] % chunk_size)]
    waveform = np.pad(feed[name], padding)
    return [{**feed, name: chunk.copy()} for chunk in np.split(waveform, waveform.shape[-1] // chunk_size, axis=-1)]

"""Datasets of complete feeds: a directory of .npz files, a loader, or a Python iterable."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..support.errors import DataError
from ..support.indexed_file import IndexedFile
from .array_files import DEFAULT_ARRAY_NAME, load_arrays, translate_write_errors
from .batching import DataRequest, LazyDataset, ShapeRanges
from .dataset import DataBatch
from .discovery import DataSource
from .label_tables import read_member_labels
from .labels import LabelEncoder

LABEL_KEYS = ("labels", "label")

MAX_BUFFERED_FEEDS = 200_000
MAX_BUFFERED_BYTES = 16 << 30
"""Every feed of a loader is buffered, so these limits stop an infinite loader."""


class DiskBuffer[Item](IndexedFile[Item]):
    """An `IndexedFile` limited to `max_bytes` and to half the free space, which the run's models also need."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        with translate_write_errors(directory):
            super().__init__(directory)
        self._max_bytes = min(max_bytes, shutil.disk_usage(directory).free // 2)

    def try_write(self, index: int, item: Item) -> bool:
        if self.size_bytes < self._max_bytes:
            with suppress(OSError):
                self[index] = item
        return index in self


@dataclass(frozen=True)
class RawFeed:
    """One feed before validation and type conversion."""

    arrays: Mapping[str, Any]
    name: str
    location: str
    """The prefix of error messages."""
    labels: Sequence[int] | None = None
    expected_outputs: Mapping[str, Any] | None = None


def split_inputs_and_labels[ArrayT](
    raw_arrays: Mapping[str, ArrayT], request: DataRequest, location: str
) -> tuple[dict[str, ArrayT], ArrayT | None]:
    """Return the arrays by input name, and the labels."""
    arrays, inputs = dict(raw_arrays), request.inputs
    key = next((key for key in LABEL_KEYS if key in arrays and key not in inputs.by_name), None)
    labels = arrays.pop(key) if key else None
    if list(arrays) == [DEFAULT_ARRAY_NAME] and DEFAULT_ARRAY_NAME not in inputs.by_name:
        arrays = {inputs.get_single_input(location).name: arrays[DEFAULT_ARRAY_NAME]}
    return arrays, None if request.spec.labels == "none" else labels


def open_feed_files(source: DataSource, request: DataRequest) -> LazyDataset:
    classes = LabelEncoder.from_request(request)
    file_labels = read_member_labels(source, classes)

    def read_item(index: int) -> RawFeed:
        file = source.path / source.members[index]
        arrays, stored_labels = split_inputs_and_labels(load_arrays(file), request, str(file))
        feed_labels = None if stored_labels is None else classes.encode_array(stored_labels, f"{file}: 'labels'")
        return RawFeed(arrays, file.name, str(file), [file_labels[index]] if file_labels else feed_labels)

    return open_indexed_feeds(read_item, len(source.members), source.path.name, request)


def open_indexed_feeds(
    read_item: Callable[[int], RawFeed], count: int, source_name: str, request: DataRequest
) -> LazyDataset:
    """Validate `count` feeds now, and return a dataset that reads them again through `read_item`."""
    validator = _FeedValidator(request)
    feeds = request.progress.track_items(map(read_item, range(count)), f"Checking {source_name}", count)
    sizes = [len(batch.sample_names) for batch in validator.validate_feeds(feeds)]
    return validator.create_dataset(
        lambda index: _truncate_samples(sizes[index], _convert_to_batch(read_item(index), request)), source_name
    )


def buffer_feeds(feeds: Iterable[RawFeed], source_name: str, request: DataRequest) -> LazyDataset:
    """Consume `feeds` once, and return a dataset that reads them from a temporary file."""
    validator = _FeedValidator(request)
    batches = validator.validate_feeds(request.progress.track_items(feeds, f"Reading {source_name}"))
    return validator.create_dataset(buffer_batches(batches, source_name, request), source_name)


def buffer_batches(batches: Iterable[DataBatch], source_name: str, request: DataRequest) -> Callable[[int], DataBatch]:
    buffer = DiskBuffer[DataBatch](request.temporary_directory, MAX_BUFFERED_BYTES)
    for index, batch in enumerate(batches):
        if index == MAX_BUFFERED_FEEDS or not buffer.try_write(index, batch):
            raise DataError(
                f"{source_name} exceeds the buffer in {request.temporary_directory} after {index:,} feeds and "
                f"{buffer.size_bytes / 1e9:.1f} GB. Set `data.samples` to use a subset.",
                "buffer_full",
            )
    return buffer.__getitem__


def _convert_to_batch(feed: RawFeed, request: DataRequest) -> DataBatch:
    arrays = request.inputs.convert_feed(feed.arrays, feed.location)
    request = request.infer_input_ranks(arrays)
    axis, count = request.batch_axis, 1
    if axis is not None:
        for name, axis_index in axis.index_by_input.items():
            model_input = request.inputs.by_name[name]
            if name in arrays and not model_input.accepts_shape(arrays[name].shape, ignored_axis=axis_index):
                raise model_input.create_shape_error(arrays[name].shape, feed.location)
        lengths = {arrays[name].shape[axis_index] for name, axis_index in axis.index_by_input.items() if name in arrays}
        # Padding would invalidate the stored outputs.
        needs_padding = feed.expected_outputs is not None and max(lengths) < (request.get_fixed_batch_size(axis) or 0)
        axis, count = (axis, max(lengths)) if len(lengths) == 1 and max(lengths) and not needs_padding else (None, 1)
    if feed.labels is not None and len(feed.labels) != count:
        raise DataError(
            f"{feed.location} has {len(feed.labels):,} labels for {count:,} samples. Provide one per sample, "
            "and set `data.batch_axis` if the batch axis was not detected.",
            "label_count_mismatch",
        )
    names = [feed.name] if count == 1 else [f"{feed.name}[{row}]" for row in range(count)]
    batch = request.create_batch(arrays, axis, names, feed.labels)
    request.inputs.check_shapes(batch.feed, feed.location)
    return replace(batch, expected_outputs=feed.expected_outputs)


def _truncate_samples(count: int, batch: DataBatch) -> DataBatch:
    """Count only the first `count` samples. The others stay in the feed as padding."""
    return replace(batch, sample_names=batch.sample_names[:count], labels=batch.labels and batch.labels[:count])


class _FeedValidator:
    """Validates feeds and accumulates their sample counts and shapes."""

    def __init__(self, request: DataRequest) -> None:
        self._request = request
        self._shapes = ShapeRanges(request.inputs)
        self._batch_count = self._sample_count = 0
        self._labelled = False

    def validate_feeds(self, feeds: Iterable[RawFeed]) -> Iterator[DataBatch]:
        for feed in feeds:
            if self._batch_count and self._labelled != (feed.labels is not None):
                raise DataError(
                    f"{feed.location} has {'no labels' if self._labelled else 'labels'}, unlike the feeds before it. "
                    "Label all of them or none.",
                    "inconsistent_labels",
                )
            batch = _convert_to_batch(feed, self._request)
            total = self._request.limit_sample_count(self._sample_count + len(batch.sample_names))
            batch = _truncate_samples(total - self._sample_count, batch)
            self._shapes.add_feed(batch.feed)
            self._batch_count += 1
            self._sample_count = total
            self._labelled = feed.labels is not None
            yield batch
            if self._sample_count == self._request.spec.samples:
                return

    def create_dataset(self, read_item: Callable[[int], DataBatch], source_name: str) -> LazyDataset:
        if not self._batch_count:
            raise DataError(f"{source_name} has no samples.", "no_samples")
        return LazyDataset(read_item, self._batch_count, self._sample_count, self._shapes, source_name, self._labelled)

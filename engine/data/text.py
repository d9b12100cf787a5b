"""Datasets of text: a .txt file, the columns of a table, or the built-in prompts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from ..support.errors import DataError
from .batching import BatchRanges, DataRequest, LazyDataset, ShapeRanges
from .dataset import DataBatch
from .discovery import DataSource
from .feeds import buffer_batches
from .label_tables import check_label_count, read_ordered_labels
from .labels import LabelEncoder
from .synthetic.sample_text import PROMPTS
from .text_encoding import StringEncoder, TokenEncoder
from .text_samples import TextSample, iter_text_samples


def open_text(source: DataSource, request: DataRequest) -> LazyDataset:
    path, classifies = source.path, request.inputs.infer_class_count() is not None
    iter_samples = partial(iter_text_samples, path, request.spec, generates=request.generates, classifies=classifies)
    entries = [(sample.line_number, sample.label) for sample in iter_samples()]
    if not entries:
        raise DataError(f"{path} contains no text.", "no_samples")
    line_numbers, label_names = zip(*entries, strict=True)
    labels = None
    if label_names[0] is not None:
        classes = LabelEncoder.from_request(request)
        labels = classes.encode_names(label_names, lambda index: f"{path}, line {line_numbers[index]}")
    elif source.label_path:
        labels = read_ordered_labels(source.label_path, LabelEncoder.from_request(request), line_numbers)
        check_label_count(labels, len(entries), source)
    return _open_samples(iter_samples, len(entries), labels, path, request)


def open_builtin_prompts(request: DataRequest) -> LazyDataset:
    """Return prompts for a model that generates text, when the recipe has no data."""
    samples = [TextSample(f"built-in prompt {index + 1}", (text,)) for index, text in enumerate(PROMPTS)]
    dataset = _open_samples(samples.__iter__, len(samples), None, Path("built-in prompts"), request)
    return replace(dataset, source_name=None, details=("built-in prompts", *dataset.details))


def _open_samples(
    iter_samples: Callable[[], Iterator[TextSample]],
    total_count: int,
    labels: Sequence[int] | None,
    path: Path,
    request: DataRequest,
) -> LazyDataset:
    string_input = next((item for item in request.inputs.required if item.dtype == ir.DataType.STRING), None)
    encoder = (
        StringEncoder(string_input, request) if string_input else TokenEncoder(path, next(iter_samples()), request)
    )
    axis = request.create_leading_batch_axis(encoder.primary_input) if encoder.has_batch_axis else None
    batches = BatchRanges(request.limit_sample_count(total_count), request.resolve_batch_size(axis))
    shapes = ShapeRanges(request.inputs)

    def generate_batches() -> Iterator[DataBatch]:
        groups = itertools.batched(
            itertools.islice(iter_samples(), batches.sample_count), batches.batch_size, strict=False
        )
        for index, samples in enumerate(request.progress.track_items(groups, f"Reading {path.name}", len(batches))):
            location = f"{path}, {samples[0].name}"
            feed = request.inputs.convert_feed(encoder.encode_samples(samples, index), location)
            batch_labels = labels and labels[batches[index].start : batches[index].stop]
            batch = request.create_batch(feed, axis, [sample.name for sample in samples], batch_labels)
            request.inputs.check_shapes(batch.feed, location)
            shapes.add_feed(batch.feed)
            references = tuple(sample.reference for sample in samples if sample.reference is not None)
            yield replace(batch, references=references) if len(references) == len(samples) else batch

    read_batch = buffer_batches(generate_batches(), path.name, request)
    return LazyDataset(
        read_batch, len(batches), batches.sample_count, shapes, path.name, labels is not None, encoder.details
    )

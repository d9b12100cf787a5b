"""A dataset of audio files."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..models import auxiliary_files
from ..models.model_directory import PREPROCESSOR_FILE, PROCESSOR_FILE, read_feature_extractor_settings
from ..support.errors import DataError
from .audio_clips import AudioClip, list_audio_clips
from .audio_features import create_feature_extractor, read_duration, read_waveform
from .batching import BatchRanges, DataRequest, LazyDataset, ShapeRanges
from .dataset import DataBatch
from .discovery import DataSource
from .feeds import buffer_batches
from .inputs import Array, ModelInput
from .label_tables import list_labelled_members
from .labels import LabelEncoder
from .synthetic.generator import FeedGenerator
from .synthetic.input_roles import InputRole, analyze_input_usage

_SAMPLE_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")


def open_audio(source: DataSource, request: DataRequest) -> LazyDataset:
    candidates = (
        auxiliary_files.find_auxiliary_file(request.model_location, name, request.progress)
        for name in (PREPROCESSOR_FILE, PROCESSOR_FILE)
    )
    settings_file = next(filter(None, candidates), None)
    settings = read_feature_extractor_settings(settings_file.parent) if settings_file else {}
    extractor = create_feature_extractor(settings, request.spec.sample_rate)
    audio_input, mask_input = _find_audio_inputs(request)
    rates = {
        item.name: np.full([1] * item.rank, extractor.sample_rate, item.dtype.numpy())
        for item in request.inputs.required
        if item.name.lower() in _SAMPLE_RATE_INPUTS and item.name not in request.spec.generate
    }
    names = {*rates, *(item.name for item in (audio_input, mask_input) if item)}
    complete_feed = FeedGenerator.create_feed_completer(names, "audio", request)
    axis = request.create_leading_batch_axis(audio_input) if audio_input.rank > 1 else None
    clips, labels = _select_clips(source, request)
    batches, shapes = BatchRanges(len(clips), request.resolve_batch_size(axis)), ShapeRanges(request.inputs)
    log_once = functools.cache(request.progress.log_message)
    fixed_length = request.get_axis_size((audio_input.dims or (None,))[-1])

    def compute_features(clip: AudioClip) -> Array:
        features = extractor.compute_features(read_waveform(clip.path, extractor.sample_rate, extractor.max_seconds))
        seconds = extractor.max_seconds
        if features.ndim == 1 and fixed_length:
            features, seconds = features[:fixed_length], fixed_length / extractor.sample_rate
        if read_duration(clip.path) > seconds:
            log_once(f"Some files of {source.path.name} are longer than {seconds:g} s, and are truncated.")
        return features

    def generate_batches() -> Iterator[DataBatch]:
        for index in request.progress.track_items(range(len(batches)), f"Reading {source.path.name}", len(batches)):
            selection = slice(batches[index].start, batches[index].stop)
            location = str(clips[selection][0].path)
            rows = list(map(compute_features, clips[selection]))
            values, mask = _pad_rows(rows, fixed_length if rows[0].ndim == 1 else None)
            if values.ndim == 2 and audio_input.rank == 3:
                values = values[:, None]
            feed = {audio_input.name: values} | ({mask_input.name: mask} if mask_input else {})
            feed = feed if axis else {name: array[0] for name, array in feed.items()}
            feed = request.inputs.convert_feed(complete_feed(feed | rates, index, mask.sum(1)), location)
            batch = request.create_batch(
                feed, axis, [clip.name for clip in clips[selection]], labels and labels[selection]
            )
            request.inputs.check_shapes(batch.feed, location)
            shapes.add_feed(batch.feed)
            references = tuple(clip.reference for clip in clips[selection] if clip.reference is not None)
            yield replace(batch, references=references or None)

    read_batch = buffer_batches(generate_batches(), source.path.name, request)
    details = (f"{extractor.description} at {extractor.sample_rate:,} Hz",)
    return LazyDataset(read_batch, len(batches), len(clips), shapes, source.path.name, labels is not None, details)


def _find_audio_inputs(request: DataRequest) -> tuple[ModelInput, ModelInput | None]:
    """Return the input for the waveform or its features, and the one for its mask, if there is one."""
    inputs = [item for item in request.inputs.required if item.name not in request.spec.generate and item.rank]
    roles = {item.name: analyze_input_usage(item, request.inputs).role for item in inputs}
    signals = [item for item in inputs if roles[item.name] is InputRole.SIGNAL and item.dtype.is_floating_point()]
    if not signals:
        raise DataError(f"The data is audio, but the model has no input for it: it takes {request.inputs}.")
    return signals[0], next((item for item in inputs if roles[item.name] is InputRole.MASK), None)


def _select_clips(source: DataSource, request: DataRequest) -> tuple[list[AudioClip], list[int] | None]:
    classifies = not request.generates and request.inputs.infer_class_count() is not None
    clips, labels = list_audio_clips(source, request.spec, classifies=classifies), None
    if clips[0].label is not None:
        names = [str(clip.label) for clip in clips]
        labels = LabelEncoder.from_request(request).encode_names(names, lambda index: str(clips[index].path))
    elif classifies:
        members, labels = list_labelled_members(source, request)
        clips = list(map({clip.name: clip for clip in clips}.__getitem__, members))
    indices = request.select_sample_indices(len(clips))
    return [clips[index] for index in indices], labels and [labels[index] for index in indices]


def _pad_rows(rows: Sequence[Array], length: int | None) -> tuple[Array, Array]:
    """Return `rows` zero-padded along their first axis to `length` or to the longest, and the mask of their data."""
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(length or lengths.max()) < lengths[:, None]
    values = np.zeros((*mask.shape, *rows[0].shape[1:]), np.float32)
    values[mask] = np.concatenate(rows)
    return values, mask

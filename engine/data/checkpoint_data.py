"""Use a recipe's data before its model is exported: to validate it, and as the example inputs of a module."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..models import image_metadata
from ..models.export.spec import GENERATION_TASKS, list_parameter_names
from ..models.model_directory import CONFIG_FILE, VOCABULARY_FILES, read_feature_extractor_settings, read_json_file
from ..support.errors import DataError
from ..support.progress import Progress
from ..support.temporary_directory import create_temporary_directory
from . import loader, tokenization
from .array_files import DEFAULT_ARRAY_NAME, load_arrays, open_arrays
from .audio_clips import list_audio_clips
from .audio_features import create_feature_extractor, read_duration
from .discovery import DataSource, find_source
from .feeds import LABEL_KEYS
from .spec import DataSpec
from .text_encoding import create_missing_tokenizer_error, format_sample, select_chat_template
from .text_samples import iter_text_samples

EXAMPLE_COUNT = 4


def validate_checkpoint_data(spec: DataSpec, checkpoint: Path, task: str | None, progress: Progress) -> None:
    """Raise the errors in the data that the checkpoint's config and tokenizer reveal."""
    source = find_source(spec.path, spec.labels) if spec.path else None
    config, audio_settings = read_json_file(checkpoint / CONFIG_FILE), read_feature_extractor_settings(checkpoint)
    data_format, takes_audio = source and source.data_format, "sampling_rate" in audio_settings
    takes_images = "vocab_size" not in config or (
        image_metadata.read_processor_settings(checkpoint) and not takes_audio
    )
    if (data_format == "text" and takes_audio) or (data_format == "images" and not takes_images):
        expected = "audio" if takes_audio else "text"
        raise DataError(f"{spec.path} holds {data_format}, but the model takes {expected}.", "wrong_data_format")
    tokenizer = None
    if spec.tokenizer or data_format == "text":
        tokenizer = tokenization.locate_tokenizer(spec, str(checkpoint), progress)
    if tokenizer:
        row_count = config.get("text_config", config).get("vocab_size")
        tokenization.check_vocabulary(tokenizer, row_count, str(checkpoint))
    if source and data_format == "text":
        # The export converts the other tokenizer formats.
        if tokenizer is None and not any((checkpoint / name).is_file() for name in VOCABULARY_FILES):
            raise create_missing_tokenizer_error(source.path)
        is_prompt = task == "generation" and not config.get("is_encoder_decoder")
        _validate_text(source.path, spec, tokenizer, generates=task in GENERATION_TASKS, is_prompt=is_prompt)
    elif source and data_format == "audio":
        create_feature_extractor(audio_settings, spec.sample_rate)
        for clip in list_audio_clips(source, spec, classifies=False):
            read_duration(clip.path)


def _validate_text(path: Path, spec: DataSpec, tokenizer: Path | None, *, generates: bool, is_prompt: bool) -> None:
    samples = iter_text_samples(path, spec, generates=generates, classifies=False)
    if (first_sample := next(samples, None)) is None:
        raise DataError(f"{path} contains no text.", "no_samples")
    template = select_chat_template(tokenizer, first_sample, spec, is_prompt) if tokenizer else None
    for sample in itertools.islice(itertools.chain([first_sample], samples), spec.samples):
        if tokenizer:
            format_sample(sample, template, path)


def read_example_feeds(spec: DataSpec) -> list[dict[str, Any]]:
    """Return the first few feeds of array, loader or image data. The other formats need the model's signature."""
    if spec.path is None:
        return []
    source = find_source(spec.path, spec.labels)
    return _convert_items(itertools.islice(_iter_items(source, spec), EXAMPLE_COUNT))


def peek_example_feeds(feeds: Any, module: Any) -> tuple[list[dict[str, Any]], Iterable[Any]]:
    """Return the first few of a caller's `feeds`, and an iterable of them all.

    As in PyTorch, a tuple of tensors that matches the parameters of `module` is one feed.
    """
    if isinstance(feeds, tuple) and len(feeds) > 1 and all(hasattr(item, "__array__") for item in feeds):
        names = list_parameter_names(module)
        feeds = dict(zip(names, feeds, strict=False)) if len(names) >= len(feeds) else feeds
    items = iter(loader.ensure_feed_iterable(feeds))
    first_items = list(itertools.islice(items, EXAMPLE_COUNT))
    return _convert_items(first_items), itertools.chain(first_items, items)


def _convert_items(items: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the inputs of feeds and (feed, label) pairs."""
    feeds = (loader.split_item(item, f"feed {index}")[0] for index, item in enumerate(items))
    return [{name: value for name, value in feed.items() if name not in LABEL_KEYS} for feed in feeds]


def _iter_items(source: DataSource, spec: DataSpec) -> Iterable[Mapping[str, Any]]:
    match source.data_format:
        case "loader":
            return loader.iter_loader_items(source)
        case "feed files":
            return (load_arrays(source.path / name) for name in source.members)
        case "arrays":
            with create_temporary_directory() as directory:
                arrays = open_arrays(source.path, directory)
                axis, size = spec.batch_axis or 0, spec.batch_size or 1
                return [
                    {
                        name: array.read_array(axis, slice(size))
                        if axis != "none" and len(array.shape) > axis
                        else array.read_array()
                        for name, array in arrays.items()
                    }
                ]
        case "images" if spec.image and spec.image.final_size:
            channel_count = 1 if spec.image.apply_preset().channels == "gray" else 3
            shape = (1, channel_count, *spec.image.final_size)
            return [{DEFAULT_ARRAY_NAME: np.random.default_rng(0).standard_normal(shape, np.float32)}]
    return []

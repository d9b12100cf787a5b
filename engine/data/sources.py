"""Open the data of a recipe or a caller, and validate it against the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import onnx_ir as ir

from burnish.passes import axis_expressions

from ..support.errors import DataError
from ..support.progress import Progress
from . import arrays, audio, feeds, images, loader, tensor_files, text, tokenization
from .batching import DataRequest, LazyDataset
from .dataset import Dataset
from .discovery import find_source
from .extremes import ExtremeFeeds
from .inputs import InputSignature
from .spec import DataSpec
from .synthetic import generator
from .synthetic.dynamic_dimensions import list_fallback_sizes
from .synthetic.input_roles import InputRole, analyze_input_usage

_READERS = {
    "arrays": arrays.open_array_file,
    "feed files": feeds.open_feed_files,
    "test sets": tensor_files.open_test_sets,
    "images": images.open_images,
    "audio": audio.open_audio,
    "text": text.open_text,
    "loader": loader.open_loader,
}


def open_data(
    spec: DataSpec,
    model: ir.Model,
    temporary_directory: Path,
    progress: Progress,
    axes: Mapping[str, int] = MappingProxyType({}),
    *,
    lossy: bool = False,
    model_location: str = "",
    task: str | None = None,
) -> Dataset:
    """`axes` are the sizes that the rest of the recipe fixes, by axis name.

    `temporary_directory` must outlive the dataset. With `lossy`, the data decides the verdict on a lossy change.
    `model_location` is the result of `get_search_location`. For the `task` `encoder_decoder`, `model` is the encoder.
    """
    sizes = {**axes, **spec.axes}
    inputs = _create_signature(model, task)
    create_request = partial(
        DataRequest, spec, inputs, temporary_directory, progress, sizes, lossy, model_location, task
    )
    _check_axis_names(create_request(), axes)
    dataset = _open_request(create_request())

    def iter_alternatives() -> Iterator[Dataset]:
        for size in list_fallback_sizes(model):
            with suppress(DataError):  # The size is beyond the limits.
                if (alternative := _open_request(create_request(size))).description != dataset.description:
                    yield alternative

    return replace(dataset, iter_alternatives=iter_alternatives) if dataset.generated else dataset


def _open_request(request: DataRequest) -> LazyDataset:
    batches = _open_dataset(request)
    return replace(
        batches,
        sorted_classes=len(request.sorted_classes),
        unscaled_inputs=tuple(request.unscaled_inputs),
        extreme_feeds=ExtremeFeeds(lambda: batches[0].feed, request.extremes),
    )


def _open_dataset(request: DataRequest) -> LazyDataset:
    spec = request.spec
    if spec.path is None:
        takes_tokens = request.generates and _list_inputs_with_role(request.inputs, InputRole.TOKENS)
        if takes_tokens and tokenization.locate_tokenizer(spec, request.model_location, request.progress):
            return text.open_builtin_prompts(request)
        return generator.open_synthetic_data(request)
    source = find_source(spec.path, spec.labels)

    if spec.generate and source.data_format not in ("text", "images", "audio"):
        raise DataError(f"`data.generate` conflicts with {source.path}, which provides every input. Remove one.")
    return _READERS[source.data_format](source, request)


def open_feeds(
    items: Iterable[Any],
    model: ir.Model,
    temporary_directory: Path,
    spec: DataSpec | None = None,
    task: str | None = None,
) -> Dataset:
    """Open one feed, or an iterable of feeds or (feed, label) pairs, which is consumed once."""
    request = DataRequest(
        spec or DataSpec(), _create_signature(model, task), temporary_directory, Progress(), {}, task=task
    )
    return loader.open_items(loader.ensure_feed_iterable(items), "Python", request)


def _create_signature(model: ir.Model, task: str | None) -> InputSignature:
    """The data of a decoder is its prompts and their padding. The task makes the positions and the cache."""
    inputs = InputSignature(model)
    if task != "generation":
        return inputs
    if not (token_names := _list_inputs_with_role(inputs, InputRole.TOKENS)):
        raise DataError(f"`task: generation` needs an input for token ids, but the model takes {inputs}.")
    return inputs.select_inputs(token_names[:1], _list_inputs_with_role(inputs, InputRole.MASK)[:1])


def _list_inputs_with_role(inputs: InputSignature, role: InputRole) -> list[str]:
    return [item.name for item in inputs.required if analyze_input_usage(item, inputs).role is role]


def _check_axis_names(request: DataRequest, fixed_axes: Mapping[str, int]) -> None:
    names = axis_expressions.list_axis_names(dim for item in request.inputs.by_name.values() for dim in item.dims or ())
    for name in sorted(request.spec.axes.keys() - names - fixed_axes.keys()):
        hint = f"Its dynamic axes are: {', '.join(sorted(names))}." if names else "It has none with a name."
        raise DataError(f"`data.axes`: the model has no dynamic axis '{name}'. {hint}")

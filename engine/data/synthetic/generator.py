"""Generate seeded inputs that are valid for the model."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ...models.image_metadata import METADATA_KEY
from ...support.errors import DataError
from ..batching import BatchRanges, DataRequest, LazyDataset, ShapeRanges
from ..cost import MAX_ACTIVATION_BYTES
from ..dataset import DataBatch
from ..extremes import list_range_extremes
from ..image_transforms import ImageInput
from ..inputs import Array, ModelInput, Shape, format_dims, format_truncated_list
from ..spec import GenerateSpec
from ..tokenization import MIN_WORD_VOCABULARY_SIZE
from .dynamic_dimensions import SEQUENCE_LENGTHS, InputShapeResolver
from .images import generate_natural_image
from .input_dataflow import is_cast_to_float
from .input_roles import InputRole, analyze_input_usage, has_known_scale
from .tokens import MIN_SEQUENCE_LENGTH, create_zipf_tokens, load_text_tokens
from .values import BatchValueGenerator

MAX_FEED_BYTES = 512 << 20
MAX_DATASET_BYTES = 16 << 30
MAX_SAMPLE_COUNT = 200_000

_DERIVABLE_ROLES = (
    InputRole.POSITIONS,
    InputRole.KV_CACHE,
    InputRole.USE_CACHE_FLAG,
    InputRole.LENGTH,
    InputRole.IMAGE_SIZE,
)
_MAGNITUDE_ROLES = (
    InputRole.SIGNAL,
    InputRole.KV_CACHE,
    InputRole.POSITIVE,
    InputRole.FRACTION,
    InputRole.SMALL_INTEGER,
)
_TOKEN_FEED_ROWS = 64
_TOKEN_FEED_BATCH_INDEX = SEQUENCE_LENGTHS.index(24)
_TOKEN_FEED_ACTIVATION_BYTES = 64 << 20
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")

FeedCompleter = Callable[..., dict[str, Any]]
"""`FeedGenerator.complete_feed`, or the identity if no input is missing."""


def open_synthetic_data(request: DataRequest) -> LazyDataset:
    generator, axis = FeedGenerator(request), request.batch_axis
    first_shapes = generator.shape_resolver.resolve_shapes(0, {})
    if axis and not first_shapes[axis.primary_input.name][axis.axis_index]:
        axis = None
    batch_size = first_shapes[axis.primary_input.name][axis.axis_index] if axis else 1
    batches = BatchRanges(request.spec.samples or batch_size * len(SEQUENCE_LENGTHS), batch_size)
    generator.limit_cost(batches)
    shapes = ShapeRanges(request.inputs)
    for index in range(min(len(batches), len(SEQUENCE_LENGTHS))):
        for name, shape in generator.shape_resolver.resolve_shapes(index, {}).items():
            shapes.add_shape(name, shape)

    def read_batch(index: int) -> DataBatch:
        names = [f"generated {sample_index}" for sample_index in batches[index]]
        return request.create_batch(generator.complete_feed({}, index), axis, names)

    read_batch(0)  # Rejects an invalid `value` or `range` before any work.
    generator.record_input_ranges()
    generator.record_token_feed()
    details = generator.describe_values()
    return LazyDataset(read_batch, len(batches), batches.sample_count, shapes, None, details=details)


class FeedGenerator:
    """Generates each input deterministically from the seed, the batch index and the input name."""

    def __init__(self, request: DataRequest, provided: Collection[str] = ()) -> None:
        """`provided` names the inputs that come from real data."""
        self._request, self._specs, inputs = request, request.spec.generate, request.inputs
        inputs.check_known_names(self._specs, "`data.generate`")
        generated = [item for item in inputs.by_name.values() if item.required or item.name in self._specs]
        self._usages = {item.name: analyze_input_usage(item, inputs) for item in generated}
        shapes = {name: self._get_explicit_shape(name, options) for name, options in self._specs.items()}
        explicit_shapes = {name: shape for name, shape in shapes.items() if shape is not None}
        self._has_explicit_shapes = any(explicit_shapes.values())
        self._image_input = image_input = _find_image_input(request)
        if image_input and image_input.size:
            shape = image_input.get_input_shape(request.resolve_batch_size(request.batch_axis), image_input.size)
            explicit_shapes.setdefault(image_input.model_input.name, shape)
        self.shape_resolver = InputShapeResolver(self._usages, request, explicit_shapes)
        explicit = {*provided, *(name for name, spec in self._specs.items() if spec.range or spec.value is not None)}
        self._inferred_usages = {name: usage for name, usage in self._usages.items() if name not in explicit}
        self._text_tokens = load_text_tokens(self._inferred_usages, request)

    @classmethod
    def create_feed_completer(cls, provided: Collection[str], data_format: str, request: DataRequest) -> FeedCompleter:
        """Return a function that adds the inputs not `provided`. Each must be derivable or in `data.generate`."""
        missing = [item.name for item in request.inputs.required if item.name not in provided]
        if not missing and not request.spec.generate:
            return lambda feed, *_: feed
        generator = cls(request, provided)
        unspecified = (name for name in missing if name not in request.spec.generate)
        unresolved = [name for name in unspecified if generator._usages[name].role not in _DERIVABLE_ROLES]
        if unresolved:
            raise DataError(
                f"The {data_format} data has no value for the input {format_truncated_list(unresolved)}. "
                f"Set it, as in `data.generate.{unresolved[0]}: {{value: 1}}`, or use a loader."
            )
        generator.record_input_ranges(provided)
        return generator.complete_feed

    def complete_feed(self, feed: Mapping[str, Any], index: int, valid_lengths: Array | None = None) -> dict[str, Any]:
        """Return `feed` with its missing inputs generated."""
        shapes = self.shape_resolver.resolve_shapes(index, {name: array.shape for name, array in feed.items()})
        value_generator = BatchValueGenerator(
            self._request, self._usages, self.shape_resolver, index, shapes, valid_lengths, self._text_tokens
        )
        return {name: feed[name] if name in feed else self._generate_input(name, value_generator) for name in shapes}

    def limit_cost(self, batches: BatchRanges) -> None:
        """Reduce the sizes that Burnish chose, then raise `DataError` if a size limit is still exceeded."""
        if batches.sample_count > MAX_SAMPLE_COUNT:
            raise DataError(
                f"{batches.sample_count:,} samples is too large to generate: the limit is {MAX_SAMPLE_COUNT:,}. "
                "Lower `data.samples` or the batch size."
            )
        index = max(range(min(len(batches), len(SEQUENCE_LENGTHS))), key=SEQUENCE_LENGTHS.__getitem__)
        # Checked first, since shape inference would overflow int64.
        self._check_feed_size(self.shape_resolver.resolve_shapes(index, {}), MAX_DATASET_BYTES)
        activation_bytes = self.shape_resolver.reduce_to_budget(index) or 0
        shapes = self.shape_resolver.resolve_shapes(index, {})
        total_bytes = self._check_feed_size(shapes, MAX_FEED_BYTES) * len(batches)
        if activation_bytes > MAX_ACTIVATION_BYTES:
            raise _create_size_error(shapes, "the largest activation", activation_bytes, MAX_ACTIVATION_BYTES)
        if total_bytes > MAX_DATASET_BYTES:
            raise _create_size_error(shapes, f"`data.samples: {batches.sample_count}`", total_bytes, MAX_DATASET_BYTES)

    def _check_feed_size(self, shapes: Mapping[str, Shape], limit: int) -> int:
        """Return the bytes of one feed, which must not exceed `limit`."""
        inputs = self._request.inputs.by_name
        size = sum(math.prod(shape) * inputs[name].dtype.numpy().itemsize for name, shape in shapes.items())
        if size > limit:
            raise _create_size_error(shapes, "one feed", size, MAX_FEED_BYTES)
        return size

    def record_input_ranges(self, provided: Collection[str] = ()) -> None:
        """Fill the request's `unscaled_inputs` and `extremes` for the inputs that real data has not `provided`."""
        request, ranges = self._request, {}
        for name, usage in self._usages.items():
            model_input, options = request.inputs.by_name[name], self._specs.get(name, GenerateSpec())
            if name in provided or options.value is not None:
                continue
            is_float = model_input.dtype.is_floating_point()
            if options.range is not None:
                if usage.role in _MAGNITUDE_ROLES and (is_float or is_cast_to_float(model_input.value)):
                    low, high = options.range
                    ranges[name] = (low, high) if is_float else (math.ceil(low), math.floor(high))
            elif self._image_input and self._image_input.model_input is model_input:
                if request.is_lossy:
                    self._image_input.check_normalization()
                request.extremes.update(self._image_input.list_extremes())
                request.unscaled_inputs.extend([] if self._image_input.normalization_origin else [name])
            elif usage.role is InputRole.SIGNAL and model_input.dtype.is_integer():
                ranges[name] = (int(model_input.dtype.min), int(model_input.dtype.max))
            elif not has_known_scale(model_input, usage, request.inputs) and not self._is_empty_cache(name):
                request.unscaled_inputs.append(name)
        tensors = {name: bounds for name, bounds in ranges.items() if not request.inputs.by_name[name].is_sequence}
        request.extremes.update(list_range_extremes(tensors))

    def record_token_feed(self) -> None:
        """Add a large batch of short token sequences to the request's `extremes`, if the batch size is dynamic."""
        request, axis, index = self._request, self._request.batch_axis, _TOKEN_FEED_BATCH_INDEX
        usage = self._inferred_usages.get(axis.primary_input.name) if axis else None
        if not (axis and usage) or usage.role is not InputRole.TOKENS or request.get_fixed_batch_size(axis):
            return
        text = self._text_tokens.get(axis.primary_input.name)
        if self._has_explicit_shapes or (text is None and (usage.table_size or 0) < MIN_WORD_VOCABULARY_SIZE):
            return
        name, shapes = axis.primary_input.name, self.shape_resolver.resolve_shapes(index, {})

        if axis.axis_index or len(shapes[name]) != 2 or shapes[name][1] < MIN_SEQUENCE_LENGTH:
            return

        def generate_feed(_: Mapping[str, Any]) -> dict[str, Any]:
            row_count, length = shapes[name]
            row_bytes = (self.shape_resolver.probe.estimate_largest_activation(shapes) or 1) / row_count
            row_count = min(_TOKEN_FEED_ROWS, math.ceil(_TOKEN_FEED_ACTIVATION_BYTES / row_bytes))
            if text:
                ids, lengths = text.pad_sentences((row_count, length))
            else:
                random = np.random.default_rng(request.spec.seed)
                ids = create_zipf_tokens(usage).generate_frequent_tokens((row_count, length), random)
                lengths = np.full(row_count, length)
            return self.complete_feed({name: ids.astype(axis.primary_input.dtype.numpy())}, index, lengths)

        request.extremes["a batch of sentences" if text else "sequences of frequent tokens"] = generate_feed

    def describe_values(self) -> tuple[str, ...]:
        """Return the clauses that the dataset's description adds about the generated values."""
        clauses = []
        if self._image_input and self._image_input.model_input.name in self._inferred_usages:
            clauses.append(self._image_input.describe_preprocessing())
        if self._text_tokens:
            clauses.append("token ids: built-in sentences, tokenized")
        elif any(usage.role is InputRole.TOKENS for usage in self._inferred_usages.values()):
            clauses.append("token ids: Zipf-distributed")
        return tuple(clauses)

    def _is_empty_cache(self, name: str) -> bool:
        is_cache = self._usages[name].role is InputRole.KV_CACHE
        return is_cache and not math.prod(self.shape_resolver.resolve_shapes(0, {})[name])

    def _get_explicit_shape(self, name: str, options: GenerateSpec) -> Shape | None:
        model_input, shape = self._request.inputs.by_name[name], options.shape
        if shape is None and isinstance(options.value, tuple) and model_input.rank <= 1 and not model_input.is_sequence:
            shape = (len(options.value),) if model_input.dims != () else None
        if shape is not None and not model_input.accepts_shape(shape):
            raise model_input.create_shape_error(shape, f"`data.generate.{name}`")
        return shape

    def _generate_input(self, name: str, value_generator: BatchValueGenerator) -> Any:
        model_input, shape = self._request.inputs.by_name[name], value_generator.shapes[name]
        self._check_feed_size({name: shape}, MAX_FEED_BYTES)
        random = np.random.default_rng(
            [self._request.spec.seed, value_generator.batch_index, zlib.crc32(name.encode())]
        )
        options, location = self._specs.get(name, GenerateSpec()), f"`data.generate.{name}`"

        def generate_tensor() -> Any:
            if options.value is not None:
                return _create_constant_array(model_input, options.value, shape, location)
            if options.range is not None:
                return _sample_uniform(model_input, options.range, shape, random, location)
            if model_input.dtype == ir.DataType.STRING:
                return np.array(random.choice(_WORDS, shape), object)
            if self._image_input and self._image_input.model_input is model_input:
                values = self._image_input.generate_input(partial(generate_natural_image, random=random), shape)
            else:
                values = value_generator.generate_values(model_input, random)
            return np.broadcast_to(values, shape).astype(model_input.dtype.numpy(), order="C")

        return [generate_tensor(), generate_tensor()] if model_input.is_sequence else generate_tensor()


def _find_image_input(request: DataRequest) -> ImageInput | None:
    """Return the image input, if `data.image` or the model's metadata gives its preprocessing."""
    if request.spec.image is None and METADATA_KEY not in request.inputs.model.metadata_props:
        return None

    if request.spec.image is not None:
        return ImageInput.from_request(request)
    with suppress(DataError):  # Metadata that does not fit the input leaves its scale unknown.
        return ImageInput.from_request(request)
    return None


def _create_size_error(shapes: Mapping[str, Shape], subject: str, size: int, limit: int) -> DataError:
    inputs = format_truncated_list([f"'{name}' {format_dims(shape)}" for name, shape in shapes.items()])
    return DataError(
        f"The input {inputs} is too large to generate: {subject} takes {size >> 20:,} MiB, and the limit is "
        f"{limit >> 20:,} MiB. Set smaller sizes in `data.axes` or `data.generate`, or give real inputs with --data."
    )


def _create_constant_array(model_input: ModelInput, value: Any, shape: Shape, location: str) -> Array:
    array = dataclasses.replace(model_input, is_sequence=False).convert_data(value, location)
    if array.size == math.prod(shape):
        return np.reshape(array, shape)
    if array.ndim and array.shape != shape[-1:]:
        raise DataError(f"{location}: {array.size} values do not fill the shape {format_dims(shape)} or its last axis.")
    return np.array(np.broadcast_to(array, shape), order="C")


def _sample_uniform(
    model_input: ModelInput, bounds: tuple[float, ...], shape: Shape, random: np.random.Generator, location: str
) -> Array:
    (low, high), dtype = bounds, model_input.dtype
    if dtype.is_floating_point() and dtype.min <= low <= high <= dtype.max:
        return np.array(random.uniform(low, high, shape), dtype.numpy())
    if dtype.is_integer() or dtype == ir.DataType.BOOL:
        type_min, type_max = (dtype.min, dtype.max) if dtype.is_integer() else (0, 1)
        if type_min <= low <= high <= type_max and math.ceil(low) <= high:
            return np.array(random.integers(math.ceil(low), math.floor(high), shape, endpoint=True), dtype.numpy())
    raise DataError(f"{location}: [{low:g}, {high:g}] does not fit {model_input.type_name}.", "range_out_of_type")

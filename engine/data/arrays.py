"""A dataset in one .npz or .npy file."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..support.errors import DataError
from .array_files import StoredArray, open_arrays
from .batch_axis import BatchAxis, is_batch_name
from .batching import BatchRanges, DataRequest, LazyDataset, ShapeRanges
from .dataset import DataBatch
from .discovery import DataSource
from .feeds import RawFeed, open_indexed_feeds, split_inputs_and_labels
from .inputs import format_dims
from .label_tables import check_label_count, read_ordered_labels
from .labels import LabelEncoder

StoredArrays = Mapping[str, StoredArray]


def open_array_file(source: DataSource, request: DataRequest) -> LazyDataset:
    location = str(source.path)
    stored = open_arrays(source.path, request.temporary_directory)
    arrays, stored_labels = split_inputs_and_labels(stored, request, location)
    request.inputs.check_feed_names(arrays, location)
    arrays = {name: arrays[name] for name in request.inputs.by_name if name in arrays}
    labels = None
    if source.label_path:
        labels = read_ordered_labels(source.label_path, LabelEncoder.from_request(request))
    elif stored_labels:
        labels = LabelEncoder.from_request(request).encode_array(stored_labels.read_array(), f"{location}: 'labels'")
    request = request.infer_input_ranks(arrays)
    axis = _find_split_axis(arrays, request, location)
    if axis is None:
        return _open_unsplit_feeds(arrays, labels, source, request)
    return _split_into_batches(arrays, labels, axis, source, request)


def _find_split_axis(arrays: StoredArrays, request: DataRequest, location: str) -> BatchAxis | None:
    axis, inputs = request.candidate_axis, request.inputs.by_name
    if axis is None:
        return None
    shape, dynamic = arrays[axis.primary_input.name].shape, not isinstance(axis.dim, int)
    if not axis.primary_input.accepts_shape(shape, ignored_axis=axis.axis_index):
        if dynamic and axis.is_unambiguous:
            raise axis.primary_input.create_shape_error(shape, location)
        return None
    all_shapes_match = all(inputs[name].accepts_shape(array.shape) for name, array in arrays.items())
    # Leading axes may be unrelated, as for boxes and points, unless they share a name.
    unrelated = any(
        arrays[name].shape[index] != shape[axis.axis_index] and inputs[name].get_dim(index) != axis.dim
        for name, index in axis.index_by_input.items()
        if all_shapes_match and name in arrays
    )
    if unrelated:
        return None
    if axis.is_unambiguous:
        return axis
    if not dynamic:
        return None if all_shapes_match or axis.primary_input.rank == 1 else axis
    if shape[0] == 1:
        return None
    named_axis = next((index for index, dim in enumerate(axis.primary_input.dims or ()) if is_batch_name(dim)), 0)
    raise DataError(
        f"{location}: axis 0 of input {axis.primary_input} may not be a batch axis, and the array is "
        f"{format_dims(shape)}. Set `data.batch_axis: {named_axis}` if the samples lie along that axis, "
        "or `data.batch_axis: none` if the arrays are a single feed.",
        "ambiguous_batch_axis",
    )


def _find_stacked_lengths(arrays: StoredArrays, request: DataRequest, location: str) -> dict[str, int]:
    """Return the length of each array that has one axis more than its input, and so one entry per feed."""
    lengths = {}
    for name, array in arrays.items():
        model_input = request.inputs.by_name[name]
        if not model_input.is_sequence and not model_input.accepts_shape(array.shape):
            if not array.shape or not model_input.accepts_shape(array.shape[1:]):
                raise model_input.create_shape_error(array.shape, location)
            lengths[name] = array.shape[0]
    return lengths


def _get_common_length(lengths: Mapping[str, int], location: str) -> int:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"'{name}' has {length:,}" for name, length in lengths.items())
        raise DataError(f"{location}: the sample counts must be equal, but {counts}.", "sample_count_mismatch")
    length = next(iter(lengths.values()), 1)
    if length == 0:
        raise DataError(f"{location} has no samples.", "no_samples")
    return length


def _open_unsplit_feeds(
    arrays: StoredArrays, labels: Sequence[int] | None, source: DataSource, request: DataRequest
) -> LazyDataset:
    location = str(source.path)
    stacked = _find_stacked_lengths(arrays, request, location)
    count = _get_common_length(stacked, location)
    labels_per_feed = max(1, len(labels or ()) // count)
    check_label_count(labels, count * labels_per_feed, source)

    def read_item(index: int) -> RawFeed:
        feed = {name: array.read_array(0, index if name in stacked else None) for name, array in arrays.items()}
        feed_labels = None if labels is None else labels[index * labels_per_feed : (index + 1) * labels_per_feed]
        return RawFeed(feed, f"row {index}" if stacked else source.path.name, location, feed_labels)

    return open_indexed_feeds(read_item, count, source.path.name, request)


def _split_into_batches(
    arrays: StoredArrays, labels: Sequence[int] | None, axis: BatchAxis, source: DataSource, request: DataRequest
) -> LazyDataset:
    location, inputs, size = str(source.path), request.inputs.by_name, request.resolve_batch_size(axis)
    lengths = {
        name: arrays[name].shape[index]
        for name, index in axis.index_by_input.items()
        if name in arrays and inputs[name].accepts_shape(arrays[name].shape, ignored_axis=index)
    }
    if isinstance(axis.dim, int):  # An array of exactly one batch, beside longer ones, is shared by all batches.
        lengths = {name: length for name, length in lengths.items() if length != size} or lengths
    unsplit = {name: array for name, array in arrays.items() if name not in lengths}
    stacked = _find_stacked_lengths(unsplit, request, location)
    if stacked and size > 1:
        name = next(iter(stacked))
        raise inputs[name].create_shape_error(arrays[name].shape, location)
    total = _get_common_length(lengths | stacked, location)
    check_label_count(labels, total, source)
    batches = BatchRanges(request.limit_sample_count(total), size)

    def read_item(index: int) -> DataBatch:
        rows = slice(batches[index].start, batches[index].stop)
        feed: dict[str, Any] = {
            name: array.read_array(axis.index_by_input[name], rows)
            if name in lengths
            else array.read_array(0, index if name in stacked else None)
            for name, array in arrays.items()
        }
        names = [f"row {row}" for row in batches[index]]
        return request.create_batch(request.inputs.convert_feed(feed, location), axis, names, labels and labels[rows])

    # A type conversion can fail on a single value, so it is checked on every batch.
    narrowed = any(array.dtype != inputs[name].dtype.numpy() for name, array in arrays.items())
    shapes = ShapeRanges(request.inputs)
    for index in range(len(batches)) if narrowed else {0, len(batches) - 1}:
        feed = read_item(index).feed
        request.inputs.check_shapes(feed, location)
        shapes.add_feed(feed)
    return LazyDataset(read_item, len(batches), batches.sample_count, shapes, source.path.name, labels is not None)

"""Datasets from a user's loader function or Python iterable."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..support import plugin_loader
from ..support.errors import DataError
from .array_files import DEFAULT_ARRAY_NAME
from .batching import DataRequest, LazyDataset
from .discovery import DataSource
from .feeds import RawFeed, buffer_feeds, split_inputs_and_labels
from .labels import LabelEncoder


def open_loader(source: DataSource, request: DataRequest) -> LazyDataset:
    if source.label_path:
        raise DataError("`data.labels` cannot be used with a loader. Yield (feed, label) pairs instead.")
    return open_items(iter_loader_items(source), source.path.name, request)


def iter_loader_items(source: DataSource) -> Iterator[Any]:
    function = plugin_loader.load_symbol(str(source.path))
    try:
        result = function()
        if not isinstance(result, Iterable):
            raise TypeError(f"it must yield feeds, but it returned {type(result).__name__}")
        yield from ensure_feed_iterable(result)
    except (Exception, SystemExit) as error:
        file, _ = plugin_loader.split_symbol_reference(str(source.path))
        raise DataError(f"The loader failed: {plugin_loader.describe_failure(error, file)}") from error


def ensure_feed_iterable(feeds: Iterable[Any]) -> Iterable[Any]:
    return [feeds] if _is_feed(feeds) else feeds


def open_items(items: Iterable[Any], source_name: str, request: DataRequest) -> LazyDataset:
    """Each item is a feed or a (feed, label) pair. For a model with one input, a bare array is a feed."""
    classes = LabelEncoder.from_request(request)

    def convert_item(index: int, item: Any) -> RawFeed:
        location = f"{source_name}, feed {index}"
        named, label = split_item(item, location)
        arrays, embedded_label = split_inputs_and_labels(named, request, location)
        label = embedded_label if label is None or request.spec.labels == "none" else label
        labels = None if label is None else classes.encode_array(label, location)
        return RawFeed(arrays, f"feed {index}", location, labels)

    return buffer_feeds((convert_item(index, item) for index, item in enumerate(items)), source_name, request)


def split_item(item: Any, location: str) -> tuple[dict[str, Any], Any]:
    """Return the arrays of a feed or a (feed, label) pair by name, and the label, if any."""
    label = None
    if isinstance(item, tuple | list) and len(item) == 2 and _is_feed(item[0]):
        item, label = item
    if not _is_feed(item):
        raise DataError(
            f"{location} is of type {type(item).__name__}. Expected a dict of arrays, or (dict, label).", "invalid_feed"
        )
    named = item if isinstance(item, Mapping) else {DEFAULT_ARRAY_NAME: item}
    return {name: _detach_tensor(value) for name, value in named.items()}, _detach_tensor(label)


def _detach_tensor(value: Any) -> Any:
    """NumPy cannot convert a PyTorch tensor that has a gradient or is on a GPU."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def _is_feed(item: Any) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "__array__")

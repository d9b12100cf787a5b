"""Select the feeds on which the pass calibrates and measures sensitivity. A row is a token, patch or frame."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..context import Tensors
from ..graph import traversal
from ..graph.lazy_tensors import Array

_MAX_FEED_BYTES = 256 << 20
_MAX_PROBE_LENGTH = 32
_MASK_NAME = "attention_mask"


@dataclass(frozen=True)
class FeedSelector:
    model: ir.Model
    channel_count: int
    """The typical width of a layer's input, from which the rows of an image or a spectrogram are estimated."""

    def count_rows(self, feed: Tensors) -> int:
        tensor = self._get_primary_input(feed)
        if tensor.dtype.kind not in "iu" or tensor.ndim > 2:
            return max(tensor.size // self.channel_count, 1)
        return len(select_unpadded_rows(tensor[..., None], feed))

    def take_feeds(self, feeds: Iterable[Tensors], row_count: int) -> list[Tensors]:
        """Return the first of `feeds`, until they have `row_count` rows or fill the memory budget."""
        selected, sizes = [], dict[int, int]()
        for feed in feeds if row_count > 0 else ():
            selected.append(feed)
            row_count -= self.count_rows(feed)
            sizes |= {id(tensor): getattr(tensor, "nbytes", 0) for tensor in feed.values()}
            if row_count <= 0 or sum(sizes.values()) > _MAX_FEED_BYTES:
                break
        return selected

    def iter_cropped_feeds(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        """Yield short parts of `feeds`, taking from each in turn. Only dynamic batch and token axes are cropped."""
        parts = [self._split_feed(feed) for feed in feeds]
        while parts:
            heads = [(part, next(part, None)) for part in parts]
            parts = [part for part, head in heads if head is not None]
            yield from (head for _, head in heads if head is not None)

    def _split_feed(self, feed: Tensors) -> Iterator[Tensors]:
        primary, mask = self._get_primary_input(feed), feed.get(_MASK_NAME)
        if primary.ndim < 2:
            yield feed
            return
        batch_size, length = primary.shape[:2]
        batch_names = self._find_dynamic_inputs(feed, 0, batch_size)
        token_names = self._find_dynamic_inputs(feed, 1, length) if primary.dtype.kind in "iu" else []
        has_mask = mask is not None and mask.shape == primary.shape
        # A longer mask means that the feed continues a cache, whose length the cropped mask would have to include.
        token_names = [name for name in token_names if feed[name].ndim == 2 and (has_mask or mask is None)]
        step = math.ceil(_MAX_PROBE_LENGTH * batch_size / max(self.count_rows(feed), 1)) if batch_names else batch_size
        for start in range(0, batch_size, step):
            part = {**feed, **{name: feed[name][start : start + step] for name in batch_names}}
            # The first token is an attention sink or a class token. Those after it may be the same in every prompt.
            columns = np.flatnonzero(part[_MASK_NAME].any(0)) if has_mask else np.arange(length)
            columns = np.concatenate([columns[:1], columns[1:][1 - _MAX_PROBE_LENGTH :]])
            yield part | {name: part[name][:, columns] for name in token_names}

    def _find_dynamic_inputs(self, feed: Tensors, axis: int, size: int) -> list[str]:
        return [
            value.name
            for value in self.model.graph.inputs
            if value.name and isinstance(tensor := feed.get(value.name), np.ndarray)
            if tensor.ndim > axis and tensor.shape[axis] == size
            if (sizes := traversal.get_static_sizes(value)) is None or sizes[axis] is None
        ]

    def _get_primary_input(self, feed: Tensors) -> Array:
        tensors = [feed.get(value.name or "") for value in self.model.graph.inputs]
        arrays = [tensor for tensor in (feed.get("input_ids"), *tensors) if isinstance(tensor, np.ndarray)]
        return arrays[0] if arrays else np.zeros(())


def select_unpadded_rows(tensor: Array, feed: Tensors) -> Array:
    """Flatten `tensor` to [rows, channels], without the positions that the attention mask of `feed` excludes."""
    rows, mask = tensor.reshape(-1, tensor.shape[-1]), feed.get(_MASK_NAME)
    if mask is None or tensor.shape[:-1] not in (mask.shape, (mask.size,)) or mask.all() or mask.min() < 0:
        return rows
    selected: Array = rows[mask.reshape(-1) != 0]
    return selected

"""Coverage feeds for the uses of a generating model that its data does not exercise."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..data.coverage_feeds import CoverageCase
from ..data.dataset import DataBatch, Dataset
from ..metrics.functions import Array
from .decoder_interface import Role
from .generation import GenerationTask

_LONG_PROMPT_LENGTH = 256


def derive_generation_cases(
    task: GenerationTask, dataset: Dataset, batches: Sequence[int], max_length: int | None
) -> Iterator[CoverageCase]:
    """Yield a padded batch of two samples, and a prompt of one token and a long one, made from `batches`.

    `max_length` is the longest sequence that `target.shapes` declares.
    """
    source_batches = (batches[0], batches[-1])
    feeds = [{name: np.asarray(tensor)[:1] for name, tensor in dataset[i].feed.items()} for i in source_batches]
    if task.token_input not in feeds[0]:
        if all(tensor.shape == feeds[1][name].shape for name, tensor in feeds[0].items()):
            feed = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
            yield _create_mixed_case(feed, "a mixed batch", source_batches)
        return
    has_mask = task.mask_input in feeds[0] if task.encoder else task.decoder.prefill.find_input(Role.MASK) is not None
    first, second = (_get_unpadded_tokens(task, feed) for feed in feeds)
    if has_mask and len(longer := max(first, second, key=len)) > 1:
        shorter = min(second, first, key=len)[: len(longer) - 1]
        padding = (0, len(longer) - len(shorter))[:: 1 if task.encoder else -1]
        rows = np.stack([longer, np.pad(shorter, padding, mode="edge")])
        mask = np.stack([np.ones_like(longer), np.pad(np.ones_like(shorter), padding)])
        subject = f"a {'right' if task.encoder else 'left'}-padded batch"
        yield _create_mixed_case({task.token_input: rows, task.mask_input: mask}, subject, source_batches)
    if task.encoder is None:
        batch = DataBatch({task.token_input: first[None, :1]}, ("a prompt of one token",), 1)
        yield CoverageCase("axis_size", "a prompt of one token", iter([batch]), source_batches, is_exact_only=True)
        length = max_length or _LONG_PROMPT_LENGTH
        length = min(length, (task.config.context_length or 2 * length) - task.max_new_tokens)
        if length > 2 * max(len(first), len(second)):
            prompts = [_get_unpadded_tokens(task, dataset[index].feed) for index in batches[:length]]
            tokens = np.resize(np.concatenate(prompts), (1, length))
            batch = DataBatch({task.token_input: tokens}, (f"a prompt of {length:,} tokens",), 1)
            yield CoverageCase("axis_size", "a long context", iter([batch]), source_batches)


def _get_unpadded_tokens(task: GenerationTask, feed: Mapping[str, Array]) -> Array:
    tokens = np.atleast_2d(feed[task.token_input])[0]
    unpadded: Array = tokens[np.atleast_2d(feed[task.mask_input])[0] != 0] if task.mask_input in feed else tokens
    return unpadded


def _create_mixed_case(feed: dict[str, Array], subject: str, source_batches: tuple[int, ...]) -> CoverageCase:
    return CoverageCase("mixed_batch", subject, iter([DataBatch(feed, (subject,) * 2, 2)]), source_batches)

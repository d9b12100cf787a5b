"""Sample text from a decoder, to calibrate it without data.

A decode step copies the cache, which for long rows takes longer than its matrix products. So many short segments are
sampled in one batch, and several of them are concatenated into each row, as documents are in training.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from burnish.passes import context, traversal

from ..metrics.functions import Array
from .base import TaskRun
from .decoder import DecoderState
from .generation import GenerationTask

_ROW_LENGTH, _SEGMENT_LENGTH, _MAX_BATCH_SIZE = 128, 32, 64
_UNCACHED_SEGMENT_LENGTH = 16
_MAX_FIRST_TOKEN_ID = 4096
"""Subword vocabularies begin with their frequent tokens."""


def create_sampling_runs(
    task: GenerationTask, decoder: ir.Model, token_count: int
) -> Iterator[TaskRun[list[context.Tensors]]]:
    """Yield runs that together sample `token_count` tokens, or fewer without a cache. Each returns prefill feeds."""
    row_length, segment_length = min(_ROW_LENGTH, task.config.context_length or _ROW_LENGTH), _SEGMENT_LENGTH
    if not task.decoder.step.empty_cache_shapes:  # Each step runs the whole prefix again, so the cost is quadratic.
        segment_length, token_count = _UNCACHED_SEGMENT_LENGTH, token_count // 4
    segment_length = min(segment_length, row_length)
    segments_per_row = math.ceil(row_length / segment_length)
    token_input = next(value for value in decoder.graph.inputs if value.name == task.token_input)
    fixed_batch_size = (traversal.get_static_sizes(token_input) or [None])[0]
    rows_per_feed, generator = fixed_batch_size or 1, np.random.default_rng(0)

    def sample_feeds(feed_count: int) -> TaskRun[list[context.Tensors]]:
        segment_count = feed_count * rows_per_feed * segments_per_row
        batch_size, batches = fixed_batch_size or segment_count, []
        for _ in range(segment_count // batch_size):
            batches.append((yield from _sample_segments(task, batch_size, segment_length, generator)))
        tokens = np.concatenate(batches).reshape(feed_count, rows_per_feed, -1)
        rows = np.insert(tokens, 0, _get_start_token(task), axis=2)[..., :row_length]
        states = (DecoderState(each, np.ones_like(each)) for each in rows)
        return [task.decoder.build_feed(task.decoder.prefill, state, row_length) for state in states]

    feed_indices = range(math.ceil(token_count / (row_length * rows_per_feed)))
    for indices in itertools.batched(feed_indices, _MAX_BATCH_SIZE // segments_per_row, strict=False):
        yield sample_feeds(len(indices))


def _get_start_token(task: GenerationTask) -> int:
    return next(iter(task.config.start_token_ids), 0) or 0


def _sample_segments(task: GenerationTask, count: int, length: int, generator: np.random.Generator) -> TaskRun[Array]:
    """Sample [count, length] tokens after the BOS token, at temperature 1 and without EOS. The first is uniform."""
    start_tokens = np.full((count, 1), _get_start_token(task), np.int64)
    state = DecoderState(start_tokens, np.ones_like(start_tokens))
    for step in range(length):
        logits, state = yield from task.decoder.run_step(state)
        scores = logits[:, -1].astype(np.float32) if step else np.zeros_like(logits[:, -1, :_MAX_FIRST_TOKEN_ID], "f4")
        scores[:, [token for token in task.config.eos_token_ids if token < scores.shape[1]]] = -np.inf
        with np.errstate(invalid="ignore"):  # A row with a NaN samples token 0.
            cumulative = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1)
        thresholds = generator.random((count, 1), np.float32) * cumulative[:, -1:]
        state = state.append_tokens((cumulative > thresholds).argmax(axis=1))
    return state.tokens[:, 1:]

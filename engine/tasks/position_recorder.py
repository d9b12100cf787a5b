"""Reduce the logits of a generation as they are made, so that only one position's are in memory."""

import numpy as np

from burnish.passes import context

from ..metrics import distributions
from ..metrics.functions import Array
from ..metrics.generation import GenerationOutputs


class PositionRecorder:
    """Reduces at the tokens that `expected` selected. Without it, this run is the reference."""

    def __init__(self, expected: GenerationOutputs | None, vocabulary_size: int) -> None:
        if expected and vocabulary_size != expected.vocabulary_size:
            sizes = f"{vocabulary_size:,} tokens, and the baseline's {int(expected.vocabulary_size):,}"
            raise context.InferenceError(f"its vocabulary has {sizes}")
        self._expected, self._vocabulary_size = expected, vocabulary_size
        self._positions: list[tuple[Array, ...]] = []

    def add_position(self, logits: Array, is_scored: Array, targets: Array | None = None) -> tuple[Array, Array]:
        """Return the next tokens and the predictions. `logits` are from `copy_logits`."""
        predictions, expected, position = logits.argmax(axis=1), self._expected, len(self._positions)
        targets = expected.targets[:, position] if expected else predictions if targets is None else targets
        target_logits = logits[np.arange(len(logits)), np.minimum(targets, logits.shape[1] - 1)]
        selections = expected.token_ids[:, position] if expected else [None] * len(logits)
        rows = map(distributions.reduce_logits, logits, selections, strict=True)
        token_ids, reduced = map(np.array, zip(*rows, strict=True))
        self._positions.append((predictions, targets, is_scored, token_ids, reduced, target_logits))
        return targets, predictions

    def stack_predictions(self) -> Array:
        return np.stack([predictions for predictions, *_ in self._positions], axis=1)

    def create_outputs(self, prompt: Array, prompt_position_count: int, generated: Array) -> GenerationOutputs:
        predictions, targets, is_scored, token_ids, logits, target_logits = (
            np.stack(arrays, axis=1) for arrays in zip(*self._positions, strict=True)
        )
        return GenerationOutputs(
            prompt=prompt,
            targets=targets,
            is_scored=is_scored,
            is_prompt=np.arange(targets.shape[1]) < prompt_position_count,
            token_ids=token_ids.astype(np.int32),
            logits=logits,
            target_logits=target_logits,
            predictions=predictions,
            generated=generated,
            vocabulary_size=np.array(self._vocabulary_size),
        )

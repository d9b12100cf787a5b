"""Generate tokens from a prompt, or from the output of an encoder.

The source generates greedily. Every other model is teacher-forced: it receives the source's tokens, on its own cache.
Up to the first token that it predicts differently, that is also its own greedy generation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from burnish.passes import context

from ..metrics import distributions
from ..metrics.functions import Array
from ..metrics.generation import NO_TOKEN, GenerationOutputs
from .base import Call, Outputs, TaskName, TaskRun
from .decoder import Decoder, DecoderState
from .decoder_interface import Role
from .generation_config import GenerationConfig
from .position_recorder import PositionRecorder

MAX_SCORED_PROMPT_POSITIONS = 32
"""More would outweigh the decode steps."""
MIN_STEP_COUNT = 4
"""A sample is scored on this many steps even after an EOS token, so that it exercises the cache."""


@dataclass(frozen=True)
class EncoderInterface:
    component: str
    states_output: str
    cache_keys: Mapping[str, str] = field(default_factory=dict)
    """By output name, for an encoder that also computes the cross-attention cache."""


@dataclass(frozen=True)
class GenerationTask:
    decoder: Decoder
    encoder: EncoderInterface | None
    config: GenerationConfig
    max_new_tokens: int
    token_input: str
    mask_input: str
    """With `token_input`, the names in the data's feeds."""
    continues_freely: bool = False
    """After its first differing token, a teacher-forced model also generates its own text."""

    @property
    def name(self) -> TaskName:
        return "encoder_decoder" if self.encoder else "generation"

    @property
    def input_component(self) -> str:
        return self.encoder.component if self.encoder else self.decoder.prefill.component

    @property
    def main_component(self) -> str:
        return self.decoder.step.component

    def run_batch(self, feed: context.Tensors, reference: Outputs | None) -> TaskRun[Outputs]:
        expected = None if reference is None else GenerationOutputs(**reference)
        state = yield from self._create_state(feed, expected)
        prompt = state
        logit_count = (
            1 if self.encoder else 1 + (expected.prompt_position_count if expected else MAX_SCORED_PROMPT_POSITIONS)
        )
        logits, state = yield from self.decoder.run_step(state, logit_count, is_timed=True)
        prompt_position_count = expected.prompt_position_count if expected else logits.shape[1] - 1
        if logits.shape[1] <= prompt_position_count:
            raise context.InferenceError("unlike the baseline, it gives logits only for the last token of a prompt")
        recorder = PositionRecorder(expected, logits.shape[2])
        for offset in range(-prompt_position_count, 0):
            recorder.add_position(
                distributions.copy_logits(logits[:, offset - 1]),
                prompt.mask[:, offset - 1] != 0,
                prompt.tokens[:, offset],
            )

        step_count = expected.step_count if expected else max(self.max_new_tokens, 1)
        is_active, branch = np.ones(len(prompt.tokens), bool), None
        for step in range(step_count):
            scores = self._suppress_tokens(logits[:, -1], step)
            targets, predictions = recorder.add_position(scores, is_active | (step < MIN_STEP_COUNT))
            if branch is None and (is_active & (targets != predictions)).any():
                branch = (state, predictions, step) if self.continues_freely else None
            is_active &= ~self._is_eos(targets)
            if step + 1 == step_count or (expected is None and step + 1 >= MIN_STEP_COUNT and not is_active.any()):
                break
            is_timed = step + 1 == step_count // 2
            logits, state = yield from self.decoder.run_step(state.append_tokens(targets), is_timed=is_timed)

        generated = recorder.stack_predictions()[:, prompt_position_count:]
        if branch:
            generated = yield from self._continue_freely(*branch, generated)
        return vars(recorder.create_outputs(prompt.tokens, prompt_position_count, self._truncate_at_eos(generated)))

    def run_whole_sequence(self, feed: context.Tensors, reference: Outputs, *, with_step: bool) -> TaskRun[None]:
        """Run the prompt and the source's continuation as one prefill. `with_step` makes the last token a step."""
        expected, interface = GenerationOutputs(**reference), self.decoder.prefill
        state = yield from self._create_state(feed, expected)
        continuation = expected.targets.T[expected.prompt_position_count : -1]
        for index, tokens in enumerate(continuation, 1):
            if with_step and index == len(continuation):
                _, state = yield from self.decoder.run_step(state, state.tokens.shape[1])
                interface = self.decoder.step
            state = state.append_tokens(tokens)
        feed = self.decoder.build_feed(interface, state, state.tokens.shape[1])
        yield Call(interface.component, feed, "decode" if state.past_length else "prefill", is_last=True)

    def _create_state(self, feed: context.Tensors, expected: GenerationOutputs | None) -> TaskRun[DecoderState]:
        """Run the encoder if there is one, and return the state before the prefill."""
        if self.encoder is None:
            return self._create_prompt_state(feed)
        outputs = yield Call(self.encoder.component, feed, "encode", is_last=True)
        states = outputs[self.encoder.states_output]
        mask = feed.get(self.mask_input)
        if mask is None or mask.shape != states.shape[:2]:
            mask = np.ones(states.shape[:2], np.int64)
        start_tokens = self.config.start_token_ids
        tokens = np.tile(np.array([token or 0 for token in start_tokens], np.int64), (len(states), 1))
        state = DecoderState(
            tokens if expected is None else expected.prompt,
            np.ones_like(tokens),
            cache={key: outputs[name] for name, key in self.encoder.cache_keys.items()},
            encoder_inputs={Role.ENCODER_STATES: states, Role.ENCODER_MASK: mask},
        )
        if expected is None and None in start_tokens:
            index, languages = start_tokens.index(None), np.array(self.config.language_token_ids)
            prefix = replace(state, tokens=tokens[:, :index], mask=state.mask[:, :index])
            logits, _ = yield from self.decoder.run_step(prefix)
            if not 0 < languages.max(initial=0) < logits.shape[2]:
                raise context.InferenceError(f"its vocabulary of {logits.shape[2]:,} lacks the config's `lang_to_id`.")
            tokens[:, index] = languages[logits[:, -1, languages].argmax(axis=1)]
        return state

    def _create_prompt_state(self, feed: context.Tensors) -> DecoderState:
        tokens = np.atleast_2d(feed[self.token_input]).astype(np.int64)
        mask = (np.atleast_2d(feed.get(self.mask_input, np.ones_like(tokens))) != 0).astype(np.int64)
        order = np.argsort(mask, axis=1, kind="stable")  # Moves any padding to the left.
        if self.config.context_length:
            order = order[:, -max(self.config.context_length - self.max_new_tokens, 1) :]
        return DecoderState(np.take_along_axis(tokens, order, 1), np.take_along_axis(mask, order, 1))

    def _continue_freely(self, state: DecoderState, tokens: Array, step: int, generated: Array) -> TaskRun[Array]:
        """Return the first `step` columns of `generated`, then `tokens`, then their greedy continuation."""
        columns = [*generated.T[:step], tokens]
        is_finished = self._is_eos(np.stack(columns)).any(axis=0)
        while len(columns) < self.max_new_tokens and not is_finished.all():
            logits, state = yield from self.decoder.run_step(state.append_tokens(columns[-1]))
            columns.append(self._suppress_tokens(logits[:, -1], len(columns)).argmax(axis=1))
            is_finished |= self._is_eos(columns[-1])
        return np.stack(columns, axis=1)

    def _suppress_tokens(self, logits: Array, step: int) -> Array:
        token_ids, scores = self._suppressed_token_ids[step > 0], distributions.copy_logits(logits)
        if len(token_ids):
            scores[:, token_ids[token_ids < scores.shape[1]]] = -np.inf
        return scores

    @cached_property
    def _suppressed_token_ids(self) -> tuple[Array, Array]:
        """For the first step, and for the others."""
        always = self.config.suppressed_token_ids
        return np.array([*always, *self.config.begin_suppressed_token_ids], np.intp), np.array(always, np.intp)

    def _is_eos(self, tokens: Array) -> Array:
        is_eos: Array = (tokens[..., None] == self.config.eos_token_ids).any(axis=-1)
        return is_eos

    def _truncate_at_eos(self, tokens: Array) -> Array:
        """Replace the tokens that follow the first EOS token of each row."""
        is_eos = self._is_eos(tokens)
        return np.where(is_eos.cumsum(axis=1) - is_eos > 0, NO_TOKEN, tokens)

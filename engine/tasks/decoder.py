"""Run a decoder step by step on its own cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from burnish.passes import context

from ..metrics.functions import Array
from .base import Call, TaskRun
from .decoder_interface import DecoderInterface, Role


@dataclass(frozen=True)
class DecoderState:
    """Immutable, so that two continuations can share a prefix."""

    tokens: Array
    """[batch, length]: every token so far, padded on the left."""
    mask: Array
    past_length: int = 0
    """The number of `tokens` that `cache` holds."""
    cache: Mapping[str, Any] = field(default_factory=dict)
    """By `DecoderInterface.cache_keys`."""
    encoder_inputs: Mapping[Role, Any] = field(default_factory=dict)

    def append_tokens(self, tokens: Array) -> DecoderState:
        """`tokens` has one token for each row."""
        mask = np.concatenate([self.mask, np.ones((len(tokens), 1), self.mask.dtype)], axis=1)
        tokens = np.concatenate([self.tokens, tokens[:, None]], axis=1)
        return DecoderState(tokens, mask, self.past_length, self.cache, self.encoder_inputs)


@dataclass(frozen=True)
class Decoder:
    prefill: DecoderInterface
    step: DecoderInterface
    """The same as `prefill`, unless the steps have a graph of their own."""

    def run_step(
        self, state: DecoderState, logit_count: int = 1, *, is_timed: bool = False
    ) -> TaskRun[tuple[Array, DecoderState]]:
        """Return the logits of at most the last `logit_count` positions, as [batch, position, token], and the state."""
        interface = self.step if state.past_length else self.prefill
        outputs = yield Call(
            interface.component,
            self.build_feed(interface, state, logit_count),
            "decode" if state.past_length else "prefill",
            is_timed,
            is_last=interface is not self.step,
            state_outputs=interface.state_outputs,
        )
        names = interface.step_cache_outputs if state.past_length else interface.cache_outputs
        cache = {**state.cache, **{interface.cache_keys[name]: outputs[name] for name in names}}
        logits = np.asarray(outputs[interface.logits])
        if logits.ndim not in (2, 3) or len(logits) != len(state.tokens):
            raise context.InferenceError(f"{interface.logits!r} has the shape {list(logits.shape)}, not that of logits")
        logits = logits[:, None] if logits.ndim == 2 else logits[:, -logit_count:]
        return logits, DecoderState(state.tokens, state.mask, state.tokens.shape[1], cache, state.encoder_inputs)

    def build_feed(self, interface: DecoderInterface, state: DecoderState, logit_count: int) -> dict[str, Any]:
        """The runner casts each tensor to its input's type."""
        start = state.past_length if interface.empty_cache_shapes else 0  # Without a cache, the prefix runs again.
        feed = {}
        for name, role in interface.roles.items():
            tensor = _create_input(role, state, start, logit_count)
            is_scalar = role in (Role.USE_CACHE_BRANCH, Role.LOGITS_TO_KEEP, Role.PAST_LENGTH)
            feed[name] = tensor.reshape([1] * (interface.ranks[name] or 0)) if is_scalar else tensor
        for name in interface.empty_cache_shapes:
            if (tensor := state.cache.get(interface.cache_keys[name])) is None:
                tensor = np.zeros(interface.get_empty_shape(name, len(state.tokens)), np.float32)
            feed[name] = tensor
        return feed


def _create_input(role: Role, state: DecoderState, start: int, logit_count: int) -> Any:
    length = state.tokens.shape[1]
    match role:
        case Role.TOKENS:
            return state.tokens[:, start:]
        case Role.MASK:
            return state.mask
        case Role.POSITIONS:
            return np.maximum(state.mask.cumsum(axis=1)[:, start:] - 1, 0)
        case Role.CACHE_POSITIONS:
            return np.arange(start, length)
        case Role.TOKEN_TYPES:
            return np.zeros_like(state.tokens[:, start:])
        case Role.PAST_LENGTH:
            return np.array(start)
        case Role.USE_CACHE_BRANCH:
            return np.array(start > 0)
        case Role.LOGITS_TO_KEEP:
            return np.array(min(logit_count, length - start))
        case Role.ENCODER_STATES | Role.ENCODER_MASK:
            return state.encoder_inputs[role]

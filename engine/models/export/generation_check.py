"""Generate tokens with an exported model and its cache, and compare every step with PyTorch run without a cache."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..model_directory import DECODER_FILE, ENCODER_FILE, MODEL_FILE
from ..reader import read_raw_model
from .checkpoint import ExampleGenerator
from .errors import create_mismatch_error
from .graph_edits import CACHE_BRANCH_INPUT
from .verification import is_within_tolerance, open_session

STEP_COUNT = 5
CHECKED_SIZES = ((1, 1), (3, 7))
"""Batch sizes and prompt lengths that differ from the traced ones."""

_ENCODER_LENGTH = 13
_MAX_CHECKED_POSITION = 1 << 14


def verify_components(network: Any, examples: ExampleGenerator, name: str, directory: Path) -> None:
    has_encoder = network.config.is_encoder_decoder
    decoder_path = directory / (DECODER_FILE if has_encoder else MODEL_FILE)
    run_encoder = open_session(directory / ENCODER_FILE) if has_encoder else None
    run_decoder = open_session(decoder_path)
    for batch_size, prompt_length in CHECKED_SIZES:
        prompt = examples.generate_token_ids(batch_size, prompt_length).numpy()
        feed = _create_empty_cache(decoder_path, batch_size)
        # The prompts of a decoder-only model are padded on the left, each more than the last.
        padding = (0 if has_encoder else 2) * np.arange(batch_size)[:, None]
        mask = (np.arange(prompt_length + STEP_COUNT - 1) >= padding).astype(np.int64)
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        if batch_size == 1 and not has_encoder and "position_ids" in examples.parameter_names:
            # A trace would freeze rotary frequencies that change with the position.
            position_limit = min(getattr(network.config, "max_position_embeddings", 0), _MAX_CHECKED_POSITION)
            positions += max(position_limit - 2 * mask.shape[1], 0)
        if run_encoder:
            inputs = examples.generate_feed(batch_size, _ENCODER_LENGTH + batch_size)
            feed["encoder_hidden_states"] = run_encoder(inputs)["last_hidden_state"]
            feed["encoder_attention_mask"] = inputs.get("attention_mask")
        else:
            inputs = {"attention_mask": mask, "position_ids": positions}
            inputs = {key: torch.from_numpy(value) for key, value in inputs.items() if key in examples.parameter_names}
        token_ids, logits = _generate_tokens(run_decoder, feed, prompt, mask, positions)
        inputs["decoder_input_ids" if has_encoder else "input_ids"] = torch.from_numpy(token_ids)
        expected = network(**inputs, use_cache=False).logits.numpy()
        for position in range(mask.shape[1]):
            rows = mask[:, position] == 1
            # An offset common to all logits changes no probability, and would hide an error.
            offsets = np.median(expected[rows, position], axis=-1, keepdims=True)
            if not is_within_tolerance(logits[rows, position] - offsets, expected[rows, position] - offsets):
                step = max(position - prompt_length + 1, 0)
                raise create_mismatch_error(name, "logits", f"at step {step} for input_ids {list(prompt.shape)}")


def _create_empty_cache(decoder_path: Path, batch_size: int) -> dict[str, Any]:
    shapes = {value.name or "": value.shape or () for value in read_raw_model(decoder_path).graph.inputs}
    return {
        name: np.zeros([batch_size, *(dim if isinstance(dim, int) else 0 for dim in shape[1:])], np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_key_values.")
    }


def _generate_tokens(
    run_decoder: Callable[[dict[str, Any]], dict[str, Any]],
    feed: dict[str, Any],
    prompt: Any,
    mask: Any,
    positions: Any,
) -> tuple[Any, Any]:
    """Return the token ids that `STEP_COUNT` greedy steps were fed, and the logits at each of them."""
    token_ids, logits = [prompt], []
    for step in range(STEP_COUNT):
        end = prompt.shape[1] + step
        feed["input_ids"], feed[CACHE_BRANCH_INPUT] = token_ids[-1], np.array([step > 0])
        feed["attention_mask"], feed["position_ids"] = mask[:, :end], positions[:, end - token_ids[-1].shape[1] : end]
        outputs = run_decoder(feed)
        logits.append(outputs.pop("logits"))
        token_ids.append(logits[-1][:, -1:].argmax(-1))
        feed |= {
            name.replace("present", "past_key_values"): cache
            for name, cache in outputs.items()
            if step == 0 or ".encoder." not in name
        }
    return np.concatenate(token_ids[:-1], 1), np.concatenate(logits, 1)

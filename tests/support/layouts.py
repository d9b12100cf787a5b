"""Tiny decoders with the config and tokenizer that applications need, and their greedy tokens on ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.generation import HEAD_COUNT, HEAD_SIZE, LAYER_COUNT, VOCABULARY_SIZE, create_decoder, write_config
from support.models import run_on_cpu

PROMPT = "Why not?"
CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}{{ '!' if add_generation_prompt }}"
CHAT_PROMPT = f"<s>{PROMPT}!"


def create_byte_tokenizer():
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"x{index}" for index in range(len(tokens), VOCABULARY_SIZE)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


def write_byte_tokenizer(directory):
    """As Transformers 5 saves it, with the chat template in a file of its own."""
    Path(directory).mkdir(exist_ok=True)
    create_byte_tokenizer().save(f"{directory}/tokenizer.json")
    settings = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": int(1e30)}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<pad>"}
    Path(directory, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(directory, "chat_template.jinja").write_text(CHAT_TEMPLATE)


def write_llama_directory(directory="decoder", model=None):
    write_config(directory, model_type="llama", architectures=["LlamaForCausalLM"], num_key_value_heads=HEAD_COUNT)
    write_byte_tokenizer(directory)
    onnx.save(model or create_decoder(), f"{directory}/model.onnx")
    return directory


def generate_reference_tokens(model_path, token_count):
    """Return the ids of `CHAT_PROMPT` and its greedy continuation, each computed from an empty cache."""
    model, token_ids = onnx.load(model_path), create_byte_tokenizer().encode(CHAT_PROMPT).ids
    empty = np.zeros((1, HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    cache = {f"past_key_values.{layer}.{part}": empty for layer in range(LAYER_COUNT) for part in ("key", "value")}
    for _ in range(token_count):
        row = np.array([token_ids])
        feed = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(row.size)[None]}
        token_ids.append(int(run_on_cpu(model, feed | cache)["logits"][0, -1].argmax()))
    return token_ids

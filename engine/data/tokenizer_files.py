"""Read a tokenizer.json or a WordPiece vocab.txt, with the settings beside it, as the tokenizers library's JSON."""

import json
from pathlib import Path
from typing import Any

from ..models.model_directory import SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE, read_json_file

_WORDPIECE_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}


def read_tokenizer_description(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".txt":
        return _describe_wordpiece_tokenizer(path)
    description: dict[str, Any] = json.loads(path.read_bytes())
    return description


def read_tokenizer_settings(tokenizer_path: Path) -> dict[str, Any]:
    return read_json_file(tokenizer_path.with_name(TOKENIZER_CONFIG_FILE))


def read_special_tokens(tokenizer_path: Path) -> dict[str, str]:
    """Return the text of the tokens such as `eos_token`, by that name."""
    settings = read_json_file(tokenizer_path.with_name(SPECIAL_TOKENS_FILE)) | read_tokenizer_settings(tokenizer_path)
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in tokens.items() if key.endswith("_token") and isinstance(text, str)}


def _describe_wordpiece_tokenizer(path: Path) -> dict[str, Any]:
    """Return the description of BERT's tokenizer, which is what a vocab.txt belongs to."""
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {token: token_id for token_id, token in enumerate(lines)}
    tokens, settings = _WORDPIECE_TOKENS | read_special_tokens(path), read_tokenizer_settings(path)
    if missing := [tokens[key] for key in ("unk_token", "cls_token", "sep_token") if tokens[key] not in vocabulary]:
        raise ValueError(f"it is not a WordPiece vocabulary, since it lacks {missing[0]}")
    special_tokens = dict.fromkeys(token for token in tokens.values() if token in vocabulary)
    is_cased = any(token.isascii() and token.istitle() for token in vocabulary if token not in special_tokens)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in special_tokens],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", not is_cased),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"}
        | {name: [tokens[f"{name}_token"], vocabulary[tokens[f"{name}_token"]]] for name in ("sep", "cls")},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": tokens["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }

"""Load a tokenizer that pads and truncates as the model requires, and check that it is the model's.

The library's interface changed at version 1.0, and Transformers still needs the earlier one. Both read the same
file, so lengths are set in its JSON and not through calls.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..models import auxiliary_files
from ..models.model_directory import CONFIG_FILE
from ..support.errors import BurnishError, DataError
from ..support.progress import Progress
from .spec import DataSpec
from .tokenizer_files import read_special_tokens, read_tokenizer_description

DEFAULT_MAX_TOKENS = 512
MIN_WORD_VOCABULARY_SIZE = 2048
"""A smaller table holds characters or phonemes."""
MIN_VOCABULARY_FRACTION = 0.8
"""Embedding tables are padded beyond the vocabulary. A table that is much larger belongs to another tokenizer."""

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


def locate_tokenizer(spec: DataSpec, model_location: str, progress: Progress) -> Path | None:
    """Return the file that `data.tokenizer` names, or else the model's own tokenizer, if it has one."""
    if spec.tokenizer:
        return auxiliary_files.locate_tokenizer(spec.tokenizer, progress)
    return auxiliary_files.find_model_tokenizer(model_location, progress)


def read_tokenizer(path: Path, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return an object with `encode_batch`, built with `overrides` applied, and the file's unmodified JSON."""
    import tokenizers

    with translate_tokenizer_errors(path):
        description = read_tokenizer_description(path)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description | overrides))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, description


def load_token_decoder(
    spec: DataSpec, model_location: str, progress: Progress
) -> Callable[[Sequence[int]], str] | None:
    """Return a function from token ids to text without special tokens, or None if no tokenizer is known."""
    if (path := locate_tokenizer(spec, model_location, progress)) is None:
        return None
    tokenizer, _ = read_tokenizer(path, {})
    return lambda token_ids: str(tokenizer.decode(list(map(int, token_ids)), skip_special_tokens=True))


def find_padding(path: Path, tokenizer: Any, description: dict[str, Any]) -> dict[str, Any]:
    """Return the tokenizer's `padding` section, or else right padding with its configured or conventional token."""
    candidates = filter(None, (read_special_tokens(path).get("pad_token"), *_PAD_TOKENS))
    token = next((token for token in candidates if tokenizer.token_to_id(token) is not None), _PAD_TOKENS[0])
    default = {"direction": "Right", "pad_id": tokenizer.token_to_id(token) or 0, "pad_type_id": 0, "pad_token": token}
    return description.get("padding") or default


def load_tokenizer(
    path: Path,
    max_tokens: int | None,
    fixed_length: int | None,
    position_limit: int | None,
    *,
    is_prompt: bool,
    is_chat: bool,
) -> tuple[Any, int]:
    """Return an object with `encode_batch`, and its truncation length.

    A prompt is continued at its end, so it is padded and truncated on the left. A chat template has already added
    the special tokens.
    """
    tokenizer, description = read_tokenizer(path, {})
    with translate_tokenizer_errors(path):
        padding = find_padding(path, tokenizer, description)
    tokenizer_limit = (description.get("truncation") or {}).get("max_length", DEFAULT_MAX_TOKENS)
    requested_limit: int = max_tokens or fixed_length or tokenizer_limit
    limit = min(requested_limit, fixed_length or position_limit or requested_limit)
    side = {"direction": "Left"} if is_prompt else {}
    length = {"strategy": {"Fixed": fixed_length} if fixed_length else "BatchLongest", "pad_to_multiple_of": None}
    overrides = {
        "padding": padding | length | side,
        "truncation": {"direction": "Right", "max_length": limit, "strategy": "LongestFirst", "stride": 0} | side,
    }
    return read_tokenizer(path, overrides | ({"post_processor": None} if is_chat else {}))[0], limit


def check_vocabulary(path: Path, row_count: int | None, model_location: str) -> None:
    """Raise if the tokenizer is not that of a model whose embedding has `row_count` rows.

    The ids of a short text often fit the wrong table, so the whole vocabulary is compared.
    """
    _, description = read_tokenizer(path, {})
    vocabulary = description["model"].get("vocab", ())
    if row_count and len(vocabulary) > row_count:
        raise create_vocabulary_error(path, len(vocabulary) - 1, row_count)
    size = len(vocabulary) + len(description.get("added_tokens") or ())
    problem = None
    if row_count and row_count >= MIN_WORD_VOCABULARY_SIZE and size < MIN_VOCABULARY_FRACTION * row_count:
        problem = f"has {len(vocabulary):,} tokens, but the embedding has {row_count:,} rows"
    own_path = auxiliary_files.find_model_tokenizer(model_location)
    if own_path and own_path != path and own_path.with_name(CONFIG_FILE).is_file():
        own_ids, ids = _map_token_ids(read_tokenizer(own_path, {})[1]), _map_token_ids(description)
        if token := next((token for token in ids if own_ids.get(token, ids[token]) != ids[token]), None):
            problem = f"gives {token!r} the id {ids[token]:,}, but the model's {own_path} gives it {own_ids[token]:,}"
    if problem:
        raise DataError(f"The tokenizer {path} {problem}. Use the model's own tokenizer.", "vocabulary_mismatch")


def create_vocabulary_error(path: Path, token_id: int, table_size: int) -> DataError:
    problem = f"The tokenizer {path} produces the id {token_id:,}, but the embedding has {table_size:,} rows."
    return DataError(f"{problem} Use the model's own tokenizer.", "vocabulary_mismatch")


def _map_token_ids(description: dict[str, Any]) -> dict[str, int]:
    """A Unigram vocabulary is a list of (token, score) pairs."""
    vocabulary = description["model"].get("vocab", {})
    return vocabulary if isinstance(vocabulary, dict) else {entry[0]: index for index, entry in enumerate(vocabulary)}


@contextmanager
def translate_tokenizer_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # The library raises no narrower type.
        message = f"The tokenizer {path} cannot be read ({error}). Give a tokenizer.json or a vocab.txt."
        raise DataError(message, "invalid_tokenizer") from error

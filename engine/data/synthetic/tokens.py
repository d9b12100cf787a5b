"""Token id sequences for a model with no data: tokenized text, or ids with the frequency distribution of text."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...support.errors import DataError
from ..batching import DataRequest
from ..inputs import Array
from ..tokenization import (
    MIN_VOCABULARY_FRACTION,
    create_vocabulary_error,
    find_padding,
    locate_tokenizer,
    read_tokenizer,
    translate_tokenizer_errors,
)
from .input_roles import InputRole, InputUsage
from .sample_text import SENTENCES

MIN_SEQUENCE_LENGTH = 4
"""A shorter last axis holds categorical ids, such as a speaker's, and gets no special tokens."""

_FREQUENT_TOKEN_COUNT = 512
_UNIFORM_FRACTION = 0.15
_REPEAT_FRACTION = 0.1
_DELIMITER_IDS = ((None, 1), (0, 2), (1, 2), (0, 1), (101, 102), (-2, -1), (None, 1), (None, None))
"""The first and last id of a sequence, cycled: the lowest ids, as in T5, RoBERTa and Llama, then BERT's and CLIP's."""
_LOWEST_DELIMITER_COUNT = 4


@dataclass(frozen=True)
class ZipfTokens:
    """Ids whose probability is inversely proportional to their rank, since vocabularies are sorted by frequency."""

    vocabulary_size: int
    end_ids: Sequence[int]
    """Ids that the graph compares with, such as an end-of-sequence id. Each sequence has them once, at its end."""
    pad_id: int = 0

    def sample_ids(self, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        uniform = random.integers(0, self.vocabulary_size, shape)
        is_uniform = random.random(shape) < _UNIFORM_FRACTION
        return np.where(is_uniform, uniform, _sample_zipf(self.vocabulary_size, shape, random))

    def generate_sequence(self, length: int, sequence_index: int, random: np.random.Generator) -> Array:
        ids, earlier_positions = self.sample_ids((length,), random), random.integers(0, np.arange(length) + 1)
        ids = np.where(random.random(length) < _REPEAT_FRACTION, ids[earlier_positions], ids)
        return self._add_delimiters(ids, sequence_index)

    def generate_frequent_tokens(self, shape: tuple[int, int], random: np.random.Generator) -> Array:
        """Return sequences from the head of the vocabulary, which holds function words and punctuation.

        A few of them form phrases by chance. Some activations of a language model peak only on such phrases.
        """
        rows = _sample_zipf(min(self.vocabulary_size, _FREQUENT_TOKEN_COUNT), shape, random)
        return np.stack([self._add_delimiters(ids, index % _LOWEST_DELIMITER_COUNT) for index, ids in enumerate(rows)])

    def _add_delimiters(self, ids: Array, sequence_index: int) -> Array:
        length = len(ids)
        for position, token in zip((0, -1), _DELIMITER_IDS[sequence_index % len(_DELIMITER_IDS)], strict=True):
            if length > 2 and token is not None:
                ids[position] = token % self.vocabulary_size
        if self.end_ids and length > 2 * len(self.end_ids):
            ids[np.isin(ids, self.end_ids)] = (max(self.end_ids) + 1) % self.vocabulary_size
            ids[-len(self.end_ids) :] = self.end_ids
        return ids


@dataclass(frozen=True)
class TextTokens:
    """The built-in sentences, tokenized."""

    sentences: Sequence[Sequence[int]]
    """Without the special tokens, which `prefix` and `suffix` hold."""
    prefix: Sequence[int]
    suffix: Sequence[int]
    pad_id: int

    def list_sequences(self) -> list[list[int]]:
        return [[*self.prefix, *sentence, *self.suffix] for sentence in self.sentences]

    def round_length(self, length: int) -> int:
        """Return the nearest length below at which a sequence is one whole sentence, unless all are shorter."""
        lengths = list(map(len, self.list_sequences()))
        return length if length > max(lengths) else max((size for size in lengths if size <= length), default=length)

    def generate_sequence(self, length: int, sequence_index: int, random: np.random.Generator) -> Array:
        """Return `length` ids: one sentence of that length if there is one, else several, the last one truncated."""
        remaining, body = length - len(self.prefix) - len(self.suffix), list[int]()
        while remaining > 0:
            fitting = [sentence for sentence in self.sentences if len(sentence) <= remaining]
            candidates = [sentence for sentence in fitting if len(sentence) == remaining] or fitting or self.sentences
            sentence = candidates[int(random.integers(len(candidates)))][:remaining]
            body += sentence
            remaining -= len(sentence)
        return np.array([*self.prefix, *body, *self.suffix][:length], np.int64)

    def pad_sentences(self, shape: tuple[int, int]) -> tuple[Array, Array]:
        """Return up to `shape[0]` whole sentences, right-padded to `shape[1]` ids, and their lengths."""
        fitting = [ids for ids in self.list_sequences() if len(ids) <= shape[1]] or [self.list_sequences()[0]]
        rows = [ids[: shape[1]] for ids in fitting[:: math.ceil(len(fitting) / shape[0])]]
        padded = [ids + [self.pad_id] * (shape[1] - len(ids)) for ids in rows]
        return np.array(padded, np.int64), np.array(list(map(len, rows)))


def create_zipf_tokens(usage: InputUsage) -> ZipfTokens:
    size = usage.table_size or 2
    return ZipfTokens(size, sorted({int(choice) for choice in usage.compared_constants if 0 <= choice < size}))


def _sample_zipf(size: int, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    ids: Array = np.floor((size + 1) ** random.random(shape)).astype(np.int64) - 1
    return ids


def load_text_tokens(usages: Mapping[str, InputUsage], request: DataRequest) -> dict[str, TextTokens]:
    """Return the text source of each token input whose embedding table fits the tokenizer, if one is known."""
    is_explicit = request.spec.tokenizer is not None
    tables = {name: usage.table_size for name, usage in usages.items() if usage.role is InputRole.TOKENS}
    needs_tokenizer = tables and (is_explicit or any(tables.values()))
    if not (needs_tokenizer and (path := locate_tokenizer(request.spec, request.model_location, request.progress))):
        return {}
    try:
        tokenizer, description = read_tokenizer(path, {"padding": None, "truncation": None})
        with translate_tokenizer_errors(path):
            special_ids, *encoded = (list(encoding.ids) for encoding in tokenizer.encode_batch(["", *SENTENCES]))
    except DataError:
        if is_explicit:
            raise
        return {}
    pairs = zip(special_ids, encoded[0], strict=False)
    prefix = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    suffix = special_ids[len(prefix) :]
    sentences = [body for ids in encoded if (body := ids[len(prefix) : len(ids) - len(suffix)])]
    source = TextTokens(sentences, prefix, suffix, find_padding(path, tokenizer, description)["pad_id"])
    largest_id = max(source.pad_id, *itertools.chain(*encoded), 0)
    vocabulary_size = len(description["model"].get("vocab", ()))

    def matches_table_size(row_count: int | None) -> bool:
        if row_count is None or is_explicit:
            return is_explicit and largest_id < (row_count or largest_id + 1)
        return largest_id < row_count and MIN_VOCABULARY_FRACTION * row_count <= vocabulary_size <= row_count

    sources = {name: source for name, row_count in tables.items() if sentences and matches_table_size(row_count)}
    if is_explicit and not sources:
        raise create_vocabulary_error(path, largest_id, max(size or 0 for size in tables.values()))
    return sources

"""Compare generated texts word by word."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_UNSPACED_CHARACTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Burmese, Khmer, kana and Han, which are written without spaces. Each character counts as a word."""
_WORD_PATTERN = re.compile(f"[{_UNSPACED_CHARACTERS}]|[^\\s{_UNSPACED_CHARACTERS}]+")


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without case or punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("-", " ")
    return _WORD_PATTERN.findall("".join(char for char in folded if unicodedata.category(char)[0] != "P"))


def count_word_errors(expected: Sequence[str], actual: Sequence[str]) -> int:
    """Return the Levenshtein distance between two sequences of words."""
    words, offsets = np.array(actual, str), np.arange(len(actual) + 1)
    distances = offsets
    for word in expected:
        row = np.append(distances[0] + 1, np.minimum(distances[1:] + 1, distances[:-1] + (words != word)))
        distances = np.minimum.accumulate(row - offsets) + offsets  # Insertions.
    return int(distances[-1])

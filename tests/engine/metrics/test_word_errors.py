"""Word error counts."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from burnish.engine.metrics.text import count_word_errors, split_words

WORDS = st.lists(st.sampled_from(["a", "b", "cd"]), max_size=8).map(tuple)


@functools.cache
def compute_edit_distance(first, second):
    if not first or not second:
        return len(first) + len(second)
    substitution = compute_edit_distance(first[1:], second[1:]) + (first[0] != second[0])
    return min(substitution, 1 + compute_edit_distance(first[1:], second), 1 + compute_edit_distance(first, second[1:]))


@given(WORDS, WORDS)
def test_the_count_is_the_edit_distance(expected, actual):
    assert count_word_errors(expected, actual) == compute_edit_distance(expected, actual)


def test_words_ignore_case_and_punctuation_and_split_unspaced_scripts():
    assert split_words(" It's a well-known FACT, 3 times: 会议ok。") == [
        "its",
        "a",
        "well",
        "known",
        "fact",
        "3",
        "times",
        "会",
        "议",
        "ok",
    ]

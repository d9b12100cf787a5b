"""The KL divergence from reduced logits, against that from the whole vocabulary."""

import numpy as np
import pytest

from burnish.engine.metrics import distributions, functions
from support.models import random_normal


def reduce_logits(logits, tokens=None):
    return distributions.reduce_logits(distributions.copy_logits(logits[None])[0], tokens)


def estimate_divergence(reference, actual):
    tokens, _ = reduce_logits(reference)
    reduced = (reduce_logits(logits, tokens)[1] for logits in (reference, actual))
    return float(distributions.compute_kl_divergences(*map(distributions.compute_log_probabilities, reduced)))


@pytest.mark.parametrize("size", [5, 128, 129, 50_000])
@pytest.mark.parametrize("spread", [0.5, 2, 6])
@pytest.mark.parametrize("noise", [0.002, 0.3])
def test_the_estimate_is_unbiased_for_flat_and_peaked_distributions(size, spread, noise):
    references = random_normal(size, 24, size, scale=spread)
    actuals = references + 40 + random_normal(1, 24, size, scale=noise)
    estimate = np.mean(list(map(estimate_divergence, references, actuals, strict=True)))
    assert estimate == pytest.approx(functions.compute_kl_divergence(references, actuals), rel=0.08)


@pytest.mark.parametrize("size", [129, 2000, 50_001])
def test_the_top_tokens_are_exact_and_the_sample_is_from_the_tail(size):
    logits = random_normal(0, size, scale=3)
    top, sample = np.split(reduce_logits(logits)[0], [distributions.TOP_COUNT])
    assert set(top) == set(np.argsort(logits)[-distributions.TOP_COUNT :])
    assert set(sample) <= set(range(size)) - set(top)


def test_probability_that_moves_to_an_unlikely_token_counts():
    reference = random_normal(0, 50_000, scale=6)
    actual = reference.copy()
    actual[reference.argmin()] = reference.max() + 2
    assert estimate_divergence(reference, actual) == pytest.approx(
        functions.compute_kl_divergence(reference, actual), rel=0.02
    )


def test_equal_logits_give_zero_and_a_nan_anywhere_shows():
    reference = random_normal(0, 1000)
    reference[:900] = -np.inf
    assert estimate_divergence(reference, reference) == 0
    actual = np.where(np.arange(1000) == 3, np.float32("nan"), reference)
    assert np.isnan(reduce_logits(actual, reduce_logits(reference)[0])[1][-1])
    assert np.isnan(reduce_logits(actual)[1][-1])

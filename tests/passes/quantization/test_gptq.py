import numpy as np
import pytest

from burnish.passes.quantization.gptq import GptqQuantizer, factorize_in_place
from support.models import random_normal


def test_blocked_factorization_equals_the_cholesky_factor():
    rows = random_normal(0, 600, 300) + random_normal(1, 600, 1)
    hessian = rows.T @ rows / len(rows)
    upper = np.linalg.cholesky(hessian[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    np.testing.assert_allclose(factorize_in_place(hessian), np.diag(upper) ** 2, rtol=1e-3)
    np.testing.assert_allclose(np.tril(hessian), (upper / np.diag(upper)).T, atol=1e-4)


def test_error_weights_predict_the_output_error():
    rows = random_normal(0, 20_000, 96) @ (np.eye(96, dtype=np.float32) + 0.1 * random_normal(1, 96, 96))
    weights = 5 * random_normal(2, 96, 400)
    quantizer = GptqQuantizer(rows.T @ rows / len(rows), len(rows))
    rounded = quantizer.round_weights(weights, lambda _, target: np.rint(target))
    error = np.square(rows @ (rounded - weights)).mean()
    assert error < 0.8 * np.square(rows @ (np.rint(weights) - weights)).mean()
    assert error == pytest.approx(quantizer.error_weights.sum() / 12, rel=0.1)

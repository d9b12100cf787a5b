"""An exact pass is compared with its input under the same runtime optimizations."""

import numpy as np
import pytest

import burnish
from support.engine import create_scaling_pass, run_recipe, save_arrays, save_model
from support.models import parse_model, random_normal


def test_a_pass_that_shrinks_a_large_graph_is_compared_under_equal_optimizations():
    """Only an optimized session folds the BatchNormalization, which cancels a large mean and so changes the result."""
    identities = "\n".join(f"v{index + 1} = Identity(v{index})" for index in range(2100))
    text = f"""g (int64[1,1,4,4] ids) => (float[1,1,4,4] y) {{
        v0 = Cast <to = 1> (ids)
        {identities}
        h = Conv(v2100, w, mean)
        y = BatchNormalization(h, one, zero, mean, one)
    }}"""
    constants = {"mean": np.float32([1e4]), "one": np.float32([1]), "zero": np.float32([0])}
    model = parse_model(text, w=random_normal(0, 1, 1, 1, 1), **constants)
    feeds = [{"ids": np.arange(16).reshape(1, 1, 4, 4)}]
    cleanup = {"cleanup": {"skip": ["batch_norm_into_layer"]}}
    result = burnish.apply(model, [cleanup], feeds=feeds, target="cuda", simulate=True)
    assert result.report.result.exactness.error == 0


@pytest.mark.parametrize(("factor", "is_equivalent"), [(1 + 2**-22, True), (1.001, False)])
def test_a_score_near_zero_is_compared_at_its_typical_magnitude(factor, is_equivalent):
    """Integer inputs give no noise floor, and for id 4 the product and the bias cancel."""
    text = "g (int64[1,1] ids) => (float[1,1] y) { x = Cast <to = 1> (ids)  h = Mul(x, v)  y = Add(h, bias) }"
    save_model(parse_model(text, v=np.float32([1]), bias=np.float32([-3.999])))
    save_arrays(ids=np.arange(9).reshape(9, 1))
    row = run_recipe(passes=[create_scaling_pass(factor, exact=True)]).rows[1]
    assert row.exactness.error > 0 and row.exactness.passed == is_equivalent

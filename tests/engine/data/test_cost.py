"""The cost of generated inputs is estimated, and bounded, before anything is allocated."""

import tracemalloc

import numpy as np
import pytest

from burnish.engine.data.cost import PREFERRED_ACTIVATION_BYTES, estimate_largest_activation
from burnish.engine.support.errors import DataError
from support.data import open_test_data
from support.models import parse_model, random_normal, to_ir


def create_attention_model(dims):
    """Self-attention over every position, with a reshape target that is computed from the input's shape."""
    text = f"""g (float[{dims}] x) => (float[a,b,c] y) {{
        leading = Shape <end = 2> (x)
        target = Concat <axis = 0> (leading, minus_one)
        keys = Reshape(x, target)
        queries = Transpose <perm = [0, 2, 1]> (keys)
        scores = MatMul(queries, keys)
        y = MatMul(keys, scores)
    }}"""
    return parse_model(text, minus_one=np.array([-1], np.int64))


def test_estimate_is_the_largest_tensor():
    model = to_ir(create_attention_model("batch,4,h,w"))
    assert estimate_largest_activation(model, {"x": (2, 4, 10, 10)}) == 2 * 100 * 100 * 4
    assert estimate_largest_activation(model, {}) is None


def test_estimate_includes_subgraphs_and_excludes_weights():
    text = """g (float[n,1] x, bool flag) => (float[a,b] y, float[2,500] z) {
        z = Transpose(weight)
        y = If(flag) <
            then_branch = outer () => (float[a,b] p) { t = Transpose(x)  square = MatMul(x, t)  p = MatMul(square, x) },
            else_branch = same () => (float[a,b] q) { q = Identity(x) }>
    }"""
    assert estimate_largest_activation(to_ir(parse_model(text, weight=random_normal(0, 500, 2))), {"x": (10, 1)}) == 400


@pytest.mark.parametrize("dims", ["batch,4,h,w", "batch,4,d,h,w"])
def test_chosen_sizes_bound_the_largest_activation(dims, tmp_path):
    for batch in open_test_data(create_attention_model(dims), tmp_path):
        position_count = batch.feed["x"].size // 4
        assert PREFERRED_ACTIVATION_BYTES / 64 <= position_count**2 * 4 <= PREFERRED_ACTIVATION_BYTES


@pytest.mark.parametrize(
    ("dims", "options", "message"),
    [
        ("1,4,200,200", {}, "the largest activation takes 6,103 MiB, and the limit is 2,048 MiB"),
        ("1,4,h,w", {"axes": {"h": 200, "w": 200}}, "the largest activation"),
        ("1,4,9000,9000", {}, "one feed takes 1,235 MiB, and the limit is 512 MiB"),
        ("1,4,4000000000,4000000000", {}, "one feed"),
        ("1,4,2,2", {"samples": 10**9}, "the limit is 200,000"),
        ("1,4000,20,20", {"samples": 10**4}, "data.samples: 10000"),
    ],
)
def test_excessive_cost_is_refused_before_allocation(dims, options, message, tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            open_test_data(create_attention_model(dims), tmp_path, **options)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()

"""Sums over a dynamic axis are right at sizes that the data did not reach."""

import numpy as np
import pytest

from burnish.passes.fp16 import Fp16
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import (
    as_float32,
    as_int64,
    compute_simulated_error,
    create_weight,
    find_fp16_nodes,
    get_nodes_with_reason,
    run_fp16_pass,
)
from support.models import apply_pass, parse_model, random_normal, to_ir

CONSTANTS = {
    "w": create_weight(1) * 8,
    "v": create_weight(2) * 8,
    "head": create_weight(3),
    "zero": as_int64(0),
    "rows": as_int64([0]),
}
FEATURES = "[keys] k = MatMul(x, w)\n[values] u = MatMul(x, v)\na = Abs(k)\nb = Abs(u)"
PRODUCT = "t = Transpose(a)\n[sum] total = MatMul(t, b)"
SUMS = {
    "matmul": PRODUCT,
    "gemm": "[sum] total = Gemm<transA=1>(a, b)",
    "einsum": '[sum] total = Einsum<equation="td,te->de">(a, b)',
    "reduce_sum": "p = Mul(a, b)\n[sum] total = ReduceSum(p, rows)",
    "cumulative_sum": "p = Mul(a, b)\n[sum] total = CumSum(p, zero)",
    "unnamed_axis": "c = Concat<axis=0>(a, b)\n[sum] total = Gemm<transA=1>(c, c)",
}


def build_model(body, **constants):
    text = f"g (float[length,16] x) => (float[rows,16] y) {{ {FEATURES}\n{body} }}"
    return parse_model(text, **{name: array for name, array in CONSTANTS.items() if name in text} | constants)


def convert(proto, maximum=None):
    feeds = [{"x": random_normal(length, length, 16)} for length in (8, 12, 16, 10)]
    target = {"provider": "cpu", "shapes": {"length": [1, 8, maximum]}} if maximum else "cpu"
    result, row = run_fp16_pass(proto, feeds, target=target)
    return to_ir(result.model), row


@pytest.mark.parametrize("maximum", [None, 4096])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_and_its_consumers_do_not_overflow_on_a_long_input(name, maximum):
    proto = build_model(f"{SUMS[name]}\n[last] y = MatMul(total, head)")
    model, _ = convert(proto, maximum)
    assert {"keys", "values"} <= find_fp16_nodes(model).keys()
    assert compute_simulated_error(model, proto, {"x": random_normal(0, 4096, 16)}) < 0.01


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_stays_in_fp32_without_data(name):
    outcome = apply_pass(Fp16(), build_model(f"{SUMS[name]}\n[last] y = MatMul(total, head)"))
    assert find_fp16_nodes(outcome.model).keys().isdisjoint({"sum", "last"})
    assert [(record.kind, record.status) for record in outcome.coverage] == [("dynamic_sum", "full_precision")]


def test_a_sum_converts_if_the_data_reaches_the_declared_maximum():
    model, _ = convert(build_model(f"{PRODUCT}\n[last] y = MatMul(total, head)"), maximum=16)
    assert {"sum", "last"} <= find_fp16_nodes(model).keys()


@pytest.mark.parametrize(
    ("normalization", "is_bounded"),
    [
        ("size = Shape(x)\nn = Gather(size, zero)\nd = Cast<to=1>(n)\nr = Div(total, d)", True),
        ("d = ReduceSum(a, rows)\nr = Div(total, d)", True),
        ("r = LpNormalization(total)", True),
        ("size = Shape<start=1>(x)\nd = Cast<to=1>(size)\nr = Div(total, d)", False),
        ("size = Shape(x)\nn = Gather(size, zero)\nf = Cast<to=1>(n)\nd = Sqrt(f)\nr = Div(total, d)", False),
    ],
    ids=["length", "other_sum", "norm", "static_size", "root_of_length"],
)
def test_consumers_convert_once_the_sum_is_normalized(normalization, is_bounded):
    _, row = convert(build_model(f"{PRODUCT}\n{normalization}\n[last] y = MatMul(r, head)"))
    assert get_nodes_with_reason(row, Fp32Reason.DYNAMIC_SUM) & {"sum", "last"} == (
        {"sum"} if is_bounded else {"sum", "last"}
    )


@pytest.mark.parametrize(
    ("weights", "is_bounded"),
    [
        ("p = Softmax<axis=0>(k)", True),
        ("d = ReduceSum(a, rows)\np = Div(a, d)", True),
        ("p = Softmax<axis=1>(k)", False),
    ],
    ids=["softmax", "normalized_weights", "softmax_over_features"],
)
def test_a_weighted_mean_is_bounded(weights, is_bounded):
    proto = build_model(f"{weights}\nt = Transpose(p)\n[sum] y = MatMul(t, b)", w=create_weight(1))
    assert ("sum" in get_nodes_with_reason(convert(proto)[1], Fp32Reason.DYNAMIC_SUM)) != is_bounded


def test_a_fixed_size_that_shape_inference_loses_is_not_dynamic():
    body = """size = Shape(x)
        real = Cast<to=1>(size)
        scaled = Mul(real, one)
        opaque = Cast<to=7>(scaled)
        q = Reshape(a, opaque)
        t = Transpose<perm=[1,0]>(q)
        [scoring] scores = MatMul(q, t)
        p = Softmax(scores)
        [mixing] y = MatMul(p, b)"""
    model, _ = convert(build_model(body, one=as_float32(np.ones(2)), w=create_weight(1) / 2))
    assert {"scoring", "mixing"} <= find_fp16_nodes(model).keys()

import numpy as np
import pytest

from support.models import compute_relative_l2_error, random_normal
from support.simulation import FP16_ACCUMULATION_TARGET, run_simulated, to_fp16


def outcome(call, x, target=FP16_ACCUMULATION_TARGET, opset=17, **initializers):
    text = f"g (float16{list(x.shape)} x) => (float16[] y) {{ y = {call} }}"
    return run_simulated(text, {"x": to_fp16(x)}, target, opset=opset, **initializers)["y"]


def added_one_by_one(x, w):
    total = np.zeros((len(x), w.shape[1]), np.float16)
    for column, row in zip(x.T, w, strict=True):
        total = to_fp16(total + np.outer(column.astype(np.float32), row))
    return total


@pytest.mark.parametrize("shape", [np.asarray, np.abs])
@pytest.mark.parametrize("depth", [32, 2048])
def test_the_error_is_near_that_of_a_real_fp16_sum(depth, shape):
    x, w = to_fp16(shape(random_normal(0, 8, depth))), to_fp16(shape(random_normal(1, depth, 32)))
    exact = x.astype(np.float64) @ w
    ratio = compute_relative_l2_error(outcome("MatMul(x, w)", x, w=w), exact) / compute_relative_l2_error(
        added_one_by_one(x, w), exact
    )
    assert 0.8 < ratio < 1.25


@pytest.mark.parametrize("dimensions", ["[32,512]", "[M,K]"])
@pytest.mark.parametrize("pattern", ["sparse", "first_outlier", "last_outlier", "subnormal"])
def test_the_error_follows_the_distribution_of_the_terms(pattern, dimensions):
    x, w = random_normal(0, 32, 512), to_fp16(random_normal(1, 512, 64))
    match pattern:
        case "sparse":
            x[x < 1.3] = 0
        case "first_outlier":
            x[:, 0] *= 100
        case "last_outlier":
            x[:, -1] *= 100
        case "subnormal":
            x, w = x * 1e-3, to_fp16(w * 1e-3)
    x = to_fp16(x)
    w_dimensions = "[K,N]" if "K" in dimensions else "[512,64]"
    text = f"g (float16{dimensions} x, float16{w_dimensions} w) => (float16[] y) {{ y = MatMul(x, w) }}"
    predicted, exact = run_simulated(text, {"x": x, "w": w}, FP16_ACCUMULATION_TARGET)["y"], x.astype(np.float64) @ w
    assert (
        0.8
        < compute_relative_l2_error(predicted, exact) / compute_relative_l2_error(added_one_by_one(x, w), exact)
        < 1.25
    )


def test_the_error_of_a_single_output_has_a_small_spread_over_inputs():
    x, w = to_fp16(abs(random_normal(0, 64, 256))), to_fp16(abs(random_normal(1, 256, 1)))
    exact = x.astype(np.float64) @ w
    errors = abs(outcome("MatMul(x, w)", x, w=w) / exact - 1)
    assert errors.max() < 2 * errors.min()


def test_a_row_gets_the_same_error_in_any_batch_and_a_zero_row_gets_none():
    x, w = to_fp16(random_normal(0, 4, 256)), to_fp16(random_normal(1, 256, 64))
    x[3] = 0
    batched = outcome("MatMul(x, w)", x, w=w)
    assert (batched[:2] == outcome("MatMul(x, w)", x[:2], w=w)).mean() > 0.95
    assert not batched[3].any()


@pytest.mark.parametrize("opset", [7, 9, 13, 21])
@pytest.mark.parametrize(
    ("call", "x_shape", "w_shape"),
    [
        ("MatMul(x, w)", (8,), (8, 5)),
        ("MatMul(x, w)", (8,), (3, 8, 5)),
        ("MatMul(x, w)", (2, 1, 4, 8), (3, 8, 5)),
        ("MatMul(x, w)", (2, 4, 600), (600,)),
        ("Gemm<transA=1, alpha=0.5, beta=2.0>(x, w, b)", (600, 4), (600, 5)),
        ("Gemm<transA=1, transB=1>(x, w, b)", (8, 4), (5, 8)),
        ("Conv<pads=[0,1]>(x, w, b)", (2, 4, 6), (5, 4, 1)),
        ("Conv<strides=[2,1]>(x, w, b)", (2, 4, 6, 6), (5, 4, 3, 1)),
        ("Conv<group=5>(x, w, b)", (2, 5, 6), (5, 1, 3)),
        ("ConvTranspose<group=5, strides=[2]>(x, w, b)", (2, 10, 6), (10, 1, 3)),
        ("Tanh(x)", (2, 4), (1,)),
    ],
)
def test_every_layout_keeps_its_shape_and_values(call, x_shape, w_shape, opset):
    x, parts = (
        random_normal(0, *x_shape),
        {"opset": opset, "w": to_fp16(random_normal(1, *w_shape)), "b": to_fp16(random_normal(2, 5))},
    )
    actual, expected = outcome(call, x, **parts), outcome(call, x, None, **parts)
    assert actual.shape == expected.shape
    assert compute_relative_l2_error(actual, expected) < 0.01


def test_a_partial_sum_of_a_spatial_convolution_overflows():
    x, w = np.full((1, 256, 4, 4), 1000), to_fp16(np.tile([1, -1], 256)).reshape(1, 256, 2, 1)
    assert not np.isfinite(outcome("Conv(x, w)", x, w=w)).all()
    assert np.isfinite(outcome("Conv(x, w)", x / 10, w=w)).all()


@pytest.mark.parametrize("op_type", ["Asinh", "Acosh"])
def test_the_square_inside_an_inverse_hyperbolic_function_overflows(op_type):
    assert np.isfinite(outcome(f"{op_type}(x)", np.array([250, 260]))).tolist() == [True, False]


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("call", "x_shape", "w_shape"),
    [
        ("MatMul(x, w)", (2, 256), (256, 1)),
        ("MatMul(x, w)", (2, 256), (256,)),
        ("Gemm<transB=1>(x, w, b)", (2, 256), (1, 256)),
        ("Conv(x, w, b)", (1, 256, 3, 3), (1, 256, 1, 1)),
        ("ConvTranspose<strides=[2]>(x, w, b)", (1, 256, 3), (256, 1, 1)),
    ],
)
def test_a_partial_sum_overflows_only_if_its_terms_come_in_that_order(call, x_shape, w_shape, opset):
    x, parts = np.full(x_shape, 1000), {"opset": opset, "b": to_fp16([1])}
    rising, alternating = (to_fp16(spread([1, -1], 128)).reshape(w_shape) for spread in (np.repeat, np.tile))
    assert not np.isfinite(outcome(call, x, w=rising, **parts)).all()
    assert np.isfinite(outcome(call, x, w=alternating, **parts)).all()
    assert np.isfinite(outcome(call, x, None, w=rising, **parts)).all()


@pytest.mark.parametrize(
    ("call", "value"), [("ReduceMean(x)", 900), ("GlobalAveragePool(x)", 900), ("ReduceL2(x)", 90)]
)
def test_a_sum_overflows_inside_a_node_whose_result_would_fit(call, value):
    x = np.full((1, 1, 10, 10), value)
    assert not np.isfinite(outcome(call, x)).any()
    assert np.isfinite(outcome(call, x, None)).all()
    assert compute_relative_l2_error(outcome(call, x / 10), outcome(call, x / 10, None)) < 0.01


def test_one_large_term_is_no_overflow():
    assert outcome("ReduceSum(x)", np.array([40000, 0])).item() == pytest.approx(40000, rel=0.01)


def test_a_cumulative_sum_stops_growing():
    assert outcome("CumSum(x, axis)", np.ones(3000), axis=np.int64(0))[-1] == 2048

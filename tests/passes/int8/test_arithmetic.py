"""Properties of rounding and equalizing, on random layers."""

import tracemalloc

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st

from burnish.passes.graph.operators import CONVOLUTION_OPS, MATMUL_OPS
from burnish.passes.int8.calibration import InputMoments, ObservedRange
from burnish.passes.int8.cross_layer_equalization import equalize_channels, find_equalization_groups
from burnish.passes.int8.layers import find_quantizable_layers
from burnish.passes.int8.ranges import estimate_bounds
from burnish.passes.int8.rewriter import Int8Rewriter
from burnish.passes.int8.schemes import QuantizationScheme
from burnish.passes.int8.weight_quantization import quantize_weight
from support.int8 import create_channel_scales, create_optimized_session, create_residual_network
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu, to_ir


def find_layers(model):
    return find_quantizable_layers(model, (*CONVOLUTION_OPS, *MATMUL_OPS), {}, QuantizationScheme())[0]


def compute_moments(rows):
    return InputMoments(len(rows), rows.mean(0), (rows**2).mean(0), rows.T @ rows / len(rows))


@given(
    st.integers(0, 1000), st.sampled_from([1, 3, 4, 6, 16]), st.integers(1, 3), st.sampled_from([1, 2]), st.booleans()
)
def test_cpu_kernels_do_not_saturate_on_the_maximum_input(seed, inputs, kernel, groups, calibrated):
    # Weights of one sign and size are the worst case for a sum of two products.
    weight = 1 + random_normal(seed, 16, inputs, kernel, kernel, scale=0.2)
    signature = f"net (TYPE[1, {inputs * groups}, 4, 4] x) => (TYPE[1, 16, h, w] y)"
    (layer,) = find_layers(
        to_ir(parse_model(f"{signature.replace('TYPE', 'float')} {{ y = Conv<group={groups}>(x, w) }}", w=weight))
    )
    moments = compute_moments(random_normal(seed, 500, inputs) + 3) if calibrated and groups == 1 else None
    levels = quantize_weight(layer, QuantizationScheme(), moments).tensor.numpy()
    sums = 255 * levels.sum((1, 2, 3), dtype=int)
    step = np.float32(sums.max() / 250)
    integer = parse_model(
        f"{signature.replace('TYPE', 'uint8')} {{ y = QLinearConv<group={groups}>(x, one, u, w, one, s, step, u) }}",
        w=levels,
        one=np.float32(1),
        u=np.uint8(0),
        s=np.int8(0),
        step=step,
    )
    (result,) = create_optimized_session(integer).run(None, {"x": np.full((1, inputs * groups, 4, 4), 255, np.uint8)})
    np.testing.assert_allclose(result[0, :, 0, 0], sums / step, atol=0.51)


@given(st.integers(0, 1000), st.integers(2, 40))
def test_adjacent_weight_sums_stay_within_the_16_bit_limit(seed, inputs):
    text = f"net (float[n, {inputs}] x) => (float[n, 8] y) {{ y = MatMul(x, w) }}"
    (layer,) = find_layers(to_ir(parse_model(text, w=random_normal(seed, inputs, 8))))
    levels = (
        quantize_weight(layer, QuantizationScheme(), compute_moments(random_normal(seed, 200, inputs) + 1))
        .tensor.numpy()
        .astype(int)
    )
    assert np.abs(levels[:-1:2] + levels[1::2]).max() * 255 < 2**15


def test_gptq_reduces_the_error_on_correlated_inputs():
    weight, mixing = random_normal(0, 100, 20), random_normal(1, 10, 100)
    seen, unseen = (
        random_normal(seed, 2000, 10) @ mixing + random_normal(seed + 1, 2000, 100, scale=0.1) for seed in (2, 4)
    )
    (layer,) = find_layers(
        to_ir(parse_model("net (float[n, 100] x) => (float[n, 20] y) { y = MatMul(x, w) }", w=weight))
    )
    plain, calibrated = (
        compute_relative_l2_error(unseen @ (rounded.tensor.numpy() * rounded.scales), unseen @ weight)
        for rounded in (
            quantize_weight(layer, QuantizationScheme(), moments) for moments in (None, compute_moments(seen))
        )
    )
    assert calibrated < plain / 2


def test_gptq_allocates_less_than_two_copies_of_the_hessian():
    (layer,) = find_layers(
        to_ir(parse_model("net (float[n,1024] x) => (float[n,4] y) {y = MatMul(x,w)}", w=random_normal(0, 1024, 4)))
    )
    moments = compute_moments(random_normal(1, 64, 1024))
    tracemalloc.start()
    quantize_weight(layer, QuantizationScheme(), moments)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * moments.hessian.nbytes


def test_seven_bit_weights_stay_within_64():
    (layer,) = find_layers(
        to_ir(parse_model("net (float[n,9] x) => (float[n,4] y) { y = MatMul(x, w) }", w=random_normal(0, 9, 4)))
    )
    rounded = quantize_weight(layer, QuantizationScheme(weight_limit=64, limits_pair_sums=False), None)
    assert np.abs(rounded.tensor.numpy()).max(0).tolist() == [64] * 4


@given(st.integers(0, 1000))
def test_equalizing_changes_nothing_in_fp32(seed):
    source, feed = create_residual_network(), {"x": random_normal(seed, 1, 3, 12, 12)}
    model = to_ir(source)
    streams = find_equalization_groups(find_layers(model), ())
    assert [sorted(layer.name for layer in stream.producers) for stream in streams] == [["second", "stem"], ["first"]]
    equalize_channels(
        Int8Rewriter(model),
        [(stream, create_channel_scales(seed + place, 16)) for place, stream in enumerate(streams)],
    )
    assert compute_relative_l2_error(run_on_cpu(ir.to_proto(model), feed)["y"], run_on_cpu(source, feed)["y"]) < 1e-5


def test_a_group_with_another_consumer_is_not_equalized():
    source = parse_model(
        """net (float[1, 4, 5] x) => (float[1, 4, 5] y, float[1, 4, 5] shown) {
            a = Conv(x, w0)
            shown = Relu(a)
            b = Conv(shown, w1)
            c = Tanh(b)
            d = Conv(c, w2)
            e = Add(d, x)
            y = Conv(e, w3)
        }""",
        **{f"w{seed}": random_normal(seed, 4, 4, 1) for seed in range(4)},
    )
    assert find_equalization_groups(find_layers(to_ir(source)), ()) == []


def test_range_margin_grows_with_the_difference_between_even_and_odd_samples():
    nothing = np.zeros((2, 3), np.float32)
    steady = estimate_bounds(ObservedRange(nothing, np.float32([[10, 1, 0.5], [10, 1, 0.5]])))
    sparse = estimate_bounds(ObservedRange(nothing, np.float32([[10, 0, 0.5], [0, 1, 0]])))
    np.testing.assert_allclose(steady.positive_max, [10, 1, 0.5], rtol=1e-6)
    assert sparse.positive_max.min() > 10
    assert not sparse.negative_max.any()

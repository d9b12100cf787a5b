"""Equalization through SiLU, HardSwish and squeeze-and-excitation blocks."""

import numpy as np
import pytest

from support.int8 import compute_output_error, count_kernels, create_channel_scales, create_image_feeds, run_int8_pass
from support.models import parse_model, random_normal

ACTIVATIONS = {
    "silu": "gate = Sigmoid(a) b = Mul(a, gate)",
    "hard_swish": "b = HardSwish(a)",
    "decomposed_hard_swish": "gate = HardSigmoid<alpha = 0.1666667>(a) b = Mul(gate, a)",
}


def create_gated_network(activation, excitation="Sigmoid", scale_ratio=50):
    """A stem whose channels differ in range, an activation, a squeeze-and-excitation block and a head."""
    scales = 0.4 * scale_ratio * create_channel_scales(0, 16, scale_ratio)
    return parse_model(
        f"""net (float[1, 3, 12, 12] x) => (float[1, 8, 12, 12] y) {{
            a = Conv<pads = [1, 1, 1, 1]>(x, w0)
            {ACTIVATIONS[activation]}
            [squeeze] mean = ReduceMean<axes = [-1, 2]>(b)
            logits = Conv(mean, w1)
            excitation = {excitation}(logits)
            c = Mul(b, excitation)
            y = Conv(c, w2)
        }}""",
        w0=random_normal(0, 16, 3, 3, 3, scale=0.2) * scales[:, None, None, None],
        w1=random_normal(1, 16, 16, 1, 1, scale=0.25) / scales[:, None, None],
        w2=random_normal(2, 8, 16, 1, 1, scale=0.25) / scales[:, None, None],
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_channels_are_equalized_through_a_gate(tmp_path, activation):
    source, feeds, unseen = create_gated_network(activation), create_image_feeds(), create_image_feeds(4, seed=100)
    _, plain = run_int8_pass(tmp_path / "plain", source, feeds, calibration="minmax")
    _, equalized = run_int8_pass(tmp_path / "equalized", source, feeds)
    assert compute_output_error(equalized, source, unseen) < compute_output_error(plain, source, unseen) / 3
    kernels = count_kernels(equalized, tmp_path)
    assert (kernels["QLinearGlobalAveragePool"], kernels["QLinearMul"], kernels["Mul"]) == (1, 3, 0)


@pytest.mark.parametrize("calibration", ["auto", "minmax"])
@pytest.mark.parametrize("activation", ["hard_swish", "decomposed_hard_swish"])
@pytest.mark.parametrize("excitation", ["HardSigmoid", "HardSigmoid<alpha = 0.4, beta = 0.3>"])
def test_hard_gates_run_without_a_float_kernel(tmp_path, calibration, activation, excitation):
    source, feeds = create_gated_network(activation, excitation, scale_ratio=2), create_image_feeds()
    _, written = run_int8_pass(tmp_path, source, feeds, calibration=calibration)
    kernels = count_kernels(written, tmp_path)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"], kernels["HardSigmoid"]) == (1, 1, 0)
    assert compute_output_error(written, source, feeds[::2]) < 0.04


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_hard_gates_keeps_its_values(tmp_path, seed):
    operators = [
        "HardSigmoid",
        "HardSigmoid<alpha = 0.9, beta = 0.2>",
        "HardSwish",
        "Relu",
        "Transpose<perm = [0, 1, 3, 2]>",
    ]
    first, second, third = np.random.default_rng(seed).choice(operators, 3, p=[0.3, 0.3, 0.2, 0.1, 0.1])
    source = parse_model(
        f"""net (float[1, 3, 12, 12] x) => (float[1, 8, 12, 12] y, float[1, 8, 12, 12] {"bcd"[seed % 3]}) {{
            a = Conv(x, w0)
            b = {first}(a)
            c = {second}(b)
            d = {third}(c)
            y = Conv(d, w1)
        }}""",
        w0=random_normal(0, 8, 3, 1, 1),
        w1=random_normal(1, 8, 8, 1, 1),
    )
    _, written = run_int8_pass(tmp_path, source, feeds := create_image_feeds())
    assert compute_output_error(written, source, feeds[::2]) < 0.04


@pytest.mark.parametrize("target", ["qnn", "tensorrt-rtx"])
def test_an_equalized_gate_is_valid_in_the_form_of_each_target(tmp_path, target):
    source, options = create_gated_network("hard_swish"), {"target": target, "simulate": True}
    row, written = run_int8_pass(tmp_path, source, create_image_feeds(), run_options=options)
    assert row.counts["activations_balanced"] > 0
    assert compute_output_error(written, source, create_image_feeds(4, seed=100)) < 0.06

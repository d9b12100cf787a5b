import numpy as np
import onnx
import pytest

from burnish.passes.int8.reasons import Int8SkipReason
from support.int8 import (
    compute_output_error,
    count_kernels,
    create_image_feeds,
    create_residual_network,
    find_fp32_nodes,
    get_initializer_arrays,
    run_int8_pass,
)
from support.models import parse_model, random_normal

UNSEEN = create_image_feeds(4, seed=100)


def test_a_convolutional_network_becomes_consecutive_integer_kernels(tmp_path):
    source = create_residual_network()
    row, written = run_int8_pass(tmp_path, source, create_image_feeds())
    assert row.summary == "static int8: 100% of MACs, 100% of weights"
    assert row.unseen.samples == 8
    found = count_kernels(written, tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"], found["QuantizeLinear"]) == (3, 1, 1, 1)
    assert not found["DequantizeLinear"] + found["Relu"] + found["GlobalAveragePool"]
    assert {node.name for node in source.graph.node} <= {node.name for node in written.graph.node}
    assert compute_output_error(written, source, UNSEEN) < 0.02


def test_the_same_data_gives_the_same_bytes_and_a_second_run_changes_nothing(tmp_path):
    first, second = (
        run_int8_pass(tmp_path / name, create_residual_network(30), create_image_feeds())[1] for name in "ab"
    )
    assert first.SerializeToString() == second.SerializeToString()
    row, _ = run_int8_pass(tmp_path / "c", first, create_image_feeds())
    assert (row.status, row.summary) == ("unchanged", "already in int8")


def test_equalization_reduces_the_error_of_imbalanced_channels(tmp_path):
    source = create_residual_network(scale_ratio=50)
    even, plain = (
        compute_output_error(
            run_int8_pass(tmp_path / method, source, create_image_feeds(), calibration=method)[1], source, UNSEEN
        )
        for method in ("auto", "minmax")
    )
    assert even < 0.03
    assert even < plain / 3


def test_a_kept_layer_between_int8_ones_really_runs_in_fp32(tmp_path):
    source = create_residual_network()
    row, written = run_int8_pass(tmp_path, source, create_image_feeds(), keep_nodes=["fir*"])
    assert find_fp32_nodes(row, Int8SkipReason.USER_EXCLUDED) == ["first"]
    assert count_kernels(written, tmp_path)["QLinearConv"] == 2
    assert any(
        np.array_equal(each, random_normal(3, 16, 16, 3, 3, scale=0.1)) for each in get_initializer_arrays(written, 1)
    )


def test_the_search_restores_the_sensitive_layer(tmp_path):
    # One huge channel of the input, which no weight reads, leaves the others a level or two.
    source, feeds = create_residual_network(), create_image_feeds()
    stem = random_normal(1, 16, 3, 3, 3, scale=0.2) * np.float32([1, 1, 0])[:, None, None]
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(stem, "w0"))
    for feed in feeds:
        feed["x"][:, 2] *= 100
    row, written = run_int8_pass(tmp_path, source, feeds, {"relative_error": 0.03})
    assert find_fp32_nodes(row, Int8SkipReason.ACCURACY_LIMIT) == ["stem"]
    assert row.counts["trial_models"] > 1
    assert count_kernels(written, tmp_path)["QLinearConv"] == 2


def test_limits_that_no_layer_can_meet_fail_the_run(tmp_path):
    row, written = run_int8_pass(tmp_path, create_residual_network(), create_image_feeds(4), {"relative_error": 1e-5})
    assert written is None
    assert "relative_error" in row.failures[0]
    assert find_fp32_nodes(row, Int8SkipReason.ACCURACY_LIMIT)


@pytest.mark.parametrize(
    "options",
    [{"per_channel": False}, {"activation_type": "int8"}, {"calibration": "percentile"}, {"calibration_batches": 3}],
    ids=str,
)
def test_each_option_gives_another_model_that_works(tmp_path, options):
    source = create_residual_network()
    usual, written = (
        run_int8_pass(tmp_path / name, source, create_image_feeds(), **own)[1]
        for name, own in [("a", {}), ("b", options)]
    )
    assert written != usual
    assert compute_output_error(written, source, UNSEEN) < 0.04


@pytest.mark.parametrize(("per_channel", "opset"), [(True, 13), (False, 11)])
def test_an_old_opset_is_raised_only_as_far_as_it_must_be(tmp_path, per_channel, opset):
    source = create_residual_network(opset=9)
    row, written = run_int8_pass(tmp_path, source, create_image_feeds(), per_channel=per_channel)
    assert written.opset_import[0].version == opset
    assert f"from 9 to {opset}" in row.notes[0]
    assert compute_output_error(written, source, UNSEEN) < 0.03


def test_mobile_and_detector_blocks_stay_in_int8(tmp_path):
    source = parse_model(
        """net (float[n, 3, 12, 12] x) => (float[n, 4, 12, 12] y, float[n, 8, 6, 6] side) {
            a = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w0)
            b = Clip(a, zero, six)
            c = Conv<group = 8, pads = [1, 1, 1, 1]>(b, w1)
            d = Sigmoid(c)
            side = Mul(c, d)
            e = Conv<group = 2>(side, w2)
            f = LeakyRelu(e)
            g = Concat<axis = 1>(f, b)
            h = Resize(g, , twice)
            y = Conv(h, w3)
        }""",
        w0=random_normal(0, 8, 3, 3, 3),
        w1=random_normal(1, 8, 1, 3, 3, scale=0.2),
        w2=random_normal(2, 8, 4, 1, 1),
        w3=random_normal(3, 4, 16, 1, 1),
        zero=np.float32(0),
        six=np.float32(6),
        twice=np.float32([1, 1, 2, 2]),
    )
    _, written = run_int8_pass(tmp_path, source, create_image_feeds())
    found = count_kernels(written, tmp_path)
    assert (found["QLinearConv"], found["QuantizeLinear"], found["DequantizeLinear"], found["Clip"]) == (4, 1, 2, 0)
    assert written.graph.output == source.graph.output
    assert compute_output_error(written, source, UNSEEN) < 0.06


def test_tiny_weights_beside_a_large_bias_do_not_overflow_it(tmp_path):
    weight = random_normal(0, 4, 3, 1, 1) * np.float32([1, 1e-12, 0, 1])[:, None, None, None]
    source = parse_model(
        "net (float[n,3,12,12] x) => (float[n,4,12,12] y) { y = Conv(x, w, b) }", w=weight, b=random_normal(1, 4) * 5
    )
    assert compute_output_error(run_int8_pass(tmp_path, source, create_image_feeds())[1], source, UNSEEN) < 0.02


def test_layers_that_cannot_be_calibrated_stay_in_fp32(tmp_path):
    source = parse_model(
        """net (float[n, 3, 12, 12] x) => (float[n, 3, 12, 12] y) {
            [usual] a = Conv(x, w0)
            nothing = Sub(x, x)
            [idle] b = Conv(nothing, w1)
            infinite = Div(x, nothing)
            [flooded] c = Conv<group = 3>(infinite, w2)
            d = Tanh(c)
            y = Sum(a, b, d)
        }""",
        w0=random_normal(0, 3, 3, 1, 1),
        w1=random_normal(1, 3, 3, 1, 1),
        w2=random_normal(2, 3, 1, 1, 1),
    )
    row, written = run_int8_pass(tmp_path, source, create_image_feeds())
    assert (find_fp32_nodes(row, Int8SkipReason.ALL_ZERO), find_fp32_nodes(row, Int8SkipReason.NOT_FINITE)) == (
        ["idle"],
        ["flooded"],
    )
    assert compute_output_error(written, source, UNSEEN) < 0.03


def test_shared_weights_are_stored_once(tmp_path):
    source = parse_model(
        """net (float[n, 3, 12, 12] x) => (float[n, 3, 12, 12] y) {
            a = Conv(x, w, b)
            c = Relu(a)
            y = Conv(c, w, b)
        }""",
        w=random_normal(0, 3, 3, 1, 1),
        b=random_normal(1, 3),
    )
    _, written = run_int8_pass(tmp_path, source, create_image_feeds())
    assert [each.shape for each in get_initializer_arrays(written, onnx.TensorProto.INT8) if each.ndim > 1] == [
        (3, 3, 1, 1)
    ]
    assert compute_output_error(written, source, UNSEEN) < 0.03


@pytest.mark.parametrize("form", ["ceil_mode = 1, count_include_pad = 1, strides = [3, 3]", "dilations = [2, 2]"])
def test_a_pool_that_the_int8_kernel_gets_wrong_stays_in_fp32(tmp_path, form):
    source = parse_model(
        f"""net (float[n, 3, 12, 12] x) => (float[n, 4, height, width] y) {{
            a = Conv(x, w0)
            b = AveragePool<kernel_shape = [2, 2], {form}>(a)
            y = Conv(b, w1)
        }}""",
        opset=19,
        w0=random_normal(0, 8, 3, 3, 3),
        w1=random_normal(1, 4, 8, 1, 1),
    )
    _, written = run_int8_pass(tmp_path, source, create_image_feeds())
    assert not count_kernels(written, tmp_path)["QLinearAveragePool"]
    assert compute_output_error(written, source, UNSEEN) < 0.06


def test_without_the_search_a_missed_limit_is_only_reported(tmp_path):
    row, written = run_int8_pass(
        tmp_path, create_residual_network(), create_image_feeds(4), {"relative_error": 1e-5}, search=False
    )
    assert written is None
    assert row.shares["multiply_adds_in_int8"] == 1
    assert "relative_error" in row.failures[0]

"""int8 quantizes only what the data can verify."""

import numpy as np
import pytest

from burnish.passes.int8 import Int8
from burnish.passes.int8.reasons import Int8SkipReason
from burnish.passes.precision.reasons import Fp32Reason as SharedReason
from support.int8 import (
    compute_output_error,
    create_gated_encoder,
    create_image_feeds,
    create_optimized_session,
    create_residual_network,
    create_token_feeds,
    find_fp32_nodes,
    run_int8_pass,
)
from support.models import apply_pass, compute_relative_l2_error, parse_model, random_normal, run_on_cpu


@pytest.mark.parametrize("search", [True, False])
@pytest.mark.parametrize("sample_count", [1, 2, 8, 15])
def test_a_small_holdout_cannot_verify_static_ranges(tmp_path, sample_count, search):
    row, written = run_int8_pass(tmp_path, create_residual_network(), create_image_feeds(sample_count), search=search)
    assert written is None
    assert not row.failures
    assert "at least 16 samples" in row.unchecked[0]


def test_dynamic_int8_is_not_calibrated_on_data_that_is_too_small_to_split(tmp_path):
    written = [
        run_int8_pass(tmp_path / str(seed), create_gated_encoder(scale_ratio=5), create_token_feeds(4, seed))[1]
        for seed in (1, 2)
    ]
    assert written[0] is not None
    assert written[0] == written[1]


def test_ranges_come_from_every_calibration_batch(tmp_path):
    source = parse_model(
        "net (float[n, 3, 12, 12] x) => (float[n, 4, 12, 12] y) { y = Conv(x, w) }", w=random_normal(0, 4, 3, 1, 1)
    )
    feeds = create_image_feeds()
    feeds[6]["x"] *= 5
    _, written = run_int8_pass(tmp_path, source, feeds, calibration_batches=1, search=False)
    assert compute_output_error(written, source, [feeds[6]]) < 0.03


def test_a_result_with_mixed_scales_is_not_quantized_with_one_scale(tmp_path):
    source = parse_model(
        """net (float[n, 3, 12, 12] x) => (float[n, 8, 12, 12] y) {
            [stem] a = Conv(x, w0)
            [head] b = Conv(a, w1, bias)
            y = Neg(b)
        }""",
        w0=random_normal(0, 8, 3, 1, 1, scale=0.5),
        w1=random_normal(1, 8, 8, 1, 1, scale=0.3),
        bias=np.float32([300] * 4 + [0] * 4),
    )
    row, written = run_int8_pass(tmp_path, source, create_image_feeds(), search=False)
    assert find_fp32_nodes(row, Int8SkipReason.MIXED_SCALE) == ["head"]
    (feed,) = create_image_feeds(1, seed=100)
    assert (
        compute_relative_l2_error(
            create_optimized_session(written).run(None, feed)[0][:, 4:], run_on_cpu(source, feed)["y"][:, 4:]
        )
        < 0.03
    )


def test_an_unexecuted_branch_stays_in_fp32(tmp_path):
    source = parse_model(
        """net (float[n, 64] x, bool flag) => (float[n, 64] y) {
            y = If(flag) <
                then_branch = executed () => (float[n, 64] a) { [prefill] a = MatMul(x, w) },
                else_branch = unexecuted () => (float[n, 64] b) { [decode] b = MatMul(x, v) }
            >
        }""",
        w=random_normal(0, 64, 64),
        v=random_normal(1, 64, 64),
    )
    feeds = [{"x": random_normal(seed, 4, 64), "flag": np.array(True)} for seed in range(16)]
    row, written = run_int8_pass(tmp_path, source, feeds, aim="size")
    assert find_fp32_nodes(row, SharedReason.UNEXECUTED) == ["decode"]
    assert ("branch", "full_precision", ("decode",)) in [(each.kind, each.status, each.nodes) for each in row.coverage]
    assert compute_output_error(written, source, [{"x": random_normal(99, 4, 64), "flag": np.array(False)}]) < 1e-6


def test_the_head_of_an_always_empty_output_stays_in_fp32(tmp_path):
    source = parse_model(
        """net (float[20, 64] x) => (float[20, 64] features, float[objects, 4] boxes) {
            [stem] features = MatMul(x, w)
            scores = ReduceMean<axes = [1], keepdims = 0>(x)
            is_object = Greater(scores, threshold)
            selected = Compress<axis = 0>(x, is_object)
            [head] boxes = MatMul(selected, v)
        }""",
        w=random_normal(0, 64, 64),
        v=random_normal(1, 64, 4),
        threshold=np.float32(5),
    )
    row, _ = run_int8_pass(tmp_path, source, [{"x": random_normal(seed, 20, 64)} for seed in range(16)])
    assert find_fp32_nodes(row, SharedReason.EMPTY_TENSOR) == ["head"]
    assert "empty_output" in {each.kind for each in row.coverage}
    assert row.counts["dynamic_layers"] == 1


def test_layers_that_drive_fed_back_state_stay_in_fp32():
    source = parse_model(
        """net (float[1, 32] x, float[1, 32] state) => (float[1, 32] y, float[1, 32] next_state) {
            [driver] features = MatMul(x, w)
            difference = Sub(features, state)
            increment = Mul(difference, rate)
            next_state = Add(state, increment)
            [head] y = MatMul(next_state, v)
        }""",
        w=random_normal(0, 32, 32),
        v=random_normal(1, 32, 32),
        rate=np.float32(0.001),
    )
    outcome = apply_pass(Int8(), source)
    assert find_fp32_nodes(outcome, SharedReason.RECURRENT_STATE) == ["driver"]
    assert outcome.counts["dynamic_layers"] == 1
    assert {each.kind for each in outcome.coverage} == {"state"}


@pytest.mark.parametrize(("aim", "expected"), [("speed", {"size", "speed"}), ("size", {"size"})])
def test_objectives_follow_the_aim(aim, expected):
    assert Int8(aim=aim).get_objectives() == expected

"""Whole runs on the `cpu` target, where the simulation judges."""

import numpy as np
import onnx_ir as ir
import pytest

from burnish import LimitError
from burnish.passes.fp16 import Fp16
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import (
    FLOAT32_MIN,
    as_float32,
    as_int64,
    compute_simulated_error,
    create_matmul_model,
    create_row_feed,
    create_weight,
    find_fp16_nodes,
    get_nodes_with_reason,
    run_fp16_pass,
)
from support.fp16_graphs import GRAPHS
from support.models import apply_pass, parse_model, random_normal, to_ir

PRODUCT = "g = MatMul(x, v)\n[gating] p = Mul(h, g)\n[last] y = MatMul(p, w)"
GENERATED = {"generate": {"x": {"range": [-2, 2]}}}


def feeds(count, scale=1.0):
    return [{"x": random_normal(seed, 6, 16, scale=scale)} for seed in range(count)]


def test_an_ordinary_model_costs_one_trial_and_shows_its_unseen_part():
    result, row = run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), feeds(4))
    assert result.report.verdict == "passed"
    assert (row.counts["trial_models"], row.counts["nodes_in_fp32"]) == (1, 0)
    assert row.unseen.samples * 2 == row.accuracy.samples


@pytest.mark.parametrize(
    ("scale", "reason"), [(75, Fp32Reason.OVERFLOW), (1000, Fp32Reason.OVERFLOW), (3e-3, Fp32Reason.UNDERFLOW)]
)
def test_values_near_the_ends_of_the_range_stay_in_fp32(scale, reason):
    result, row = run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), feeds(2, scale))
    assert result.report.passed
    assert get_nodes_with_reason(row, reason) == {"gating", "last"}
    assert row.counts["trial_models"] == 1


@pytest.mark.parametrize("index", [1, 7, 18])
def test_ranges_come_from_every_batch(index):
    batches = feeds(20)
    batches[index] = feeds(1, 75)[0]
    _, row = run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), batches)
    assert get_nodes_with_reason(row, Fp32Reason.OVERFLOW) == {"gating", "last"}


def test_generated_inputs_get_more_headroom_than_real_ones():
    proto = create_matmul_model(PRODUCT, v=create_weight(2) * 50, w=create_weight(1) * 30)
    proto.graph.node[-1].CopyFrom(parse_model("g () => () { [last] y = Relu(p) }").graph.node[0])
    assert not get_nodes_with_reason(run_fp16_pass(proto, feeds(2))[1], Fp32Reason.OVERFLOW)
    assert "gating" in get_nodes_with_reason(run_fp16_pass(proto, None, data=GENERATED)[1], Fp32Reason.OVERFLOW)


def test_generated_inputs_that_the_model_scales_to_nothing_show_no_underflow():
    text = "g (float[6,16] x) => (float[6,16] y) { unit = Div(x, full) \n y = MatMul(unit, w) }"
    result, row = run_fp16_pass(parse_model(text, w=create_weight(1), full=as_float32(32768)), None, data=GENERATED)
    assert result.report.passed
    assert row.shares["multiply_adds_in_fp16"] == 1


def test_real_data_lifts_a_hold_that_was_only_a_guess():
    proto = create_matmul_model("powers = Exp(h)\n[last] y = MatMul(powers, w)")
    assert "last" in get_nodes_with_reason(run_fp16_pass(proto, None, data=GENERATED)[1], Fp32Reason.RANGE_EXPANSION)
    assert "last" in find_fp16_nodes(to_ir(run_fp16_pass(proto, feeds(2))[0].model))


@pytest.mark.parametrize(
    "body",
    [
        """y = If(go) <then_branch = a () => (float[6,16] t) { [inner] t = MatMul(h, v) },
                       else_branch = b () => (float[6,16] e) { e = MatMul(h, w) }>""",
        """y = Loop(two, go, x) <body = a (int64 i, bool c, float[6,16] s) => (bool d, float[6,16] t) {
            d = Identity(c) \n [inner] t = MatMul(h, v) }>""",
        """y = Scan <num_scan_inputs = 1, scan_output_axes = [0], body = a (float[16] r) => (float[16] t) {
            [inner] t = MatMul(r, v) }> (h)""",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_ranges_are_seen_inside_subgraphs(body):
    result, row = run_fp16_pass(
        create_matmul_model(body, v=create_weight(2) * 30, go=np.array(True), two=as_int64(2)), feeds(1, 300)
    )
    assert result.report.passed
    assert get_nodes_with_reason(row, Fp32Reason.OVERFLOW) == {"inner"}


def cancelling(layers=12):
    """Harmless layers, then the difference of two nearly equal products."""
    lines = [f"v{n + 1} = MatMul(v{n}, turn)" for n in range(layers)]
    lines += [f"[left] a = MatMul(v{layers}, u)", f"[right] b = MatMul(v{layers}, near)", "[gap] y = Sub(a, b)"]
    turn = np.linalg.qr(create_weight(3))[0].astype(np.float32)
    return create_matmul_model(
        "v0 = Relu(h)\n" + "\n".join(lines),
        turn=turn,
        u=create_weight(4),
        near=create_weight(4) + create_weight(5) / 300,
    )


def test_the_search_restores_the_nodes_that_cancel_and_few_others():
    result, row = run_fp16_pass(cancelling(), feeds(4))
    restored = get_nodes_with_reason(row, Fp32Reason.ACCURACY_LOSS) | get_nodes_with_reason(
        row, Fp32Reason.CAST_OVERHEAD
    )
    assert result.report.passed
    assert {"left", "right", "gap"} <= restored
    assert row.shares["multiply_adds_in_fp16"] >= 0.8
    assert row.unseen is not None


def test_weights_stay_exact_only_where_rounding_them_is_too_much():
    text = """g (float[6,32] x) => (float[6,32] y) {
        [first] h = MatMul(x, w)
        [left] a = MatMul(h, u)
        [right] b = MatMul(h, near)
        y = Sub(a, b)
    }"""
    w, u, change = (create_weight(seed, 32, 32) for seed in (1, 2, 3))
    result, row = run_fp16_pass(
        parse_model(text, w=w, u=u, near=u + change / 300), [{"x": random_normal(seed, 6, 32)} for seed in (0, 1)]
    )
    assert result.report.passed
    assert get_nodes_with_reason(row, Fp32Reason.WEIGHT_ROUNDING_ERROR) == {"left", "right"}
    assert "first" in find_fp16_nodes(to_ir(result.model))


def test_one_outlier_in_the_holdout_leaves_the_other_nodes_in_fp16():
    batches = feeds(20)
    batches[1] = feeds(1, 75)[0]
    result, row = run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), batches)
    assert result.report.passed
    assert row.shares["multiply_adds_in_fp16"] > 0


def test_a_choice_made_on_a_single_batch_is_incomplete():
    with pytest.raises(LimitError, match="no holdout") as failure:
        run_fp16_pass(cancelling(2), feeds(1))
    assert failure.value.report.verdict == "incomplete"


def test_a_row_that_is_masked_whole_gets_the_source_mask_back():
    body = "keys = Transpose(x)\ns = MatMul(h, keys)\n[masking] m = Add(s, mask)\np = Softmax(m)\ny = MatMul(p, x)"
    proto = create_matmul_model(body, inputs=", float[6,6] mask", w=create_weight(1) * 3)
    feed = create_row_feed() | {"mask": as_float32(np.triu(np.ones((6, 6))) * FLOAT32_MIN)}
    result, row = run_fp16_pass(proto, [feed, feed | feeds(2)[1]])
    assert result.report.passed
    assert "masking" in get_nodes_with_reason(row, Fp32Reason.ACCURACY_LOSS)


def test_limits_that_nothing_meets_fail_with_nothing_converted():
    with pytest.raises(LimitError, match="Nothing of this model could be converted"):
        run_fp16_pass(create_matmul_model("y = Relu(h)"), feeds(1), accuracy={"relative_error": 1e-6})


def test_the_margin_is_given_up_before_the_only_layer_is():
    proto = create_matmul_model("y = Relu(h)")
    (check,) = run_fp16_pass(proto, feeds(1))[1].accuracy.checks
    result, row = run_fp16_pass(proto, feeds(1), accuracy={"relative_error": check.value * 1.05})
    assert result.report.passed
    assert row.shares["multiply_adds_in_fp16"] == 1


def test_a_forced_overflow_fails_the_run():
    with pytest.raises(LimitError, match="NaN or inf") as failure:
        run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), feeds(1, 1000), {"force_nodes": ["gating"]})
    assert "gating" in get_nodes_with_reason(failure.value.report.rows[-1], Fp32Reason.OVERFLOW)


@pytest.mark.parametrize(("scale", "held"), [(0.01, {"bend"}), (1, set())])
def test_a_tanh_of_small_values_stays_in_fp32(scale, held):
    _, row = run_fp16_pass(create_matmul_model("[bend] t = Tanh(h)\ny = MatMul(t, w)"), feeds(1, scale))
    assert get_nodes_with_reason(row, Fp32Reason.CANCELLATION) == held


def test_the_sum_inside_a_pool_must_fit_too():
    text = "g (float[1,2,7,7] x) => (float[1,2,1,1] y) { h = Conv(x, w) \n [pool] y = GlobalAveragePool(h) }"
    _, row = run_fp16_pass(
        parse_model(text, w=np.ones((2, 2, 1, 1), np.float32)), [{"x": 900 + random_normal(0, 1, 2, 7, 7)}]
    )
    assert get_nodes_with_reason(row, Fp32Reason.OVERFLOW) == {"pool"}


def test_a_model_that_the_search_left_mixed_passes_unchanged():
    first, _ = run_fp16_pass(cancelling(2), feeds(2))
    second, row = run_fp16_pass(first.model, feeds(2))
    assert (second.report.passed, row.status) == (True, "unchanged")
    assert not apply_pass(Fp16(), first.model).changed


def test_fp16_inputs_and_outputs_are_judged_too():
    result, _ = run_fp16_pass(create_matmul_model(PRODUCT, v=create_weight(2)), feeds(2), {"keep_io_types": False})
    assert result.report.passed
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "MatMul", "Mul", "MatMul"]
    assert to_ir(result.model).graph.inputs[0].dtype == ir.DataType.FLOAT16


@pytest.mark.parametrize("name", ["two_masks_and_a_floor", "scan_with_a_running_total", "sequence_of_tensors"])
def test_hard_graphs_with_their_data(name):
    proto, feed = GRAPHS[name]()
    result, row = run_fp16_pass(proto, [feed])
    assert result.report.passed
    assert row.shares["multiply_adds_in_fp16"] == 1
    assert compute_simulated_error(to_ir(result.model), proto, feed) < 0.01

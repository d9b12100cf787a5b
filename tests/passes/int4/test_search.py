"""Calibration, sensitivity and the choice of bit widths, through the engine."""

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.evaluation import session_pool
from burnish.engine.evaluation.session_pool import SessionPool
from burnish.passes.int4 import measurement
from support.int4 import compute_kl_divergence, create_decoder, create_token_feeds, get_bit_widths, run_int4_pass
from support.int8 import compute_output_error
from support.models import parse_model, random_normal

UNSEEN_FEEDS = create_token_feeds(8, seed=9)


def create_correlated_feeds(count, seed=0, width=64, **constants):
    mixing = np.eye(width, dtype=np.float32) + random_normal(50, width, 4) @ random_normal(51, 4, width, scale=0.5)
    return [{"x": random_normal(seed + index, 64, width) @ mixing, **constants} for index in range(count)]


def compare_with_data_free_rounding(directory, source, feeds, unseen_feeds):
    """Return the calibrated run's row and model, and its error relative to that of data-free rounding."""
    _, data_free = run_int4_pass(directory / "free", source, feeds, bits=4, calibration_tokens=0)
    report, model = run_int4_pass(
        directory / "calibrated", source, feeds, max_size_mb=(data_free.ByteSize() + 1500) / 1e6
    )
    errors = [compute_output_error(each, source, unseen_feeds) for each in (model, data_free)]
    return report.rows[1], model, errors[0] / errors[1]


def test_limit_search_widens_the_sensitive_layer_and_meets_the_limit_on_unseen_data(tmp_path):
    source = create_decoder(3, sensitive_layer=1)
    report, model = run_int4_pass(tmp_path, source, create_token_feeds(), {"kl_divergence": 2e-4})
    widths, row = get_bit_widths(model), report.rows[1]
    assert (widths["down_1"], widths["down_0"], widths["down_2"]) == (8, 4, 4)
    assert compute_kl_divergence(model, source, UNSEEN_FEEDS) < 2e-4
    assert row.unseen.samples == 12
    assert {node: int(finding.code[0]) for finding in row.findings for node in finding.nodes} == widths
    (chosen,) = [point for point in row.size_curve if point.kind == "chosen"]
    assert chosen.limit_ratio <= 1 < max(point.limit_ratio for point in row.size_curve if point.kind == "trial")
    assert chosen.size_bytes == pytest.approx(row.size_bytes, rel=0.03)
    assert "Size against error" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert burnish.load_report(tmp_path / "out" / "report.json").rows[1].size_curve == row.size_curve


def test_tight_limit_leaves_layers_in_float(tmp_path):
    source = create_decoder()
    report, model = run_int4_pass(tmp_path, source, create_token_feeds(), {"kl_divergence": 1e-6})
    assert "accuracy_limit" in {finding.code for finding in report.rows[1].findings}
    assert 0 < compute_kl_divergence(model, source, UNSEEN_FEEDS) < 1e-6


def test_unreachable_limit_fails_with_the_measured_error(tmp_path):
    report, _ = run_int4_pass(tmp_path, create_decoder(1), create_token_feeds(), {"kl_divergence": 1e-13})
    assert report.verdict == "failed"
    assert "With the fewest bits: kl_divergence" in report.rows[1].failures[0]


def test_larger_size_limit_gives_a_more_accurate_model_that_fits(tmp_path):
    source, errors = create_decoder(3), []
    for size in (0.085, 0.1, 0.13):
        _, model = run_int4_pass(tmp_path / str(size), source, create_token_feeds(), max_size_mb=size)
        assert size - 0.012 < (tmp_path / str(size) / "out" / "model.onnx").stat().st_size / 1e6 <= size
        errors.append(compute_kl_divergence(model, source, UNSEEN_FEEDS))
    assert errors[0] > errors[1] > errors[2]


def test_single_batch_has_no_holdout(tmp_path):
    report, _ = run_int4_pass(tmp_path, create_decoder(1), create_token_feeds(1))
    assert report.verdict == "incomplete"


def test_generated_inputs_use_data_free_rounding(tmp_path):
    source = parse_model("g (float[n,64] x) => (float[n,64] y) {y = MatMul(x, w)}", w=random_normal(0, 64, 64))
    report, _ = run_int4_pass(tmp_path, source, None)
    assert "calibration_tokens" not in report.rows[1].counts
    assert any("--data" in note for note in report.rows[1].notes)


@pytest.mark.parametrize(
    ("nodes", "adds_mul"),
    [
        ("n = LayerNormalization(x, gain, bias) size = Shape(n)", False),
        ("m = Mul(gain, x) n = Add(m, bias)", False),
        ("m = Mul(gain, x) n = Identity(m)", True),
    ],
)
def test_channel_scales_fold_into_a_normalization_or_else_add_a_mul(tmp_path, nodes, adds_mul):
    text = f"g (float[n,64] x) => (float[n,80] y) {{{nodes} a = MatMul(n, w) b = MatMul(n, v) y = Add(a, b)}}"
    weights = {
        "w": random_normal(0, 64, 80),
        "v": random_normal(1, 64, 80),
        "gain": np.where(np.arange(64) % 32, 1, 30).astype(np.float32),
    }
    source = parse_model(text, **weights, **({"bias": random_normal(3, 64, scale=0.01)} if "bias" in nodes else {}))
    row, model, error_ratio = compare_with_data_free_rounding(
        tmp_path, source, create_correlated_feeds(24), create_correlated_feeds(4, 100)
    )
    assert row.counts["weights_with_scaled_channels"] == 2
    assert error_ratio < 0.5
    assert [node.op_type for node in model.graph.node].count("Mul") == nodes.count("Mul") + adds_mul


def test_merged_branches_are_calibrated_and_share_one_weight(tmp_path):
    text = """g (float[n,64] x, bool[1] use_cache) => (float[n,64] y) {
        y = If(use_cache) <
            then_branch = a () => (float[n,64] r) {h = MatMul(x, w) r = MatMul(h, v)},
            else_branch = b () => (float[n,64] r) {t = Neg(x) h = MatMul(t, w) r = Relu(h)}
        >
    }"""
    source = parse_model(text, w=random_normal(0, 64, 64), v=random_normal(1, 64, 64))
    feeds = [feed | {"use_cache": np.array([index % 3 == 0])} for index, feed in enumerate(create_correlated_feeds(30))]
    row, model, error_ratio = compare_with_data_free_rounding(tmp_path, source, feeds[:24], feeds[24:])
    assert row.counts["weights_rounded_with_GPTQ"] == row.counts["weights_in_4_bits"] == 2
    assert sum(tensor.name.endswith("/int4") for tensor in model.graph.initializer) == 2
    assert error_ratio < 0.8


def test_unexecuted_branch_stays_in_float(tmp_path):
    text = """g (float[n,64] x, bool[1] flag) => (float[n,64] y) {
        y = If(flag) <
            then_branch = a () => (float[n,64] r) {[taken] r = MatMul(x, w)},
            else_branch = b () => (float[n,64] r) {[other] r = MatMul(x, v)}
        >
    }"""
    source = parse_model(text, w=random_normal(0, 64, 64), v=random_normal(1, 64, 64))
    report, model = run_int4_pass(tmp_path, source, create_correlated_feeds(8, flag=np.array([True])))
    assert {node: finding.code for finding in report.rows[1].findings for node in finding.nodes} == {
        "taken": "4_bits",
        "other": "unexecuted",
    }
    assert "v" in {tensor.name for tensor in model.graph.initializer}


def test_loop_body_random_operator_and_sequence_do_not_stop_calibration(tmp_path):
    text = """g (float[n,64] x) => (float[n,64] y) {
        parts = SequenceConstruct(x, x)
        noise = RandomNormalLike<scale=0.1>(x)
        noisy = Add(x, noise)
        [first] h = MatMul(noisy, w)
        z = Loop(count, , h) <body = b (int64 i, bool c, float[n,64] s) => (bool d, float[n,64] t) {
            d = Identity(c) [inner] t = MatMul(s, v)
        }>
        again = SequenceAt(parts, index)
        total = Add(z, again)
        [last] y = MatMul(total, w)
    }"""
    weights = {"w": random_normal(0, 64, 64, scale=0.1), "v": random_normal(1, 64, 64, scale=0.1)}
    source = parse_model(text, **weights, count=np.int64(2), index=np.int64(1))
    report, _ = run_int4_pass(tmp_path, source, create_correlated_feeds(8), {"relative_error": 0.3})
    assert report.verdict == "passed"
    assert (report.rows[1].counts["weights_rounded_with_GPTQ"], report.rows[1].counts["weights_in_4_bits"]) == (1, 2)


def test_padding_is_excluded_from_calibration(tmp_path):
    source = create_decoder(1)
    source.graph.input.append(onnx.helper.make_tensor_value_info("attention_mask", 7, ["batch", "tokens"]))
    mask = (np.arange(64) >= 24).astype(np.int64)[None]
    feeds = [feed | {"attention_mask": mask} for feed in create_token_feeds(4)]
    assert run_int4_pass(tmp_path, source, feeds)[0].rows[1].counts["calibration_tokens"] == 40


def test_fixed_size_behind_a_dynamic_axis_falls_back_to_whole_feeds(tmp_path):
    text = """g (int64[b,s] input_ids) => (float[b,s,64] y) {
        e = Gather(table, input_ids) h = Add(e, positions) y = MatMul(h, w)
    }"""
    weights = {"table": random_normal(0, 160, 64), "positions": random_normal(1, 64, 1), "w": random_normal(2, 64, 64)}
    assert run_int4_pass(tmp_path, parse_model(text, **weights), create_token_feeds(8))[0].verdict == "passed"


def test_large_source_session_is_closed_during_calibration(tmp_path, monkeypatch):
    pools, open_session_counts = [], []
    get_session, calibrate_weights = SessionPool.get_session, measurement.calibrate_weights

    def record_pool(pool, *arguments):
        pools.append(pool)
        return get_session(pool, *arguments)

    def record_open_sessions(*arguments):
        open_session_counts.append(len(pools[-1]._sessions))
        return calibrate_weights(*arguments)

    monkeypatch.setattr(session_pool, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(SessionPool, "get_session", record_pool)
    monkeypatch.setattr(measurement, "calibrate_weights", record_open_sessions)
    assert run_int4_pass(tmp_path, create_decoder(1), create_token_feeds(8))[0].verdict == "passed"
    assert open_session_counts == [0]

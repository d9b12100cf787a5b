"""With many batches, ranges are measured on a sample, and on the others during the simulation."""

import pytest

from burnish.engine.runtime.ort_session import RuntimeSession
from burnish.passes.fp16 import transform
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import as_float32, create_matmul_model, create_weight, get_nodes_with_reason, run_fp16_pass
from support.models import random_normal

BATCH_COUNT = 40


def create_feeds():
    return [{"x": random_normal(seed, 6, 16)} for seed in range(BATCH_COUNT)]


def test_each_batch_runs_once_for_the_baseline_and_once_simulated(monkeypatch):
    runs, run = [], RuntimeSession.run
    monkeypatch.setattr(RuntimeSession, "run", lambda *arguments: runs.append(None) or run(*arguments))
    model = create_matmul_model("r = Relu(h)  y = MatMul(r, v)", v=create_weight(2))
    result, row = run_fp16_pass(model, create_feeds(), simulate=True)
    assert result.report.passed and row.counts["nodes_in_fp32"] == 0
    assert [output.name for output in row.accuracy.outputs] == ["y"]
    assert 2 * BATCH_COUNT <= len(runs) < 2.5 * BATCH_COUNT


@pytest.mark.parametrize("peak", [30_000, 200_000])
@pytest.mark.parametrize("outlier_index", [2, 7])
def test_a_large_activation_outside_the_sample_keeps_its_node_in_fp32(monkeypatch, peak, outlier_index):
    """Only a difference of two inputs is large, so no feed with uniformly extreme inputs reveals it."""
    gain = as_float32([[250] * 16, [-250] * 16] + [[0] * 16] * 14)
    body, weights = "y = MatMul(h, v)  z = MatMul(other, u)", {"w": gain, "v": create_weight(2), "u": create_weight(3)}
    model = create_matmul_model(body, inputs=", float[6,16] other", outputs="float[6,16] y, float[6,16] z", **weights)
    samplings, measure_ranges = [], transform.measure_ranges
    monkeypatch.setattr(
        transform, "measure_ranges", lambda *a, **k: samplings.append(k["may_sample"]) or measure_ranges(*a, **k)
    )
    feeds = create_feeds()
    for feed in feeds:
        feed["other"] = feed["x"].copy()
        feed["x"][:, :2] = as_float32([0.25, -0.25])
    feeds[outlier_index]["x"][0, :2] = peak / 500, -peak / 500
    result, row = run_fp16_pass(model, feeds)
    assert result.report.passed and "first" in get_nodes_with_reason(row, Fp32Reason.OVERFLOW)
    assert samplings == [True, False]

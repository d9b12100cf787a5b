"""Networks with depthwise layers are quantized only where that is faster. Timings are scripted."""

import itertools

import numpy as np
import pytest

from burnish.engine.evaluation.pass_evaluator import EnginePassEvaluator
from burnish.passes.context import Speedup, TrialResult
from burnish.passes.int8.profitability import select_profitable_ranges
from burnish.passes.int8.reasons import Int8SkipReason
from support.int8 import count_kernels, create_image_feeds, find_fp32_nodes, run_int8_pass
from support.models import list_op_types, parse_model, random_normal

pytestmark = pytest.mark.reverts_slowdowns

LAYER_NAMES = ["stem", "first_depthwise", "first_pointwise", "second_depthwise", "second_pointwise"]


def create_separable_network():
    return parse_model(
        """net (float[n, 3, height, width] x) => (float[n, 256, height, width] y) {
            [stem] a = Conv(x, w0)
            b = HardSwish(a)
            [first_depthwise] c = Conv<group = 256, pads = [1, 1, 1, 1]>(b, w1)
            [first_pointwise] d = Conv(c, w2)
            [second_depthwise] e = Conv<group = 256, pads = [1, 1, 1, 1]>(d, w3)
            [second_pointwise] y = Conv(e, w4)
        }""",
        w0=random_normal(0, 256, 3, 1, 1),
        w1=random_normal(1, 256, 1, 3, 3, scale=0.3),
        w2=random_normal(2, 256, 256, 1, 1, scale=0.06),
        w3=random_normal(3, 256, 1, 3, 3, scale=0.3),
        w4=random_normal(4, 256, 256, 1, 1, scale=0.06),
    )


def run_with_timings(monkeypatch, directory, int8_seconds, keep_if="auto"):
    """Each layer takes one second in fp32. The int8 profile is three times too slow, as if the load had changed."""

    def profile_nodes(self, model, *, minimum):
        is_quantized = "QuantizeLinear" in list_op_types(model)
        return {
            name: 3 * seconds if is_quantized else 1 for name, seconds in zip(LAYER_NAMES, int8_seconds, strict=True)
        }

    def measure_speedup(self, model, over, settings=None):
        ratio = len(int8_seconds) / sum(int8_seconds) if settings is None else 2
        return Speedup(ratio, ratio, ratio)

    monkeypatch.setattr(EnginePassEvaluator, "profile_nodes", profile_nodes)
    monkeypatch.setattr(EnginePassEvaluator, "measure_speedup", measure_speedup)
    return run_int8_pass(directory, create_separable_network(), create_image_feeds(), keep_if=keep_if)


def test_slower_layers_stay_in_fp32_unless_converting_around_them_costs_more(monkeypatch, tmp_path):
    row, written = run_with_timings(monkeypatch, tmp_path, [2, 2, 0.3, 1.1, 0.3])
    assert find_fp32_nodes(row, Int8SkipReason.SLOWER) == ["stem", "first_depthwise"]
    kernels = count_kernels(written, tmp_path)
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"], kernels["Mul"]) == (3, 1, 0)


def test_a_layer_that_the_search_isolates_is_restored_too(monkeypatch, tmp_path):
    def evaluate_candidate(self, model, batches=None):
        (node,) = [node for node in model.graph if node.name == "first_pointwise"]
        ratio = 0.0 if node.inputs[1].producer() is None else 5.0
        return TrialResult(ratio, ratio)

    monkeypatch.setattr(EnginePassEvaluator, "evaluate_candidate", evaluate_candidate)
    row, _ = run_with_timings(monkeypatch, tmp_path, [2, 0.9, 0.3, 1.1, 0.3])
    assert sorted(find_fp32_nodes(row, Int8SkipReason.ACCURACY_LIMIT)) == sorted(LAYER_NAMES[1:4])


@pytest.mark.parametrize(("keep_if", "expected_status"), [("auto", "unchanged"), ("always", "changed")])
def test_a_network_that_is_slower_everywhere_is_unchanged(monkeypatch, tmp_path, keep_if, expected_status):
    row, written = run_with_timings(monkeypatch, tmp_path, [1.2] * 5, keep_if)
    assert row.status == expected_status and written is not None


@pytest.mark.parametrize("seed", range(20))
def test_the_selected_ranges_are_optimal(seed):
    random = np.random.default_rng(seed)
    gains, costs = random.normal(size=8), random.uniform(0, 1, 8)

    def compute_total(selection):
        return gains @ selection - costs[1:] @ np.diff(selection)

    best = max(compute_total(np.array(each)) for each in itertools.product([False, True], repeat=8))
    assert compute_total(np.array(select_profitable_ranges(gains.tolist(), costs.tolist()))) == pytest.approx(best)

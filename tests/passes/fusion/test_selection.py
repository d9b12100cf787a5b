"""Which kinds of fusion are kept, given scripted measurements."""

import pytest

from burnish.engine.targets.registry import TARGETS
from burnish.passes.context import InferenceError, Speedup, TrialResult
from burnish.passes.fusion import Fuse
from support.models import NoEvalContext, list_op_types, parse_model, random_normal, to_ir

ATTENTION, GELU = "MultiHeadAttention", "QuickGelu"


class ScriptedEvaluator:
    """Each operator in `speedups` multiplies a model's speed. One in `wrong` or `broken` fails it."""

    coverage_batches = ()

    def __init__(self, speedups, wrong=None, broken=None, is_on_target=True):
        self.speedups, self.wrong, self.broken, self.is_on_target = speedups, wrong, broken, is_on_target
        self.measurement_count = 0

    def evaluate_candidate(self, model, batches):
        return TrialResult(2, 1, ("too far",)) if self.wrong in list_op_types(model) else TrialResult(0, 0)

    def is_emulated(self, model):
        return False

    def measure_speedup(self, model, over):
        if self.broken in list_op_types(model):
            raise InferenceError("no kernel")
        self.measurement_count += 1
        ratio = 1.0
        for op_type, factor in self.speedups.items():
            ratio *= factor ** ((op_type in list_op_types(model)) - (op_type in list_op_types(over)))
        return Speedup(ratio, 0.8 * ratio, 1.2 * ratio)


def run_fuse(bench, **options):
    text = """g (float[B,2,S,4] q, float[B,2,4,S] k, float[B,2,S,4] v) => (float[B,2,S,4] y) {
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        hidden = MatMul(mixed, w)
        gate = Sigmoid(hidden)
        y = Mul(hidden, gate)
    }"""
    context = NoEvalContext(TARGETS["cuda"])
    context.bench = bench
    return Fuse(**options).run(to_ir(parse_model(text, w=random_normal(0, 4, 4))), context)


def test_one_measurement_suffices_if_all_kinds_are_faster():
    bench = ScriptedEvaluator({ATTENTION: 2})
    assert run_fuse(bench).counts == {"attention": 1, "gelu": 1}
    assert bench.measurement_count == 1


@pytest.mark.parametrize(
    ("bench", "code"),
    [
        (ScriptedEvaluator({ATTENTION: 0.9}), "slower"),
        (ScriptedEvaluator({}, wrong=ATTENTION), "wrong_kernel"),
        (ScriptedEvaluator({}, broken=ATTENTION), "cannot_run"),
    ],
)
def test_only_the_failing_kind_is_dropped(bench, code):
    outcome = run_fuse(bench)
    assert outcome.counts == {"gelu": 1} and "Softmax" in list_op_types(outcome.model)
    assert [finding.text.split()[0] for finding in outcome.findings if finding.code == code] == ["attention"]


def test_an_emulated_device_drops_no_kind_for_its_latency():
    bench = ScriptedEvaluator({ATTENTION: 0.5})
    bench.is_emulated = lambda model: True
    assert run_fuse(bench).counts == {"attention": 1, "gelu": 1}


@pytest.mark.detects_noise
def test_an_undecided_timing_drops_no_kind():
    assert run_fuse(ScriptedEvaluator({ATTENTION: 0.9})).counts == {"attention": 1, "gelu": 1}


def test_model_is_unchanged_if_every_kind_is_slower():
    outcome = run_fuse(ScriptedEvaluator({ATTENTION: 0.9, GELU: 0.9}))
    assert not outcome.changed and {ATTENTION, GELU}.isdisjoint(list_op_types(outcome.model))


@pytest.mark.parametrize(("is_on_target", "force"), [(True, True), (False, False)])
def test_nothing_is_measured_if_forced_or_simulated(is_on_target, force):
    bench = ScriptedEvaluator({ATTENTION: 0.5}, is_on_target=is_on_target)
    assert run_fuse(bench, force=force, gelu=False).counts == {"attention": 1}
    assert bench.measurement_count == 0


def test_skip_norm_is_fused_on_the_cpu_only_if_forced():
    text = "g (float[B,4] x, float[B,4] r) => (float[B,4] y) { total = Add(x, r) y = LayerNormalization(total, w) }"
    proto, context = parse_model(text, w=random_normal(0, 4)), NoEvalContext(TARGETS["cpu"])
    assert [finding.code for finding in Fuse().run(to_ir(proto), context).findings] == ["slower"]
    assert Fuse(force=True).run(to_ir(proto), context).counts == {"skip_norm": 1}

"""The search's decisions, on scripted timings. test_recipes.py tunes on a real provider."""

import pytest

from burnish.engine.support.errors import TargetError
from burnish.passes import tune
from burnish.passes.capabilities import SessionSettings, TargetCapabilities
from burnish.passes.context import Speedup
from burnish.passes.tune import Tune
from support.models import NoEvalContext, to_ir
from support.targets import create_small_network

DEVICE = TargetCapabilities(name="device", is_cpu=False, tunable_options={"layout": ("a", "b")})


class ScriptedEvaluator:
    """Each measurement takes one second of a mock clock, and has a confidence interval of 5% on each side."""

    is_on_target = True

    def __init__(self, get_ratio):
        self.get_ratio, self.tried = get_ratio, []

    def measure_speedup(self, model, over, settings):
        self.tried.append(settings)
        ratio = self.get_ratio(settings)
        return Speedup(ratio, ratio * 0.95, ratio * 1.05)


@pytest.fixture
def run_tune(monkeypatch):
    def run_tune(get_ratio, step=None, settings=None):
        context = NoEvalContext(DEVICE)
        context.bench, context.settings = ScriptedEvaluator(get_ratio), settings or SessionSettings()
        monkeypatch.setattr(tune, "monotonic", lambda: len(context.bench.tried))
        return (step or Tune()).run(to_ir(create_small_network()), context), context.bench.tried

    return run_tune


def test_improvements_accumulate(run_tune):
    def get_ratio(settings):
        return {"a": 1.2, "b": 1.5}.get(settings.options.get("layout"), 1) * (2 if settings.io_binding else 1)

    outcome, _ = run_tune(get_ratio)
    assert outcome.settings == SessionSettings({"layout": "b"}, io_binding=True)
    assert outcome.summary.startswith("layout=b, io_binding=true: 3.00x")
    assert not outcome.changed


def test_a_gain_within_the_noise_is_not_kept(run_tune):
    outcome, _ = run_tune(lambda settings: 1.04)
    assert outcome.settings is None
    assert [finding.code for finding in outcome.findings] == ["not_faster"] * 6


def test_unreproduced_improvement_is_rejected(run_tune):
    ratios = iter([1.5])
    outcome, _ = run_tune(lambda settings: next(ratios, 1.0))
    assert outcome.settings is None
    assert outcome.findings[0].code == "not_reproduced"


def test_timeout_stops_the_search_and_drops_an_unconfirmed_improvement(run_tune):
    outcome, tried = run_tune(lambda settings: 2 if settings.options.get("layout") == "b" else 1, Tune(seconds=2.5))
    assert len(tried) == 2
    assert outcome.settings is None
    assert "before trying intra_op_num_threads=1" in outcome.notes[0]


def test_rejected_setting_is_reported_and_skipped(run_tune):
    def get_ratio(settings):
        if settings.options.get("layout") == "a":
            raise TargetError("no such layout")
        return 2 if settings.options.get("layout") == "b" else 1

    outcome, _ = run_tune(get_ratio)
    assert outcome.findings[0].text == "layout=a: failed: no such layout"
    assert outcome.settings.options == {"layout": "b"}


def test_the_users_settings_stay_and_their_own_options_are_tried(run_tune):
    provided = SessionSettings({"layout": "c"}, {"intra_op_num_threads": 3})
    _, tried = run_tune(lambda settings: 1, Tune(options={"tiles": (4, 8)}, io_binding=False), provided)
    assert {(s.options["layout"], s.session["intra_op_num_threads"], s.io_binding) for s in tried} == {("c", 3, False)}
    assert [settings.options.get("tiles") for settings in tried[:2]] == [4, 8]


def test_it_is_skipped_with_a_note_when_nothing_runs_on_the_target():
    context = NoEvalContext(DEVICE)
    assert "--no-eval" in Tune().run(to_ir(create_small_network()), context).notes[0]
    context.bench = ScriptedEvaluator(pytest.fail)
    context.bench.is_on_target = False
    assert "--simulate" in Tune().run(to_ir(create_small_network()), context).notes[0]

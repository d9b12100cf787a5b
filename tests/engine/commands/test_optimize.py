"""The choice is tested on real passes and accuracy. Timings are scripted, so that the winner is known."""

from pathlib import Path

import pytest

import burnish
from burnish.engine.evaluation import latency_benchmark
from burnish.engine.evaluation.pass_evaluator import EnginePassEvaluator
from burnish.engine.results.measurements import LatencyComparison, LatencyStatistics
from burnish.engine.support.progress import DeadlineProgress
from burnish.passes.context import Speedup
from support.engine import invoke_cli, invoke_cli_json, save_arrays, save_model
from support.models import list_op_types, parse_model, random_normal


@pytest.fixture(autouse=True)
def _model():
    text = """g (float[batch,128] x) => (float[batch,128] y) {
        h = MatMul(x, w)
        same = Identity(h)
        bent = Tanh(same)
        y = MatMul(bent, v)
    }"""
    save_model(parse_model(text, w=random_normal(1, 128, 128, scale=0.1), v=random_normal(2, 128, 128, scale=0.1)))
    save_arrays(x=random_normal(0, 8, 128))


def script_timings(monkeypatch, speed, width=lambda quantized: 0.02, settings_factor=1):
    """`speed` and the CI's relative `width` are functions of the number of a model's quantized products."""

    def count_quantized(spec):
        return list_op_types(spec.model).count("MatMulInteger")

    def get_speed(spec):
        return speed(count_quantized(spec)) * (settings_factor if spec.settings.session else 1)

    def compare_scripted(self, spec, baseline, bound, seconds):
        own, other, spread = get_speed(spec), get_speed(baseline or spec), width(count_quantized(spec))
        speedup = Speedup(own / other, (1 - spread) * own / other, (1 + spread) * own / other) if baseline else None
        timings = LatencyStatistics(*[1 / own] * 3, 6), baseline and LatencyStatistics(*[1 / other] * 3, 6)
        return LatencyComparison(*timings, speedup), None

    monkeypatch.setattr(latency_benchmark.LatencyBenchmark, "_compare_with_lock", compare_scripted)


def run_optimize(limit, **options):
    return burnish.optimize("model.onnx", data="data.npz", accuracy={"relative_error": limit}, output="out", **options)


def test_the_fastest_model_within_the_limit_is_written_with_a_recipe_that_repeats_it(monkeypatch):
    script_timings(monkeypatch, lambda quantized: 1 + quantized)
    report = run_optimize(0.1)
    (chosen,) = [trial for trial in report.trials if trial.chosen]
    assert report.passed and chosen.speedup.ratio == 3 and "int8" in chosen.name
    model = Path("out/model.onnx").read_bytes()
    assert invoke_cli("run", "out/recipe.yaml", "--no-cache", "--output", "again").exit_code == 0
    assert Path("again/model.onnx").read_bytes() == model


def test_the_source_wins_a_tight_limit_and_the_advice_would_work(monkeypatch):
    script_timings(monkeypatch, lambda quantized: 1 + quantized)
    report = run_optimize(1e-4)
    assert report.passed and report.trials[0].chosen and "Nothing within the limits" in report.notes[0]
    fastest = max(report.trials, key=lambda trial: trial.speedup.ratio if trial.speedup else 0)
    assert not fastest.within_limits and f"--set {fastest.needs[0]}" in " ".join(report.notes)
    code, loose = invoke_cli_json("optimize", "model.onnx", "--data", "data.npz", "--set", fastest.needs[0])
    assert code == 0 and [trial["speedup"]["ratio"] for trial in loose["trials"] if trial["chosen"]] == [3]


def test_a_slower_model_is_never_chosen(monkeypatch):
    script_timings(monkeypatch, lambda quantized: 1 / (1 + quantized))
    assert run_optimize(0.1).trials[0].chosen


def test_an_outlier_timing_must_repeat(monkeypatch):
    outliers = [2, 2]
    script_timings(monkeypatch, lambda quantized: outliers.pop() if quantized and outliers else 1)
    assert run_optimize(0.1).trials[0].chosen


@pytest.mark.detects_noise
@pytest.mark.parametrize("widths", [[0.9] * 3, [0.02, *[0.9] * 100]], ids=["first", "confirmation"])
def test_an_undecided_timing_does_not_drop_a_faster_model(monkeypatch, widths):
    remaining = iter(widths)
    script_timings(
        monkeypatch, lambda quantized: 1 + quantized, lambda quantized: next(remaining, 0.02) if quantized else 0.02
    )
    (chosen,) = [trial for trial in run_optimize(0.1).trials if trial.chosen]
    assert "int8" in chosen.name and chosen.speedup.is_faster


@pytest.mark.detects_noise
def test_a_timing_that_stays_undecided_is_reported_and_measured_again_by_the_next_run(monkeypatch):
    script_timings(monkeypatch, lambda quantized: 1 + quantized, lambda quantized: 0.9 if quantized else 0.02)
    report = run_optimize(0.1)
    (note,) = report.notes
    assert report.trials[0].chosen and "int8 meets the limits and may be faster" in note and "undecided" in note
    script_timings(monkeypatch, lambda quantized: 1 + quantized)
    assert run_optimize(0.1).result.name == "int8"


@pytest.mark.parametrize(("limit", "expected"), [(1e-4, True), (0.1, False)])
def test_a_gain_in_the_session_settings_alone_is_named(monkeypatch, limit, expected):
    script_timings(monkeypatch, lambda quantized: 1 + quantized, settings_factor=2)
    report = run_optimize(limit)
    assert next(trial.name for trial in report.trials if trial.chosen).endswith("tune")
    assert (
        any("session settings alone" in note and "the model is unchanged" in note for note in report.notes) == expected
    )


@pytest.mark.parametrize(("limit", "winner", "share"), [(0.1, "int4", 0.25), (0.002, "fp16", 0.52)])
def test_aiming_for_size(limit, winner, share):
    report = run_optimize(limit, aim="size", simulate=True)
    assert report.result.name == winner and report.result.size_bytes < share * report.source.size_bytes


def test_nothing_is_begun_after_the_time_limit():
    report = run_optimize(0.1, seconds=0, overrides={"latency.seconds": 0})
    assert report.passed and all(trial.note == "timed out" for trial in report.trials[1:])


@pytest.mark.parametrize(
    ("target", "limit", "expected"),
    [
        ("coreml", 0.01, ["cleanup", "fp16"]),
        ("coreml", 1e-5, ["cleanup"]),
        ({"provider": "qnn", "shapes": {"batch": 1}}, 0.1, ["fix_shapes", "cleanup", "opset", "int8"]),
    ],
)
def test_simulated_speed_takes_the_default_pipeline_of_the_target(target, limit, expected):
    save_arrays(x=random_normal(0, 32, 128))
    report = run_optimize(limit, target=target, simulate=True)
    assert report.passed and [row.name for row in report.rows[1:]] == expected


def test_a_pipeline_in_hand_is_dropped_when_the_time_is_up(monkeypatch):
    def out_of_time(bench, *arguments):
        monkeypatch.setattr(DeadlineProgress, "remaining_seconds", -1)
        return evaluate_candidate(bench, *arguments)

    evaluate_candidate = EnginePassEvaluator.evaluate_candidate
    monkeypatch.setattr(EnginePassEvaluator, "evaluate_candidate", out_of_time)
    report = run_optimize(0.1, overrides={"latency.seconds": 0})
    assert report.passed and [trial.note for trial in report.trials if "int8" in trial.name] == ["timed out"]
    assert "--time-limit" in report.notes[0] and "Nothing within" not in " ".join(report.notes)


def test_a_dropped_pass_leaves_no_trace_in_the_source(monkeypatch):
    script_timings(monkeypatch, lambda quantized: 1)
    save_model(
        parse_model("g (float[n,128] x) => (float[n,128] y) { c = Constant <value = float {2}> ()\n y = Mul(x, c) }")
    )
    assert run_optimize(0.1).trials[0].chosen
    invoke_cli("run", "out/recipe.yaml", "--no-cache", "--output", "again")
    assert Path("again/model.onnx").read_bytes() == Path("out/model.onnx").read_bytes()

"""The statistics, on timers whose true ratio is known. Nothing here depends on the clock."""

import itertools
from types import SimpleNamespace

import filelock
import numpy as np
import pytest

from burnish.engine.evaluation import latency, latency_benchmark, machine_load
from burnish.engine.recipe.spec import LatencySpec
from burnish.engine.support.temporary_directory import create_machine_lock
from support.engine import create_scaling_pass, run_recipe
from support.targets import needs_webgpu


def create_timer(seconds, seed, noise=0.05):
    generator = np.random.default_rng(seed)
    return lambda: seconds * generator.lognormal(0, noise)


def test_the_interval_holds_the_true_ratio():
    comparisons = [
        latency.measure_interleaved(create_timer(1, seed), create_timer(2, seed + 500), LatencySpec(seconds=0))
        for seed in range(200)
    ]
    assert sum(comparison.speedup.low <= 2 <= comparison.speedup.high for comparison in comparisons) >= 190
    assert all(comparison.speedup.is_faster for comparison in comparisons)


def test_equal_models_show_no_measurable_change():
    comparison = latency.measure_interleaved(create_timer(1, 0), create_timer(1, 1), LatencySpec(seconds=5))
    assert comparison.speedup_text.startswith("no measurable change")
    assert comparison.speedup.high / comparison.speedup.low < 1.1


def test_a_machine_that_slows_down_favours_neither():
    ticks = itertools.count(100)
    comparison = latency.measure_interleaved(lambda: next(ticks), lambda: next(ticks), LatencySpec(seconds=0))
    assert comparison.speedup.ratio == pytest.approx(1, abs=0.002)


def test_large_models_are_timed_in_blocks():
    opened = []
    comparison = latency.measure_in_blocks(
        lambda: opened.append("a") or create_timer(1, 0),
        lambda: opened.append("b") or create_timer(3, 1),
        LatencySpec(),
    )
    assert opened == ["a", "b", "a"] and comparison.speedup.low < 3 < comparison.speedup.high


def test_percentiles():
    timing = latency.summarize_timings([value / 1000 for value in range(101)])
    assert (timing.median_ms, timing.p90_ms, timing.p99_ms, timing.runs) == pytest.approx((50, 90, 99, 101))


def test_a_benchmark_holds_the_machines_lock(monkeypatch):
    measure, held = latency.measure_interleaved, []

    def watched(*arguments):
        with pytest.raises(filelock.Timeout):
            create_machine_lock("latency").acquire(blocking=False)
        held.append(True)
        return measure(*arguments)

    monkeypatch.setattr(latency, "measure_interleaved", watched)
    assert run_recipe().passed and held


@pytest.fixture
def create_clocked_timer(monkeypatch):
    """Timers that advance a simulated clock, so that `seconds` passes without waiting."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(machine_load, "_read_foreign_seconds", lambda: 0.0)
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def create(timer):
        def run():
            seconds = timer()
            clock.now += seconds
            return seconds

        return run

    return create


def create_loaded_timer(seconds, seed):
    """Half of the runs share their core with another process."""
    generator = np.random.default_rng(seed)
    return lambda: seconds * generator.lognormal(0, 0.03) * (generator.uniform(1, 3) if generator.random() < 0.5 else 1)


@pytest.mark.detects_noise
def test_a_real_speedup_is_found_under_load(create_clocked_timer):
    def count_found(seconds):
        pairs = [(create_loaded_timer(0.1, seed), create_loaded_timer(0.169, seed + 500)) for seed in range(40)]
        comparisons = [
            latency.measure_interleaved(*map(create_clocked_timer, pair), LatencySpec(seconds=seconds))
            for pair in pairs
        ]
        return sum(comparison.speedup.is_faster for comparison in comparisons)

    assert count_found(0) < 20
    assert count_found(1) >= 36


@pytest.mark.detects_noise
def test_equal_models_under_load_are_not_reported_as_different(create_clocked_timer):
    pairs = [(create_loaded_timer(0.1, seed), create_loaded_timer(0.1, seed + 500)) for seed in range(60)]
    comparisons = [latency.measure_interleaved(*map(create_clocked_timer, pair), LatencySpec()) for pair in pairs]
    assert sum(comparison.speedup.is_significant for comparison in comparisons) <= 1
    assert sum(comparison.is_noisy for comparison in comparisons) >= 54


@pytest.mark.detects_noise
def test_a_paired_ratio_that_the_medians_contradict_is_undecided():
    comparison = latency.compare_timings([1, 2, 4, 8] * 20, [2, 4, 8, 1] * 20)
    assert comparison.speedup.ratio == 2
    assert not comparison.speedup.is_significant and comparison.speedup_text.startswith("undecided")


@pytest.mark.detects_noise
def test_load_is_the_foreign_share_of_the_usable_cores(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setattr(machine_load, "time", SimpleNamespace(perf_counter=iter([0, 10]).__next__))
    assert isinstance(machine_load._read_foreign_seconds(), float)
    monkeypatch.setattr(machine_load, "_read_foreign_seconds", iter([100, 120]).__next__)
    load = machine_load.LoadMonitor().measure_load()
    assert latency.compare_timings([1] * 6, [1] * 6, load).noise_text == "other processes used 50% of the cores"


def set_timings(monkeypatch, candidate_times, baseline_times, load=0.0):
    """Replace each benchmark, and return the list that gets one entry for each."""
    calls = []
    comparison = latency.compare_timings(candidate_times, baseline_times, load)
    monkeypatch.setattr(latency, "measure_interleaved", lambda *_: calls.append(None) or comparison)
    return calls


UNDECIDED_TIMES = [1, 3, 1, 3, 1, 3], [2] * 6


@pytest.mark.detects_noise
def test_an_undecided_latency_is_measured_again_and_a_decided_one_is_cached(monkeypatch):
    set_timings(monkeypatch, *UNDECIDED_TIMES)
    assert not run_recipe(cache=True).result.latency.host.speedup.is_decided()
    calls = set_timings(monkeypatch, [1] * 6, [2] * 6)
    for _ in range(2):
        result = run_recipe(cache=True).result
        assert result.cached and result.latency.host.speedup.ratio == 2 and len(calls) == 1


@pytest.mark.detects_noise
def test_a_pass_that_an_undecided_timing_reverted_runs_again(monkeypatch):
    passes = [create_scaling_pass(1.001, keep_if="faster"), "cleanup"]
    set_timings(monkeypatch, *UNDECIDED_TIMES)
    row = run_recipe(cache=True, passes=passes).rows[1]
    assert row.status == "undone" and "undecided" in row.summary
    set_timings(monkeypatch, [1] * 6, [2] * 6)
    rows = run_recipe(cache=True, passes=passes).rows
    assert [(row.status, row.cached) for row in rows[1:]] == [("changed", False)] * 2


@pytest.mark.detects_noise
@pytest.mark.parametrize(
    ("limit", "load", "verdict"),
    [
        ({"min_speedup": 1}, 0, "incomplete"),
        ({"min_speedup": 3}, 0, "failed"),
        ({"max_ms": 1500}, 0, "incomplete"),
        ({"max_ms": 600}, 0, "failed"),
        ({"max_ms": 600}, 0.5, "incomplete"),
        ({"max_ms": 2500}, 0.5, "passed"),
    ],
)
def test_a_limit_that_noise_leaves_open_is_incomplete(monkeypatch, limit, load, verdict):
    set_timings(monkeypatch, *UNDECIDED_TIMES, load)
    assert run_recipe(latency=limit).verdict == verdict


@needs_webgpu
def test_a_slow_emulated_device_is_evaluated_and_not_timed(monkeypatch):
    monkeypatch.setattr(latency_benchmark, "_MAX_EMULATED_RUN_SECONDS", 0)
    report = run_recipe(target="webgpu", latency={"max_ms": 1e6})
    is_emulated = report.result.placement.emulated
    assert report.result.accuracy and [row.latency is None for row in report.rows] == [is_emulated] * 2
    assert report.verdict == ("incomplete" if is_emulated else "passed")

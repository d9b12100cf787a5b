"""The table and the verdict line."""

from dataclasses import replace

import pytest

from burnish.engine.rendering import formatting, limits, summary, tables
from burnish.engine.rendering.html_report import render_page
from burnish.engine.rendering.markdown import render_markdown
from burnish.engine.results.measurements import LimitCheck
from burnish.passes.context import Speedup
from support.report import create_full_report, create_latency_record

TOP1_DROP = LimitCheck("logits", "top1_drop", "all", 0.002, 0.005, 0.4, True, True, "")
DEFAULT = LimitCheck("logits", "relative_error", "worst", 0.009, 0.01, 0.9, True, False, "")


def create_report(*checks, holdout=(), **fields):
    report = create_full_report()
    accuracy = replace(report.result.accuracy, checks=checks)
    row = replace(report.result, accuracy=accuracy, unseen=replace(accuracy, checks=holdout), **fields)
    trials = tuple(replace(trial, checks=checks) for trial in report.trials)
    return replace(report, rows=(replace(report.source, accuracy=None), row), trials=trials)


def test_tables_and_the_verdict_show_the_stated_metric_with_its_limit():
    report = create_report(DEFAULT, TOP1_DROP)
    assert [table[1]["top1_drop (limit 0.005)"].text for table in tables.build_tables(report)] == ["0.002"] * 2
    assert "top1_drop 0.002 (limit 0.005)" in summary.format_headline(report)
    assert "relative_error" not in summary.format_headline(report)


def test_a_default_limit_is_named_as_such():
    assert "relative_error 0.009 (default limit 0.01)" in summary.format_headline(create_report(DEFAULT))


def test_the_verdict_shows_a_limit_that_only_the_holdout_misses():
    missed = replace(TOP1_DROP, value=0.02, strain=4, passed=False)
    report = create_report(TOP1_DROP, holdout=(missed,), failures=("missed",))
    assert "top1_drop 0.02 on the holdout (limit 0.005)" in summary.format_headline(report)


def test_the_verdict_marks_an_undecided_limit():
    assert "(limit 0.005, undecided)" in summary.format_headline(create_report(replace(TOP1_DROP, undecided=True)))


@pytest.mark.parametrize(("value", "expected"), [(0.010004, "0.010004"), (0.009999, "0.009999"), (0.01, "0.01")])
def test_a_value_is_not_rounded_onto_its_limit(value, expected):
    assert limits.format_check_value(replace(DEFAULT, value=value)) == expected


@pytest.mark.parametrize(("baseline_ms", "expected"), [(8.1, ""), (16.0, "16 ms")])
def test_the_remeasured_source_latency_is_shown_only_if_it_drifted(baseline_ms, expected):
    report = create_report(latency=create_latency_record(4.0, baseline=baseline_ms))
    assert tables.build_pass_table(report)[1]["Source, remeasured"].text == expected


def test_a_long_list_of_shapes_is_summarized():
    shapes = ", ".join(f"key.{index} [1, 3]" for index in range(60))
    assert formatting.summarize_shapes(shapes).endswith("key.3 [1, 3] and 56 more")


def test_a_trial_note_is_listed_outside_the_table():
    report, note = create_full_report(), "x" * 200
    report = replace(report, trials=(replace(report.trials[-1], name="int8", note=note),))
    assert tables.build_trial_table(report)[0]["Outcome"].text == "no result"
    assert tables.list_trial_notes(report) == [f"int8: {note}"]


@pytest.mark.detects_noise
@pytest.mark.parametrize(
    ("speedup", "cell", "text"),
    [
        (Speedup(1.4, 0.9, 2.1), "undecided", "speedup undecided"),
        (Speedup(1.0, 0.97, 1.03), "not significant", "no significant speedup"),
        (Speedup(0.9, 0.87, 0.93), "0.90x", "slower, at 0.90x"),
    ],
)
def test_a_wide_interval_is_undecided_and_a_slowdown_is_named(speedup, cell, text):
    assert tables.build_speedup_cells(speedup)["Speedup"].text == cell
    assert summary.format_speedup(speedup).startswith(text)


@pytest.mark.detects_noise
@pytest.mark.parametrize("render", [render_page, render_markdown])
@pytest.mark.parametrize(("machine_load", "note_count"), [(0.0, 0), (0.6, 1)])
def test_a_noisy_machine_is_reported_once(render, machine_load, note_count):
    latency = create_latency_record(4.0, baseline=8.0)
    report = create_report(DEFAULT, latency=replace(latency, host=replace(latency.host, machine_load=machine_load)))
    assert render(report).count("The machine was noisy: other processes used 60% of the cores") == note_count

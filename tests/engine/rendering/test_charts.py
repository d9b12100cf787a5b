import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.engine.rendering.charts import (
    MAX_COLUMNS,
    build_error_chart,
    build_latency_chart,
    build_speedup_chart,
    build_trial_chart,
)
from burnish.engine.rendering.plots import create_count_axis, create_linear_axis, create_log_axis, create_ratio_axis
from burnish.engine.results.divergence import Divergence, LayerDivergence
from burnish.engine.results.measurements import LatencyStatistics
from support.report import create_latency_record, create_trial_records


@given(st.floats(1e-6, 1e12))
def test_a_linear_axis_holds_its_largest_value_and_labels_its_ticks_truly(largest):
    axis = create_linear_axis("", largest, repr)
    assert 50 < axis.to_position(largest) <= 100
    assert axis.to_position(largest) == pytest.approx(2 * axis.to_position(largest / 2))
    assert all(axis.to_position(float(label)) == pytest.approx(position) for position, label in axis.ticks)


@given(st.lists(st.floats(1e-30, 1e30), min_size=1))
def test_a_log_axis_keeps_order_sets_zero_apart_and_labels_its_ticks_truly(values):
    axis = create_log_axis("", values)
    positions = [axis.to_position(value) for value in sorted(values)]
    assert positions == sorted(positions)
    assert axis.to_position(0) == 0 < positions[0] <= positions[-1] <= 100
    assert all(axis.to_position(float(label)) == pytest.approx(position) for position, label in axis.ticks)


def test_one_bad_tensor_among_thousands_is_still_drawn():
    layers = [LayerDivergence(f"n{n}", "Add", f"t{n}", 0.5 if n == 4321 else 1e-4, n == 77) for n in range(6000)]
    plot = build_error_chart(Divergence(tuple(layers), None, None), "CPU")
    paths = dict(plot.shapes)
    assert paths["area"].count("M") == MAX_COLUMNS
    assert f" {100 - plot.y.to_position(0.5):.2f}H" in paths["area"]
    assert paths["overflow"].count("M") == 1


def test_medians_share_an_axis_that_one_stall_does_not_stretch():
    stalled = LatencyStatistics(8.0, 9.0, 900.0, 50, (8.0,) * 20 + (900.0,))
    plot = build_latency_chart([("source", stalled), ("fp16", create_latency_record(4.0).host.timing)], "CPU")
    source, fp16 = (float(path[1:].split()[0]) for style, path in plot.shapes if style == "median")
    assert source == 2 * fp16 > 30
    assert [dot.text for dot in plot.dots] == ["p99 5.6 ms"]


def test_trials_stand_on_their_own_side_of_the_limit_and_close_ones_share_a_label():
    plot = build_trial_chart(create_trial_records(), {0: 8.0, 1: 7.9, 2: 4.0, 3: 2.5}, "Median", str, 0.01)
    dots = {dot.style: dot for dot in plot.dots}
    assert dots["chosen"].x < plot.x.to_position(0.01) < dots["outside"].x
    assert dots["within"].y < dots["chosen"].y < dots["outside"].y
    assert [label.text for label in plot.labels] == ["limit 0.01", "source", "1, 2", "3", "4"]


@given(st.integers(1, 100_000))
def test_a_count_axis_ends_at_the_last_tensor(count):
    axis = create_count_axis("", count)
    assert axis.to_position(count) == 100
    assert all(
        axis.to_position(int(label.replace(",", ""))) == pytest.approx(position) for position, label in axis.ticks
    )


def test_a_tensor_with_no_finite_element_is_not_drawn_as_free_of_error():
    layers = (LayerDivergence("a", "Mul", "a", 1e-3, False), LayerDivergence("b", "Mul", "b", 0.0, True))
    paths = dict(build_error_chart(Divergence(layers, layers[1], None), "CPU").shapes)
    assert paths["line"].endswith("H50.00")
    assert paths["overflow"].startswith("M50.00")


@given(st.lists(st.floats(1e-3, 1e3), min_size=1))
def test_a_ratio_axis_contains_its_ratios_and_has_a_tick_at_one(ratios):
    axis = create_ratio_axis("", ratios)
    assert all(0 < axis.to_position(ratio) < 100 for ratio in ratios)
    assert "1x" in dict(axis.ticks).values()
    assert all(axis.to_position(float(label[:-1])) == pytest.approx(position) for position, label in axis.ticks)


def test_paired_speedups_are_drawn_on_their_side_of_one():
    plot = build_speedup_chart([("slower", [0.5] * 21), ("faster", [2.0] * 20 + [900.0])], "cpu")
    slower, faster, one = (float(path[1:].split()[0]) for style, path in plot.shapes if style in ("median", "rule"))
    assert slower < one == 50 < faster

"""The report's charts: latency and speedup distributions, error along the graph, and latency or size against error."""

import math
from collections.abc import Callable, Mapping, Sequence

from burnish.passes import base

from ..results.divergence import Divergence, LayerDivergence
from ..results.measurements import LatencyStatistics
from ..results.records import PipelineTrial
from . import plots
from .formatting import format_milliseconds, format_number, format_size
from .plots import Plot, PlotMark, format_box, format_hline, format_vline

MAX_COLUMNS = 300
"""Longer graphs are drawn with the worst of several neighboring tensors in each column."""

_ROW_HEIGHT = 52
_BOX_LEGEND = {"median": "median", "middle": "p25 to p75", "most": "p5 to p95"}
_MAX_P90_MULTIPLE = 2
"""The latency axis stops at this multiple of the largest p90, so that one stall does not flatten every box."""
_LABEL_MERGE_DISTANCE = (9, 6)
"""Dots within these percentages of the width and height share a label."""


def build_latency_chart(series: Sequence[tuple[str, LatencyStatistics]], target: str) -> Plot:
    """Build a box plot for each named timing, on one axis that starts at 0."""
    max_p99 = max(timing.p99_ms for _, timing in series)
    axis_max = min(max_p99, _MAX_P90_MULTIPLE * max(timing.p90_ms for _, timing in series))
    axis = plots.create_linear_axis(f"Latency on {target}", axis_max, format_milliseconds)
    p99_legend = "p99" if max_p99 <= axis_max else "p99, unless out of range"
    legend = _BOX_LEGEND | {"tail": p99_legend}
    plot = Plot(f"Latency distribution on {target}, tabulated below.", _ROW_HEIGHT * len(series), axis, legend=legend)
    for index, (name, timing) in enumerate(series):
        center, p99 = _get_row_center(index, len(series)), axis.to_position(timing.p99_ms)
        if timing.percentiles_ms:
            plot.add_shape("whisker", format_hline(center, axis.to_position(timing.percentiles_ms[0]), p99))
        _add_box_row(plot, index, len(series), name, timing.median_ms, timing.percentiles_ms)
        if timing.p99_ms <= axis_max:
            plot.dots.append(PlotMark("tail", p99, center, f"p99 {format_milliseconds(timing.p99_ms)}"))
    return plot


def build_speedup_chart(series: Sequence[tuple[str, Sequence[float]]], target: str) -> Plot:
    """Build a box plot for each named list of 21 percentiles of paired speedups."""
    ends = [ratio for _, percentiles in series for ratio in (percentiles[1], percentiles[-2])]
    axis = plots.create_ratio_axis(f"Speedup over the source on {target}, in each pair of runs", ends)
    plot = Plot(f"Paired speedups on {target}, tabulated below.", _ROW_HEIGHT * len(series), axis, legend=_BOX_LEGEND)
    for index, (name, percentiles) in enumerate(series):
        _add_box_row(plot, index, len(series), name, percentiles[len(percentiles) // 2], percentiles)
    plot.add_shape("rule", format_vline(axis.to_position(1)))
    return plot


def _get_row_center(index: int, row_count: int) -> float:
    return (index + 0.66) * 100 / row_count


def _add_box_row(
    plot: Plot, index: int, row_count: int, name: str, median: float, percentiles: Sequence[float]
) -> None:
    """`percentiles` has every fifth percentile from 0 to 100, or is empty."""
    center, radius, to_position = _get_row_center(index, row_count), 14 / row_count, plot.x.to_position
    for style, step in (("most", 1), ("middle", 5)) if percentiles else ():
        left, right = to_position(percentiles[step]), to_position(percentiles[-1 - step])
        plot.add_shape(style, format_box(left, right, center - radius, center + radius))
    plot.add_shape("median", format_vline(to_position(median), center - 1.4 * radius, center + 1.4 * radius))
    plot.add_shape("grid", format_hline((index + 1) * 100 / row_count))
    plot.labels.append(PlotMark("after", 0, (index + 0.26) * 100 / row_count, name))


def build_error_chart(divergence: Divergence, execution_label: str) -> Plot:
    layers = divergence.layers
    x = plots.create_count_axis("Tensors in graph order", len(layers))
    y = plots.create_log_axis(f"Relative error ({execution_label})", (layer.relative_error or 0 for layer in layers))
    width = math.ceil(len(layers) / MAX_COLUMNS)
    heights, overflows, outline, is_connected = [], [], [], False
    for start in range(0, len(layers), width):
        column = layers[start : start + width]
        left, right = x.to_position(start), x.to_position(start + len(column))
        if any(layer.non_finite for layer in column):
            overflows.append(format_box(left, right, 0, 100))
        errors = [error for layer in column if (error := get_finite_error(layer)) is not None]
        if errors:
            top = 100 - max(map(y.to_position, errors))
            heights.append(format_box(left, right, top, 100))
            outline.append(f"V{top:.2f}H{right:.2f}" if is_connected else format_hline(top, left, right))
        is_connected = bool(errors)
    shapes = [("area", "".join(heights)), ("overflow", "".join(overflows)), ("line", "".join(outline))]
    legend = {"area": "error of a tensor" if width == 1 else f"worst of {width} neighboring tensors"}
    legend |= {"overflow": "new inf or NaN"} if overflows else {}
    plot = Plot("The error of each tensor. The table below names the nodes.", 220, x, y, shapes, legend=legend)
    tensors = [layer.tensor for layer in layers]
    marks = ("bad", "first overflow", divergence.first_overflow, 82), ("warn", "first jump", divergence.first_jump, 93)
    for style, text, layer, height in marks:
        if layer:
            position = x.to_position(tensors.index(layer.tensor) + 0.5)
            plot.add_shape(f"rule {style}", format_vline(position))
            plot.add_label(style, position, height, text)
    return plot


def get_finite_error(layer: LayerDivergence) -> float | None:
    """Return None for a tensor with no finite element, whose recorded error of 0 is not a match."""
    return None if layer.non_finite and not layer.relative_error else layer.relative_error


def build_trial_chart(
    trials: Sequence[PipelineTrial],
    costs: Mapping[int, float],
    title: str,
    format_label: Callable[[float], str],
    limit: float | None,
) -> Plot:
    """`costs` has the latency or size of each trial that can be drawn, by its index. The first trial is the source."""
    errors = {index: trials[index].error or 0 for index in costs}
    x = plots.create_log_axis("Relative error", [*errors.values(), limit or 0])
    y = plots.create_linear_axis(title, 1.1 * max(costs.values()), format_label)
    legend = {"chosen": "selected", "within": "within the limits", "outside": "outside the limits"}
    plot = Plot(f"{title} against error. The table below has the figures, by number.", 260, x, y, legend=legend)
    if limit is not None:
        _add_limit(plot, limit, f"limit {limit:g}")
    if 0 in costs:
        height = 100 - y.to_position(costs[0])
        plot.add_shape("rule", format_hline(height))
        plot.labels.append(PlotMark("muted before", 100, height - 4, "source"))
    points = {index: (x.to_position(errors[index]), 100 - y.to_position(cost)) for index, cost in costs.items()}
    for index in sorted(costs, key=lambda index: trials[index].chosen):
        trial = trials[index]
        style = "chosen" if trial.chosen else "within" if trial.within_limits else "outside"
        text = f"{trial.name}: {format_label(costs[index])}, error {format_number(errors[index])}"
        plot.dots.append(PlotMark(style, *points[index], text))
    _add_index_labels(plot, points)
    return plot


def build_size_chart(points: Sequence[base.SizePoint]) -> Plot:
    """Plot a pass's trials, and its predicted curve, against the accuracy limit."""
    max_size, max_ratio = max(point.size_bytes for point in points), max(point.limit_ratio for point in points)
    x = plots.create_linear_axis("Error relative to the limit", 1.05 * max(max_ratio, 1), "{:g}".format)
    y = plots.create_linear_axis("Size", 1.05 * max_size, format_size)
    legend = {"chosen": "selected", "within": "trial within the limits", "outside": "trial outside the limits"}
    if any(point.kind == "predicted" for point in points):
        legend["line"] = "predicted"
    plot = Plot("Size against error. The line is predicted from each layer's sensitivity.", 260, x, y, legend=legend)
    _add_limit(plot, 1, "limit")
    vertices = []
    for point in sorted(points, key=lambda point: point.kind == "chosen"):
        left, top = x.to_position(point.limit_ratio), 100 - y.to_position(point.size_bytes)
        if point.kind == "predicted":
            vertices.append(f"{left:.2f} {top:.2f}")
            continue
        style = "chosen" if point.kind == "chosen" else "within" if point.limit_ratio <= 1 else "outside"
        text = f"{format_size(point.size_bytes)}, {format_number(point.limit_ratio)} of the limit"
        plot.dots.append(PlotMark(style, left, top, text))
    if vertices:
        plot.add_shape("line", f"M{'L'.join(vertices)}")
    return plot


def _add_limit(plot: Plot, limit: float, label: str) -> None:
    position = plot.x.to_position(limit)
    plot.add_shape("beyond", format_box(position, 100, 0, 100))
    plot.add_shape("rule bad", format_vline(position))
    plot.add_label("bad", position, 95, label)


def _add_index_labels(plot: Plot, points: Mapping[int, tuple[float, float]]) -> None:
    """Label each point with its 1-based index. Points within `_LABEL_MERGE_DISTANCE` have one label."""
    groups: dict[tuple[float, float], list[str]] = {}
    max_dx, max_dy = _LABEL_MERGE_DISTANCE
    for index, (x, y) in points.items():
        nearby = (point for point in groups if abs(point[0] - x) < max_dx and abs(point[1] - y) < max_dy)
        groups.setdefault(next(nearby, (x, y)), []).append(str(index + 1))
    for (x, y), numbers in groups.items():
        plot.add_label("number", x, y + 4, ", ".join(numbers))

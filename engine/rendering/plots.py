"""SVG plots and axes. Positions are percentages from the top left, so the font size is independent of the width."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .markup import Html, format_css_percent, render_tag, render_truncated

_MAX_TICK_INTERVALS = 5
_MAX_DECADES = 12
_ZERO_GAP = 14
"""The percentage of a logarithmic axis between zero and its first decade."""
_RATIO_MARGIN = 0.12
_RATIO_TICKS = (1, 2, 0.5, 4, 0.25, 10, 0.1, 100, 0.01, 1.5, 0.7, 3, 1.2, 0.8, 1.1, 0.9)
"""In order of priority. One is drawn if it is `_MIN_TICK_DISTANCE` percent of the axis from each earlier one."""
_MIN_TICK_DISTANCE = 10


class PlotAxis(NamedTuple):
    title: str
    ticks: Sequence[tuple[float, str]]
    to_position: Callable[[float], float]
    """From a value to a percentage of the axis's length. Values out of range are clamped."""


class PlotMark(NamedTuple):
    """A dot with a tooltip, or a label."""

    style: str
    x: float
    y: float
    text: str


@dataclass
class Plot:
    description: str
    height: int
    x: PlotAxis
    y: PlotAxis | None = None
    shapes: list[tuple[str, str]] = field(default_factory=list)
    """(CSS class, SVG path) pairs."""
    dots: list[PlotMark] = field(default_factory=list)
    labels: list[PlotMark] = field(default_factory=list)
    legend: Mapping[str, str] = field(default_factory=dict)
    """The meaning of each style."""

    def add_shape(self, style: str, path: str) -> None:
        self.shapes.append((style, path))

    def add_label(self, style: str, x: float, y: float, text: str) -> None:
        """Add a label on the side of the point that has more space."""
        self.labels.append(PlotMark(f"{style} {'before' if x > 55 else 'after'}", x, y, text))

    def render_html(self) -> Html:
        elements = self._render_elements()
        svg = render_tag("svg", elements, role="img", aria_label=self.description, width="100%", height=self.height)
        keys = (render_tag("li", render_tag("i", class_=style), text) for style, text in self.legend.items())
        caption = render_tag("div", self.x.title, class_="axis-title"), render_tag("ul", keys, class_="legend")
        y_title = render_tag("div", self.y.title, class_="axis-title") if self.y else None
        content = y_title, render_tag("div", svg, class_="frame"), render_tag("figcaption", caption)
        return render_tag("figure", content, class_="plot with-y" if self.y else "plot")

    def _render_elements(self) -> Iterator[Html]:
        for position, text in self.x.ticks:
            tick = render_tag("text", text, class_="x-tick", y="100%", dy=18)
            yield render_tag("svg", render_tag("line", class_="grid", y2="100%"), tick, x=format_css_percent(position))
        for position, text in self.y.ticks if self.y else ():
            content = render_tag("line", class_="grid", x2="100%"), render_tag("text", text, class_="y-tick", x=-10)
            yield render_tag("svg", content, y=format_css_percent(100 - position))
        paths = (render_tag("path", class_=style, d=path) for style, path in self.shapes)
        yield render_tag("svg", paths, viewBox="0 0 100 100", preserveAspectRatio="none")
        for style, x, y, text in self.dots:
            tooltip = render_tag("title", text)
            yield render_tag("circle", tooltip, class_=style, cx=format_css_percent(x), cy=format_css_percent(y), r=5)
        for style, x, y, text in self.labels:
            label = render_truncated(text, 30)
            yield render_tag("text", label, class_=f"label {style}", x=format_css_percent(x), y=format_css_percent(y))


def create_linear_axis(title: str, max_value: float, label: Callable[[float], str]) -> PlotAxis:
    """Create an axis from 0 to a round number at or above `max_value`."""
    min_step = (max_value or 1) / _MAX_TICK_INTERVALS
    unit = 10.0 ** math.floor(math.log10(min_step))
    step = next(unit * factor for factor in (1, 2, 3, 4, 5, 10) if unit * factor >= min_step)
    step_count = max(math.ceil(max_value / step), 1)
    ticks = [(100 * index / step_count, label(index * step) if index else "0") for index in range(step_count + 1)]
    return PlotAxis(title, ticks, lambda value: _clamp_percentage(100 * value / (step_count * step)))


def create_count_axis(title: str, count: int) -> PlotAxis:
    """From zero to exactly `count`, with ticks at round numbers."""
    rounded = create_linear_axis(title, max(count, _MAX_TICK_INTERVALS), "{:,.0f}".format)
    end = rounded.to_position(count)
    ticks = [(100 * x / end, label) for x, label in rounded.ticks if x <= end or math.isclose(x, end)]
    return PlotAxis(title, ticks, lambda value: 100 * value / count)


def create_log_axis(title: str, values: Iterable[float]) -> PlotAxis:
    """Create an axis of whole decades around `values`, with a separate tick for 0."""
    exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [-3]
    high = min(math.floor(max(exponents)) + 1, sys.float_info.max_10_exp)
    low = max(min(math.ceil(min(exponents)), high) - 1, high - _MAX_DECADES)

    def scale_exponent(exponent: float) -> float:
        return _clamp_percentage(_ZERO_GAP + (100 - _ZERO_GAP) * max(exponent - low, 0) / (high - low))

    powers = range(high, low - 1, -math.ceil((high - low) / _MAX_TICK_INTERVALS))
    ticks = [(scale_exponent(power), f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}") for power in powers]
    return PlotAxis(title, [(0, "0"), *ticks], lambda value: scale_exponent(math.log10(value)) if value > 0 else 0)


def create_ratio_axis(title: str, ratios: Iterable[float]) -> PlotAxis:
    """Create a logarithmic axis around 1 and `ratios`, so that 0.5x and 2x are equally far from 1."""
    logarithms = [0, *(math.log(ratio) for ratio in ratios if 0 < ratio < math.inf)]
    low, high = min(logarithms) - _RATIO_MARGIN, max(logarithms) + _RATIO_MARGIN

    def to_position(ratio: float) -> float:
        return _clamp_percentage(100 * (math.log(ratio) - low) / (high - low)) if ratio > 0 else 0

    ticks: list[tuple[float, str]] = []
    for ratio in _RATIO_TICKS:
        position = to_position(ratio)
        if low < math.log(ratio) < high and all(abs(position - other) >= _MIN_TICK_DISTANCE for other, _ in ticks):
            ticks.append((position, f"{ratio:g}x"))
    return PlotAxis(title, sorted(ticks), to_position)


def format_box(left: float, right: float, top: float, bottom: float) -> str:
    return f"M{left:.2f} {top:.2f}H{right:.2f}V{bottom:.2f}H{left:.2f}Z"


def format_vline(x: float, top: float = 0, bottom: float = 100) -> str:
    return f"M{x:.2f} {top:.2f}V{bottom:.2f}"


def format_hline(y: float, left: float = 0, right: float = 100) -> str:
    return f"M{left:.2f} {y:.2f}H{right:.2f}"


def _clamp_percentage(percentage: float) -> float:
    return min(percentage, 100.0) if percentage > 0 else 0.0

"""Feeds at the ends of the inputs' known ranges."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .inputs import Array

_CHECKERBOARD_PERIOD = 8

Feed = Mapping[str, Any]
FeedTransform = Callable[[Feed], Feed]
"""Derives an extreme feed from an ordinary one."""
ValueGenerator = Callable[[tuple[int, ...]], Array]
"""Returns the values of one input, given its shape."""


@dataclass(frozen=True)
class ExtremeFeeds(Mapping[str, Feed]):
    """Feeds by description. Each is built on access."""

    read_feed: Callable[[], Feed]
    transforms: Mapping[str, FeedTransform]

    def __getitem__(self, description: str) -> Feed:
        return self.transforms[description](self.read_feed())

    def __iter__(self) -> Iterator[str]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)


def replace_inputs(generators: Mapping[str, ValueGenerator]) -> FeedTransform:
    """Return a transform that regenerates the named inputs, keeping their shapes and types."""
    return lambda feed: {
        name: generators[name](value.shape).astype(value.dtype, order="C") if name in generators else value
        for name, value in feed.items()
    }


def list_range_extremes(ranges: Mapping[str, tuple[float, ...]]) -> dict[str, FeedTransform]:
    """Return each input at each end of its `(low, high)` range, and all inputs at the same end together."""
    extremes = {}
    for index, end in enumerate(("minimum", "maximum")):
        fills = {name: partial(np.full, fill_value=bounds[index]) for name, bounds in ranges.items()}
        for name, bounds in ranges.items():
            extremes[f"'{name}' at its {end}, {bounds[index]:g}"] = replace_inputs({name: fills[name]})
        if len(ranges) > 1:
            extremes[f"every input at its {end}"] = replace_inputs(fills)
    return extremes


def _generate_color_bars(height: int, width: int, channels: int) -> Array:
    """Return vertical bars in the primary and secondary colors."""
    colors = 1 + np.arange(width) * 6 // width
    return np.broadcast_to(255 * (colors[:, None] >> np.arange(channels) & 1), (height, width, channels))


def _generate_checkerboard(height: int, width: int, channels: int) -> Array:
    side = max(1, min(_CHECKERBOARD_PERIOD, min(height, width) // 2))
    cells = np.arange(height)[:, None] // side + np.arange(width) // side
    return np.broadcast_to(255 * (cells % 2)[..., None], (height, width, channels))


EXTREME_IMAGES: dict[str, Callable[[int, int, int], Array]] = {
    "a black image": lambda *shape: np.zeros(shape, np.uint8),
    "a white image": lambda *shape: np.full(shape, 255, np.uint8),
    "an image of saturated colors": _generate_color_bars,
    "a high-contrast image": _generate_checkerboard,
}

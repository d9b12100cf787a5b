"""Model Explorer's node data files, and the colors used in them."""

import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

NodeDataResult = dict[str, Any]
"""A node's `value`, and an optional `bgColor`."""

GREEN, YELLOW, ORANGE, RED = "#a6dba0", "#fee08b", "#fdae61", "#f4645a"
_GRADIENT = {0: GREEN, 0.33: YELLOW, 0.67: ORANGE, 1: RED}
_ERROR_COLORS = {1e-3: GREEN, 1e-2: YELLOW, 1e-1: ORANGE, sys.float_info.max: RED}
LATENCY_STYLE = {"gradient": [{"stop": stop, "bgColor": color} for stop, color in _GRADIENT.items()]}
ERROR_STYLE = {"thresholds": [{"value": limit, "bgColor": color} for limit, color in _ERROR_COLORS.items()]}
_CATEGORY_COLORS = ("#a6cee3", "#fdbf6f", "#b2df8a", "#cab2d6", "#fb9a99", "#ffff99", "#8dd3c7", "#d9d9d9")


class ExplorerId(NamedTuple):
    graph: str
    node: str


def get_overlay_filename(overlay: str) -> str:
    return f"{overlay}.node_data.json"


def write_categories(directory: Path, name: str, labels: Mapping[ExplorerId, str]) -> list[Path]:
    """Write an overlay with one color for each distinct label, cycling through the palette."""
    colors = dict(zip(sorted(set(labels.values())), itertools.cycle(_CATEGORY_COLORS)))
    results = {explorer_id: {"value": label, "bgColor": colors[label]} for explorer_id, label in labels.items()}
    return write_node_data(directory, name, results)


def write_node_data(
    directory: Path, name: str, results: Mapping[ExplorerId, NodeDataResult], style: Mapping[str, Any] | None = None
) -> list[Path]:
    """Write one overlay, unless `results` is empty."""
    if not results:
        return []
    by_graph: dict[str, dict[str, Any]] = {}
    for (graph, node), result in results.items():
        by_graph.setdefault(graph, {"name": name, "results": {}, **(style or {})})["results"][node] = result
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / get_overlay_filename(name)
    path.write_text(json.dumps(by_graph, allow_nan=False), encoding="utf-8")
    return [path]

"""The range of input shapes that a TensorRT engine is built for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import base, traversal

from ..support.errors import RecipeError
from .session_config import Shape, ShapeRanges, format_shape
from .spec import TargetSpec

_MAX_NAMED_INPUTS = 3

Axes = list[int | str]
"""The size of each fixed axis of an input, and the name of each dynamic one."""


def compute_shape_ranges(model: ir.Model, spec: TargetSpec, feeds: Iterable[Mapping[str, Any]]) -> ShapeRanges:
    """Take each axis's range from `spec.shapes`, or else from the minimum, mode and maximum size in `feeds`.

    `feeds` is read only if the target uses shape profiles. An input with an axis that neither covers is omitted.
    """
    inputs = find_dynamic_inputs(model)
    axis_names = list(dict.fromkeys(axis for axes in inputs.values() for axis in axes if isinstance(axis, str)))
    for axis in spec.shapes:
        if axis not in axis_names:
            hint = base.format_suggestion(axis, axis_names) or "All its input shapes are static: remove the key."
            raise RecipeError(f"target.shapes.{axis}: the model has no such dynamic axis. {hint}", "unknown_axis")
    if not inputs or not spec.target.profile_option:
        return {}

    size_counts = _count_axis_sizes(inputs, feeds)
    ranges = {axis: (min(sizes), sizes.most_common(1)[0][0], max(sizes)) for axis, sizes in size_counts.items()}
    for axis in spec.shapes:
        low, _, high = provided = spec.get_axis_range(axis)
        if out_of_range := [size for size in size_counts.get(axis, ()) if not low <= size <= high]:
            message = f"target.shapes.{axis} allows {low} to {high}, but the data has size {out_of_range[0]}."
            raise RecipeError(f"{message} Widen the range, or change the data.", "axis_out_of_range")
        ranges[axis] = provided
    return {
        name: _transpose_ranges([(axis,) * 3 if isinstance(axis, int) else ranges[axis] for axis in axes])
        for name, axes in inputs.items()
        if all(isinstance(axis, int) or axis in ranges for axis in axes)
    }


def apply_fixed_axes(model: ir.Model, shapes: ShapeRanges) -> ShapeRanges:
    """Narrow `shapes` to the axes that are still dynamic in `model`, since a pass may have made some static."""
    narrowed = {}
    for name, axes in find_dynamic_inputs(model).items():
        if name in shapes:
            pairs = zip(axes, zip(*shapes[name], strict=True), strict=True)
            narrowed[name] = _transpose_ranges(
                [(axis,) * 3 if isinstance(axis, int) else sizes for axis, sizes in pairs]
            )
    return narrowed


def describe_ranges(shapes: ShapeRanges) -> str:
    """Format as "x from 1x3 to 16x3 (optimal 4x3) and mask of 1x8 only". Many inputs with one range are counted."""
    names_by_range = defaultdict(list)
    for name, shape_range in shapes.items():
        names_by_range[tuple(map(format_shape, shape_range))].append(name)
    texts = {
        ", ".join(names) if len(names) <= _MAX_NAMED_INPUTS else f"{names[0]} and {len(names) - 1} more": shape_range
        for shape_range, names in names_by_range.items()
    }
    return " and ".join(
        f"{name} of {low} only" if low == high else f"{name} from {low} to {high} (optimal {optimal})"
        for name, (low, optimal, high) in texts.items()
    )


def find_dynamic_inputs(model: ir.Model) -> dict[str, Axes]:
    """Map each input with a dynamic axis to its axes. An unnamed dynamic axis is called `input[index]`."""
    inputs = {
        value.name: [
            size if isinstance(size, int) and size >= 0 else getattr(size, "value", None) or f"{value.name}[{index}]"
            for index, size in enumerate(value.shape)
        ]
        for value in traversal.get_required_graph_inputs(model.graph)
        if value.name and value.shape is not None and isinstance(value.type, ir.TensorType)
    }
    return {name: axes for name, axes in inputs.items() if any(isinstance(axis, str) for axis in axes)}


def _count_axis_sizes(inputs: Mapping[str, Axes], feeds: Iterable[Mapping[str, Any]]) -> dict[str, Counter[int]]:
    size_counts: dict[str, Counter[int]] = {}
    for feed in feeds:
        for name, axes in inputs.items():
            for axis, size in zip(axes, np.shape(feed[name]), strict=True):
                if isinstance(axis, str):
                    size_counts.setdefault(axis, Counter())[size] += 1
    return size_counts


def _transpose_ranges(ranges: list[tuple[int, ...]]) -> tuple[Shape, Shape, Shape]:
    low, optimal, high = zip(*ranges, strict=True)
    return low, optimal, high

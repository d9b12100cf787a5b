"""Write the requested sizes into the input shapes, and propagate them through the graph."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ..base import Finding, Outcome, PassError, format_suggestion
from ..graph import axis_expressions, traversal
from ..graph.propagation import analyze_model

type RequestedSizes = Mapping[str, int | tuple[int, ...]]
type DeclaredShape = list[int | str | None]
"""Per axis: a size, an axis name, or None for an unnamed dynamic axis."""


def fix_input_shapes(model: ir.Model, requested: RequestedSizes) -> Outcome:
    inputs = {value.name or "": value for value in traversal.get_required_graph_inputs(model.graph)}
    declared = {name: _get_declared_shape(value) for name, value in inputs.items()}
    axes = _resolve_axis_sizes(requested, declared)
    fixed = []
    for name, value in inputs.items():
        shape, before = requested.get(name), declared[name]
        after = _substitute_axes(before, axes) if shape is None or isinstance(shape, int) else list(shape)
        if after is not None and after != before:
            value.shape = ir.Shape(after)
            fixed.append(f"{name} {_format_shape(after)}")
    if not fixed:
        return Outcome(model, False, "the inputs have these shapes already")
    _propagate_input_shapes(model, axes)
    findings = tuple(
        Finding(f"The {role} {value.name!r} is still dynamic: {_format_shape(sizes)}.", code="still_dynamic")
        for role, values in (("input", inputs.values()), ("output", model.graph.outputs))
        for value in values
        if (sizes := _get_declared_shape(value)) and not all(isinstance(size, int) for size in sizes)
    )
    summary = ", ".join(fixed) if len(fixed) <= 3 else f"{', '.join(fixed[:2])} and {len(fixed) - 2} more inputs"
    return Outcome(model, True, summary, {"inputs_fixed": len(fixed)}, findings=findings)


def _resolve_axis_sizes(requested: RequestedSizes, declared: Mapping[str, DeclaredShape | None]) -> dict[str, int]:
    """The size of each named axis, whether the recipe gives it by that name or within an input's shape."""
    names = sorted(axis_expressions.list_axis_names(size for sizes in declared.values() for size in sizes or ()))
    explicit_sizes = {key: size for key, size in requested.items() if isinstance(size, int)}
    implied: dict[str, set[int]] = {}
    for key, size in requested.items():
        if key not in (names if isinstance(size, int) else declared):
            raise PassError(f"fix_shapes: {_format_key_error(key, names, declared)}", "invalid_key")
        if not isinstance(size, int):
            input_shape = declared[key]
            _check_shape_compatible(key, _substitute_axes(input_shape, explicit_sizes), size)
            for axis, length in zip(input_shape or (), size, strict=False):
                if isinstance(axis, str) and traversal.is_axis_name(axis):
                    implied.setdefault(axis, set()).add(length)
    # Exporters give one name to axes that are free to differ, so a name with two sizes is no error.
    return _solve_symbols(
        {axis: min(lengths) for axis, lengths in implied.items() if len(lengths) == 1} | explicit_sizes
    )


def _solve_symbols(axes: dict[str, int]) -> dict[str, int]:
    """Add to `axes` each symbol that the size of an expression determines, as `4*h` = 224 does for `h`."""
    for axis, size in list(axes.items()):
        if (expression := axis_expressions.parse_axis_expression(axis)) is None:
            continue
        if len(expression.symbols - axes.keys()) > 1:
            continue
        solution = expression.solve(size, axes)
        if expression.evaluate(axes | solution) != size:
            message = (
                f"fix_shapes: the axis {axis!r} cannot have the size {size}. Give a size that fits the expression."
            )
            raise PassError(message, "shape_mismatch")
        if expression.evaluate(axes | {symbol: value + 1 for symbol, value in solution.items()}) != size:
            axes |= solution
    return axes


def _get_declared_shape(value: ir.Value) -> DeclaredShape | None:
    if value.shape is None:
        return None
    return [(size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape]


def _substitute_axes(sizes: DeclaredShape | None, axes: Mapping[str, int]) -> DeclaredShape | None:
    return sizes and [
        size if (fixed := axis_expressions.get_axis_size(size, axes)) is None else fixed for size in sizes
    ]


def _format_shape(sizes: Sequence[int | str | None] | None) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes or ())}]"


def _format_key_error(key: str, axes: list[str], inputs: Mapping[str, DeclaredShape | None]) -> str:
    if key in inputs:
        return f"{key!r} is an input, of shape {_format_shape(inputs[key])}. Give it a list with a size for each axis."
    if key in axes:
        return f"{key!r} is an axis. Give it one size, not a list."
    return f"no input, and no axis of an input, is named {key!r}. {format_suggestion(key, [*axes, *inputs])}"


def _check_shape_compatible(name: str, sizes: DeclaredShape | None, shape: tuple[int, ...]) -> None:
    if sizes is None:
        return
    if len(sizes) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(sizes, shape, strict=True)):
        raise PassError(
            f"fix_shapes: {_format_shape(shape)} does not match the input {name!r}, which is {_format_shape(sizes)}. "
            "Give a size for each axis, and repeat the static ones.",
            "shape_mismatch",
        )


def _propagate_input_shapes(model: ir.Model, axes: Mapping[str, int]) -> None:
    """Write each size that the input shapes determine into the declared shapes of the node outputs."""
    analysis = analyze_model(model)
    for node in traversal.iter_nodes(model.graph):
        analysis.discard_unverified_sizes(node, trust_unknown_operators=False)
    outputs = set(model.graph.outputs)
    for value in (value for node in traversal.iter_nodes(model.graph) for value in node.outputs):
        sizes, inferred = _get_declared_shape(value), analysis.get_info(value).shape
        if value in outputs and not value.uses():
            # Axis names are unverified, so they are substituted only where no consumer can rely on the result.
            sizes = _substitute_axes(sizes, axes)
        if inferred is not None and (sizes is not None or value in outputs):
            fallback = sizes if sizes is not None and len(sizes) == len(inferred) else [None] * len(inferred)
            sizes = [size if isinstance(size, int) else other for size, other in zip(inferred, fallback, strict=True)]
        if sizes is not None:
            value.shape = ir.Shape(sizes)

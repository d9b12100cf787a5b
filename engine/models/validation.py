"""Validate a model against the ONNX specification and against its original interface."""

import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass

import onnx
import onnx_ir as ir

_TYPE_ERROR_PATTERN = re.compile(r"inconsistent type|unsupported type|elem type", re.IGNORECASE)
_RUNTIME_OP_TYPES = ("LayerNormalization", "SimplifiedLayerNormalization")
"""ONNX Runtime defines them in the default domain, in every opset."""
_RUNTIME_DOMAIN = "burnish.runtime"


def find_validation_error(proto: onnx.ModelProto) -> str | None:
    """Return the error of ONNX's full check, which includes type and shape inference, if any."""
    try:
        onnx.checker.check_model(_relabel_runtime_operators(proto), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:400]
    return None


def _relabel_runtime_operators(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return `proto`, or a copy in which the norms that only ONNX Runtime defines are in a custom domain."""
    opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)
    op_types = [op_type for op_type in _RUNTIME_OP_TYPES if not onnx.defs.has(op_type, opset)]

    def iter_runtime_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        for node in graph.node:
            if node.op_type in op_types and not node.domain:
                yield node
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    yield from iter_runtime_nodes(attribute.g)

    if next(iter_runtime_nodes(proto.graph), None) is None:
        return proto
    proto = deepcopy(proto)
    proto.opset_import.add(domain=_RUNTIME_DOMAIN, version=1)
    for node in iter_runtime_nodes(proto.graph):
        node.domain = _RUNTIME_DOMAIN
    return proto


def is_tolerated_error(message: str) -> bool:
    """Whether runtimes tolerate this error: a custom operator, or a shape that ONNX cannot infer."""
    return "No Op registered" in message or (
        "ShapeInferenceError" in message and not _TYPE_ERROR_PATTERN.search(message)
    )


def is_only_output_shape_wrong(proto: onnx.ModelProto, message: str) -> bool:
    """Whether the error disappears without the declared output sizes, which this function clears in `proto`.

    A pass cannot change those declarations, but constant folding can expose one that was wrong in the source.
    """
    for output in proto.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.Clear()
    return is_tolerated_error(message) and find_validation_error(proto) is None


@dataclass(frozen=True)
class InterfaceValue:
    """One input or output."""

    direction: str
    name: str
    type: str
    axes: tuple[int | str | None, ...] | None


def get_interface(model: ir.Model) -> tuple[InterfaceValue, ...]:
    return tuple(
        InterfaceValue(direction, value.name or "", str(value.type).lower(), _get_axes(value))
        for direction, values in (("input", model.graph.inputs), ("output", model.graph.outputs))
        for value in values
    )


def _get_axes(value: ir.Value) -> tuple[int | str | None, ...] | None:
    return None if value.shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)


def list_interface_changes(
    before: tuple[InterfaceValue, ...], after: tuple[InterfaceValue, ...], allowed: Collection[str]
) -> Iterator[str]:
    """Yield a description of each difference. `allowed` may contain "types" and "shapes"."""
    for direction in ("input", "output"):
        old, new = ([value for value in values if value.direction == direction] for values in (before, after))
        old_names, new_names = [value.name for value in old], [value.name for value in new]
        if old_names != new_names:
            yield f"the {direction}s changed from {old_names} to {new_names}"
            continue
        for old_value, new_value in zip(old, new, strict=True):
            if "types" not in allowed and old_value.type not in ("none", new_value.type):
                yield f"the {direction} {old_value.name!r} changed from {old_value.type} to {new_value.type}"
            if "shapes" not in allowed and not _preserves_axes(old_value, new_value):
                yield f"the {direction} {old_value.name!r} changed shape from {old_value.axes} to {new_value.axes}"


def _preserves_axes(before: InterfaceValue, after: InterfaceValue) -> bool:
    if before.direction == "input":
        return before.axes == after.axes
    # An output may gain a size that was unknown.
    if before.axes is None or after.axes is None or len(before.axes) != len(after.axes):
        return before.axes is None
    pairs = zip(before.axes, after.axes, strict=True)
    return all(old in (None, new) or (isinstance(old, int) and old < 0) for old, new in pairs)

"""The default passes of each target, from which `burnish optimize` builds its candidates."""

import onnx
import onnx_ir as ir

from burnish.passes import FixShapes, Opset, base, inlining, registry

from ..support.errors import RecipeError
from .registry import Target
from .rules.prediction import predict_support
from .shape_profiles import find_dynamic_inputs
from .spec import TargetSpec

_MIN_OPSET = 13
"""From this opset on, the parameters that rules require as inputs are not attributes."""


def list_shape_passes(spec: TargetSpec) -> tuple[base.Pass, ...]:
    """Return `fix_shapes` for the axes to which `target.shapes` gives one size. It must be the first pass.

    For a target with shape profiles, that key sets the profile and leaves the model dynamic.
    """
    ranges = {axis: spec.get_axis_range(axis) for axis in spec.shapes}
    sizes = {axis: low for axis, (low, _, high) in ranges.items() if low == high > 0}
    return (FixShapes(sizes=sizes),) if sizes and not spec.target.profile_option else ()


def list_compatibility_passes(target: Target, model: ir.Model) -> tuple[base.Pass, ...]:
    """Return `opset` if another opset moves nodes to `target`. Raises if `target` needs sizes that are not given."""
    if target.requires_static_shapes and (inputs := find_dynamic_inputs(model)):
        axes = dict.fromkeys(axis for axes in inputs.values() for axis in axes if isinstance(axis, str))
        example = ", ".join(f'"{axis}": SIZE' for axis in axes)
        message = (
            f"{target.name} requires static shapes. Give each dynamic axis a size: --set 'target.shapes={{{example}}}'"
        )
        raise RecipeError(message, "static_shapes_required")
    current = model.opset_imports.get("", _MIN_OPSET)
    if current < target.preferred_opset:
        return (Opset(version=target.preferred_opset),)
    if target.rules is None or target.is_cpu:
        return ()
    prediction = predict_support(inlining.create_inlined_copy(model), target)
    nodes = [node for node in prediction.nodes.values() if node.domain == ""]

    def count_opset_violations(opset: int) -> int:
        for node in nodes:
            node.version = opset
        return sum(
            not onnx.defs.has(node.op_type, opset)
            or any(reason.fixed_by == "opset" for reason in target.find_unsupported_reasons(node))
            for node in nodes
            if onnx.defs.has(node.op_type, current)
        )

    if not count_opset_violations(current):
        return ()
    candidates = range(_MIN_OPSET, max(current, _MIN_OPSET) + 1)
    best = min(reversed(candidates), key=count_opset_violations)
    return (Opset(version=best),) if best != current else ()


def list_preferred_passes(target: Target) -> tuple[base.Pass, ...]:
    """Return the lossy passes that are usually fastest on `target`, best first, for a search that cannot time them."""
    return tuple(registry.BUILTIN_PASSES[name]() for name in target.preferred_passes)

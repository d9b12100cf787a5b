"""Name the weights that a pass cannot rewrite because they are listed as inputs."""

import onnx_ir as ir

from burnish.passes import Freeze, base

_BLOCKED_PASSES = ("cleanup", "conv_transpose", "fuse", "fp16", "bf16", "int8", "int4")


def find_overridable_weights(step: base.Pass, model: ir.Model) -> tuple[base.Finding, ...]:
    """Return a finding for the row of `step` if `model` has such weights."""
    weights = [value for value in model.graph.inputs if value.is_initializer() and value.uses()]
    if not weights or step.name not in _BLOCKED_PASSES:
        return ()
    subject = (
        f"{weights[0].name!r} and {len(weights) - 1:,} more weights are" if weights[1:] else f"{weights[0].name!r} is"
    )
    text = (
        f"{subject} also listed among the inputs, so a caller can override them and `{step.name}` cannot treat them "
        f"as constants. Add the pass `{Freeze.name}` to make them constants."
    )
    nodes = dict.fromkeys(node.name or "" for value in weights for node in value.consumers())
    return (base.Finding(text, tuple(nodes), "overridable_weights"),)

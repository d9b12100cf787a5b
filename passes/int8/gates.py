"""Gated activations, x * gate(x), and squeeze-and-excitation blocks, as MobileNetV3 and EfficientNet have them.

Equalization passes through one if a Mul restores the channel scales for its gate: (x / s) * gate(s * (x / s)).
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.lazy_tensors import Array
from ..graph.traversal import get_required_input
from .rewriter import Int8Rewriter

GATE_OPS = ("HardSigmoid", "Sigmoid")
_SIGMOID_CUTOFF = 8.0
"""Beyond this magnitude, Sigmoid is within a tenth of an 8-bit level of 0 or 1."""
_HARD_SWISH_ATTRIBUTES: dict[str, Any] = {"alpha": 1 / 6, "beta": 0.5}


def is_self_gate(node: ir.Node) -> bool:
    """Return whether `node` is a HardSwish, or a gate whose only consumer multiplies it by the gate's input."""
    if traversal.is_op(node, "HardSwish"):
        return True
    if not traversal.is_op(node, *GATE_OPS) or node.outputs[0].is_graph_output():
        return False
    uses = list(node.outputs[0].uses())
    return len(uses) == 1 and get_gated_value(uses[0].node) is node.inputs[0] and get_gate_cutoffs(node)[0] > 0


def get_gated_value(node: ir.Node) -> ir.Value | None:
    """Return the operand that the Mul `node` multiplies by a gate of the same rank, or None for any other node."""
    if traversal.is_op(node, "Mul"):
        for value, gate in (node.inputs, node.inputs[::-1]):
            if value and gate and traversal.is_op(gate.producer(), *GATE_OPS) and value.shape and gate.shape:
                return value if len(value.shape) == len(gate.shape) else None
    return None


def get_gate_cutoffs(gate: ir.Node) -> tuple[float, float]:
    """Return the negative magnitude from which `gate` is 0, and the positive one from which it is 1."""
    if gate.op_type == "Sigmoid":
        return _SIGMOID_CUTOFF, _SIGMOID_CUTOFF
    defaults = _HARD_SWISH_ATTRIBUTES if gate.op_type == "HardSwish" else {"alpha": 0.2, "beta": 0.5}
    alpha, beta = (gate.attributes.get_float(name, default) for name, default in defaults.items())
    return (beta / alpha, (1 - beta) / alpha) if alpha > 0 and 0 < beta < 1 else (0.0, 0.0)


def is_gate_scaling(node: ir.Node) -> bool:
    """Return whether `node` is the Mul that `restore_gate_input` inserts."""
    return "burnish.gate_scaling" in node.meta


def restore_gate_input(rewriter: Int8Rewriter, gate: ir.Node, scales: Array) -> ir.Node:
    """Multiply the input of the self-gate `gate` by the channel `scales`, and return the gate, decomposed if needed."""
    value, builder = get_required_input(gate, 0), rewriter.create_builder(gate)
    factors = rewriter.add_constant(f"{gate.name}/channel_scales", ir.Tensor(np.asarray(scales, np.float32)))
    scaling = builder.add_node("Mul", value, factors)
    scaling.meta["burnish.gate_scaling"] = True
    if not traversal.is_op(gate, "HardSwish"):
        new_gate, inputs = gate, [scaling.outputs[0]]
    else:
        new_gate = builder.add_node("HardSigmoid", scaling.outputs[0], **_HARD_SWISH_ATTRIBUTES)
        gate.op_type, inputs = "Mul", [value, new_gate.outputs[0]]
    for node in builder.nodes:
        node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
    rewriter.insert_nodes(builder, gate, before=True)
    rewriter.set_inputs(gate, inputs)
    return new_gate


def convert_spatial_means(model: ir.Model) -> None:
    """Turn each ReduceMean over the spatial axes of a convolution's layout into a pool, which has an int8 kernel."""
    for node in model.graph:
        if not traversal.is_op(node, "ReduceMean") or not node.attributes.get_int("keepdims", 1):
            continue
        data, axes_input = get_required_input(node, 0), traversal.get_optional_input(node, 1)
        axes = node.attributes.get_ints("axes", ()) if axes_input is None else traversal.get_constant_array(axes_input)
        is_image = data.dtype == ir.DataType.FLOAT and len(data.shape or ()) == 4
        if is_image and axes is not None and sorted(int(axis) % 4 for axis in axes) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            node.attributes.clear()
            traversal.set_inputs(node, [data])
            if axes_input is not None:
                traversal.remove_if_unused(axes_input)

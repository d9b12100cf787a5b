"""Find attention masks: large negative values that reach only a Softmax.

They can be clamped without changing the result, since exp(-16384) and exp(-3.4e38) are both 0.
"""

import onnx_ir as ir

from ..graph import traversal
from . import constants
from .operators import DATA_MOVEMENT_OPS, SHAPE_QUERY_OPS, get_known_op_type, is_fp32

_MASK_INPUT_INDICES = {
    ("", "Softmax"): 0,
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}
_MASK_PRESERVING_OPS = DATA_MOVEMENT_OPS | {"Add", "Max", "Min", "Sub", "Sum"}
MIN_SCALE_FACTOR = 1 / 32

LARGE_OFFSET_THRESHOLD = 128.0
"""At this magnitude, the ULP of fp16 is 1/8."""


def find_softmax_inputs(graph: ir.Graph) -> set[tuple[ir.Node, int]]:
    """Return the inputs that reach only a Softmax, through data movement, addition or bounded scaling."""
    softmax_uses: set[tuple[ir.Node, int]] = set()
    for node in reversed(list(traversal.iter_nodes(graph))):
        if (node.domain, node.op_type) in _MASK_INPUT_INDICES:
            indices = [_MASK_INPUT_INDICES[node.domain, node.op_type]]
        elif is_mask_preserving(node) and all(has_only_uses_in(softmax_uses, out) for out in node.outputs):
            indices = list(range(len(node.inputs)))
        else:
            continue
        softmax_uses.update((node, index) for index in indices if is_fp32(traversal.get_optional_input(node, index)))
    return softmax_uses


def is_mask_constant(node: ir.Node, index: int, tensor: ir.TensorProtocol) -> bool:
    """Whether `tensor` masks elements. An added one must leave some unmasked, or it is only an offset."""
    op = get_known_op_type(node)
    bounds = constants.compute_tensor_bounds(tensor)
    low, high = (-bounds.maximum, -bounds.minimum) if (op, index) == ("Sub", 1) else (bounds.minimum, bounds.maximum)
    is_selection = op in DATA_MOVEMENT_OPS or op == "Max"
    return low < -LARGE_OFFSET_THRESHOLD and (high if is_selection else abs(high)) <= LARGE_OFFSET_THRESHOLD


def is_mask_preserving(node: ir.Node) -> bool:
    return get_known_op_type(node) in _MASK_PRESERVING_OPS or _is_bounded_scaling(node)


def has_only_uses_in(softmax_uses: set[tuple[ir.Node, int]], value: ir.Value) -> bool:
    uses = [(node, index) for node, index in value.uses() if get_known_op_type(node) not in SHAPE_QUERY_OPS]
    return bool(uses) and not value.is_graph_output() and all(use in softmax_uses for use in uses)


def _is_bounded_scaling(node: ir.Node) -> bool:
    if get_known_op_type(node) not in ("Div", "Mul"):
        return False
    factor = traversal.get_constant(node.inputs[1])
    if factor is None and node.op_type == "Mul":
        factor = traversal.get_constant(node.inputs[0])
    if factor is None or factor.size != 1 or factor.dtype != ir.DataType.FLOAT:
        return False
    low = constants.compute_tensor_bounds(factor).minimum
    return MIN_SCALE_FACTOR <= low <= 1 if node.op_type == "Mul" else 1 <= low <= 1 / MIN_SCALE_FACTOR

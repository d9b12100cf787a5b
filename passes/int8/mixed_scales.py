"""Find layer results that reach a model output and whose channels differ too much to share one int8 scale."""

import numpy as np
import onnx_ir as ir

from ..graph.lazy_tensors import Array
from ..precision.operators import COMPUTE_BOUND_OPS, SHAPE_QUERY_OPS, get_known_op_type

_MIN_SCALE_GAP = 8
"""With this ratio between two groups of channels, the narrow group has at most 5 of the 8 bits."""
_MIN_NARROW_FRACTION = 0.1
"""Fewer narrow channels than this are usually rarely active features, and are left to the search."""


def find_output_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that reach an output of `graph` without passing through a convolution or matrix product."""
    values = set(graph.outputs)
    for node in reversed(graph):
        op_type = get_known_op_type(node)
        if op_type not in COMPUTE_BOUND_OPS and op_type not in SHAPE_QUERY_OPS and not values.isdisjoint(node.outputs):
            values.update(value for value in node.inputs if value is not None)
    return values


def has_mixed_scales(channel_abs_max: Array) -> bool:
    """Return whether the nonzero `channel_abs_max` form two groups, as box coordinates and class logits do."""
    sorted_abs_max = np.sort(channel_abs_max[channel_abs_max > 0])
    sorted_abs_max = sorted_abs_max[max(int(np.ceil(_MIN_NARROW_FRACTION * len(sorted_abs_max))) - 1, 0) :]
    return bool((sorted_abs_max[1:] / _MIN_SCALE_GAP >= sorted_abs_max[:-1]).any())

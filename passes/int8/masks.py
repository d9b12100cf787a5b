"""Limit the range of attention masks, which would otherwise leave no levels for the scores that they are added to."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..precision import constants, masks
from ..precision.value_provenance import Provenance, Provenances, compute_provenances
from .calibration import ObservedRange
from .ranges import ChannelBounds, get_observed_bounds
from .rewriter import Int8Rewriter

_MIN_MASK_MAGNITUDE = 5000.0
"""The smallest fill value in common use is -10000."""
_SUPPRESSION_GAP = 16.0
"""Softmax gives less than one 16-bit level to a score that is this far below the maximum."""


def limit_attention_masks(model: ir.Model, observed: Mapping[ir.Value, ObservedRange]) -> dict[ir.Value, ChannelBounds]:
    """Clamp the mask constants of `model` in place, and return the bounds of the masks and of the masked scores.

    Both follow from the `observed` range of the unmasked scores. Quantization saturates whatever exceeds them.
    """
    softmax_uses, provenances = masks.find_softmax_inputs(model.graph), compute_provenances(model.graph)
    logits = {value for value in observed if masks.has_only_uses_in(softmax_uses, value)}
    abs_maxima = {value: float(get_observed_bounds(observed[value]).abs_max.max()) for value in logits}
    masked = {
        value
        for value in logits
        if provenances[value] is not Provenance.LEARNED and not abs_maxima[value] <= _MIN_MASK_MAGNITUDE
    }
    fill_uses, gap = [], _SUPPRESSION_GAP
    for node in model.graph:
        if node.outputs and masks.has_only_uses_in(softmax_uses, node.outputs[0]):
            indices = [index for index in range(len(node.inputs)) if _is_fill_value(node, index, provenances)]
            fill_uses += [(node, index) for index in indices]
            if indices or not masked.isdisjoint(node.inputs):
                masked.add(node.outputs[0])
                if not indices and traversal.is_op(node, "Div", "Mul"):
                    gap = _SUPPRESSION_GAP / masks.MIN_SCALE_FACTOR
    score_max = max((abs_maxima[value] for value in logits - masked), default=masks.LARGE_OFFSET_THRESHOLD)
    if not masked or not np.isfinite(score_max):
        return {}
    limit = 4 * score_max + 2 * gap
    rewriter = Int8Rewriter(model)
    for node, index in fill_uses:
        value = traversal.get_required_input(node, index)
        tensor = traversal.get_constant(value)
        assert tensor is not None
        clamped = lazy_tensors.map_elements(tensor, lambda block: block.clip(-limit, limit), tensor.dtype)
        rewriter.set_input(node, index, rewriter.add_constant(f"{value.name}/clamped", clamped, key=value))
    rewriter.remove_unused_initializers()
    score_bounds = ChannelBounds(np.array([score_max + gap]), np.array([score_max]))
    mask_bounds = ChannelBounds(np.array([limit]), np.array([limit]))
    return {
        value: score_bounds if provenances[value] is Provenance.LEARNED else mask_bounds for value in masked & logits
    }


def _is_fill_value(node: ir.Node, index: int, provenances: Provenances) -> bool:
    """Whether input `index` of a node that reaches only a Softmax is a mask, or the factor that makes one."""
    tensor = traversal.get_constant(node.inputs[index])
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or constants.compute_abs_max(tensor) <= _MIN_MASK_MAGNITUDE:
        return False
    if traversal.is_op(node, "Mul"):
        return tensor.size == 1 and provenances[node.outputs[0]] is not Provenance.LEARNED
    return masks.is_mask_preserving(node) and masks.is_mask_constant(node, index, tensor)

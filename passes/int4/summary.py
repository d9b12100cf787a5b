"""Build the `Outcome` of the int4 pass: each layer's bit width with its reason, and the size-error curve."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import Finding, Outcome, SizePoint, format_percent
from ..graph import traversal
from ..precision.operators import get_known_op_type, get_node_name, is_compute_bound
from .allocation import Allocation, BitAllocator, CurveSearch
from .scheme import FLOAT_BITS
from .weights import Weight

if TYPE_CHECKING:
    from . import Int4

_WIDTH_NAMES = {4: "4 bits", 8: "8 bits", FLOAT_BITS: "float"}
_RANKINGS = {4: "the least sensitive", 8: "sensitive", FLOAT_BITS: "the most sensitive"}
_MAX_CURVE_POINTS = 60
_CURVE_SIZE_RATIO = 2
"""The curve is drawn to this multiple of its smallest size, where every weight has at least 8 bits."""


def is_block_quantized(model: ir.Model) -> bool:
    """Return whether any weight is already block-quantized. The float layers of such a model are deliberate."""
    return any(
        get_known_op_type(node) in ("MatMulNBits", "GatherBlockQuantized")
        or (traversal.is_op(node, "DequantizeLinear") and node.attributes.get_int("block_size", 0))
        for node in traversal.iter_nodes(model.graph)
    )


def create_skip_findings(reasons: Mapping[ir.Node, enum.Enum]) -> tuple[Finding, ...]:
    groups = defaultdict(list)
    for node, reason in reasons.items():
        # The large constants of GroupQueryAttention are its rotary tables, which are not weights.
        if is_compute_bound(node) and node.op_type != "GroupQueryAttention":
            groups[reason].append(get_node_name(node))
    return tuple(
        Finding(f"In float: {reason.value}", tuple(names), reason.name.lower()) for reason, names in groups.items()
    )


def create_outcome(
    model: ir.Model, chosen: Allocation, allocator: BitAllocator, options: Int4, is_measured: bool
) -> Outcome:
    by_width = {
        bits: [weight for weight, each in chosen.assignment.items() if each == bits] for bits in (4, 8, FLOAT_BITS)
    }
    element_count = sum(weight.tensor.size for weight in chosen.assignment)
    fractions = {bits: sum(weight.tensor.size for weight in by_width[bits]) / element_count for bits in by_width}
    parts = [f"{format_percent(fraction)} in {_WIDTH_NAMES[bits]}" for bits, fraction in fractions.items() if fraction]
    findings = (
        Finding(f"In {_WIDTH_NAMES[bits]}: {text}", _list_node_names(weights), code)
        for bits in by_width
        for code, text, weights in _explain_width(bits, by_width[bits], allocator, options, is_measured)
        if weights
    )
    counts = {f"weights in {_WIDTH_NAMES[bits]}".replace(" ", "_"): len(each) for bits, each in by_width.items()}
    return Outcome(
        model,
        changed=True,
        summary=f"matrix weights: {', '.join(parts)}",
        counts={name: count for name, count in counts.items() if count},
        shares={"parameters_in_4_bits": fractions[4], "parameters_in_8_bits": fractions[8]},
        findings=tuple(findings),
    )


def _list_node_names(weights: Sequence[Weight]) -> tuple[str, ...]:
    return tuple(get_node_name(node) for weight in weights for node in weight.consumers)


def _explain_width(
    bits: int, weights: Sequence[Weight], allocator: BitAllocator, options: Int4, is_measured: bool
) -> Iterator[tuple[str, str, Sequence[Weight]]]:
    """Yield a code, a reason and its weights, which are in descending order of error per parameter."""
    errors = allocator.sensitivities
    ranked = sorted(weights, key=lambda weight: -errors[weight] / weight.tensor.size)
    if options.bits == bits:
        yield f"{bits}_bits", f"The recipe sets `bits: {bits}`.", weights
        return
    if bits == 8:
        text = "They are small lookup tables, or the target has no 4-bit form for their operator or shape."
        yield "min_8_bits", text, [weight for weight in ranked if 4 not in allocator.sizes[weight]]
        ranked = [weight for weight in ranked if 4 in allocator.sizes[weight]]
    code = "accuracy_limit" if bits == FLOAT_BITS else f"{bits}_bits"
    if not is_measured:
        yield code, "Nothing was measured, so only `max_size_mb` widens weights, the smallest first.", ranked
        return
    parameter_fraction = sum(weight.tensor.size for weight in ranked) / sum(weight.tensor.size for weight in errors)
    error_fraction = sum(errors[weight] for weight in ranked) / sum(errors.values())
    fractions = f"{format_percent(parameter_fraction)} of the parameters, and {format_percent(error_fraction)}"
    text = f"They are {_RANKINGS[bits]}: {fractions} of the error that was measured at 4 bits."
    yield code, text, ranked


def create_size_curve(search: CurveSearch, chosen: Allocation, other_bytes: int) -> tuple[SizePoint, ...]:
    """Return the trials, and the predicted curve through `chosen`. `other_bytes` is the rest of the model's size."""
    points = [
        SizePoint(
            allocation.byte_count + other_bytes, result.limit_ratio, "chosen" if allocation is chosen else "trial"
        )
        for allocation, result in search.results.items()
        if math.isfinite(result.limit_ratio)
    ]
    ratio = search.results[chosen].limit_ratio
    if math.isfinite(ratio):
        max_bytes = max(_CURVE_SIZE_RATIO * search.curve[0].byte_count, chosen.byte_count)
        curve = [allocation for allocation in search.curve if allocation.byte_count <= max_bytes]
        for allocation in curve[:: -(-len(curve) // _MAX_CURVE_POINTS)]:
            predicted = ratio * math.sqrt(allocation.error / chosen.error)
            points.append(SizePoint(allocation.byte_count + other_bytes, predicted, "predicted"))
    return tuple(points)

"""Propagate magnitude estimates through the graph, to find the nodes whose values may leave the range.

An activation has a nominal scale of 1, which constants multiply. Some operators make its range unbounded, until a
bounded operator such as Tanh, or a division by a similar value, makes it nominal again.
"""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum

import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..precision import constants, masks
from ..precision.operators import (
    BOUNDED_OUTPUT_OPS,
    COMPUTE_BOUND_OPS,
    FLOAT_DTYPES,
    RANGE_EXPANDING_OPS,
    SHAPE_QUERY_OPS,
    SUMMATION_OPS,
    find_reshape_source,
    get_known_op_type,
    is_constant,
    is_fp32,
)
from ..precision.reasons import Fp32Reason
from ..precision.value_provenance import Provenance, Provenances, is_data_dependent, iter_dataflow
from ..simulation.float_format import FloatFormat

_MIN_MASK_SCALE = 2.0**32

_NOMINAL_WEIGHT_RANGE = (2.0**-10, 64.0)
_ADDITIVE_OPS = ("Add", "Sub", "Sum")


class _RangeKind(IntEnum):
    """Why the range of a value is unbounded. Where two kinds merge, the higher prevails."""

    NOMINAL = 0
    OFFSET = 1
    INTEGER = 2
    SUM = 3
    POWER = 4
    RECIPROCAL = 5


_REASON_BY_RANGE_KIND = {
    _RangeKind.OFFSET: Fp32Reason.LARGE_OFFSET,
    _RangeKind.INTEGER: Fp32Reason.POSITION,
    _RangeKind.SUM: Fp32Reason.STATISTIC,
    _RangeKind.POWER: Fp32Reason.RANGE_EXPANSION,
    _RangeKind.RECIPROCAL: Fp32Reason.RANGE_EXPANSION,
}


@dataclass(frozen=True)
class _RangeEstimate:
    scale: float = 1.0
    range_kind: _RangeKind = _RangeKind.NOMINAL
    is_masked: bool = False


_NOMINAL_RANGE = _RangeEstimate()
_RECIPROCAL_RANGE = _RangeEstimate(range_kind=_RangeKind.RECIPROCAL)


@dataclass
class RangePropagationResult:
    fp32_reasons: dict[ir.Node, Fp32Reason] = field(default_factory=dict)
    provisional_reasons: dict[ir.Node, Fp32Reason] = field(default_factory=dict)
    """Reasons that rest on an estimated range, which a measurement overrides."""
    mask_inputs: set[tuple[ir.Node, int]] = field(default_factory=set)
    """The inputs that may carry a mask on its way to a Softmax."""
    integer_derived_values: set[ir.Value] = field(default_factory=set)
    """Values that are computed from integers or from a Range."""


def propagate_ranges(graph: ir.Graph, provenances: Provenances, float_format: FloatFormat) -> RangePropagationResult:
    propagator = _RangePropagator(provenances, masks.find_softmax_inputs(graph), float_format)
    for node, sources, results in iter_dataflow(graph):
        propagator.propagate_step(node, sources, results)
    return propagator.analysis


def is_self_product(node: ir.Node) -> bool:
    """Whether the node multiplies a value by itself, in any arrangement."""
    is_product = get_known_op_type(node) in ("Einsum", "Gemm", "MatMul", "Mul") and len(node.inputs) > 1
    return is_product and find_reshape_source(node.inputs[0]) is find_reshape_source(node.inputs[1])


class _RangePropagator:
    def __init__(
        self, provenances: Provenances, softmax_inputs: set[tuple[ir.Node, int]], float_format: FloatFormat
    ) -> None:
        self.analysis = RangePropagationResult()
        self._provenances, self._softmax_inputs, self._format = provenances, softmax_inputs, float_format
        self._estimates: dict[ir.Value, _RangeEstimate] = {}

    def propagate_step(self, node: ir.Node | None, sources: list[ir.Value], results: list[ir.Value]) -> None:
        if node is None:
            estimate = _merge_estimates([self._get_estimate(value) for value in sources if _is_float(value)])
            estimate = replace(estimate, scale=estimate.scale or 1.0)
        elif get_known_op_type(node) in SHAPE_QUERY_OPS or get_known_op_type(node) == "Constant":
            return
        else:
            floats = ((index, value) for index, value in enumerate(node.inputs) if value and _is_float(value))
            estimates = {index: self._estimate_operand(node, index, value) for index, value in floats}
            estimate = self._estimate_result(node, estimates)
            self._record_reasons(node, estimates, estimate)
        for value in filter(_is_float, results):
            self._estimates[value] = estimate
            if estimate.range_kind is _RangeKind.INTEGER:
                self.analysis.integer_derived_values.add(value)

    def _get_estimate(self, value: ir.Value) -> _RangeEstimate:
        if value not in self._estimates:
            tensor = traversal.get_constant(value)
            # Large weights that are not fp32 are not read.
            if tensor is None or (lazy_tensors.is_large(tensor) and not is_fp32(value)):
                return _NOMINAL_RANGE
            self._estimates[value] = _RangeEstimate(constants.compute_abs_max(tensor))
        return self._estimates[value]

    def _is_extreme(self, estimate: _RangeEstimate) -> bool:
        """Whether the square of the scale overflows, or the scale is nearly subnormal."""
        return estimate.scale > math.ceil(self._format.largest**0.5) or self._format.underflows(estimate.scale / 4)

    def _is_data_independent(self, value: ir.Value | None) -> bool:
        return not is_data_dependent(value, self._provenances)

    def _estimate_operand(self, node: ir.Node, index: int, value: ir.Value) -> _RangeEstimate:
        """Return the estimate of input `index` of `node`, after any mask has been clamped."""
        estimate = self._get_estimate(value)
        if (node, index) in self._softmax_inputs and self._provenances[node.outputs[0]] is Provenance.LEARNED:
            if (tensor := traversal.get_constant(value)) is not None:
                is_mask = masks.is_mask_constant(node, index, tensor)
            elif self._provenances.get(value) is Provenance.LEARNED:
                # A mask may be cut to the shape of the scores, but scores that constants have scaled are no mask.
                is_mask = estimate.is_masked or estimate.scale > _MIN_MASK_SCALE
            else:
                is_input = self._provenances.get(value) is Provenance.FLOAT_INPUT
                is_mask = is_input or estimate.scale > masks.LARGE_OFFSET_THRESHOLD
            if is_mask:
                self.analysis.mask_inputs.add((node, index))
                return replace(estimate, is_masked=True) if estimate.is_masked else _RangeEstimate(is_masked=True)
        return estimate

    def _estimate_result(self, node: ir.Node, estimates: dict[int, _RangeEstimate]) -> _RangeEstimate:
        op, merged = get_known_op_type(node), _merge_estimates(list(estimates.values()))
        if op in BOUNDED_OUTPUT_OPS or (op in COMPUTE_BOUND_OPS and 0 not in estimates):
            return _NOMINAL_RANGE
        if op in COMPUTE_BOUND_OPS:
            return self._estimate_contraction(node, estimates)
        if op in ("Cast", "CastLike") and 0 not in estimates:
            return _RangeEstimate(range_kind=_RangeKind.INTEGER) if _is_wide_integer(node.inputs[0]) else _NOMINAL_RANGE
        if op == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return _RangeEstimate(constants.compute_abs_max(fill) if fill and is_fp32(node.outputs[0]) else 0.0)
        if not estimates:
            return _NOMINAL_RANGE
        if op == "CastLike":
            return estimates[0]
        if op == "Range":
            return _RangeEstimate(range_kind=_RangeKind.INTEGER)
        if op == "Mul":
            return self._estimate_product(node, estimates[0], estimates[1])
        if op == "Div":
            return self._estimate_quotient(node, estimates[0], estimates[1])
        if op == "Reciprocal" or _has_negative_exponent(node):
            return _NOMINAL_RANGE if self._is_data_independent(node.inputs[0]) else _RECIPROCAL_RANGE
        if op in RANGE_EXPANDING_OPS or op == "ReduceSumSquare":
            return _RangeEstimate(range_kind=_RangeKind.POWER)
        if op == "Sqrt":
            root_kinds = {_RangeKind.POWER: _RangeKind.SUM, _RangeKind.INTEGER: _RangeKind.NOMINAL}
            return _RangeEstimate(math.sqrt(merged.scale), root_kinds.get(merged.range_kind, merged.range_kind))
        if op in SUMMATION_OPS:
            is_integer = merged.range_kind is _RangeKind.INTEGER
            return merged if is_integer else replace(merged, range_kind=max(merged.range_kind, _RangeKind.SUM))
        if op in ("Clip", "Max", "Min"):  # A constant bound does not indicate the scale of the operand.
            varying = [e for i, e in estimates.items() if e.is_masked or not self._is_data_independent(node.inputs[i])]
            return _merge_estimates(varying) if varying else merged
        offsets = (each.scale for index, each in estimates.items() if self._is_data_independent(node.inputs[index]))
        if op in _ADDITIVE_OPS and max(offsets, default=0) > masks.LARGE_OFFSET_THRESHOLD:
            return replace(merged, range_kind=max(merged.range_kind, _RangeKind.OFFSET))
        return merged

    def _estimate_contraction(self, node: ir.Node, estimates: dict[int, _RangeEstimate]) -> _RangeEstimate:
        """The result is nominal unless the scale of an operand is extreme."""
        if is_self_product(node):
            return _RangeEstimate(range_kind=_RangeKind.POWER)
        factors = [estimate for index, estimate in estimates.items() if index < 2]
        low, high = _NOMINAL_WEIGHT_RANGE
        if all(low <= estimate.scale <= high for estimate in factors):
            return _NOMINAL_RANGE
        estimate = _RangeEstimate(_multiply_scales(*(estimate.scale for estimate in factors)))
        return estimate if self._is_extreme(estimate) else _NOMINAL_RANGE

    def _estimate_product(self, node: ir.Node, left: _RangeEstimate, right: _RangeEstimate) -> _RangeEstimate:
        varying = not self._is_data_independent(node.inputs[0]) and not self._is_data_independent(node.inputs[1])
        if is_self_product(node):
            return _RangeEstimate(range_kind=_RangeKind.POWER)
        if varying and (left.range_kind is _RangeKind.RECIPROCAL) != (right.range_kind is _RangeKind.RECIPROCAL):
            return _NOMINAL_RANGE
        return self._apply_scale(node, _merge_estimates([left, right]), _multiply_scales(left.scale, right.scale))

    def _estimate_quotient(
        self, node: ir.Node, numerator: _RangeEstimate, denominator: _RangeEstimate
    ) -> _RangeEstimate:
        if not self._is_data_independent(node.inputs[1]):
            return _RECIPROCAL_RANGE if self._is_data_independent(node.inputs[0]) else _NOMINAL_RANGE
        divisor = traversal.get_constant(node.inputs[1])
        abs_min = denominator.scale if divisor is None else constants.compute_abs_min(divisor)
        scale = _multiply_scales(numerator.scale, 1 / abs_min if abs_min else math.inf)
        return self._apply_scale(node, numerator, scale)

    def _apply_scale(self, node: ir.Node, estimate: _RangeEstimate, scale: float) -> _RangeEstimate:
        # A raw input is scaled down because it is large, so the result is nominal.
        is_input = self._provenances[node.outputs[0]] in (Provenance.DISCRETE_INPUT, Provenance.FLOAT_INPUT)
        return replace(estimate, scale=1.0 if is_input and 0 < scale < 1 else scale)

    def _record_reasons(self, node: ir.Node, estimates: dict[int, _RangeEstimate], result: _RangeEstimate) -> None:
        varying = [estimate for index, estimate in estimates.items() if not is_constant(node.inputs[index])]
        range_kind = max((estimate.range_kind for estimate in varying), default=_RangeKind.NOMINAL)
        if get_known_op_type(node) in COMPUTE_BOUND_OPS:
            if max(range_kind, result.range_kind) >= _RangeKind.POWER:
                self.analysis.provisional_reasons[node] = Fp32Reason.RANGE_EXPANSION
        elif (range_kind := max(range_kind, result.range_kind)) is not _RangeKind.NOMINAL:
            self.analysis.fp32_reasons[node] = _REASON_BY_RANGE_KIND[range_kind]
        if any(self._is_extreme(estimate) for estimate in (*varying, result)):
            self.analysis.provisional_reasons[node] = Fp32Reason.EXTREME_SCALE


def _is_wide_integer(value: ir.Value | None) -> bool:
    """Whether the value is of an integer type that goes beyond those that fp16 holds exactly."""
    return value is not None and value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth > 8


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_DTYPES


def _merge_estimates(estimates: list[_RangeEstimate]) -> _RangeEstimate:
    if len(estimates) <= 1:
        return estimates[0] if estimates else _NOMINAL_RANGE
    return _RangeEstimate(
        max(s.scale for s in estimates), max(s.range_kind for s in estimates), any(s.is_masked for s in estimates)
    )


def _multiply_scales(*scales: float) -> float:
    return 0.0 if 0 in scales else math.prod(scales)


def _has_negative_exponent(node: ir.Node) -> bool:
    exponent = traversal.get_constant(node.inputs[1]) if get_known_op_type(node) == "Pow" else None
    return exponent is not None and constants.compute_tensor_bounds(exponent).maximum < 0

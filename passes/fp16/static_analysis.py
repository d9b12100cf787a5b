"""Find the reasons to stay in fp32 that follow from the graph and its constants alone."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ..context import Context
from ..graph import traversal
from ..precision import constants, operators
from ..precision.coverage import CoverageGaps
from ..precision.exactness import find_precision_sensitive_nodes
from ..precision.mac_count import get_pool_size, get_reduction_length
from ..precision.operators import COMPUTE_BOUND_OPS, DATA_MOVEMENT_OPS, get_known_op_type
from ..precision.reasons import DOC_STRING_MARKER, Fp32Reason
from ..precision.value_provenance import Provenance, Provenances, compute_provenances, is_data_dependent
from ..simulation.float_format import BF16, FP16, FloatFormat
from .bf16 import has_bf16_kernel
from .contractions import get_dimension
from .range_propagation import propagate_ranges
from .type_signatures import Fp16TypeSignature, get_fp16_signature

_MAX_POOL_SIZE = 64

_REASON_BY_OP_TYPE = {
    **dict.fromkeys(operators.ILL_CONDITIONED_OPS, Fp32Reason.ILL_CONDITIONED),
    **dict.fromkeys(operators.RANGE_EXPANDING_OPS | operators.INTERNAL_EXP_OPS, Fp32Reason.RANGE_EXPANSION),
    **dict.fromkeys(operators.PERIODIC_OPS | operators.POSITION_INPUT_INDICES.keys() | {"Range"}, Fp32Reason.POSITION),
    **dict.fromkeys(operators.SUMMATION_OPS | operators.NORMALIZATION_OPS, Fp32Reason.STATISTIC),
    **dict.fromkeys(operators.DISCONTINUOUS_OPS, Fp32Reason.DISCONTINUOUS),
    **dict.fromkeys(operators.QUANTIZATION_OPS, Fp32Reason.QUANTIZED),
}


@dataclass(frozen=True)
class StaticAnalysis:
    nodes: tuple[ir.Node, ...]
    """The nodes that compute in fp32, in topological order."""
    signatures: Mapping[ir.Node, Fp16TypeSignature]

    fp32_reasons: Mapping[ir.Node, Fp32Reason]
    provisional_reasons: Mapping[ir.Node, Fp32Reason]
    """Reasons that a measurement on real data overrides."""
    mask_inputs: Collection[tuple[ir.Node, int]]
    provenances: Provenances
    float_format: FloatFormat


def run_static_analysis(
    model: ir.Model, context: Context, coverage_gaps: CoverageGaps, float_format: FloatFormat = FP16
) -> StaticAnalysis:
    """Analyze an annotated `model` without running it."""
    nodes = tuple(filter(operators.is_fp32_compute_node, traversal.iter_nodes(model.graph)))
    target, provenances = context.target, compute_provenances(model.graph)
    propagated = propagate_ranges(model.graph, provenances, float_format)
    max_length = float_format.max_exact_integer if float_format.is_accumulator_type else sys.maxsize
    unknown_range_nodes = () if float_format.has_fp32_range else coverage_gaps.unknown_range_nodes
    sensitive_nodes = find_precision_sensitive_nodes(model.graph, provenances, propagated.integer_derived_values)
    mask_producers = _find_mask_producers(propagated.mask_inputs, provenances)
    signatures, fp32_reasons, provisional_reasons = {}, {}, dict(propagated.provisional_reasons)
    for node in nodes:
        signature = get_fp16_signature(node, model.opset_imports, float_format)
        if float_format is BF16 and not isinstance(signature, Fp32Reason):
            signature = signature if has_bf16_kernel(node, signature, target) else Fp32Reason.NO_KERNEL
        if isinstance(signature, Fp32Reason):
            fp32_reasons[node] = coverage_gaps.fp32_reasons.get(node, signature)
            continue
        signatures[node] = signature
        sensitivity_reason = sensitive_nodes.get(node)
        needs_exact_result = sensitivity_reason in (Fp32Reason.SHAPE_COMPUTATION, Fp32Reason.POSITION)
        reason = (
            (Fp32Reason.PREVIOUS_CONVERSION if DOC_STRING_MARKER in (node.doc_string or "") else None)
            or coverage_gaps.fp32_reasons.get(node)
            or (sensitivity_reason if needs_exact_result else None)
            or (Fp32Reason.ATTENTION_MASK if node in mask_producers else None)
            or find_constant_reason(node, signature, propagated.mask_inputs, float_format)
            or _find_operator_reason(node, provenances, max_length)
            or sensitivity_reason
            or (Fp32Reason.STATISTIC if _is_long_softmax(node, context.axis_ranges, max_length) else None)
            or propagated.fp32_reasons.get(node)
            or (Fp32Reason.UNMEASURED_RANGE if node in unknown_range_nodes else None)
            or (Fp32Reason.KERNEL_DEFECT if float_format is FP16 and target.has_fp16_kernel_bug(node) else None)
        )
        if reason is not None:
            fp32_reasons[node] = reason
        elif (
            target.accumulates_fp16
            and get_known_op_type(node) in COMPUTE_BOUND_OPS
            and get_reduction_length(node, {}) > max_length
        ):
            provisional_reasons.setdefault(node, Fp32Reason.LONG_ACCUMULATION)
    return StaticAnalysis(
        nodes, signatures, fp32_reasons, provisional_reasons, propagated.mask_inputs, provenances, float_format
    )


def find_constant_reason(
    node: ir.Node, signature: Fp16TypeSignature, mask_inputs: Collection[tuple[ir.Node, int]], float_format: FloatFormat
) -> Fp32Reason | None:
    """Return a reason if a constant input or float attribute of `node` is outside the range of `float_format`."""
    op, inputs = get_known_op_type(node), [node.inputs[i] for i in signature.inputs if (node, i) not in mask_inputs]
    tensors = [*map(constants.get_constant_or_default, inputs)]
    if op == "ConstantOfShape":
        tensors.append(node.attributes.get_tensor("value"))
    abs_maxima = [0 if tensor is None else constants.compute_abs_max(tensor) for tensor in tensors]
    abs_maxima += [
        abs(attribute.value)
        for name, attribute in node.attributes.items()
        if attribute.type == ir.AttributeType.FLOAT and name not in ("epsilon", "mask_filter_value")
    ]
    if any(map(float_format.overflows, abs_maxima)):
        return Fp32Reason.CONSTANT_OVERFLOW
    if op in COMPUTE_BOUND_OPS or op in operators.BOUNDED_OUTPUT_OPS:  # A bias near 0 is lost in fp32 too.
        abs_maxima = [*abs_maxima[: min(2, len(tensors))], abs(node.attributes.get_float("alpha", 1.0))]
    underflows = any(map(float_format.underflows, abs_maxima)) or _has_divisor_below(node, float_format.smallest_normal)
    return Fp32Reason.CONSTANT_UNDERFLOW if underflows else None


def _has_divisor_below(node: ir.Node, smallest_normal: float) -> bool:
    op = get_known_op_type(node)
    if op == "Div" and (divisor := constants.get_constant_or_default(node.inputs[1])) is not None:
        return constants.compute_abs_min(divisor) < smallest_normal
    if op == "BatchNormalization" and (variance := constants.get_constant_or_default(node.inputs[4])) is not None:
        # The spacing of subnormals must be small relative to the variance plus epsilon.
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        return constants.compute_tensor_bounds(variance).minimum + epsilon < smallest_normal / 8
    return False


def _find_operator_reason(node: ir.Node, provenances: Provenances, max_length: int) -> Fp32Reason | None:
    op = get_known_op_type(node)
    if op in _REASON_BY_OP_TYPE:
        return _REASON_BY_OP_TYPE[op]
    if _is_quantized(node):
        return Fp32Reason.QUANTIZED
    if op in COMPUTE_BOUND_OPS:
        return Fp32Reason.STATISTIC if _is_uniform_weight_sum(node, max_length // 2) else None
    if op not in operators.FP16_SAFE_OPS or (op == "Resize" and node.attributes.get_string("mode") == "cubic"):
        return Fp32Reason.NOT_ALLOWLISTED
    if op not in DATA_MOVEMENT_OPS and provenances[node.outputs[0]] is Provenance.CONSTANT:
        return Fp32Reason.CONSTANT_FOLDABLE
    if op == "Div" and is_data_dependent(node.inputs[1], provenances):
        return Fp32Reason.ILL_CONDITIONED
    if op in operators.CANCELLATION_PRONE_OPS and _is_terminal_output(node.outputs[0]):
        return Fp32Reason.CANCELLATION
    return Fp32Reason.STATISTIC if _has_internal_reduction(node) or _is_summed_product(node, provenances) else None


def _is_terminal_output(value: ir.Value) -> bool:
    """Whether `value`, rearranged or not, is a graph output without consumers."""
    while len(consumers := value.consumers()) == 1 and get_known_op_type(consumers[0]) in operators.RESHAPE_OPS:
        value = consumers[0].outputs[0]
    return value.is_graph_output() and not consumers


def _is_quantized(node: ir.Node) -> bool:
    """Whether the node is the float operator of a unit that runtimes fuse into one integer kernel."""
    consumer_ops = {get_known_op_type(consumer) for consumer in node.successors()}
    data = traversal.get_optional_input(node, 0)
    is_dequantized = traversal.is_dequantized(data) and not operators.is_dequantized_weight(data)
    has_int8_weight = get_known_op_type(node) in COMPUTE_BOUND_OPS and all(
        map(traversal.is_dequantized, node.inputs[:2])
    )
    return is_dequantized and (has_int8_weight or consumer_ops == {"QuantizeLinear"})


def _has_internal_reduction(node: ir.Node) -> bool:
    if get_known_op_type(node) in operators.AVERAGE_POOL_OPS:
        return get_pool_size(node) > _MAX_POOL_SIZE
    return node.attributes.get_int("stash_type", 1) != 1 or node.attributes.get_int("training_mode", 0) == 1


def _is_long_softmax(node: ir.Node, axis_ranges: Mapping[str, tuple[int, int, int]], max_length: int) -> bool:
    """Whether a Softmax's axis may exceed `max_length`. An unnamed dynamic axis may be any of `axis_ranges`."""
    if get_known_op_type(node) != "Softmax":
        return False
    size = get_dimension(node.outputs[0], node.attributes.get_int("axis", -1))
    if isinstance(size, int):
        return size > max_length
    return any(maximum > max_length for name, (_, _, maximum) in axis_ranges.items() if size in (None, name))


def _is_uniform_weight_sum(node: ir.Node, max_length: int) -> bool:
    """Whether `node` is a sum or mean: a product of over `max_length` terms with equal weights."""
    if get_reduction_length(node, {}) <= max_length:
        return False
    tensors = (constants.get_constant_or_default(value) for value in node.inputs[:2] if operators.is_fp32(value))
    tensor_bounds = (constants.compute_tensor_bounds(tensor) for tensor in tensors if tensor is not None)
    return any(bounds.minimum == bounds.maximum != 0 for bounds in tensor_bounds)


def _is_summed_product(node: ir.Node, provenances: Provenances) -> bool:
    """Whether `node` is the Mul of a decomposed dot product or variance."""
    if get_known_op_type(node) != "Mul" or not all(is_data_dependent(value, provenances) for value in node.inputs):
        return False
    return set() < set(map(get_known_op_type, node.successors())) <= operators.SUMMATION_OPS


def _find_mask_producers(mask_inputs: Collection[tuple[ir.Node, int]], provenances: Provenances) -> set[ir.Node]:
    """Return the nodes that build a mask before it is applied to the scores."""
    producers: set[ir.Node] = set()
    pending = [node.inputs[index] for node, index in mask_inputs]
    while pending:
        value = pending.pop()
        if value is None or provenances.get(value) is Provenance.LEARNED:
            continue
        if (producer := value.producer()) is not None and producer not in producers:
            producers.add(producer)
            if get_known_op_type(producer) not in operators.SHAPE_QUERY_OPS:
                pending += filter(operators.is_fp32, producer.inputs)
    return producers

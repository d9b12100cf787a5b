"""The fp16 and bf16 passes: static analysis, range measurement, precision search and conversion."""

from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import Outcome, format_percent
from ..context import Context, PassEvaluator
from ..graph import traversal
from ..precision.coverage import find_coverage_gaps
from ..precision.mac_count import count_macs_by_node
from ..precision.node_overrides import resolve_node_overrides
from ..precision.operators import BLOCK_QUANTIZED_OPS, get_known_op_type, is_compute_bound
from ..precision.preparation import inline_local_functions, prepare_model
from ..precision.reasons import Fp32Reason
from ..simulation import is_only_widened
from ..simulation.float_format import BF16, FLOAT_FORMATS
from .bf16 import check_bf16_target, raise_opset_for_bf16
from .convert import PrecisionPlan, apply_precision_plan
from .dynamic_sums import DynamicSumAnalysis, DynamicSumResult
from .measured_search import Fp16PrecisionSearch, Fp16SearchResult
from .planner import PrecisionPlanner
from .ranges import ActivationRanges, measure_ranges
from .static_analysis import run_static_analysis
from .summary import compute_converted_fractions, create_findings

if TYPE_CHECKING:
    from . import MixedPrecisionPass


def convert_to_mixed_precision(source: ir.Model, context: Context, options: MixedPrecisionPass) -> Outcome:
    name = options.name
    float_format = next(each for each in FLOAT_FORMATS if each.name == name)
    model, opset_notes = inline_local_functions(source), tuple[str, ...]()
    if float_format is BF16:
        check_bf16_target(context.target)
        model, opset_notes = raise_opset_for_bf16(model, context)
    overrides = resolve_node_overrides(options, source, model, options.force_ops, options.force_nodes)
    prepare_model(model)
    evaluator, ranges = context.bench, None
    coverage_gaps = find_coverage_gaps(model, evaluator)
    analysis = run_static_analysis(model, context, coverage_gaps, float_format)
    unconvertible = analysis.fp32_reasons.keys() | overrides.excluded_nodes
    candidate_nodes = [node for node in analysis.signatures if node not in unconvertible]
    sums = DynamicSumAnalysis(model.graph, context, float_format)
    was_mixed = _has_layers_in(model, float_format.dtype)

    def is_noop(plan: PrecisionPlan) -> bool:
        """Whether `plan` converts nothing. In a converted model, the remaining memory-bound nodes do not count."""
        nodes = (n for n in analysis.nodes if not was_mixed or is_compute_bound(n) or n in overrides.forced_nodes)
        return not (plan.fp16_graph_io or plan.fp16_weight_nodes or any(node.name in plan.fp16_nodes for node in nodes))

    def create_planner(ranges: ActivationRanges | None, unsafe: DynamicSumResult) -> PrecisionPlanner:
        reasons = {**dict.fromkeys(unsafe.fp32_nodes, Fp32Reason.DYNAMIC_SUM), **analysis.fp32_reasons}
        extended = replace(analysis, fp32_reasons=reasons)
        return PrecisionPlanner(model, extended, overrides, ranges, convert_graph_io=not options.keep_io_types)

    for may_sample in (True, False):
        if evaluator is not None and candidate_nodes:
            reductions = sums.get_reductions()
            ranges = measure_ranges(model, analysis, candidate_nodes, evaluator, reductions, may_sample=may_sample)
        unsafe = sums.find_unsafe_nodes(ranges)
        planner = create_planner(ranges, unsafe)
        search_result = Fp16SearchResult(first_decision := planner.create_decision())
        if evaluator is not None and not is_noop(first_decision.plan):
            search_result = Fp16PrecisionSearch(model, planner, evaluator, context.target).choose_precisions()
        if ranges is None or ranges.get_watched_maxima is None:
            break
        # A plan from a sample of the batches stands only if the ranges on all of them give the same one.
        if (merged := ranges.merge_watched_maxima()) and create_planner(
            merged, unsafe
        ).create_decision() == first_decision:
            break
    mac_counts = count_macs_by_node(model, planner.shapes)
    plan, reasons = search_result.decision.plan, search_result.decision.reasons
    findings = (
        *create_findings(reasons, "In fp32:", float_format),
        *create_findings(planner.overridden_reasons, "Forced, despite:", float_format),
    )
    unchanged = is_noop(plan)
    cast_count = 0 if unchanged else apply_precision_plan(model, plan)
    weight_fraction, mac_fraction = compute_converted_fractions(model, mac_counts, float_format.dtype)
    fractions = {f"weight_bytes_in_{name}": weight_fraction, f"multiply_adds_in_{name}": mac_fraction}
    coverage = (*coverage_gaps.records, *unsafe.records)
    if unchanged and was_mixed:
        return Outcome(source, changed=False, summary=f"already in {name}", shares=fractions)
    outcome = Outcome(source, False, "nothing converted", shares=fractions, findings=findings, coverage=coverage)
    if unchanged:
        cause = f"{findings[0].text} The first is {findings[0].nodes[0]!r}." if findings else "It has no fp32 nodes."
        return replace(outcome, failure=f"Nothing of this model could be converted to {name}. {cause}")
    coverage_text = f"{format_percent(mac_fraction)} of MACs and {format_percent(weight_fraction)} of weight bytes"
    counts = {f"nodes_in_{name}": len(plan.fp16_nodes), "nodes_in_fp32": len(reasons), "casts_added": cast_count}
    return replace(
        outcome,
        model=model,
        changed=True,
        summary=f"{coverage_text} in {name}",
        counts=counts | ({"trial_models": search_result.trial_count} if search_result.trial_count else {}),
        notes=(*opset_notes, *search_result.notes, *_create_notes(model, plan, planner, evaluator)),
        unchecked=search_result.unchecked,
        unseen=search_result.holdout,
    )


def _has_layers_in(model: ir.Model, dtype: ir.DataType) -> bool:
    """Whether a node other than a Cast computes in `dtype`, or a weight is stored in it."""
    nodes = (node for node in traversal.iter_nodes(model.graph) if not traversal.is_op(node, "Cast"))
    outputs = (value for node in nodes for value in node.outputs)
    weights = (value for value, _ in traversal.iter_initializers(model) if not _is_block_scale(value))
    return any(value.dtype == dtype for value in (*outputs, *weights))


def _is_block_scale(value: ir.Value) -> bool:
    """Whether `value` is a scale of `int4`, which is stored in fp16 in a model that computes in fp32."""
    readers = (reader for cast in value.consumers() for reader in cast.successors())
    return is_only_widened(value) and all(get_known_op_type(reader) in BLOCK_QUANTIZED_OPS for reader in readers)


def _create_notes(
    model: ir.Model, plan: PrecisionPlan, planner: PrecisionPlanner, evaluator: PassEvaluator | None
) -> list[str]:
    notes, float_format = [], plan.float_format
    if any(name in plan.fp16_nodes for name, _ in plan.mask_inputs):
        notes.append(f"Attention masks are clamped to -{float_format.mask_limit:g}. Softmax still gives 0.")
    if planner.fp32_graph_io:
        names = ", ".join(repr(value.name) for value in planner.fp32_graph_io)
        notes.append(f"These inputs and outputs stay fp32, since {float_format.name} cannot represent them: {names}.")
    if any(value.is_initializer() and value.dtype == ir.DataType.FLOAT for value in model.graph.inputs):
        notes.append("Initializers that are also graph inputs can be overridden, so they keep their type.")
    if evaluator is None:
        risk = "the error is unknown" if float_format.has_fp32_range else "activations may overflow"
        notes.append(f"No data was run: {risk}, and the MAC count takes each dynamic dimension as 1.")
    return notes

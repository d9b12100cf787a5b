"""The stages of the int4 pass: find the weights, calibrate, measure sensitivity, and allocate the bit widths."""

import enum
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import Outcome
from ..context import Context, TrialResult
from ..graph import traversal
from ..graph.decompositions import extract_projections
from ..precision.node_overrides import resolve_node_overrides
from ..precision.preparation import inline_local_functions, prepare_model
from ..precision.search import BatchSplit
from ..quantization.preconditions import find_precision_critical_nodes, find_quantization_gaps, raise_opset
from .allocation import Allocation, BitAllocator, CurveSearch
from .candidates import CandidateBuilder
from .measurement import LayerAnalyzer
from .scheme import FLOAT_BITS, WeightOnlyScheme, select_scheme
from .size_limit import SizeLimit, compute_model_size
from .summary import create_outcome, create_size_curve, create_skip_findings, is_block_quantized
from .weights import SkipReason, Weight, find_weights, is_lookup

if TYPE_CHECKING:
    from . import Int4

_BLOCKED_QDQ_OPSET = 21
_MINOR_TABLE_FRACTION = 0.05
"""A smaller table, such as that of positions, gets at least 8 bits: the data may not reach most of its rows."""
_NO_HOLDOUT_MESSAGE = (
    "the data is a single batch, which was needed to calibrate or to choose bit widths, so no holdout verifies the "
    "result. Give more samples with --data, or lower `data.batch_size`"
)


def quantize_model(source: ir.Model, context: Context, options: Int4) -> Outcome:
    scheme = select_scheme(context.target, options)
    if is_block_quantized(source):
        return Outcome(source, changed=False, summary="already block-quantized")
    model = inline_local_functions(source)
    excluded_names = {node.name for node in resolve_node_overrides(options, source, model).excluded_nodes}
    prepare_model(model)
    extract_projections(model, lambda node: node.name not in excluded_names)
    model, notes = raise_opset(model, _BLOCKED_QDQ_OPSET, context) if scheme.is_qdq else (model, ())
    gaps = find_quantization_gaps(model, context.bench)
    excluded_nodes: dict[ir.Node, enum.Enum] = {**gaps.fp32_reasons, **find_precision_critical_nodes(model)}
    for node in traversal.iter_nodes(model.graph):
        if node.name in excluded_names or (is_lookup(node) and not options.embeddings):
            excluded_nodes[node] = SkipReason.USER_EXCLUDED
    weights, reasons = find_weights(model, excluded_nodes)
    findings = create_skip_findings(reasons)
    if not weights:
        cause = f"{findings[0].text} First node: {findings[0].nodes[0]!r}." if findings else "It has no large matrix."
        failure = f"No weight could be quantized by int4. {cause} For convolutions, use `int8`."
        return Outcome(source, changed=False, summary="nothing quantized", findings=findings, failure=failure)

    outcome = _WeightQuantizer(model, weights, scheme, context, options).create_outcome()
    return replace(
        outcome,
        model=outcome.model if outcome.changed else source,
        findings=(*outcome.findings, *findings),
        notes=(*notes, *outcome.notes),
        coverage=tuple(gaps.records),
    )


class _WeightQuantizer:
    def __init__(
        self, model: ir.Model, weights: list[Weight], scheme: WeightOnlyScheme, context: Context, options: Int4
    ) -> None:
        self._model, self._evaluator, self._options = model, context.bench, options
        sizes = _compute_sizes(weights, scheme, options)
        self._size_limit = None if options.max_size_mb is None else SizeLimit(options.max_size_mb, model, context)
        if self._size_limit:
            self._size_limit.check_savings(sum(widths[FLOAT_BITS] - min(widths.values()) for widths in sizes.values()))
        self._analyzer = analyzer = LayerAnalyzer(model, weights, scheme, context)
        narrow_weights = [weight for weight in weights if 4 in sizes[weight]]
        self._candidates = CandidateBuilder(
            model, scheme, analyzer.calibrate_weights(narrow_weights, options.calibration_tokens)
        )
        self._is_measured = options.bits == "auto" and context.bench is not None
        sensitivities = (
            analyzer.measure_sensitivities(self._candidates) if self._is_measured else dict.fromkeys(weights, 1.0)
        )
        self._allocator = BitAllocator(sizes, sensitivities)
        self._search = CurveSearch(self._allocator.compute_curve(), self._evaluate_allocation)

    def create_outcome(self) -> Outcome:
        analyzer, search, candidates = self._analyzer, self._search, self._candidates
        chosen, split = search.curve[0], analyzer.split
        if self._size_limit:
            chosen = self._size_limit.find_largest_allocation(self._allocator, candidates)
        elif self._is_measured and self._evaluator:
            chosen, split = search.find_smallest(split, self._evaluator.coverage_batches)
        if set(chosen.assignment.values()) == {FLOAT_BITS}:
            return self._create_unquantized_outcome(split)
        counts = analyzer.counts | ({"trial_models": len(search.results)} if search.results else {})
        outcome = create_outcome(
            candidates.build_model(chosen.assignment), chosen, self._allocator, self._options, self._is_measured
        )
        if self._is_measured:
            search.results[chosen] = self._evaluate_allocation(chosen, split.tuning)
            other_bytes = compute_model_size(outcome.model) - chosen.byte_count
            outcome = replace(outcome, size_curve=create_size_curve(search, chosen, other_bytes))
        is_tuned = analyzer.is_calibrated_on_data or (self._is_measured and chosen is not search.curve[0])
        return replace(
            outcome,
            counts={**outcome.counts, **counts},
            notes=(*analyzer.notes, *split.describe_changes_since(analyzer.split)),
            unchecked=(_NO_HOLDOUT_MESSAGE,) if is_tuned and not split.holdout else (),
            unseen=split.holdout,
        )

    def _evaluate_allocation(self, allocation: Allocation, batches: Sequence[int]) -> TrialResult:
        assert self._evaluator is not None
        return self._evaluator.evaluate_candidate(self._candidates.build_model(allocation.assignment), batches)

    def _create_unquantized_outcome(self, split: BatchSplit) -> Outcome:
        if self._size_limit:
            return Outcome(self._model, changed=False, summary="already within `max_size_mb`")
        violations = self._evaluate_allocation(self._search.curve[0], split.tuning).violations
        cause = f" With the fewest bits: {violations[0].rstrip('.')}." if violations else ""
        failure = f"No weight could be quantized by int4 within the limits.{cause}"
        return Outcome(self._model, changed=False, summary="nothing quantized", failure=failure)


def _compute_sizes(weights: Sequence[Weight], scheme: WeightOnlyScheme, options: Int4) -> dict[Weight, dict[int, int]]:
    """Return the bytes of each weight at each width that it may have."""
    element_count, sizes = sum(weight.tensor.size for weight in weights), {}
    for weight in weights:
        is_minor_table = not weight.products and weight.tensor.size < _MINOR_TABLE_FRACTION * element_count
        min_bits = 8 if is_minor_table or options.bits == 8 else 4
        sizes[weight] = {
            bits: scheme.count_bytes(weight, bits) for bits in scheme.list_widths(weight) if bits >= min_bits
        }
    return sizes

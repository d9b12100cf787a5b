"""Plan, autotune and apply the decompositions, and report the decision for each node."""

from collections import Counter, defaultdict

import onnx_ir as ir

from ..base import Finding, Outcome
from ..context import Context
from ..graph import inference, inlining
from . import shapes
from .autotune import DecompositionAutotuner
from .planning import Decision, DecompositionPlan, DecompositionPlanner, apply_plan, find_conv_transposes


def rewrite_model(source: ir.Model, mode: str, context: Context) -> Outcome:
    model = _inline_if_needed(source)
    nodes = find_conv_transposes(model.graph)
    if not nodes:
        return Outcome(source, changed=False, summary="no ConvTranspose")
    inference.annotate_model(model)
    misinferred_names = shapes.clear_misinferred_shapes(model)

    planner = DecompositionPlanner(model, context.target)
    plan: DecompositionPlan = {name: planner.select_decomposition(node, mode) for name, node in nodes.items()}
    notes: tuple[str, ...] = ()
    if mode == "auto" and context.bench is not None and context.bench.is_on_target:
        plan = DecompositionAutotuner(model, planner, plan, context, context.bench).find_fastest_plan()
    elif mode == "auto":
        notes = ("Not benchmarked, because nothing runs on the target: only its support rules were applied.",)

    counts = Counter(decision.candidate.variant.decomposition for decision in plan.values() if decision.candidate)
    rewritten = counts.total()
    if rewritten:
        apply_plan(plan, model)
        if misinferred_names:
            shapes.correct_output_shapes(model, misinferred_names)
        shapes.record_ranks(model)
    count_summary = ", ".join(f"{count} {decomposition}" for decomposition, count in counts.items())
    return Outcome(
        model if rewritten else source,
        changed=rewritten > 0,
        summary=f"rewrote {rewritten} of {len(plan)} ConvTranspose" + (f" ({count_summary})" if rewritten else ""),
        counts={**counts, "left": len(plan) - rewritten},
        findings=_create_findings(plan),
        notes=notes,
    )


def _inline_if_needed(source: ir.Model) -> ir.Model:
    """Inline local functions that contain a ConvTranspose, whose attributes and weights may differ per call."""
    if not any(find_conv_transposes(function.graph) for function in source.functions.values()):
        return source
    model = source.clone()
    inlining.inline_functions(model)
    return model


def _create_findings(plan: DecompositionPlan) -> tuple[Finding, ...]:
    groups = defaultdict(list)
    for name, decision in plan.items():
        groups[_format_decision(decision), decision.code].append(name)
    return tuple(Finding(text, tuple(names), code) for (text, code), names in groups.items())


def _format_decision(decision: Decision) -> str:
    if decision.candidate is None:
        return f"Unchanged: {decision.reason}."
    operators = ", ".join(decision.candidate.op_types)
    return f"Rewritten as {decision.candidate.variant.decomposition} ({operators}): {decision.reason}."

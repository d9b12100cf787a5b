"""Apply kinds of fusion to a model, and report what was fused and what was declined."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ..base import Finding, Outcome
from ..capabilities import TargetCapabilities
from ..context import Context
from ..graph import inlining, traversal
from ..graph.failure import MatchFailure
from ..graph.target_support import UnsupportedNodeFailure
from . import Fuse
from .analysis import create_rewriter
from .cancellation import find_cancelling_norms
from .kind import FusionContext, FusionDeclined, FusionKind
from .registry import KINDS
from .selection import select_kinds


@dataclass
class FusionResult:
    """A model with some kinds of fusion applied."""

    model: ir.Model
    counts: Counter[str] = field(default_factory=Counter)
    """The number of rewrites, by kind."""
    findings: list[Finding] = field(default_factory=list)


def fuse_model(model: ir.Model, options: Fuse, context: Context) -> Outcome:
    bench = context.bench if context.bench and context.bench.is_on_target and not options.force else None
    inlined = inlining.create_inlined_copy(model) if model.functions else model
    # The CPU's own kernels compute the variance without cancellation.
    checks_norms = not context.target.is_cpu and (options.layer_norm or options.skip_norm)
    cancelling_norms = find_cancelling_norms(inlined, context.bench) if context.bench and checks_norms else frozenset()

    def fuse_kinds(names: Collection[str]) -> FusionResult:
        candidate = inlined.clone() if bench else inlined
        return apply_kinds(
            candidate, [kind for kind in KINDS if kind.name in names], context.target, options, cancelling_norms
        )

    result = fuse_kinds([kind.name for kind in KINDS if getattr(options, kind.name)])
    findings = result.findings
    if bench and result.counts:
        results = {tuple(result.counts): result}

        def build_model(names: tuple[str, ...]) -> ir.Model:
            if names not in results:
                results[names] = fuse_kinds(names)
            return results[names].model

        kept, measurements = select_kinds(model, tuple(result.counts), build_model, context, bench)
        findings = [*findings, *measurements]
        if not kept:
            return Outcome(model, False, f"no fusion is kept on {context.target.name}", findings=tuple(findings))
        result = results[kept]
    if not result.counts:
        return Outcome(model, False, "nothing to fuse", findings=tuple(findings))
    summary = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
    return Outcome(result.model, True, summary, dict(result.counts), findings=tuple(findings))


def apply_kinds(
    model: ir.Model,
    kinds: Sequence[FusionKind],
    target: TargetCapabilities,
    options: Fuse,
    cancelling_norms: frozenset[str] = frozenset(),
) -> FusionResult:
    """Apply each of `kinds` in turn to every matching node of `model`, which is modified."""
    rewriter = create_rewriter(model, target)
    context, result = FusionContext(rewriter, target, options, cancelling_norms), FusionResult(model)
    for kind in kinds:
        declined: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in [node for node in traversal.iter_nodes(model.graph) if node.op_type in kind.op_types]:
            try:
                if rewriter.contains_node(node) and kind.apply(context, node):
                    result.counts[kind.name] += 1
            except FusionDeclined as decline:
                declined[str(decline), decline.code].append(node.name or "")
            except UnsupportedNodeFailure as failure:
                declined[str(failure), "unsupported_operator"].append(node.name or "")
            except MatchFailure:
                continue
        rewriter.commit_changes()
        result.findings += [
            Finding(f"{kind.name} is not fused: {reason}", tuple(names), code)
            for (reason, code), names in declined.items()
        ]
    rewriter.remove_unused_initializers()
    return result

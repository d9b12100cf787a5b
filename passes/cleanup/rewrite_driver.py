"""Apply the rules to each node in topological order, until a fixed point.

A node is visited after its producers have been simplified, so the first iteration does nearly all of the work.
"""

from collections import Counter
from collections.abc import Callable, Collection

import onnx_ir as ir

from ..base import Outcome
from ..context import Context
from ..graph import inlining, normalization, propagation, schemas, traversal
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES, ValueAnalysis
from . import (
    affine_folding,
    chains,
    constant_folding,
    control_flow,
    duplicates,
    fusions,
    no_ops,
    projection_folding,
    symbolic,
)
from .constant_regions import ConstantRegionFolder
from .rule import CleanupRule
from .transposed_regions import cancel_region_transposes

_RULE_MODULES = (
    constant_folding,
    control_flow,
    no_ops,
    symbolic,
    chains,
    affine_folding,
    fusions,
    projection_folding,
    duplicates,
)
RULES = tuple(rule for module in _RULE_MODULES for rule in vars(module).values() if isinstance(rule, CleanupRule))
"""In order of priority: by module, then by definition."""

_MAX_ITERATIONS = 32
"""Keeps the cost linear in the graph size. Real models converge in a few iterations."""
_MIN_OPSET = 7
"""Earlier opsets broadcast by other rules, and ONNX Runtime does not promise to run them."""


def clean_up_model(model: ir.Model, context: Context, skip: Collection[str]) -> Outcome:
    inlined = 0
    if "local_functions" not in skip and not inlining.has_graph_parameters(model):
        # ONNX Runtime prefers its own kernel to a function of the same name, so such a function is kept.
        inlined = inlining.inline_functions(
            model, keep=lambda function: schemas.is_defined(function.domain, function.name, model.opset_imports)
        )
    before = traversal.count_nodes(model)
    driver = RewriteDriver(model, context, skip)
    driver.counts["local_functions"] = inlined
    driver.apply_rules()
    counts = {name: count for name, count in driver.counts.most_common() if count}
    if not counts:
        return Outcome(model, False, "nothing to clean up")
    summary = f"{before:,} to {traversal.count_nodes(model):,} nodes"
    return Outcome(model, True, f"functions inlined, then {summary}" if inlined else summary, counts)


class RewriteDriver:
    def __init__(self, model: ir.Model, context: Context, skip: Collection[str]) -> None:
        self.counts: Counter[str] = Counter()
        self._rewriter = Rewriter(model, context.target)
        self._constant_folder = constant_folding.RuntimeConstantFolder(self._rewriter, context)
        self._skipped_rules = set(skip)
        if self._rewriter.analysis.opset < _MIN_OPSET:
            self._skipped_rules.update(rule.name for rule in RULES if rule is not no_ops.remove_identity)
            self._skipped_rules.add("transposed_activation")
        if "fold_constants" in self._skipped_rules:
            self._skipped_rules.add("constant_regions")
        self._region_rules: dict[str, Callable[[Rewriter], int]] = {
            "constant_regions": ConstantRegionFolder(context).fold_regions,
            "transposed_activation": cancel_region_transposes,
        }
        self._rules_by_op_type: dict[str, list[CleanupRule]] = {}

    def apply_rules(self) -> None:
        rewriter, model = self._rewriter, self._rewriter.model
        normalization.rename_shadowing_values(model.graph, rewriter.names)
        if removes_dead_code := "dead_code" not in self._skipped_rules:
            self.counts["dead_code"] += rewriter.remove_dead_nodes(model.graph)
        for _ in range(_MAX_ITERATIONS):
            before = self.counts.total()
            self._rewrite_graph(model.graph)
            rewriter.commit_changes()
            is_stable = not self._fold_with_runtime() and self.counts.total() == before
            if is_stable and not self._rewrite_regions() and not self._merge_weights():
                break
        self.counts["dead_code"] += rewriter.remove_unused_initializers(include_initially_unused=removes_dead_code)

    def _rewrite_graph(self, graph: ir.Graph) -> None:
        rewriter = self._rewriter
        rewriter.scopes.append({})
        constants = []
        for node in graph:
            if traversal.is_op(node, "Constant"):
                constants.append(node)  # Deferred, since most are removed together with their consumers.
            elif inner := traversal.get_subgraphs(node):
                if self._apply_first_rule(node):
                    continue
                propagation.infer_loop_inputs(rewriter.analysis, node)
                for subgraph in inner:
                    self._rewrite_graph(subgraph)
                self._infer_outputs(node)
            else:
                self._infer_outputs(node)
                while self._apply_first_rule(node) and rewriter.contains_node(node):
                    pass
        for node in filter(rewriter.contains_node, constants):
            self._apply_first_rule(node)
        rewriter.scopes.pop()

    def _infer_outputs(self, node: ir.Node) -> None:
        analysis, outputs = self._rewriter.analysis, node.outputs
        if outputs and outputs[0] not in analysis.infos:
            propagation.infer_node(analysis, node)
            analysis.discard_unverified_sizes(node)

    def _apply_first_rule(self, node: ir.Node) -> bool:
        if node.domain != "":
            return False
        if node.op_type not in self._rules_by_op_type:
            enabled = (rule for rule in RULES if rule.name not in self._skipped_rules)
            matching = [rule for rule in enabled if rule.op_types is None or node.op_type in rule.op_types]
            self._rules_by_op_type[node.op_type] = matching
        for rule in self._rules_by_op_type[node.op_type]:
            try:
                if rule.apply(self._rewriter, node):
                    self.counts[rule.name] += 1
                    return True
            except MatchFailure:
                continue
        return False

    def _fold_with_runtime(self) -> bool:
        rewriter = self._rewriter
        folded = 0 if "fold_constants" in self._skipped_rules else self._constant_folder.fold_nodes()
        if not folded:
            return False
        self.counts["fold_constants"] += folded
        rewriter.commit_changes()
        # If a new constant refines the shape of a consumer, any downstream shape may change.
        consumers = filter(rewriter.contains_node, self._constant_folder.consumers)
        if any(propagation.reinfer_node(rewriter.analysis, node) for node in consumers):
            rewriter.analysis = ValueAnalysis(rewriter.model)
        return True

    def _rewrite_regions(self) -> bool:
        """Apply the first rule for whole regions that finds one. These need the analysis of every node."""
        for name, rewrite_regions in self._region_rules.items():
            if name not in self._skipped_rules and (count := rewrite_regions(self._rewriter)):
                self.counts[name] += count
                self._rewriter.analysis = ValueAnalysis(self._rewriter.model)
                return True
        return False

    def _merge_weights(self) -> bool:
        """Merge equal weights. Runs last, because a scale cannot be folded into a shared weight.

        Returns whether new common subexpressions may exist. Small weights are always compared by content.
        """
        dropped = [] if "duplicate_weights" in self._skipped_rules else duplicates.merge_weights(self._rewriter)
        self.counts.update("duplicate_weights" for _ in dropped)
        return any(tensor.nbytes > MAX_EVALUATED_BYTES for tensor in dropped)

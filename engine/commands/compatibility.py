"""Find a target's unsupported nodes from the most reliable source available: provider, compiler, or rules.

ONNX Runtime is imported only if the provider or the compiler is queried.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from burnish.passes import capabilities, inlining, traversal

from ..models.reader import read_model
from ..models.temporary_model_store import TemporaryModelStore
from ..results.inspection import CompatibilityIssue, CompatibilitySource, TargetCompatibility
from ..runtime.availability import get_unavailable_reason, has_compiler
from ..runtime.placement import count_partitions
from ..support.errors import BurnishError
from ..support.progress import Progress
from ..support.temporary_directory import create_temporary_directory
from ..targets.registry import Target, load_rule_set
from ..targets.rules.folding import find_data_dependent_nodes
from ..targets.rules.prediction import predict_support
from ..targets.shape_profiles import find_dynamic_inputs

type _ReasonsByNode = dict[str, list[capabilities.UnsupportedReason]]

_UNKNOWN_REASON = capabilities.UnsupportedReason("The provider gives no reason, and no rule explains it", "unknown")
_COMPILER_NOTES = (
    "The compiler stops at the first node that it cannot import, so the remaining nodes were checked by the rules.",
    "The provider runs these nodes on the CPU. The `compile` pass fails on them.",
)


def check_compatibility(path: Path, source: ir.Model, target: Target, progress: Progress) -> TargetCompatibility:
    """`source` is the model at `path`, without normalization."""
    analyzer = _CompatibilityAnalyzer(read_model(path), target)
    progress.set_status(f"Checking operator support on {target.name}")
    unavailable_reason = get_unavailable_reason(target)
    if unavailable_reason is not None and not has_compiler(target):
        return analyzer.check_with_rules(unavailable_reason)
    with _ensure_unique_node_names(path, source, analyzer.model) as query_path:
        if unavailable_reason is None:
            return analyzer.check_with_provider(query_path)
        return analyzer.check_with_compiler(query_path, unavailable_reason)


@contextmanager
def _ensure_unique_node_names(path: Path, source: ir.Model, normalized: ir.Model) -> Iterator[Path]:
    """Yield `path`, or a temporary copy of `normalized`, because providers and compilers identify nodes by name."""
    names = [node.name for node in traversal.iter_nodes(source.graph)]
    if all(names) and len(set(names)) == len(names) and not source.functions:
        yield path
    else:
        with create_temporary_directory() as directory:
            yield TemporaryModelStore(directory).write_model(normalized)


class _CompatibilityAnalyzer:
    """Apply the target's rules to every node, to explain and complete the provider's or compiler's result."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        inlining.inline_functions(model)
        self.model = model
        self._target = target
        self._op_types = {node.name or "": node.op_type for node in traversal.iter_nodes(model.graph)}
        self._runtime_nodes: dict[str, ir.Node] = {}
        self._reasons: _ReasonsByNode = {}
        if target.rules:
            self._apply_rules(model)

    def _apply_rules(self, model: ir.Model) -> None:
        prediction = predict_support(model, self._target)
        self._runtime_nodes = dict(prediction.nodes)
        has_dynamic_input = bool(find_dynamic_inputs(model)) or any(value.shape is None for value in model.graph.inputs)
        data_dependent_nodes = find_data_dependent_nodes(model)
        for name, reasons in prediction.reasons.items():
            if not has_dynamic_input or prediction.nodes[name] in data_dependent_nodes:
                reasons = [replace(item, fixed_by=None) if item.fixed_by == "fix_shapes" else item for item in reasons]
            self._reasons[name] = reasons

    def check_with_provider(self, path: Path) -> TargetCompatibility:
        from ..runtime.session_factory import query_placement

        name = self._target.name
        try:
            placement = query_placement(path, self._target)
        except BurnishError as error:
            # Omit the hint to run `burnish inspect`, which is the current command.
            reason = " ".join(line for line in str(error).splitlines() if "burnish inspect" not in line)
            issues = (
                CompatibilityIssue(reason, (), (), None, True, "provider"),
                *self._group_issues(self._reasons, "rules"),
            )
            basis = f"the {name} provider, which failed to load the model"
            return TargetCompatibility(name, "provider", basis, obstacles=issues)
        on_cpu = {node: self._reasons.get(node) or [_UNKNOWN_REASON] for node in placement.cpu_nodes}
        issues = (
            *self._group_issues(self._find_miscomputed_nodes(on_cpu), "rules"),
            *self._group_issues(on_cpu, "provider"),
        )
        counts = placement.target_nodes, len(placement.cpu_nodes), placement.partitions if placement.target_nodes else 0
        return TargetCompatibility(name, "provider", f"the {name} provider ({placement.device})", *counts, issues)

    def check_with_compiler(self, path: Path, unavailable_reason: str) -> TargetCompatibility:
        from ..runtime.compiler import find_compiler_errors

        errors: _ReasonsByNode = defaultdict(list)
        for node, reason in find_compiler_errors(path, self._target):
            fixed_by = next((item.fixed_by for item in self._reasons.get(node, ())), None)
            errors[node].append(capabilities.UnsupportedReason(reason, "parser", fixed_by, node not in self._op_types))
        remaining = {node: reasons for node, reasons in self._reasons.items() if node not in errors}
        rule_reasons = remaining if errors else self._find_miscomputed_nodes(())
        basis = f"the {self._target.name} compiler; the provider is unavailable ({unavailable_reason})"
        issues = (*self._group_issues(errors, "compiler"), *self._group_issues(rule_reasons, "rules"))
        return self._predict_placement("compiler", basis, issues, _COMPILER_NOTES if errors else ())

    def check_with_rules(self, unavailable_reason: str) -> TargetCompatibility:
        name, rules = self._target.name, self._target.rules
        if not rules:
            basis = f"nothing: {name} is unavailable ({unavailable_reason}), and Burnish has no rules for it"
            return TargetCompatibility(name, None, basis)
        basis = f"Burnish's rules for {name}; the provider is unavailable ({unavailable_reason})"
        notes = tuple(self._describe_rule_gaps(rules))
        return self._predict_placement("rules", basis, self._group_issues(self._reasons, "rules"), notes)

    def _describe_rule_gaps(self, rules: str) -> Iterator[str]:
        rule_set = load_rule_set(rules)
        supported = [node for name, node in self._runtime_nodes.items() if name not in self._reasons]
        custom_op_types = ", ".join(sorted({node.op_type for node in supported if node.domain}))
        if rule_set.custom_domain_operators is None and not rule_set.kernel_table and custom_op_types:
            yield f"The rules do not cover custom-domain operators, and assume support for {custom_op_types}."
        unknown_rank_count = sum(any(value and value.shape is None for value in node.inputs) for node in supported)
        if rule_set.requires_known_ranks and unknown_rank_count:
            yield (
                f"{unknown_rank_count} of the nodes counted as supported have an input whose rank could not be "
                f"inferred. {rule_set.display_name} also rejects those, unless the model declares the shape."
            )

    def _find_miscomputed_nodes(self, excluded: Collection[str]) -> _ReasonsByNode:
        """Return the fatal reasons of nodes that the target accepts but is known to compute incorrectly."""
        fatal = {name: [item for item in reasons if item.fatal] for name, reasons in self._reasons.items()}
        return {name: reasons for name, reasons in fatal.items() if name not in excluded}

    def _group_issues(
        self, reasons_by_node: _ReasonsByNode, source: CompatibilitySource
    ) -> tuple[CompatibilityIssue, ...]:
        """Create one issue per reason: fatal first, then fixable, then by descending node count."""
        groups: dict[capabilities.UnsupportedReason, list[str]] = defaultdict(list)
        for name, reasons in reasons_by_node.items():
            for item in reasons:
                groups[item].append(name)
        issues = []
        for item, names in groups.items():
            op_types = tuple(dict.fromkeys(self._op_types[name] for name in names if name in self._op_types))
            nodes = tuple(filter(None, names))
            issues.append(CompatibilityIssue(item.reason, nodes, op_types, item.fixed_by, item.fatal, source))
        return tuple(sorted(issues, key=lambda issue: (not issue.fatal, not issue.mended_by, -len(issue.nodes))))

    def _predict_placement(
        self, source: CompatibilitySource, basis: str, issues: tuple[CompatibilityIssue, ...], notes: tuple[str, ...]
    ) -> TargetCompatibility:
        on_cpu = {name for issue in issues if not issue.fatal for name in issue.nodes}
        on_target = self._runtime_nodes.keys() - on_cpu
        counts = len(on_target), len(on_cpu), count_partitions(self.model.graph, on_target, on_cpu)
        return TargetCompatibility(self._target.name, source, basis, *counts, issues, notes)

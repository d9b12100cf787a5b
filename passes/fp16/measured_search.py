"""Run the precision search on the node groups of a `PrecisionPlanner`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..context import PassEvaluator, TrialResult
from ..precision.operators import get_node_name
from ..precision.reasons import Fp32Reason
from ..precision.search import BatchSplit, GroupSelection, search_assignments, search_excluded_groups, split_batches
from ..precision.trials import BatchIndices, ExcludedGroups, RebuildingEvaluator, TrialRunner, merge_trial_results
from ..simulation.switched import SwitchableNodes, SwitchedModel, simulate_switched
from .convert import PrecisionPlan, apply_precision_plan
from .planner import PrecisionDecision, PrecisionPlanner
from .type_signatures import Fp16TypeSignature, get_fp16_signature

_WEIGHTS_MARGIN = 0.6
"""The fraction of each limit that rounded weights may use, once some must stay exact. The rest is for arithmetic."""
_MAX_TOLERABLE_ROUNDINGS = 50_000
"""This many roundings in sequence add up to 3 times the default limit. It selects only the first trial's evaluator."""


@dataclass(frozen=True)
class Fp16SearchResult:
    decision: PrecisionDecision
    trial_count: int = 0
    holdout: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()


class Fp16PrecisionSearch:
    """Chooses the nodes that stay in fp32 so that `model` meets the accuracy limits."""

    def __init__(
        self, model: ir.Model, planner: PrecisionPlanner, evaluator: PassEvaluator, target: TargetCapabilities
    ) -> None:
        self._model, self._planner, self._evaluator, self._target = model, planner, evaluator, target
        self._groups = planner.create_compute_groups(accumulates=target.accumulates_fp16)
        self._all_groups = frozenset(group.name for group in self._groups)
        self._trial_count = 0

    def choose_precisions(self) -> Fp16SearchResult:
        """Exclude arithmetic first, and weights only if that is not enough: the size reduction is the surer gain."""
        split = split_batches(self._evaluator.batch_count)
        selection, decision = self._search_compute_groups(frozenset(), split)
        if not selection.trial_result.passed and (weight_groups := self._planner.create_weight_groups()):
            # These trials are rebuilt: a switched weight would be rounded again, and not prepacked, on every batch.
            selection = search_excluded_groups(
                weight_groups, self._build_weight_trial, self._evaluator, selection.split, margin=_WEIGHTS_MARGIN
            )
            self._trial_count += selection.trial_count
            if selection.trial_result.passed:
                selection, decision = self._search_compute_groups(selection.excluded, selection.split)
        if not selection.trial_result.passed:
            note = "The accuracy limits are missed even with every searchable node in fp32, so the search kept none."
            return Fp16SearchResult(self._planner.create_decision(), self._trial_count, notes=(note,))
        notes = (*selection.split.describe_changes_since(split), *selection.notes)
        if selection.invalid_output_message:
            notes += (
                f"With more of the model in {decision.plan.float_format.name}, {selection.invalid_output_message}.",
            )
        return Fp16SearchResult(decision, self._trial_count, selection.split.holdout, notes, selection.unchecked)

    def _build_weight_trial(self, fp32_weight_groups: ExcludedGroups) -> ir.Model:
        return _convert_copy(self._model, self._planner.create_decision(self._all_groups, fp32_weight_groups).plan)

    def _search_compute_groups(
        self, fp32_weight_groups: ExcludedGroups, split: BatchSplit
    ) -> tuple[GroupSelection, PrecisionDecision]:
        def create_decision(excluded: ExcludedGroups) -> PrecisionDecision:
            # The reason is written into the model, and the verdict reuses only the results of an identical one.
            return self._planner.create_decision(excluded, fp32_weight_groups, _get_exclusion_reason(trials))

        def is_empty(excluded: ExcludedGroups) -> bool:
            plan = create_decision(excluded).plan
            return not plan.fp16_nodes and not plan.fp16_weight_nodes

        model, evaluator = self._model, self._evaluator
        verifier = RebuildingEvaluator(lambda excluded: _convert_copy(model, create_decision(excluded).plan), evaluator)
        bounded = self._planner.find_bounded_products()
        switched = SwitchedEvaluator(self._model, create_decision, self._all_groups, evaluator, self._target, bounded)
        # A disabled switch computes in fp32, which a provider that lowers fp32 nodes to fp16 does not.
        can_switch = evaluator.simulates_fp16 and self._target.mixed_fp32_format != "fp16"
        estimator, coverage = switched if can_switch else None, evaluator.coverage_batches
        expects_search = sum(group.error_weight for group in self._groups) > _MAX_TOLERABLE_ROUNDINGS
        trials: TrialRunner = TrialRunner(self._groups, verifier, coverage, estimator, expects_search=expects_search)
        selection = search_assignments(trials, split, is_empty=is_empty, calibrated=bool(fp32_weight_groups))
        self._trial_count += selection.trial_count
        return selection, create_decision(selection.excluded)


@dataclass(eq=False)
class SwitchedEvaluator:
    """Evaluates every assignment in one session, on a simulated graph whose rounding points an input switches."""

    model: ir.Model
    create_decision: Callable[[ExcludedGroups], PrecisionDecision]
    all_groups: ExcludedGroups
    evaluator: PassEvaluator
    target: TargetCapabilities
    bounded_products: Collection[str] = ()
    draw_count: int = 1

    def evaluate_assignment(self, assignment: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        switched, fp16_nodes = self._switched_model, self.create_decision(assignment).plan.fp16_nodes
        draw_count = 1 if assignment == self.all_groups else self.draw_count  # No rounding point is enabled.
        feeds = (switched.create_switches(fp16_nodes, draw) for draw in range(draw_count))
        return merge_trial_results([self.evaluator.evaluate_switched(switched.model, feed, batches) for feed in feeds])

    def with_draw_count(self, draw_count: int) -> SwitchedEvaluator:
        resampled = replace(self, draw_count=draw_count)
        resampled._switched_model = self._switched_model
        return resampled

    @cached_property
    def _switched_model(self) -> SwitchedModel:
        """What no assignment changes (fp16 weights, inputs, outputs and forced nodes) is converted as usual."""
        excluded, unconstrained = self.create_decision(self.all_groups), self.create_decision(frozenset())
        float_format = excluded.plan.float_format
        # A node with `CAST_OVERHEAD` in one assignment may be converted in another.
        nodes = (n for n in excluded.reasons if unconstrained.reasons.get(n) in (None, Fp32Reason.CAST_OVERHEAD))
        results = {get_node_name(n): get_fp16_signature(n, self.model.opset_imports, float_format) for n in nodes}
        signatures = {name: result for name, result in results.items() if isinstance(result, Fp16TypeSignature)}
        switchable = SwitchableNodes(signatures, unconstrained.plan.mask_inputs, self.bounded_products)
        return simulate_switched(_convert_copy(self.model, excluded.plan), self.target, switchable, float_format)


def _get_exclusion_reason(trials: TrialRunner) -> Fp32Reason:
    if trials.runtime_errors:
        return Fp32Reason.RUNTIME_ERROR
    return Fp32Reason.INVALID_OUTPUT if trials.invalid_output_message else Fp32Reason.ACCURACY_LOSS


def _convert_copy(model: ir.Model, plan: PrecisionPlan) -> ir.Model:
    candidate = model.clone()
    apply_precision_plan(candidate, plan)
    return candidate

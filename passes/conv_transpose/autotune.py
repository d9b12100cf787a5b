"""Select decompositions by the latency of the whole model, which a single-layer benchmark does not predict."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ..base import BurnishError
from ..context import Context, PassEvaluator
from . import planning
from .planning import Candidate, Decision, DecompositionPlan, DecompositionPlanner

MAX_TRIALS = 6
"""The number of whole-model benchmarks, excluding the final confirmation."""

_MIN_LATENCY_FRACTION = 0.01
"""If the nodes account for a smaller fraction of the latency, no speedup is measurable."""

_MAX_MAC_RATIO = 8
"""A decomposition with more than this multiple of the original MACs is not benchmarked."""

PlanUpdate = Mapping[str, Candidate]


class DecompositionAutotuner:
    """Greedy search: a trial replaces the best plan only if its speedup is statistically significant."""

    def __init__(
        self,
        model: ir.Model,
        planner: DecompositionPlanner,
        plan: DecompositionPlan,
        context: Context,
        evaluator: PassEvaluator,
    ) -> None:
        self._model, self._planner, self._context, self._evaluator = model, planner, context, evaluator
        self._initial_plan = self._best_plan = plan
        self._initial_model = self._best_model = self._build_model(plan)
        self._findings: dict[str, str] = {}

    def find_fastest_plan(self) -> DecompositionPlan:
        """Return the fastest plan, with the benchmark results in the reason of each decision."""
        for update in self._list_updates()[:MAX_TRIALS]:
            if any(self._best_plan[name].candidate != candidate for name, candidate in update.items()):
                self._try_update(update)
        plan = dict(self._initial_plan)
        improved_names = [name for name in plan if self._best_plan[name] is not plan[name]]
        for name, finding in self._findings.items():
            plan[name] = plan[name].append_reason(finding)
        if improved_names:
            # The best of several measurements is biased, so the reported speedup comes from a new one.
            is_faster, finding = self._compare_latency(self._best_model, self._initial_model, "the best decompositions")
            for name in improved_names:
                unconfirmed = self._initial_plan[name].append_reason(f"benchmarked again, {finding}")
                plan[name] = Decision(finding, self._best_plan[name].candidate, "faster") if is_faster else unconfirmed
        return plan

    def _list_updates(self) -> list[PlanUpdate]:
        """List each decomposition for all nodes, then `subpixel` for each single node, by descending latency."""
        nodes = planning.find_conv_transposes(self._model.graph)
        subpixel, zero_insertion = (
            {
                name: candidate
                for name, node in nodes.items()
                if (candidate := self._planner.find_supported_candidate(node, decomposition))
                and candidate.mac_ratio <= _MAX_MAC_RATIO
            }
            for decomposition in ("subpixel", "zero_insertion")
        )
        names = self._sort_by_latency([name for name in nodes if name in subpixel or name in zero_insertion])
        combined = [{name: update[name] for name in names if name in update} for update in (subpixel, zero_insertion)]
        single = [{name: subpixel[name]} for name in combined[0]] if len(combined[0]) > 1 else []
        return [update for update in (*combined, *single) if update]

    def _sort_by_latency(self, names: Sequence[str]) -> list[str]:
        if not names:
            return []
        self._context.set_status("Benchmarking ConvTranspose: node profile")
        try:
            seconds = self._evaluator.profile_nodes(self._initial_model)
        except BurnishError:
            seconds = {}  # The trials raise the same error, and report it.
        # A provider that fuses nodes reports no time for them, so only the trials can tell.
        combined = sum(seconds.get(name, math.inf) for name in names)
        if combined < _MIN_LATENCY_FRACTION * sum(seconds.values()):
            self._findings |= dict.fromkeys(names, f"ConvTranspose is under {_MIN_LATENCY_FRACTION:.0%} of the latency")
            return []
        return sorted(names, key=lambda name: -seconds.get(name, 0))

    def _try_update(self, update: PlanUpdate) -> None:
        plan = {**self._best_plan, **{name: Decision("", candidate) for name, candidate in update.items()}}
        model = self._build_model(plan)
        decomposition = next(iter(update.values())).variant.decomposition
        is_faster, finding = self._compare_latency(model, self._best_model, f"the {decomposition} decomposition")
        if is_faster:
            self._best_plan, self._best_model = plan, model
        elif decomposition == "subpixel":
            self._findings.update(dict.fromkeys(update, finding))
        else:
            self._findings = dict.fromkeys(update, finding) | self._findings

    def _compare_latency(self, model: ir.Model, baseline: ir.Model, subject: str) -> tuple[bool, str]:
        self._context.set_status(f"Benchmarking ConvTranspose: {subject}")
        try:
            speedup = self._evaluator.measure_speedup(model, baseline)
        except BurnishError as error:
            return False, f"the model with {subject} could not be benchmarked ({error})"
        return speedup.is_faster, f"with {subject} the whole model ran at {speedup} on {self._context.target.name}"

    def _build_model(self, plan: DecompositionPlan) -> ir.Model:
        model = self._model.clone()
        planning.apply_plan(plan, model)
        return model

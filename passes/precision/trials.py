"""The node groups that a precision search may exclude, and the evaluation of its assignments."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import onnx_ir as ir

from ..base import BurnishError
from ..context import PassEvaluator, TrialResult

_MIN_GROUP_COST_FRACTION = 0.05
_RUNTIME_ERROR_RESULT = TrialResult(math.inf, math.inf)

ExcludedGroups = frozenset[str]
BatchIndices = tuple[int, ...]


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that are converted or excluded together."""

    name: str
    error_weight: float
    """An estimate of its squared error, in any scale. It apportions the error within a measured partition."""
    cost: float
    """The gain that excluding it forgoes, in any scale. Positive."""


class TrialEvaluator(Protocol):
    def evaluate_assignment(self, assignment: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        """Evaluate on `batches` the model in which the groups named in `assignment` are excluded."""


class TrialEstimator(TrialEvaluator, Protocol):
    def with_draw_count(self, draw_count: int) -> TrialEstimator:
        """Return an estimator that gives the worst of `draw_count` independent draws of the rounding errors."""


class RebuildingEvaluator:
    """Evaluates the model that would be written, as the verdict will."""

    def __init__(self, build_model: Callable[[ExcludedGroups], ir.Model], evaluator: PassEvaluator) -> None:
        self._build_model, self._evaluator = functools.lru_cache(maxsize=1)(build_model), evaluator

    def evaluate_assignment(self, assignment: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        return self._evaluator.evaluate_candidate(self._build_model(assignment), batches)


class TrialRunner:
    """Evaluates assignments, each at most once per evaluator and set of batches.

    `estimator` is an optional, faster equivalent of `verifier`. It guides the search but never accepts a result.
    Unless `expects_search`, the first candidate goes to `verifier`, so that one which passes needs no estimator.
    """

    def __init__(
        self,
        groups: Sequence[NodeGroup],
        verifier: TrialEvaluator,
        coverage_batches: Sequence[int],
        estimator: TrialEstimator | None = None,
        *,
        expects_search: bool = False,
    ) -> None:
        self.groups = groups
        self.all_groups = get_group_names(groups)
        self.min_group_cost = _MIN_GROUP_COST_FRACTION * sum_group_costs(groups)
        """Partitions that cost less than this are not bisected."""
        self.coverage_batches = tuple(coverage_batches)
        self.runtime_errors: list[str] = []
        """The message of each trial model that failed to load or run."""
        self.estimator = estimator
        self._verifier, self._expects_search = verifier, expects_search
        self._results: dict[tuple[TrialEvaluator, ExcludedGroups, BatchIndices], TrialResult] = {}

    @property
    def trial_count(self) -> int:
        return len({excluded for _, excluded, _ in self._results})

    @property
    def invalid_output_message(self) -> str | None:
        """The limit missed by the first trial that gave a new NaN, inf or shape."""
        invalid_results = (each for each in self._results.values() if math.isinf(each.error) and each.violations)
        return next((each.violations[0] for each in invalid_results), None)

    def estimate_assignment(self, excluded: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        if self.estimator is not None and (excluded or self._expects_search):
            try:
                return self._evaluate_parts(self.estimator, excluded, batches)
            except BurnishError:
                self.estimator = None  # Only the real model can show which group the runtime rejects.
        return self.verify_assignment(excluded, batches)

    def verify_assignment(self, excluded: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        return self._evaluate_parts(self._verifier, excluded, batches)

    def _evaluate_parts(
        self, evaluator: TrialEvaluator, excluded: ExcludedGroups, batches: BatchIndices
    ) -> TrialResult:
        """Evaluate data and coverage batches separately, so that neither dilutes the mean of the other."""
        data = tuple(batch for batch in batches if batch not in self.coverage_batches)
        coverage = tuple(batch for batch in batches if batch in self.coverage_batches)
        return merge_trial_results([self._evaluate_part(evaluator, excluded, p) for p in (data, coverage) if p])

    def _evaluate_part(self, evaluator: TrialEvaluator, excluded: ExcludedGroups, batches: BatchIndices) -> TrialResult:
        key = evaluator, excluded, batches
        if key not in self._results:
            try:
                self._results[key] = evaluator.evaluate_assignment(excluded, batches)
            except BurnishError as error:
                if evaluator is not self._verifier or excluded == self.all_groups:
                    raise
                # An infinite ratio makes the search isolate the rejected group, and `runtime_errors` reports why.
                self.runtime_errors.append(str(error))
                self._results[key] = _RUNTIME_ERROR_RESULT
        return self._results[key]


def merge_trial_results(trial_results: Sequence[TrialResult]) -> TrialResult:
    """Return the worst of `trial_results`, with the batches of all of them. An empty sequence passes."""
    ranked = sorted(trial_results, key=lambda trial_result: trial_result.limit_ratio, reverse=True)
    worst_batches = tuple(dict.fromkeys(batch for trial_result in ranked for batch in trial_result.worst_batches))
    return replace(ranked[0], worst_batches=worst_batches) if ranked else TrialResult(0.0, 0.0)


def sum_group_costs(groups: Iterable[NodeGroup]) -> float:
    return sum(group.cost for group in groups)


def get_group_names(groups: Iterable[NodeGroup]) -> ExcludedGroups:
    return frozenset(group.name for group in groups)


def find_cost_median(groups: Sequence[NodeGroup]) -> int:
    """Return the index that splits two or more `groups` into halves of the most equal cost."""
    sums = list(itertools.accumulate(group.cost for group in groups))
    return min(range(1, len(groups)), key=lambda count: abs(sums[count - 1] - sums[-1] / 2))

"""Exclude the node groups with the highest error per cost, until the error on a set of batches meets a target.

Each step predicts how many groups are needed, and measures. With many batches, the steps run on the worst few, and
all batches only confirm their result.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..context import TrialResult
from .sensitivity import ERROR_RESOLUTION, estimate_sensitivity
from .trials import (
    BatchIndices,
    ExcludedGroups,
    NodeGroup,
    TrialRunner,
    find_cost_median,
    get_group_names,
    sum_group_costs,
)

_PROBE_BATCH_COUNT = 2
_REESTIMATION_ERROR_RATIO = 1.6
"""If a step leaves this many times the admissible squared error, the sensitivities are measured again."""
_BISECTION_STOP_FRACTION = 0.8
"""A step that ends between this fraction of the target and the target is not shortened."""
_MAX_DIRECT_BATCHES = 8
"""With at most this many batches, every step runs on all of them."""
_SUBSET_BATCHES_PER_ROUND, _MAX_SUBSET_ROUNDS = 3, 4
_SUBSET_TARGET_FRACTION = 0.9
"""A subset gets this fraction of the target, because other batches become the worst as groups are excluded."""
_MAX_NEGLIGIBLE_RATIO = 0.1


def measure_floor(
    evaluate: Callable[[ExcludedGroups, BatchIndices], TrialResult],
    all_groups: ExcludedGroups,
    batches: BatchIndices,
    latest: TrialResult,
) -> TrialResult:
    """Return the result with `all_groups` excluded: on the worst batches of `latest` if it is negligible there."""
    if len(batches) > _MAX_DIRECT_BATCHES and latest.worst_batches:
        floor = evaluate(all_groups, latest.worst_batches[:_PROBE_BATCH_COUNT])
        if floor.limit_ratio <= _MAX_NEGLIGIBLE_RATIO * min(latest.limit_ratio, 1):
            return floor
    return evaluate(all_groups, batches)


def exclude_groups(
    trials: TrialRunner, excluded: ExcludedGroups, batches: BatchIndices, floor_ratio: float, target_ratio: float
) -> ExcludedGroups:
    """Extend `excluded` until `limit_ratio <= target_ratio` on `batches`. `floor_ratio` is that with all excluded."""
    subset: BatchIndices = ()
    sensitivities: dict[str, float] = {}
    subset_target = math.hypot(floor_ratio, _SUBSET_TARGET_FRACTION * math.sqrt(target_ratio**2 - floor_ratio**2))
    for _ in range(_MAX_SUBSET_ROUNDS if len(batches) > _MAX_DIRECT_BATCHES else 0):
        overall = trials.estimate_assignment(excluded, batches)
        if overall.limit_ratio <= target_ratio or excluded == trials.all_groups or not overall.worst_batches:
            break
        subset = tuple(dict.fromkeys((*overall.worst_batches[:_SUBSET_BATCHES_PER_ROUND], *subset)))
        partial, error_factor = trials.estimate_assignment(excluded, subset), None
        if partial.limit_ratio != overall.limit_ratio:
            # The limit is on a mean or a rate, which the subset cannot show. Its relative error stands in.
            if not 0 < partial.error < math.inf:
                break
            error_factor = overall.limit_ratio / partial.error
        if overall.limit_ratio > _REESTIMATION_ERROR_RATIO * target_ratio:
            sensitivities.clear()
        search = _GreedySearch(trials, subset, floor_ratio, subset_target, error_factor, sensitivities)
        extended = search.extend_assignment(excluded)
        if extended == trials.all_groups and error_factor is not None:  # A prediction alone must not exclude all.
            break
        excluded = extended
    return _GreedySearch(trials, batches, floor_ratio, target_ratio, None, sensitivities).extend_assignment(excluded)


@dataclass(frozen=True)
class _GreedySearch:
    """Excludes groups greedily until `limit_ratio <= target_ratio`. `floor_ratio` is that with all excluded."""

    trials: TrialRunner
    batches: BatchIndices
    floor_ratio: float
    target_ratio: float
    error_factor: float | None
    """If it is set, `limit_ratio` is predicted as this multiple of the relative error."""
    sensitivities: dict[str, float]
    """The latest estimate, or empty if a new one is needed. It is updated in place."""

    def extend_assignment(self, start: ExcludedGroups) -> ExcludedGroups:
        *earlier_steps, last = self._run_greedy_steps(start)
        # An earlier step may be redundant if the last one excluded the dominant error source.
        earlier = [group for step in earlier_steps for group in step]
        added = [*last, *self._bisect_prefix(start | get_group_names(last), earlier)]
        excluded = start | get_group_names(added)
        if 1 < len(added) <= 4:
            for group in sorted(added, key=lambda group: group.cost, reverse=True)[:2]:
                if self._get_limit_ratio(excluded - {group.name}) <= self.target_ratio:
                    excluded -= {group.name}
        return excluded

    def _run_greedy_steps(self, excluded: ExcludedGroups) -> list[Sequence[NodeGroup]]:
        admissible, miss_count = self.target_ratio**2 - self.floor_ratio**2, 0
        sensitivities = self.sensitivities
        steps: list[Sequence[NodeGroup]] = []
        while excluded != self.trials.all_groups and self._get_limit_ratio(excluded) > self.target_ratio:
            worst_batches = self.trials.estimate_assignment(excluded, self.batches).worst_batches
            probe_batches = worst_batches[:_PROBE_BATCH_COUNT] or self.batches[:1]
            if not sensitivities.keys() >= self.trials.all_groups - excluded:  # Pruning may have brought groups back.
                sensitivities.clear()
                sensitivities |= estimate_sensitivity(self.trials, excluded, probe_batches, miss_count)
            remaining = (group for group in self.trials.groups if group.name not in excluded)
            order = sorted(remaining, key=lambda group: sensitivities[group.name] / group.cost, reverse=True)
            removable_error = self._get_removable_error(excluded)
            # Overshoot the prediction slightly, and grow the step exponentially after the third.
            fraction = max(0.8 * admissible / removable_error, ERROR_RESOLUTION)
            count = max(_count_required_groups(order, sensitivities, fraction), 2 ** max(len(steps) - 3, 0))
            steps.append(self._bisect_prefix(excluded, order[:count], _BISECTION_STOP_FRACTION * self.target_ratio))
            excluded |= get_group_names(steps[-1])
            miss_count += self._get_removable_error(excluded) > 0.8 * removable_error
            if self._get_removable_error(excluded) > _REESTIMATION_ERROR_RATIO * admissible:
                sensitivities.clear()
        return steps or [()]

    def _bisect_prefix(
        self, base: ExcludedGroups, candidates: Sequence[NodeGroup], stop_ratio: float | None = None
    ) -> Sequence[NodeGroup]:
        """Bisect for the shortest prefix of `candidates` to add to `base`. Reaching `stop_ratio` ends it early."""
        low, high = 0, len(candidates)

        def get_prefix_ratio(length: int) -> float:
            return self._get_limit_ratio(base | get_group_names(candidates[:length]))

        while high - low > 1 and sum_group_costs(candidates[low:high]) > self.trials.min_group_cost:
            if stop_ratio is not None and get_prefix_ratio(high) >= stop_ratio:
                break
            split_index = low + find_cost_median(candidates[low:high])
            is_sufficient = get_prefix_ratio(split_index) <= self.target_ratio
            low, high = (low, split_index) if is_sufficient else (split_index, high)
        return candidates[:high]

    def _get_limit_ratio(self, excluded: ExcludedGroups) -> float:
        result = self.trials.estimate_assignment(excluded, self.batches)
        return result.limit_ratio if self.error_factor is None else self.error_factor * result.error

    def _get_removable_error(self, excluded: ExcludedGroups) -> float:
        """Return the squared `limit_ratio` that excluding more groups could remove."""
        return self._get_limit_ratio(excluded) ** 2 - self.floor_ratio**2


def _count_required_groups(order: Sequence[NodeGroup], sensitivities: Mapping[str, float], admissible: float) -> int:
    """Return how many groups of `order` to exclude to leave at most the fraction `admissible` of their variance."""
    total = sum(sensitivities[group.name] for group in order)
    removed = itertools.accumulate(sensitivities[group.name] for group in order)
    return next((count for count, sum_ in enumerate(removed, 1) if total - sum_ <= admissible * total), len(order))

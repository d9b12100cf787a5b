"""Estimate each node group's contribution to a model's squared error.

Rounding errors of different groups are nearly independent, so their variances add. A trial that converts one partition
of the groups alone measures its variance, and the partitions with the largest variance are bisected.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..context import TrialResult
from .trials import BatchIndices, NodeGroup, TrialRunner, find_cost_median, get_group_names, sum_group_costs

ERROR_RESOLUTION = 0.1
"""Fractions of the squared error below this are within the measurement noise."""

_MAX_TRIALS = 40
"""After this many trials, partitions are not split, and `NodeGroup.error_weight` apportions their variance."""


@dataclass(frozen=True)
class _ErrorPartition:
    groups: Sequence[NodeGroup]
    variance: float
    even_split_count: int = 0
    """The number of consecutive ancestor splits that found error in both halves."""


def estimate_sensitivity(
    trials: TrialRunner, excluded: frozenset[str], probe_batches: BatchIndices, miss_count: int
) -> dict[str, float]:
    """Return the squared error on `probe_batches` of each group that is not in `excluded`, in an arbitrary scale.

    `miss_count` counts the earlier estimates that ranked the wrong groups first. Errors that interact are not additive,
    and finer partitions would not isolate them, so each miss doubles the minimum partition cost.
    """
    node_groups = [node_group for node_group in trials.groups if node_group.name not in excluded]
    overall = trials.estimate_assignment(excluded, probe_batches)
    # `limit_ratio` follows the binding limit but may jump, and `error` is smooth but may be that of another output.
    is_finite = 0 < overall.error < math.inf and 0 < overall.limit_ratio < math.inf
    weight = overall.limit_ratio / overall.error if is_finite else 1.0

    def compute_variance(trial_result: TrialResult) -> float:
        return min(trial_result.limit_ratio**2 + (weight * trial_result.error) ** 2, 1e30)

    def should_split(partition: _ErrorPartition) -> bool:
        fraction = partition.variance / sum(other.variance for other in partitions)
        if sum_group_costs(partition.groups) <= trials.min_group_cost * 2**miss_count:  # Only for a dominant group.
            return fraction > 1 - ERROR_RESOLUTION and not miss_count
        # An evenly distributed error has no dominant group to isolate.
        return fraction > (ERROR_RESOLUTION if partition.even_split_count < 2 else 3 * ERROR_RESOLUTION)

    floor = compute_variance(trials.estimate_assignment(trials.all_groups, probe_batches))
    partitions = [_ErrorPartition(node_groups, max(compute_variance(overall) - floor, 1e-30))]
    while trials.trial_count < _MAX_TRIALS:
        splittable = [partition for partition in partitions if len(partition.groups) > 1 and should_split(partition)]
        if not splittable:
            break
        largest = max(splittable, key=lambda partition: partition.variance)
        # The costlier half is measured, so that an error which needs both halves is attributed to the cheaper.
        split_index = find_cost_median(largest.groups)
        other, costlier = sorted((largest.groups[:split_index], largest.groups[split_index:]), key=sum_group_costs)
        min_variance = ERROR_RESOLUTION**3 * largest.variance / len(node_groups)
        result = trials.estimate_assignment(trials.all_groups - get_group_names(costlier), probe_batches)
        measured = max(compute_variance(result) - floor, min_variance)
        remainder = max(largest.variance - measured, min_variance)
        is_even = min(measured, remainder) > ERROR_RESOLUTION * (measured + remainder)
        even_count = largest.even_split_count + 1 if is_even else 0
        partitions.remove(largest)
        partitions += [_ErrorPartition(costlier, measured, even_count), _ErrorPartition(other, remainder, even_count)]
    return {
        node_group.name: partition.variance * node_group.error_weight / estimate
        for partition in partitions
        for estimate in [sum(node_group.error_weight for node_group in partition.groups)]
        for node_group in partition.groups
    }

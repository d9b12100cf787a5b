"""Find the cheapest node groups to exclude from a lossy pass, so that the model meets the accuracy limits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..context import PassEvaluator, TrialResult
from .greedy import exclude_groups, measure_floor
from .trials import (
    BatchIndices,
    ExcludedGroups,
    NodeGroup,
    RebuildingEvaluator,
    TrialRunner,
    merge_trial_results,
)

TUNING_MARGIN = 0.8
"""The fraction of each limit that the tuning batches may use, which leaves headroom for the holdout."""

_MAX_TUNING_BATCHES = 128
_MAX_SAMPLING_RATIO = 2.0
"""A larger ratio of holdout to tuning `limit_ratio` indicates an error source that the tuning batches lack."""
_MIN_ERROR_DRAWS = 12
"""The number of batches times draws of the rounding errors on which a tuned assignment must meet the margin."""
_MAX_DRAW_SPREAD = 1 / TUNING_MARGIN
"""If the worst draw exceeds the first by more than this factor, a few roundings dominate the error."""
_MAX_TIGHTENINGS = 3
_MIN_TIGHTENING_RATIO = 0.25

_NO_HOLDOUT_MESSAGE = (
    "the data is a single batch, which was needed to choose precisions or to calibrate, so no holdout verifies the "
    "result. Give more samples with --data, or lower `data.batch_size`"
)


@dataclass(frozen=True)
class BatchSplit:
    """A partition of the batch indices."""

    tuning: BatchIndices
    holdout: BatchIndices

    def move_to_tuning(self, fold: BatchIndices) -> BatchSplit:
        return BatchSplit(tuple(sorted({*self.tuning, *fold})), tuple(sorted(set(self.holdout) - set(fold))))

    def describe_changes_since(self, start: BatchSplit) -> tuple[str, ...]:
        """Return a note if folds of the holdout of `start` have become tuning batches."""
        if self.holdout == start.holdout:
            return ()
        return (
            f"An earlier candidate missed a limit on the holdout, so a fixed fold of it was used for tuning. "
            f"{len(self.holdout)} of its {len(start.holdout)} batches remain as the holdout.",
        )


@dataclass(frozen=True)
class GroupSelection:
    excluded: ExcludedGroups
    trial_result: TrialResult
    """The worst of the tuning, holdout and coverage results. It fails only if excluding every group is not enough."""
    split: BatchSplit
    """The final split. Its holdout is empty only if the initial one was."""
    trial_count: int
    """The number of distinct assignments that were evaluated."""
    invalid_output_message: str | None
    """The limit missed by the first trial that gave a new NaN, inf or shape."""
    unchecked: tuple[str, ...] = ()
    """Why the holdout cannot verify the choice, for `Outcome.unchecked`."""
    notes: tuple[str, ...] = ()
    """The runtime's error if it rejected a trial model, for `Outcome.notes`."""


def split_batches(count: int) -> BatchSplit:
    """Assign at most half of the batches to tuning, strided since the data may be sorted. A single batch tunes."""
    tuning = range(0, count, max(2, -(-count // _MAX_TUNING_BATCHES)))
    return BatchSplit(tuple(tuning), tuple(batch for batch in range(count) if batch not in tuning))


def search_excluded_groups(
    groups: Sequence[NodeGroup],
    build_model: Callable[[ExcludedGroups], ir.Model],
    evaluator: PassEvaluator,
    split: BatchSplit,
    *,
    margin: float = TUNING_MARGIN,
    is_empty: Callable[[ExcludedGroups], bool] = lambda excluded: False,
    calibrated: bool = False,
) -> GroupSelection:
    """Choose the `groups` (in graph order) to exclude. The keywords are those of `search_assignments`.

    `build_model` must return the same graph and tensor objects for the same set, so that `evaluator` can reuse results.
    """
    trials = TrialRunner(groups, RebuildingEvaluator(build_model, evaluator), evaluator.coverage_batches)
    return search_assignments(trials, split, margin=margin, is_empty=is_empty, calibrated=calibrated)


def search_assignments(
    trials: TrialRunner,
    split: BatchSplit,
    *,
    margin: float = TUNING_MARGIN,
    is_empty: Callable[[ExcludedGroups], bool],
    calibrated: bool,
) -> GroupSelection:
    """Choose which of `trials.groups` to exclude.

    `margin` is dropped if it leads to a set for which `is_empty` holds: one that converts nothing.
    `calibrated` states that the models depend on the tuning batches even with no group excluded.
    """
    excluded, trial_result, split = _select_groups(trials, split, margin, is_empty)
    if trial_result.passed and is_empty(excluded):
        excluded, trial_result, split = _select_groups(trials, split, 1.0, is_empty)
    unchecked = (_NO_HOLDOUT_MESSAGE,) if trial_result.passed and not split.holdout and (excluded or calibrated) else ()
    notes = tuple(f"The nodes that caused this trial error stay in fp32: {each}" for each in trials.runtime_errors[:1])
    message = trials.invalid_output_message
    return GroupSelection(excluded, trial_result, split, trials.trial_count, message, unchecked, notes)


def _select_groups(
    trials: TrialRunner, split: BatchSplit, margin: float, is_empty: Callable[[ExcludedGroups], bool]
) -> tuple[ExcludedGroups, TrialResult, BatchSplit]:
    """Exclude groups until the tuning batches, the holdout and the coverage batches each meet the limits.

    The holdout never ranks groups. A miss on it either lowers the target on the tuning batches or moves a fixed fold.
    """
    excluded: ExcludedGroups = frozenset()
    before_tightening: ExcludedGroups = frozenset()
    missed_coverage: BatchIndices = ()
    folds, tightening_count, may_split_holdout = _list_folds(split.holdout), 0, True
    while True:
        tuning = (*split.tuning, *missed_coverage)
        excluded, tuning_result = _tune_and_verify(trials, excluded, tuning, margin)
        if not tuning_result.passed:
            return excluded, tuning_result, split
        holdout_result = trials.verify_assignment(excluded, split.holdout)
        if holdout_result.passed:
            coverage_result = trials.verify_assignment(excluded, trials.coverage_batches)
            if coverage_result.passed or missed_coverage == trials.coverage_batches:
                return excluded, merge_trial_results([tuning_result, holdout_result, coverage_result]), split
            missed_coverage = _add_worst_batch(missed_coverage, coverage_result, trials.coverage_batches)
            continue
        floor = measure_floor(trials.verify_assignment, trials.all_groups, split.holdout, holdout_result)
        if not floor.passed or excluded == trials.all_groups:
            return trials.all_groups, trials.verify_assignment(trials.all_groups, split.holdout), split
        if not tightening_count:
            before_tightening = excluded
        is_outlier = holdout_result.limit_ratio > _MAX_SAMPLING_RATIO * tuning_result.limit_ratio
        if (tightening_count or is_outlier) and (fold := _find_failing_fold(trials, excluded, folds)):
            # The fold shows where its error comes from, which the groups excluded by tightening did not.
            split, folds, excluded = split.move_to_tuning(fold), folds[folds.index(fold) + 1 :], before_tightening
            continue
        tightening_count += 1
        tightened = trials.all_groups
        if tightening_count <= _MAX_TIGHTENINGS:
            tightened = _tighten_target(trials, excluded, tuning, holdout_result, floor)
        if may_split_holdout and len(split.holdout) > 1 and (tightened == trials.all_groups or is_empty(tightened)):
            # The tuning batches do not show the error source. Rather than convert nothing, tune on a failing half.
            fold = _find_failing_fold(trials, excluded, [split.holdout[::2], split.holdout[1::2]])
            split, folds, may_split_holdout = split.move_to_tuning(fold), [], False
            tightened = before_tightening if fold else tightened
        excluded = tightened


def _find_failing_fold(trials: TrialRunner, excluded: ExcludedGroups, folds: Sequence[BatchIndices]) -> BatchIndices:
    return next((fold for fold in folds if not trials.verify_assignment(excluded, fold).passed), ())


def _list_folds(holdout: BatchIndices) -> list[BatchIndices]:
    """Return the nested parts of `holdout` that may become tuning batches: a half, then three quarters, never all."""
    folds = (tuple(batch for index, batch in enumerate(holdout) if (index + 1) % stride) for stride in (2, 4))
    return [fold for fold in folds if len(fold) < len(holdout)]


def _add_worst_batch(batches: BatchIndices, trial_result: TrialResult, candidates: BatchIndices) -> BatchIndices:
    """Return `batches` with the worst of the `candidates` that it lacks, in the order of `candidates`."""
    worst = next(batch for batch in (*trial_result.worst_batches, *candidates) if batch not in batches)
    return tuple(batch for batch in candidates if batch == worst or batch in batches)


def _tune_and_verify(
    trials: TrialRunner, start: ExcludedGroups, tuning: BatchIndices, margin: float
) -> tuple[ExcludedGroups, TrialResult]:
    """Extend `start` by estimates. If the real model contradicts them, continue with real models alone."""
    excluded = _meet_margin(trials, start, tuning, margin)
    if excluded and (estimator := trials.estimator) and (draw_count := _MIN_ERROR_DRAWS // len(tuning)) > 1:
        admissible_ratio = min(_MAX_DRAW_SPREAD * trials.estimate_assignment(excluded, tuning).limit_ratio, 1)
        trials.estimator = estimator.with_draw_count(draw_count)
        if trials.estimate_assignment(excluded, tuning).limit_ratio > admissible_ratio:
            # The error is heavy-tailed, and the greedy search has selected a low draw.
            excluded = _meet_margin(trials, excluded, tuning, margin)
        trials.estimator = trials.estimator and estimator
    is_verified = trials.verify_assignment(excluded, tuning).passed
    if is_verified != trials.estimate_assignment(excluded, tuning).passed:
        trials.estimator = None
        excluded = _meet_margin(trials, start if is_verified else excluded, tuning, margin)
    return excluded, trials.verify_assignment(excluded, tuning)


def _meet_margin(trials: TrialRunner, excluded: ExcludedGroups, batches: BatchIndices, margin: float) -> ExcludedGroups:
    """Extend `excluded` until `limit_ratio <= margin` on `batches`, or every group is excluded."""
    if (result := trials.estimate_assignment(excluded, batches)).limit_ratio <= margin:
        return excluded
    floor = measure_floor(trials.estimate_assignment, trials.all_groups, batches, result).limit_ratio
    if floor > 1:
        return trials.all_groups
    target = max(margin, (floor + 1) / 2) if floor > margin**2 else margin
    return exclude_groups(trials, excluded, batches, floor, target)


def _tighten_target(
    trials: TrialRunner,
    excluded: ExcludedGroups,
    tuning: BatchIndices,
    holdout_result: TrialResult,
    holdout_floor: TrialResult,
) -> ExcludedGroups:
    """Extend `excluded` until the removable error on `tuning` has shrunk by the ratio that the holdout needs."""
    result = trials.estimate_assignment(excluded, tuning)
    floor = measure_floor(trials.estimate_assignment, trials.all_groups, tuning, result).limit_ratio
    limit_ratio = result.limit_ratio
    if limit_ratio <= floor:
        return trials.all_groups
    floor_variance = holdout_floor.limit_ratio**2
    ratio = TUNING_MARGIN * math.sqrt((1 - floor_variance) / (holdout_result.limit_ratio**2 - floor_variance))
    target = math.hypot(floor, max(ratio, _MIN_TIGHTENING_RATIO) * math.sqrt(limit_ratio**2 - floor**2))
    return exclude_groups(trials, excluded, tuning, floor, target)

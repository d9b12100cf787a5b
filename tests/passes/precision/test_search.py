"""The search against evaluators whose errors are known, so that the best answer is known too."""

import math

import numpy as np
import pytest

from burnish.passes.context import InferenceError, TrialResult
from burnish.passes.precision.search import TUNING_MARGIN, search_assignments, search_excluded_groups, split_batches
from burnish.passes.precision.trials import NodeGroup, TrialRunner


class KnownErrorEvaluator:
    """Group i adds `limit_ratios[batch][i]` in quadrature unless it is excluded. A model is just the excluded set."""

    worst_draw = 1

    def __init__(self, limit_ratios, floor=0.0, rejected=None, coverage_count=0):
        self.limit_ratios, self.floor, self.rejected = np.atleast_2d(limit_ratios), floor, rejected
        self.batch_count = len(self.limit_ratios) - coverage_count
        self.coverage_batches = range(self.batch_count, len(self.limit_ratios))
        self.requests, self.assignments = [], set()

    def evaluate_candidate(self, excluded, batches):
        if self.rejected is not None and self.rejected not in excluded:
            raise InferenceError("no kernel")
        self.requests.append(batches)
        left = [index for index in range(self.limit_ratios.shape[1]) if str(index) not in excluded]
        limit_ratios = {batch: math.hypot(self.floor, *self.limit_ratios[batch, left]) for batch in batches}
        worst = tuple(sorted(limit_ratios, key=limit_ratios.get, reverse=True))
        return TrialResult(max(limit_ratios.values()), float(np.mean(list(limit_ratios.values()))), worst_batches=worst)

    def evaluate_assignment(self, assignment, batches):
        self.assignments.add(assignment)
        return self.evaluate_candidate(assignment, batches)

    def with_draw_count(self, draw_count):
        return KnownErrorEvaluator(self.limit_ratios * self.worst_draw, self.floor, self.rejected)

    def search_with_estimator(self, estimator, **options):
        groups = [NodeGroup(str(index), 1, 1) for index in range(self.limit_ratios.shape[1])]
        trials, split = TrialRunner(groups, self, (), estimator, **options), split_batches(self.batch_count)
        return search_assignments(
            trials, split, margin=TUNING_MARGIN, is_empty=lambda excluded: False, calibrated=False
        )

    def search(self, costs=None, **options):
        costs = np.ones(self.limit_ratios.shape[1]) if costs is None else costs
        groups = [NodeGroup(str(index), 1, cost) for index, cost in enumerate(costs)]
        return search_excluded_groups(
            groups, lambda excluded: excluded, self, split_batches(self.batch_count), **options
        )


def create_small_errors(groups, batches=1):
    return np.full((batches, groups), 0.3 / math.sqrt(groups))


@pytest.mark.parametrize("count", [1, 2, 3, 64, 1000])
def test_a_split_covers_every_batch_once(count):
    split = split_batches(count)
    assert sorted(split.tuning + split.holdout) == list(range(count))
    assert 1 <= len(split.tuning) <= max(1, min((count + 1) // 2, 128))


def test_a_model_that_passes_costs_one_trial():
    selection = KnownErrorEvaluator(create_small_errors(100, 8)).search()
    assert (selection.excluded, selection.trial_count, selection.split.holdout) == (frozenset(), 1, (1, 3, 5, 7))


@pytest.mark.parametrize("limit_ratio", [3, 1000, math.inf])
@pytest.mark.parametrize("dominant_group", [0, 37, 127])
def test_one_dominant_group_is_found_in_about_ten_trials(dominant_group, limit_ratio):
    limit_ratios = create_small_errors(128)
    limit_ratios[0, dominant_group] = limit_ratio
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert selection.excluded == {str(dominant_group)}
    assert selection.trial_count <= 10


@pytest.mark.parametrize("sizes", [(100, 10, 2), (math.inf, math.inf, 5), (2, 2, 2)])
def test_several_dominant_groups_are_excluded_with_few_others(sizes):
    limit_ratios = create_small_errors(64)
    limit_ratios[0, [5, 30, 61]] = sizes
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert selection.excluded >= {"5", "30", "61"}
    assert len(selection.excluded) <= 8


@pytest.mark.parametrize("seed", range(8))
def test_spread_error_is_met_with_the_margin_at_close_to_the_least_cost(seed):
    random = np.random.default_rng(seed)
    limit_ratios = np.geomspace(1, 0.05, 100) * random.uniform(0.7, 1.3, 100)
    limit_ratios *= 2 / np.linalg.norm(limit_ratios)
    costs = random.uniform(1, 3, 100)
    selection = KnownErrorEvaluator(limit_ratios).search(costs)
    order = np.argsort(-(limit_ratios**2) / costs)
    needed = np.argmax(4 - np.cumsum(limit_ratios[order] ** 2) <= TUNING_MARGIN**2) + 1
    assert selection.trial_result.limit_ratio <= TUNING_MARGIN
    assert sum(costs[int(name)] for name in selection.excluded) <= 1.4 * costs[order[:needed]].sum()
    assert selection.trial_count <= 12


@pytest.mark.parametrize(("outlier", "expected_holdout"), [(1, (3, 7, 11, 15)), (3, (7, 15))])
def test_a_holdout_outlier_moves_a_whole_fixed_fold_to_tuning(outlier, expected_holdout):
    limit_ratios = create_small_errors(16, 16)
    limit_ratios[outlier, 9] = 4
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert (selection.excluded, selection.split.holdout, selection.trial_result.passed) == (
        {"9"},
        expected_holdout,
        True,
    )
    assert sorted(selection.split.tuning + selection.split.holdout) == list(range(16))


def test_an_outlier_in_the_last_holdout_quarter_does_not_exclude_every_group():
    limit_ratios = create_small_errors(16, 16)
    limit_ratios[:, 9], limit_ratios[7, 9] = 0, 4
    selection = KnownErrorEvaluator(limit_ratios).search(np.where(np.arange(16) == 9, 100, 1))
    assert ("9" in selection.excluded, selection.split.holdout, selection.trial_result.passed) == (
        True,
        (1, 5, 9, 13),
        True,
    )
    assert len(selection.excluded) <= 4


def test_groups_excluded_by_an_ineffective_tightening_are_converted_again():
    limit_ratios = create_small_errors(16, 8) * 2.5
    limit_ratios[1, 9] = 1.2
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert ("9" in selection.excluded, selection.split.holdout) == (True, (3, 7))
    assert len(selection.excluded) <= 2


def test_a_small_holdout_miss_tightens_the_target_and_keeps_the_holdout():
    limit_ratios = create_small_errors(40, 6) * 2.5
    limit_ratios[3] *= 1.6
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert (selection.split.holdout, selection.trial_result.passed) == ((1, 3, 5), True)
    assert 0 < len(selection.excluded) <= 28


@pytest.mark.parametrize("seed", range(40))
def test_a_nonempty_holdout_always_remains_and_meets_the_limit(seed):
    random = np.random.default_rng(seed)
    limit_ratios = create_small_errors(24, random.integers(2, 12))
    limit_ratios *= random.lognormal(0, 1.5, limit_ratios.shape)
    limit_ratios[random.integers(len(limit_ratios)), random.integers(24)] = random.choice([0, 5, math.inf])
    pass_evaluator = KnownErrorEvaluator(limit_ratios, floor=0.2)
    selection = pass_evaluator.search()
    assert selection.split.holdout
    assert set(selection.split.holdout) <= set(split_batches(len(limit_ratios)).holdout) - set(selection.split.tuning)
    assert pass_evaluator.evaluate_candidate(selection.excluded, selection.split.holdout).passed
    assert (selection.trial_result.passed, selection.unchecked) == (True, ())


@pytest.mark.parametrize(
    ("limit_ratio", "calibrated", "expected_unchecked"), [(0.1, False, False), (0.1, True, True), (3, False, True)]
)
def test_a_choice_made_on_a_single_batch_is_unchecked(limit_ratio, calibrated, expected_unchecked):
    selection = KnownErrorEvaluator([0.1, limit_ratio]).search(calibrated=calibrated)
    assert selection.trial_result.passed
    assert bool(selection.unchecked) == expected_unchecked


def test_a_coverage_batch_is_evaluated_last_and_tunes_only_if_it_misses():
    limit_ratios = create_small_errors(32, 6)
    limit_ratios[:, 3], limit_ratios[5, 20] = 4, 4
    pass_evaluator = KnownErrorEvaluator(limit_ratios, coverage_count=2)
    selection = pass_evaluator.search()
    assert (selection.excluded, selection.split, selection.trial_result.passed) == ({"3", "20"}, split_batches(4), True)
    assert sum(4 in batches for batches in pass_evaluator.requests) == 2
    assert pass_evaluator.requests.index((1, 3)) < pass_evaluator.requests.index((4, 5))


def test_holdout_batches_take_no_part_in_the_choice():
    limit_ratios = create_small_errors(16, 6)
    limit_ratios[:, 9] = 4
    pass_evaluator = KnownErrorEvaluator(limit_ratios)
    selection = pass_evaluator.search()
    assert selection.split.holdout == (1, 3, 5)
    assert all({1, 3, 5}.isdisjoint(batches) for batches in pass_evaluator.requests[:-1])


def test_it_gives_up_at_once_when_restoring_everything_cannot_pass():
    selection = KnownErrorEvaluator(create_small_errors(50), floor=1.5).search()
    assert (selection.trial_result.passed, selection.trial_count) == (False, 2)


def test_a_floor_above_the_margin_still_leaves_groups_changed():
    selection = KnownErrorEvaluator(create_small_errors(50) * 3, floor=0.9).search()
    assert selection.trial_result.passed
    assert len(selection.excluded) < 50


def test_a_group_that_the_runtime_rejects_is_excluded_and_the_error_is_reported():
    selection = KnownErrorEvaluator(create_small_errors(32), rejected="20").search()
    assert (selection.excluded, selection.invalid_output_message) == ({"20"}, None)
    assert "no kernel" in selection.notes[0]


def test_a_dominant_group_that_the_first_probes_do_not_show_costs_little_besides():
    limit_ratios = create_small_errors(200, 8)
    limit_ratios[[0, 2], 150:160] = 0.6
    limit_ratios[4, 3] = 1.1
    selection = KnownErrorEvaluator(limit_ratios).search()
    assert "3" in selection.excluded
    assert len(selection.excluded) <= 30


def test_one_group_with_much_of_the_cost_is_told_apart_at_once():
    limit_ratios, costs = create_small_errors(200), np.ones(200)
    limit_ratios[0, -1], costs[-1] = 3, 200
    selection = KnownErrorEvaluator(limit_ratios).search(costs)
    assert (selection.excluded, selection.trial_count) == ({"199"}, 4)


def test_errors_that_tip_the_model_only_together_end_in_few_trials():
    class Tipping(KnownErrorEvaluator):
        def evaluate_candidate(self, excluded, batches):
            changed = sum(str(index) not in excluded for index in range(0, 250, 10))
            return TrialResult(20, 20) if changed > 15 else super().evaluate_candidate(excluded, batches)

    selection = Tipping(create_small_errors(500)).search()
    assert selection.trial_result.passed
    assert selection.trial_count <= 30
    assert len(selection.excluded) <= 200


def test_the_margin_is_given_up_only_where_it_would_leave_nothing():
    pass_evaluator = KnownErrorEvaluator([0.9])
    assert pass_evaluator.search().excluded == {"0"}
    assert pass_evaluator.search(is_empty=bool).excluded == frozenset()


@pytest.mark.parametrize("expects_search", [False, True])
def test_only_the_first_and_the_final_candidate_are_rebuilt(expects_search):
    limit_ratios = create_small_errors(64, 4)
    limit_ratios[:, 40] = 3
    verifier, estimator = KnownErrorEvaluator(limit_ratios), KnownErrorEvaluator(limit_ratios)
    selection = verifier.search_with_estimator(estimator, expects_search=expects_search)
    assert selection.excluded == {"40"}
    assert verifier.assignments == ({selection.excluded} if expects_search else {frozenset(), selection.excluded})
    assert all({1, 3}.isdisjoint(batches) for batches in estimator.requests)


def test_a_group_that_passed_by_a_low_draw_of_its_rounding_errors_is_excluded():
    limit_ratios = create_small_errors(64, 4)
    limit_ratios[:, 40], limit_ratios[:, 5] = 3, 0.4
    estimator = KnownErrorEvaluator(limit_ratios)
    estimator.worst_draw = np.where(np.arange(64) == 5, 6, 1)
    assert KnownErrorEvaluator(limit_ratios).search_with_estimator(estimator).excluded == {"5", "40"}


@pytest.mark.parametrize(("worst_draw", "expected_count"), [(1.2, 1), (1.3, 2)])
def test_draws_extend_the_assignment_only_if_they_are_dispersed(worst_draw, expected_count):
    limit_ratios = np.tile([0.75, 3, 0.01], (4, 1))
    estimator = KnownErrorEvaluator(limit_ratios)
    estimator.worst_draw = worst_draw
    assert len(KnownErrorEvaluator(limit_ratios).search_with_estimator(estimator).excluded) == expected_count


def test_a_first_candidate_that_passes_needs_no_estimator():
    estimator = KnownErrorEvaluator(create_small_errors(64, 4))
    KnownErrorEvaluator(create_small_errors(64, 4)).search_with_estimator(estimator)
    assert not estimator.assignments


@pytest.mark.parametrize("expects_search", [False, True])
@pytest.mark.parametrize("fault", [{}, {"floor": 2}, {"rejected": "7"}], ids=["optimistic", "pessimistic", "raises"])
def test_the_search_continues_on_rebuilt_models_when_the_estimator_is_wrong(fault, expects_search):
    limit_ratios = create_small_errors(64, 4)
    limit_ratios[:, 40] = 3
    estimator = KnownErrorEvaluator(limit_ratios.copy(), **fault)
    limit_ratios[:, 11] = 3
    selection = KnownErrorEvaluator(limit_ratios).search_with_estimator(estimator, expects_search=expects_search)
    assert selection.trial_result.passed
    assert {"11", "40"} <= selection.excluded
    assert len(selection.excluded) <= 6


class MeanErrorEvaluator(KnownErrorEvaluator):
    """Its limit is on the mean over the batches."""

    def evaluate_candidate(self, excluded, batches):
        result = super().evaluate_candidate(excluded, batches)
        return TrialResult(result.error, result.error / 50, worst_batches=result.worst_batches)


@pytest.mark.parametrize("evaluator_class", [KnownErrorEvaluator, MeanErrorEvaluator])
@pytest.mark.parametrize("seed", range(8))
def test_with_many_batches_only_a_few_trials_run_on_all_of_them(evaluator_class, seed):
    random = np.random.default_rng(seed)
    limit_ratios = np.geomspace(1, 0.05, 60) * random.lognormal(0, 0.2, (100, 60)) * random.uniform(0.5, 1, (100, 1))
    evaluator = evaluator_class(limit_ratios * 3 / np.linalg.norm(limit_ratios, axis=1).max())
    selection = evaluator.search()
    assert sum(map(len, evaluator.requests)) <= 3 * 100
    tuning = selection.split.tuning
    assert 0.55 < evaluator.evaluate_candidate(selection.excluded, tuning).limit_ratio <= TUNING_MARGIN
    assert evaluator.evaluate_candidate(selection.excluded, selection.split.holdout).passed


def test_an_error_source_outside_the_first_worst_batches_is_found():
    limit_ratios = create_small_errors(64, 40)
    limit_ratios[:6, 10], limit_ratios[20, 50] = 9, 3
    assert KnownErrorEvaluator(limit_ratios).search().excluded == {"10", "50"}


@pytest.mark.parametrize("batch", [20, 21], ids=["tuning", "holdout"])
def test_a_floor_outside_the_first_worst_batches_fails_the_search(batch):
    class UnevenFloor(KnownErrorEvaluator):
        def evaluate_candidate(self, excluded, batches):
            result = super().evaluate_candidate(excluded, batches)
            is_binding = batch in batches and result.limit_ratio < 1.5
            return TrialResult(1.5, 1.5, worst_batches=(batch, *result.worst_batches)) if is_binding else result

    assert not UnevenFloor(create_small_errors(16, 40) * 10).search().trial_result.passed


@pytest.mark.parametrize("seed", range(60))
def test_errors_that_cancel_each_other_still_end_within_the_limit(seed):
    class SignedErrors(KnownErrorEvaluator):
        def evaluate_candidate(self, excluded, batches):
            converted = [index for index in range(self.limit_ratios.shape[1]) if str(index) not in excluded]
            ratios = {batch: abs(self.limit_ratios[batch, converted].sum()) for batch in batches}
            worst = tuple(sorted(ratios, key=ratios.get, reverse=True))
            return TrialResult(ratios[worst[0]], float(np.mean(list(ratios.values()))), worst_batches=worst)

    random = np.random.default_rng(seed)
    evaluator = SignedErrors(random.normal(0, 0.1, (48, 27)) * random.lognormal(0, 1, (48, 1)))
    selection = evaluator.search(random.uniform(1, 3, 27))
    assert evaluator.evaluate_candidate(selection.excluded, range(48)).passed

"""Allocate bit widths by error per byte, and search the resulting size-error curve for the accuracy limits."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..context import TrialResult
from ..precision.search import BatchSplit
from .candidates import Assignment
from .scheme import FLOAT_BITS
from .weights import Weight

_RELATIVE_ERRORS = {4: 1.0, 8: 0.01, FLOAT_BITS: 0.0}
"""The squared error at each width. 16 times the levels give 1/256 of it, but 8-bit weights are rounded without GPTQ."""
_MAX_BUDGET_COUNT = 512
_EXTRA_BUDGET_COUNT = 200
_MARGIN, _MARGIN_DECAY = 0.95, 0.9
"""The fraction of each limit that the tuning batches may use, and its factor after each miss on the holdout."""
_RATIO_TOLERANCE, _SIZE_TOLERANCE = 0.95, 1.01
_MAX_PREDICTED_TRIALS, _MAX_REFINING_TRIALS, _MAX_ROUNDS = 4, 8, 4


@dataclass(frozen=True, eq=False)
class Allocation:
    assignment: Assignment
    byte_count: int
    """The size of the assigned weights."""
    error: float
    """The predicted squared error, in the unit of the sensitivities."""


class BitAllocator:
    """`sizes` has the bytes of each weight at each of its widths, in ascending order of width."""

    def __init__(self, sizes: Mapping[Weight, Mapping[int, int]], sensitivities: Mapping[Weight, float]) -> None:
        self.sizes = sizes
        floor = 1e-9 * max(sensitivities.values()) or 1.0
        self.sensitivities = {weight: max(error, floor) for weight, error in sensitivities.items()}
        upgrades = [(weight, *pair) for weight, widths in sizes.items() for pair in itertools.pairwise(widths)]
        self._upgrades = sorted(upgrades, key=lambda upgrade: -self._compute_efficiency(*upgrade))
        self.min_byte_count = sum(next(iter(widths.values())) for widths in sizes.values())

    def allocate_bits(self, byte_budget: float) -> Allocation:
        """From the narrowest widths, take each upgrade that still fits, in descending order of error saved per byte."""
        assignment, byte_count = {weight: min(widths) for weight, widths in self.sizes.items()}, self.min_byte_count
        for weight, narrow, wide in self._upgrades:
            cost = self.sizes[weight][wide] - self.sizes[weight][narrow]
            if assignment[weight] == narrow and byte_count + cost <= byte_budget:
                assignment[weight], byte_count = wide, byte_count + cost
        error = sum(self.sensitivities[weight] * _RELATIVE_ERRORS[bits] for weight, bits in assignment.items())
        return Allocation(assignment, byte_count, error)

    def compute_curve(self) -> list[Allocation]:
        """Return the Pareto front, in ascending order of size. Its last entry has every weight at its widest."""
        costs = (self.sizes[weight][wide] - self.sizes[weight][narrow] for weight, narrow, wide in self._upgrades)
        budgets: list[float] = list(itertools.accumulate(costs, initial=self.min_byte_count))
        # Each budget costs a pass over all weights, so their number is bounded. The first and the last stay.
        budgets = [*budgets[: -1 : 1 + len(budgets) // _MAX_BUDGET_COUNT], budgets[-1]]
        # Budgets within the upgrade of one large weight let several smaller ones take its place.
        budgets += np.geomspace(budgets[0], budgets[-1], _EXTRA_BUDGET_COUNT).tolist()
        curve: list[Allocation] = []
        for allocation in sorted(
            map(self.allocate_bits, [*budgets, math.inf]), key=lambda each: (each.byte_count, each.error)
        ):
            if not curve or allocation.error < curve[-1].error:
                curve.append(allocation)
        return curve

    def _compute_efficiency(self, weight: Weight, narrow: int, wide: int) -> float:
        saved_error = self.sensitivities[weight] * (_RELATIVE_ERRORS[narrow] - _RELATIVE_ERRORS[wide])
        return saved_error / max(self.sizes[weight][wide] - self.sizes[weight][narrow], 1)


@dataclass
class CurveSearch:
    """Finds the smallest allocation of `curve` within the limits. The last one is unquantized, and is never tried."""

    curve: Sequence[Allocation]
    evaluate_allocation: Callable[[Allocation, Sequence[int]], TrialResult]
    results: dict[Allocation, TrialResult] = field(default_factory=dict)
    """The latest tuning result of each allocation that was tried."""

    def find_smallest(self, split: BatchSplit, coverage_batches: Sequence[int]) -> tuple[Allocation, BatchSplit]:
        """Return it and the final split. After a miss on the holdout, a fixed fold of it joins the tuning batches."""
        index, margin, extra_batches = -1, _MARGIN, tuple[int, ...]()
        for round_index in range(_MAX_ROUNDS):
            if round_index:
                split = split.move_to_tuning(split.holdout[1::4])
                margin, extra_batches = margin * _MARGIN_DECAY, tuple(coverage_batches)
            index = self._search_above(index, (*split.tuning, *extra_batches), margin)
            checks = (*split.holdout, *coverage_batches)
            if index == len(self.curve) - 1 or not checks or self.evaluate_allocation(self.curve[index], checks).passed:
                break
        return self.curve[index], split

    def _search_above(self, failing: int, batches: Sequence[int], margin: float) -> int:
        passing, index = len(self.curve) - 1, failing + 1
        for trial_count in itertools.count(1):
            if index == passing:
                break
            result = self.results[self.curve[index]] = self.evaluate_allocation(self.curve[index], batches)
            ratio = result.limit_ratio / margin
            failing, passing = (failing, index) if ratio <= 1 else (index, passing)
            is_tight = self.curve[passing].byte_count <= _SIZE_TOLERANCE * self.curve[failing + 1].byte_count
            if passing < len(self.curve) - 1 and (
                is_tight or _RATIO_TOLERANCE <= ratio <= 1 or trial_count >= _MAX_REFINING_TRIALS
            ):
                break
            if 0 < ratio < math.inf and trial_count <= _MAX_PREDICTED_TRIALS:
                # A limit ratio grows with the square root of the squared error.
                target_error = self.curve[index].error * _RATIO_TOLERANCE / ratio**2
                index = bisect.bisect_left(self.curve, -target_error, key=lambda allocation: -allocation.error)
            else:
                index = (failing + passing) // 2
            index = max(min(index, passing - 1), failing + 1)
        return passing

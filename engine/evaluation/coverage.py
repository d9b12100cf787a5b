"""Evaluate a model on the coverage feeds, which exercise what the data does not."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.passes import base, context

from ..data.coverage_feeds import CoverageCase
from ..metrics.functions import is_float
from ..metrics.plan import DEFAULT_RELATIVE_ERROR, AccuracyPlan
from ..metrics.scoring import OutputScore, score_batch
from ..results.measurements import LimitCheck
from .accuracy_evaluator import AccuracyEvaluator
from .baseline import Baseline
from .batch_runner import BatchRunner
from .session_pool import SessionSpec

_RESIZED_TOLERANCE = 2.0
"""A cropped or tiled sample is not a real one, so its error may be this multiple of a limit."""
_MAX_ERROR_GROWTH = 3.0
"""Without a per-sample limit, the error may be this multiple of that on the samples that the feed is derived from."""


@dataclass
class CoverageEvaluator:
    """Selects the coverage feeds that the source model can run, and checks candidates on them."""

    cases: Iterable[CoverageCase]
    runner: BatchRunner
    baseline: Baseline
    accuracy: AccuracyEvaluator
    _records: tuple[base.Coverage, ...] | None = None
    _selected_cases: dict[int, CoverageCase] = field(default_factory=dict)
    _checks: dict[tuple[Hashable, int], list[LimitCheck]] = field(default_factory=dict)

    @property
    def has_selected_feeds(self) -> bool:
        return self._records is not None

    def select_feeds(self) -> tuple[base.Coverage, ...]:
        """Return one record for each case. The first call runs the source model on the feeds."""
        if self._records is None:
            self._records = tuple(record for case in self.cases for record in self._select_feed(case))
        return self._records

    def get_indices(self, *, with_extremes: bool = True) -> list[int]:
        """Return the batch indices of the feeds for accuracy limits, or else of those for equivalence."""
        self.select_feeds()
        cases = self._selected_cases.items()
        return [i for i, case in cases if not (case.is_exact_only if with_extremes else case.kind == "input_range")]

    def check_limits(self, spec: SessionSpec, indices: Sequence[int] | None = None) -> dict[int, list[LimitCheck]]:
        """Return the checks of `spec` on each coverage feed in `indices`, by default on all."""
        indices = self.get_indices() if indices is None else indices
        for index in indices:
            if (spec.cache_key, index) not in self._checks:
                self._checks[spec.cache_key, index] = list(self._check_feed(spec, index))
        return {index: self._checks[spec.cache_key, index] for index in indices}

    def _select_feed(self, case: CoverageCase) -> Iterator[base.Coverage]:
        for batch in case.feeds:
            index = self.runner.add_batch(batch)
            try:
                arrays = self.baseline.compute_outputs(index).values()
            except context.InferenceError:
                continue
            if any(np.isfinite(array).any() if is_float(array) else array.size for array in arrays):
                self._selected_cases[index] = case
                suffix = f" ({batch.sample_names[0]})" if case.kind in ("axis_size", "attention") else ""
                suffix = "" if batch.sample_names[0] == case.subject else suffix
                yield base.Coverage(case.kind, "exercised", case.subject + suffix)
                return
        for fallback in case.fallbacks:
            yield from self._select_feed(fallback)
        if not case.fallbacks:
            text = f"{case.subject}: the source model gives no result on such a feed, or it is too large to run"
            yield base.Coverage(case.kind, "not_covered", text)

    def _check_feed(self, spec: SessionSpec, index: int) -> Iterator[LimitCheck]:
        batch, case = self.runner.get_batch(index), self._selected_cases[index]
        plan = replace(self.baseline.get_or_create_plan(), classifier=None)
        location = f"on the coverage feed with {batch.sample_names[0]}"
        try:
            actual = self.runner.run_batch(spec, index)
        except context.InferenceError as error:
            yield _create_failure("", "changed_shapes", f"unlike the source, it cannot run {location}: {error}")
            return
        samples = score_batch(plan, batch, self.baseline.get_outputs(index), actual)
        for name in plan.outputs:
            scores = [sample.outputs[name] for sample in samples]
            if any(score.new_non_finite for score in scores):
                yield _create_failure(name, "new_non_finite", f"{name!r} has a new NaN or inf {location}")
            elif case.kind != "input_range":  # No accuracy is expected of a blank image, only no overflow.
                yield from self._check_output(spec, plan, case, name, scores, location)

    def _check_output(
        self,
        spec: SessionSpec,
        plan: AccuracyPlan,
        case: CoverageCase,
        name: str,
        scores: Sequence[OutputScore],
        location: str,
    ) -> Iterator[LimitCheck]:
        def create_check(metric: str, value: float, limit: float, ratio: float, stated: bool, bound: str) -> LimitCheck:
            text = f"{metric} of {name!r} is {value:.3g} {location}; {bound}"
            return LimitCheck(name, metric, "coverage", value, limit, ratio, ratio <= 1, stated, text)

        # The limits of a task that generates are on means, which one sample may exceed.
        is_generation = plan.score_samples is not None
        tolerance = _RESIZED_TOLERANCE if case.kind == "axis_size" or is_generation else 1.0
        rules = [
            rule
            for rule in plan.rules
            if rule.output == name
            and (rule.aggregation == "worst" or is_generation)
            and rule.metric.compute_value
            and not rule.metric.is_pooled
        ]
        for rule in rules:
            if not (values := [score.values[rule.metric.name] for score in scores if score.values]):
                continue
            value = min(values) if rule.metric.higher_is_better else max(values)
            ratio = rule.metric.compute_limit_ratio(value, rule.limit) / tolerance
            yield create_check(
                rule.metric.name, value, rule.limit, ratio, rule.is_explicit, f"the limit is {rule.limit:g}"
            )
        if not rules and all("relative_error" in score.values for score in scores):
            value = max(score.error for score in scores)
            if value > DEFAULT_RELATIVE_ERROR:
                source_scores = self.accuracy.compute_scores(spec, case.source_batches, "coverage")
                baseline = source_scores.get_column(name, "error").max()
                limit = max(_MAX_ERROR_GROWTH * tolerance * float(baseline), DEFAULT_RELATIVE_ERROR)
                bound = f"it is {baseline:.3g} on the samples that the feed is derived from"
                yield create_check("relative_error", value, limit, value / limit, False, bound)


def _create_failure(output: str, metric: str, text: str) -> LimitCheck:
    return LimitCheck(output, metric, "coverage", 1, 0, math.inf, passed=False, stated=False, text=text)

"""`burnish optimize`: try the pipelines that suit a target, and keep the best that meets the limits."""

import time
from dataclasses import dataclass, replace
from functools import reduce
from typing import get_args

import onnx_ir as ir

from burnish.passes import Cleanup, ConvTranspose, Fp16, Fuse, Int4, Int8, Tune, base, context, inference, traversal

from ..evaluation.evaluators import Evaluators
from ..pipeline.job import Feeds, open_job
from ..pipeline.pass_manager import PassManager
from ..pipeline.state import PipelineState
from ..recipe.spec import Recipe
from ..results.records import PipelineTrial, Report
from ..support.errors import DataError, InternalError, PassError, RecipeError, TargetError
from ..support.progress import DeadlineExceeded, DeadlineProgress, Progress
from ..targets import pipelines
from ..tasks.generation import GenerationTask
from .optimize_notes import (
    OptimizationGoal,
    generate_search_notes,
    get_speedup_ratio,
    may_be_faster,
    suggest_limit_overrides,
)

PassSequence = tuple[base.Pass, ...]

_MIN_MATRIX_FRACTION = 0.5
"""`int4` is tried if matrices, rather than convolution kernels, hold at least this fraction of the weights."""

_MIN_SIZE_REDUCTION = 0.01
"""A model must be smaller by this fraction to count as smaller."""

_MAX_REMEASUREMENTS = 3
"""The number of further benchmarks of a candidate whose timing stays undecided."""


@dataclass(frozen=True)
class _PipelineCandidate:
    steps: PassSequence
    state: PipelineState | None
    trial: PipelineTrial
    gain: float = 0.0
    """The speed or size ratio over the source, or 0 if the improvement is not significant."""


def optimize_model(
    recipe: Recipe,
    progress: Progress,
    *,
    aim: OptimizationGoal,
    seconds: float,
    cache: bool = True,
    feeds: Feeds | None = None,
) -> Report:
    """`recipe` gives everything but the passes."""
    if recipe.passes or not recipe.evaluate:
        raise RecipeError(
            "`burnish optimize` chooses the passes by evaluating them. To give your own, use `burnish run`."
        )
    if aim not in get_args(OptimizationGoal):
        raise RecipeError(f"There is no aim {aim!r}. {base.format_suggestion(aim, get_args(OptimizationGoal))}")
    recipe = replace(recipe, passes=pipelines.list_shape_passes(recipe.target))
    deadline = DeadlineProgress(progress, time.perf_counter() + seconds)
    with open_job(recipe, deadline, cache=cache, feeds=feeds, lossy=True) as job:
        report_writer = job.create_run_writer()
        assert job.evaluators is not None
        search = _PipelineSearch(recipe, job.pass_manager, job.evaluators, aim, deadline)
        best = search.run()
        trials = tuple(replace(candidate.trial, chosen=candidate is best) for candidate in search.candidates)
        notes = generate_search_notes(trials, aim, has_timed_out=search.has_timed_out, is_timed=not recipe.simulate)
        job.set_search_result(best.steps, trials, (*search.describe_settings_gain(best), *notes))
        assert best.state is not None
        return job.publish_result(report_writer, job.pass_manager.finalize_state(best.state))


class _PipelineSearch:
    has_timed_out = False

    def __init__(
        self,
        recipe: Recipe,
        manager: PassManager,
        evaluators: Evaluators,
        aim: OptimizationGoal,
        deadline: DeadlineProgress,
    ) -> None:
        self._manager, self._limits, self._evaluators = manager, evaluators.limits, evaluators
        self._target, self._aggregation = recipe.target.target, recipe.accuracy.over or "worst"
        self._goal, self._deadline, self._recipe = aim, deadline, recipe
        self._source = manager.evaluate_source()
        self.candidates = [self._create_candidate((), self._source)]

    def run(self) -> _PipelineCandidate:
        """Exact passes come first and once. Each lossy pass starts from their result, and tuning from the best."""
        common = reduce(self._append_exact_pass, (*self._recipe.passes, Cleanup()), self.candidates[0])
        assert common.state is not None
        steps = pipelines.list_compatibility_passes(self._target, common.state.model)
        common = reduce(self._append_exact_pass, steps, common)
        assert common.state is not None
        model = common.state.model.clone()
        inference.annotate_model(model)
        transposed = [node for node in traversal.iter_nodes(model.graph) if traversal.is_op(node, "ConvTranspose")]
        if any(map(self._target.capabilities.find_unsupported_reasons, transposed)):
            common = self._append_exact_pass(common, ConvTranspose())
        elif transposed and self._goal == "speed" and not self._recipe.simulate:
            # An explicit mode, where `auto` would choose by timing and so might choose another when the recipe is run.
            rewritten = self._append_exact_pass(common, ConvTranspose(mode="subpixel"))
            if rewritten.gain and rewritten.trial.speedup and rewritten.trial.speedup.low > common.gain:
                common = rewritten
        if self._goal == "speed":
            common = self._append_exact_pass(common, Fuse())
        if self._goal == "speed" and self._recipe.simulate:
            candidates = (self._try_pass(common, step) for step in pipelines.list_preferred_passes(self._target))
            return next((candidate for candidate in candidates if candidate.trial.within_limits), common)
        for step in self._list_lossy_passes(model):
            candidate = self._try_pass(common, step)
            if isinstance(step, Int4) and candidate.trial.within_limits and self._is_fp16_useful:
                self._try_pass(candidate, Fp16())
            # If the search gave up speed for accuracy, show what a looser limit would buy.
            is_partial = candidate.state and not _is_fully_quantized(candidate.state)
            if isinstance(step, Int8) and self._goal == "speed" and is_partial:
                self._try_pass(common, replace(step, search=False))
        if self._goal == "size":
            return self._find_best()
        best = self._decide_timings()
        if best.state and not best.state.result_row.refusal:
            self._try_pass(best, Tune(seconds=max(min(Tune().seconds, self._deadline.remaining_seconds / 2), 1)))
        return self._confirm_best()

    def describe_settings_gain(self, best: _PipelineCandidate) -> tuple[str, ...]:
        """Return a note if `best` is faster than the source only through the settings that `tune` chose."""
        if best.state is None or not best.steps or not isinstance(best.steps[-1], Tune):
            return ()
        untuned = next(candidate for candidate in self.candidates if candidate.steps == best.steps[:-1])
        if untuned.gain or (untuned.trial.speedup and not untuned.trial.speedup.is_decided()):
            return ()
        model = "the model itself is not measurably faster" if untuned.steps else "the model is unchanged"
        return (
            f"The gain lies in the session settings alone ({best.state.rows[-1].summary}): {model}. "
            "Your application gets it only if it applies those settings.",
        )

    def _append_exact_pass(self, start: _PipelineCandidate, step: base.Pass) -> _PipelineCandidate:
        """The candidate after an exact pass, or `start` again if that failed or changed nothing."""
        candidate = self._try_pass(start, step)
        state = candidate.state
        return (
            candidate
            if state and not state.has_failed and any(row.has_model for row in state.last_pass_rows)
            else start
        )

    @property
    def _is_fp16_useful(self) -> bool:
        """On the CPU, fp16 only saves space."""
        return self._goal == "size" or not self._target.is_cpu

    def _list_lossy_passes(self, model: ir.Model) -> PassSequence:
        """The cheaper passes come first, in case of a timeout."""
        steps: list[base.Pass] = [Fp16(), Int8(aim=self._goal)] if self._is_fp16_useful else [Int8()]
        # On the CPU, MatMulNBits is faster than int8 kernels only in decode steps.
        may_gain = self._is_fp16_useful or isinstance(self._manager.task, GenerationTask)
        has_kernels = self._target.capabilities.weight_only.form
        if may_gain and has_kernels and _compute_matrix_fraction(model) >= _MIN_MATRIX_FRACTION:
            steps.append(Int4())
        return tuple(steps)

    def _try_pass(self, start: _PipelineCandidate, step: base.Pass) -> _PipelineCandidate:
        assert start.state is not None
        steps = (*start.steps, step)
        try:
            with self._deadline.enforce_deadline():
                state = self._manager.apply_pass(start.state, steps)
            candidate = self._create_candidate(steps, state)
        except DeadlineExceeded:
            candidate, self.has_timed_out = _create_unmeasured(steps, None, "timed out"), True
        except (PassError, InternalError, DataError, TargetError, context.InferenceError) as error:
            candidate = _create_unmeasured(steps, None, str(error).partition("\n")[0])
        self.candidates.append(candidate)
        return candidate

    def _create_candidate(self, steps: PassSequence, state: PipelineState) -> _PipelineCandidate:
        row, last = state.result_row, state.rows[-1]
        if not any(row is other for other in state.last_pass_rows) or row.accuracy is None:
            return _create_unmeasured(steps, state, (last.failures or [last.summary or "no change"])[0])
        if not state.has_failed and row.kind != "lossy":
            row = self._limits.check_accuracy(row, lossy=state.is_lossy)
        row = self._recipe.placement.check_row(row, self._target)
        accuracy = row.accuracy
        assert accuracy is not None
        latency = row.latency if steps else self._manager.measure_source_latency(row, row).latency
        comparison = latency and latency.get_comparison(state.settings.io_binding)
        limit_overrides = suggest_limit_overrides(accuracy.failed_checks) if row.failures else ()
        trial = PipelineTrial(
            name=_format_pipeline_name(steps),
            size_bytes=row.size_bytes,
            error=getattr(accuracy.relative_error, self._aggregation, None),
            witness=accuracy.witness,
            checks=accuracy.checks,
            median_ms=comparison.timing.median_ms if comparison else None,
            speedup=comparison.speedup if comparison else None,
            within_limits=not (row.failures or row.unchecked or row.refusal),
            needs=limit_overrides,
            note="" if limit_overrides else next(iter((*row.failures, *row.unchecked)), row.refusal or ""),
        )
        return _PipelineCandidate(steps, state, trial, self._compute_gain(trial) if steps else 0)

    def _compute_gain(self, trial: PipelineTrial) -> float:
        source = self._source.result_row
        if self._goal == "size":
            smaller = trial.size_bytes < (1 - _MIN_SIZE_REDUCTION) * source.size_bytes
            return source.size_bytes / trial.size_bytes if smaller or source.refusal else 0
        if source.refusal:  # Any model that runs is an improvement.
            return 1 / trial.median_ms if trial.median_ms else 0
        return trial.speedup.ratio if trial.speedup and trial.speedup.is_faster else 0

    def _find_best(self) -> _PipelineCandidate:
        eligible = [candidate for candidate in self.candidates if candidate.gain and candidate.trial.within_limits]
        return max(eligible, key=lambda candidate: candidate.gain, default=self.candidates[0])

    def _decide_timings(self) -> _PipelineCandidate:
        """Benchmark again each candidate that is undecided and may be faster than the best. Return the best."""
        for candidate in sorted(self.candidates, key=lambda candidate: -get_speedup_ratio(candidate.trial)):
            if may_be_faster(candidate.trial, self._find_best().trial) and self._deadline.remaining_seconds > 0:
                self._remeasure_candidate(candidate)
        return self._find_best()

    def _confirm_best(self) -> _PipelineCandidate:
        """The minimum of several noisy timings is biased, so benchmark the best candidate again."""
        while (best := self._find_best()).steps:
            if (remeasured := self._remeasure_candidate(best)).gain:
                return remeasured
        return best

    def _remeasure_candidate(self, candidate: _PipelineCandidate) -> _PipelineCandidate:
        """Replace `candidate` by the first of its new benchmarks that is decided. If none is, it stays."""
        state = candidate.state
        assert state is not None
        benchmark = state.select_evaluators(self._evaluators).benchmark
        for _ in range(_MAX_REMEASUREMENTS):
            row = replace(state.result_row, latency=benchmark.measure_latency(state.model, state.settings))
            remeasured = self._create_candidate(candidate.steps, state.with_result_row(row))
            if remeasured.trial.speedup is None or remeasured.trial.speedup.is_decided():
                self.candidates = [remeasured if other is candidate else other for other in self.candidates]
                return remeasured
        return candidate


def _create_unmeasured(steps: PassSequence, state: PipelineState | None, note: str) -> _PipelineCandidate:
    return _PipelineCandidate(steps, state, PipelineTrial(name=_format_pipeline_name(steps), note=note))


def _compute_matrix_fraction(model: ir.Model) -> float:
    tensors = [tensor for _, tensor in traversal.get_large_initializers(model)]
    return sum(tensor.size for tensor in tensors if len(tensor.shape) == 2) / max(
        sum(tensor.size for tensor in tensors), 1
    )


def _is_fully_quantized(state: PipelineState) -> bool:
    """Whether int8 kept its first trial model, which has every node quantized."""
    return not state.has_failed and all(row.counts.get("trial_models") == 1 for row in state.last_pass_rows)


def _format_pipeline_name(steps: PassSequence) -> str:
    names = [step.name + (" (no search)" if isinstance(step, Int8) and not step.search else "") for step in steps]
    return " + ".join(names) or "source"

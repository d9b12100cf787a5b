"""The loop over passes: run each, then validate, measure and check its result."""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.passes import base, context, traversal

from ..models.bundle import ModelBundle
from ..models.export.spec import GENERATION_TASKS
from ..models.reader import get_model_files
from ..models.validation import (
    get_interface,
    list_interface_changes,
)
from ..recipe.spec import Recipe
from ..results.records import ComponentSize, Row
from ..runtime.predicted_placement import apply_compiler_placement
from ..support.errors import TargetError
from ..support.files import compute_total_size
from ..tasks.base import Task
from .component_selection import allocate_components, check_component_names, sum_other_component_bytes
from .edits import EditedSource
from .pass_context import PassContext
from .pass_runner import run_pass
from .state import PipelineState
from .step_cache import StepCache
from .validation import ModelValidator

if TYPE_CHECKING:
    from ..evaluation.evaluators import Evaluators

_MIN_GROWTH_BYTES = 4096
_MAX_SLOWDOWN_RATIO, _MIN_SLOWDOWN_MS = 0.97, 0.05
"""A smaller slowdown is within the variation between two sessions of one model."""


@dataclass
class PassManager:
    recipe: Recipe
    source: ModelBundle
    task: Task
    base_context: PassContext
    evaluators: Evaluators | None
    step_cache: StepCache | None
    edits: EditedSource

    def __post_init__(self) -> None:
        self._validators = {
            name: ModelValidator(self.recipe, get_model_files(model)[0], self.base_context)
            for name, model in self.source.components.items()
        }
        generates = self.task.name in GENERATION_TASKS
        check_component_names(self.recipe.passes, list(self.source.components), generates=generates)

    def run_passes(self) -> PipelineState:
        state, passes = self.evaluate_source(), self.recipe.passes
        for count in range(1, len(passes) + 1):
            state = self.apply_pass(state, passes[:count])
        return self.finalize_state(state)

    def evaluate_source(self) -> PipelineState:
        """Return the initial state, whose row has the source's own error on the target."""
        state = PipelineState(self.source, self.recipe.target.settings, (), component=self.task.main_component)

        def measure_source() -> PipelineState:
            row = Row(name="source", kind="source", status="measured")
            row = row.with_components(measure_component_sizes(self.edits.original))
            if self.evaluators:
                row = self.evaluators.model.measure_model(row, state.model, state.settings)
            return state.with_row(replace(row, notes=(*self.edits.notes, *row.notes)))

        return self.step_cache.get_or_compute_step((), state, measure_source) if self.step_cache else measure_source()

    def apply_pass(self, state: PipelineState, steps: tuple[base.Pass, ...]) -> PipelineState:
        """Apply the last of `steps` to `state`, the result of the others, with one row for each of its components.

        After a failure, no pass runs.
        """
        step, settings, state = steps[-1], state.settings, replace(state, last_pass_index=len(state.rows))
        fractions = allocate_components(step, state.rows[0].components, self.task.main_component)
        declined_rows = {}
        for component, budget_fraction in fractions.items():
            label = component if len(self.source.components) > 1 else None
            row = Row(name=step.name, kind="exact" if step.exact else "lossy", status="not_run", component=label)
            if state.has_failed:
                state = state.with_row(row)
                continue
            state = replace(state, component=component)
            compute = partial(self._compute_step, state, step, row, budget_fraction)
            state = self.step_cache.get_or_compute_step(steps, state, compute) if self.step_cache else compute()
            if (row := state.rows[-1]).failures and row.status == "unchanged":
                # The pass fails only if it can convert none of the components.
                declined_rows[len(state.rows) - 1] = row
                row = replace(row, failures=(), notes=(*row.notes, *row.failures))
                state = replace(state, rows=(*state.rows[:-1], row))
        if not any(row.status == "changed" for row in state.last_pass_rows):
            return replace(state, rows=tuple(declined_rows.get(index, row) for index, row in enumerate(state.rows)))
        return replace(state, applied_passes=(*state.applied_passes, step)) if state.settings == settings else state

    def finalize_state(self, state: PipelineState) -> PipelineState:
        """Time the source, and check the final model against every limit."""
        if self.evaluators is None:
            if state.result_row.kind == "source":
                for validator in self._validators.values():
                    validator.check_source()
            return state
        if state.result_row.refusal and not state.has_failed:
            raise TargetError(state.result_row.refusal, "model_rejected")
        state = replace(state, rows=(self.measure_source_latency(state.rows[0], state.result_row), *state.rows[1:]))
        row = apply_compiler_placement(state.result_row, state.rows)
        row = state.select_evaluators(self.evaluators).limits.check_result(
            row, state.model, state.settings, lossy=state.is_lossy, has_failed=state.has_failed
        )
        return state.with_result_row(row)

    def measure_source_latency(self, row: Row, result: Row) -> Row:
        """Return the source's `row` with its latency from the benchmark of `result`, and its profile if asked."""
        if self.evaluators is None or self.recipe.simulate or row.refusal:
            return row
        if self.recipe.profile:
            source = self.source.components[self.task.main_component]
            row = replace(row, profile=self.evaluators.diagnostics.profile_model(source, self.base_context.settings))
        return replace(row, latency=self.evaluators.benchmark.measure_source_latency(result.latency))

    def _compute_step(self, state: PipelineState, step: base.Pass, row: Row, budget_fraction: float) -> PipelineState:
        start, original_interface = time.perf_counter(), get_interface(state.model)
        self.base_context.set_status(row.title)
        evaluators = state.select_evaluators(self.evaluators) if self.evaluators else None
        bench = evaluators.create_pass_evaluator(state.settings, row.title, budget_fraction) if evaluators else None
        shapes = self.evaluators.pool.shape_ranges if self.evaluators else None
        pass_context = replace(self.base_context, settings=state.settings, bench=bench, shape_ranges=shapes)
        pass_context = replace(pass_context, other_component_bytes=sum_other_component_bytes(step, state))
        # Without evaluation nothing is compared or undone, so the pass can have the only copy.
        outcome = self.edits.get_outcome(step, state.model, bench) or run_pass(
            step, state.model.clone() if bench else state.model, pass_context
        )
        row = replace(
            row.with_components(state.result_row.components),
            status="changed" if outcome.changed or outcome.settings else "unchanged",
            summary=outcome.summary,
            counts=dict(outcome.counts),
            shares=dict(outcome.shares),
            findings=tuple(outcome.findings),
            notes=tuple(outcome.notes),
            failures=(outcome.failure,) if outcome.failure else (),
            unchecked=tuple(outcome.unchecked),
            coverage=tuple(outcome.coverage),
            size_curve=tuple(outcome.size_curve),
        )
        model = outcome.model if outcome.changed else state.model
        if outcome.changed:
            row = self._validators[state.component].validate_result(row, state.component, model)
            changes = list_interface_changes(original_interface, get_interface(model), step.may_change())
            row = replace(row, failures=(*row.failures, *changes))
        after = replace(
            state,
            bundle=state.bundle.with_component(state.component, model),
            settings=outcome.settings or state.settings,
            artifacts=outcome.artifacts or (() if outcome.changed else state.artifacts),
        )
        if row.component and outcome.artifacts:
            kept = (file for file in state.artifacts if file.parent.name != row.component)
            after = replace(after, artifacts=(*kept, *_move_to_subdirectory(outcome.artifacts, row.component)))
        if outcome.changed and state.artifacts:
            row = replace(row, notes=(*row.notes, "The compiled files predate this pass: put `compile` last."))
        if row.status == "changed" and not row.failures:
            row = self._evaluate_result(row, step, state, after, outcome.unseen, evaluators, bench)
        after = state if row.status == "undone" else after
        if bench and bench.is_timing_dependent:
            is_undecided = state.has_undecided_timing or bench.has_undecided_timing
            after = replace(after, is_timing_dependent=True, has_undecided_timing=is_undecided)
        return after.with_row(replace(row, seconds=time.perf_counter() - start))

    def _evaluate_result(
        self,
        row: Row,
        step: base.Pass,
        before: PipelineState,
        after: PipelineState,
        holdout: tuple[int, ...],
        evaluators: Evaluators | None,
        bench: context.PassEvaluator | None,
    ) -> Row:
        previous = before.result_row
        if bench and after.model is before.model and after.settings == before.settings and previous.kind == "exact":
            # Consecutive edits share one baseline, which has been measured.
            measurements = {key: getattr(previous, key) for key in ("accuracy", "latency", "placement", "refusal")}
            return replace(row, **measurements)
        can_time = bench is not None and bench.is_on_target
        if step.keep_if == "faster" and not can_time:
            row = replace(row, notes=(*row.notes, "`keep_if: faster` needs a run on the target, so the pass was kept."))
        if evaluators is None or bench is None:
            return row
        undone = Row(name=row.name, kind=row.kind, status="undone", component=row.component)
        keep_if = "always" if before.result_row.refusal else step.keep_if
        objectives = step.get_objectives() if keep_if == "auto" else ()
        try:
            if keep_if == "faster" and can_time:
                speedup = bench.measure_speedup(after.model, before.model, after.settings)
                if not speedup.is_faster:
                    return replace(undone, summary=f"reverted: not measurably faster, speedup {speedup}")
            if "size" in objectives and _has_grown(before, after, row):
                sizes = f"{row.size_bytes:,} bytes, from {before.result_row.size_bytes:,}"
                return replace(undone, summary=f"reverted: larger ({sizes})")
            row = evaluators.model.measure_model(row, after.model, after.settings, holdout)
            if "speed" in objectives and (slowdown := _find_slowdown(before, after, row, bench)):
                return replace(undone, summary=f"reverted: slower, speedup {slowdown}")
            if not step.exact:
                return evaluators.limits.check_accuracy(row, lossy=True)
            if after.model is before.model:
                return row
            return evaluators.equivalence.check_pass(row, before.model, after.model, after.settings)
        except context.InferenceError as error:
            return replace(row, failures=(*row.failures, f"ONNX Runtime cannot run the result on the CPU: {error}"))


def measure_component_sizes(bundle: ModelBundle) -> dict[str, ComponentSize]:
    """`bundle` must be as it was read from its files."""
    return {
        name: ComponentSize(compute_total_size(get_model_files(model)), traversal.count_nodes(model))
        for name, model in bundle.components.items()
    }


def _move_to_subdirectory(files: tuple[Path, ...], name: str) -> list[Path]:
    """The compiler gives the files of every component the same names."""
    for file in files:
        (file.parent / name).mkdir(exist_ok=True)
    return [file.rename(file.parent / name / file.name) for file in files]


def _has_grown(before: PipelineState, after: PipelineState, row: Row) -> bool:
    """Whether the file and its weights both grew. A few more nodes or small constants do not count."""
    old, new = (
        sum(tensor.nbytes for _, tensor in traversal.iter_initializers(state.model)) for state in (before, after)
    )
    return new > old + _MIN_GROWTH_BYTES and row.size_bytes > before.result_row.size_bytes


def _find_slowdown(
    before: PipelineState, after: PipelineState, row: Row, bench: context.PassEvaluator
) -> context.Speedup | None:
    """Return the speedup of the pass's result over its input if it is measurably below 1 on real hardware."""
    if row.latency is None or (row.placement and row.placement.emulated):
        return None
    previous = before.result_row.latency
    comparison = row.latency.get_comparison(after.settings.io_binding)
    previous_speedup = previous and previous.get_comparison(before.settings.io_binding).speedup
    if comparison.speedup and comparison.speedup.low > (previous_speedup.high if previous_speedup else 1):
        return None
    speedup = bench.measure_speedup(after.model, before.model, after.settings)
    slowdown_ms = comparison.timing.median_ms * (1 - speedup.ratio)
    return (
        speedup
        if speedup.is_slower and speedup.ratio < _MAX_SLOWDOWN_RATIO and slowdown_ms > _MIN_SLOWDOWN_MS
        else None
    )

"""Cache the pipeline state after each pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.passes import base, capabilities

from ..cache.keys import compute_key
from ..models.reader import read_model
from ..models.writer import write_model
from ..results.codec import from_json, to_json
from ..results.records import Row
from ..support.environment import get_machine_id
from .run_cache import RunCache
from .state import PipelineState

if TYPE_CHECKING:
    from ..evaluation.evaluators import Evaluators

_MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class _CachedStep:
    row: Row
    settings: capabilities.SessionSettings
    artifacts: tuple[str, ...]
    is_timing_dependent: bool
    machine_id: str


@dataclass
class StepCache:
    cache: RunCache
    evaluators: Evaluators

    def get_or_compute_step(
        self, steps: tuple[base.Pass, ...], before: PipelineState, compute: Callable[[], PipelineState]
    ) -> PipelineState:
        """Return the state after the last of `steps`, or after the source's row if `steps` is empty."""
        key = compute_key(self.cache.compute_step_key(steps), before.component)
        self.cache.check_model_unchanged()
        if before.has_undecided_timing:
            return compute()
        if (state := self._fetch_step(key, before)) is None:
            state = compute()
            self._store_step(key, before, state)
        return state

    def _fetch_step(self, key: str, before: PipelineState) -> PipelineState | None:
        directory = self.cache.fetch_entry(key)
        if directory is None:
            return None
        saved = from_json(_CachedStep, (directory / "step.json").read_bytes())
        is_other_machine = saved.machine_id != get_machine_id()
        if is_other_machine and saved.is_timing_dependent:
            return None
        model = read_model(directory / _MODEL_FILE) if (directory / _MODEL_FILE).exists() else before.model
        bundle = before.bundle.with_component(before.component, model)
        artifacts = tuple(directory / "artifacts" / name for name in saved.artifacts)
        state, row = replace(before, bundle=bundle, settings=saved.settings, artifacts=artifacts), saved.row
        state = replace(state, is_timing_dependent=saved.is_timing_dependent)
        if row.latency and (is_other_machine or not self.cache.recipe.latency.is_reusable(row.latency)):
            benchmark = state.select_evaluators(self.evaluators).benchmark
            row = replace(row, latency=benchmark.measure_latency(state.model, state.settings))
        return state.with_row(replace(row, cached=True))

    def _store_step(self, key: str, before: PipelineState, after: PipelineState) -> None:
        row, changed = after.rows[-1], after.model is not before.model
        # A provider crash may not recur, and an invalid model may not load.
        if row.refusal or (changed and row.accuracy is None) or after.has_undecided_timing:
            return

        def write_entry(directory: Path) -> None:
            if changed:
                write_model(after.model, directory / _MODEL_FILE)
            names = tuple(after.copy_artifacts(directory / "artifacts"))
            saved = _CachedStep(row, after.settings, names, after.is_timing_dependent, get_machine_id())
            (directory / "step.json").write_text(to_json(saved), encoding="utf-8")

        self.cache.store_entry(key, row.size_bytes if changed else 0, write_entry)

"""Per-node profiles, per-layer errors and saved outputs of a model."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from burnish.passes import capabilities, context

from ..results.divergence import Divergence
from ..results.measurements import Accuracy
from ..results.profile import Profile
from ..results.records import Row
from ..support.errors import TargetError
from ..support.progress import Progress
from ..tasks.base import Call
from .baseline import Baseline
from .batch_runner import BatchRunner, build_feed
from .bundle_specs import BundleSpecFactory
from .divergence import compute_divergence
from .latency_benchmark import find_median_batch
from .profiler.measurement import measure_profile
from .session_pool import SessionPool, SessionSpec


@dataclass
class Diagnostics:
    pool: SessionPool
    runner: BatchRunner
    specs: BundleSpecFactory
    baseline: Baseline
    directory: Path
    progress: Progress

    def profile_model(self, model: ir.Model, settings: capabilities.SessionSettings) -> Profile:
        """Time each node on the batch that the latency benchmark uses."""
        spec = self.specs.get_deployment_spec(model, settings)
        return self._profile_feed(spec, self.runner.get_feed(spec, find_median_batch(self.runner.dataset)), None)

    def profile_phases(
        self, model: ir.Model, settings: capabilities.SessionSettings, run_count: int | None
    ) -> Iterator[tuple[Call, Profile]]:
        """Time each node in each timed call of the first batch, such as the encoder, the prefill and a decode step."""
        spec = self.specs.get_deployment_spec(model, settings)
        for call in self.runner.get_timed_calls(spec, 0):
            part = spec.component_specs[call.component]
            yield call, self._profile_feed(part, build_feed(part, call.feed, 0), run_count)

    def attach_profile(self, row: Row, model: ir.Model, settings: capabilities.SessionSettings) -> Row:
        """Return `row` with the time of each node and the error of each layer."""
        assert row.accuracy is not None
        profile = self.profile_model(model, settings) if row.latency else None
        divergence = row.divergence or self._trace_divergence(model, settings, row.accuracy)
        return replace(row, profile=profile, divergence=divergence)

    def attach_failure_cause(self, row: Row, model: ir.Model, settings: capabilities.SessionSettings) -> Row:
        """Return `row` with the node at which its error starts."""
        assert row.accuracy is not None
        divergence, generation = self._trace_divergence(model, settings, row.accuracy), row.accuracy.generation
        causes = [str(generation.first_divergent_step)] if generation and generation.first_divergent_step else []
        if divergence and (layer := divergence.first_overflow):
            causes.append(f"the first node that overflows to inf or NaN is {layer.node!r} ({layer.op_type})")
        elif divergence and (layer := divergence.first_jump):
            causes.append(f"the error first jumps at {layer.node!r} ({layer.op_type}), to {layer.relative_error:.2g}")
        return replace(row, failures=(*row.failures, *causes), divergence=divergence)

    def iter_test_cases(
        self, model: ir.Model, settings: capabilities.SessionSettings
    ) -> Iterator[tuple[context.Tensors, context.Tensors, context.Tensors]]:
        """Yield each batch's feed, reference outputs and outputs of `model`, in the types that the runtime returns."""
        indices, reference = range(len(self.runner.dataset)), self.runner.get_source_spec()
        runs = self.runner.run_batches(self.specs.get_accuracy_spec(model, settings), indices)
        for index, (batch, outputs) in enumerate(self.progress.track_items(runs, "saving outputs", len(indices))):
            stored = batch.expected_outputs if self.baseline.is_stored else None
            yield batch.feed, stored or self.runner.run_batch(reference, index), outputs

    def _profile_feed(self, spec: SessionSpec, feed: context.Tensors, run_count: int | None) -> Profile:
        self.progress.set_status("Profiling")
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        return measure_profile(spec.model, partial(self.pool.create_session, spec, directory), feed, runs=run_count)

    def _trace_divergence(
        self, model: ir.Model, settings: capabilities.SessionSettings, accuracy: Accuracy
    ) -> Divergence | None:
        """Return the error of each layer on the worst sample, or None if the models cannot be instrumented."""
        self.progress.set_status("Tracing error by layer")
        index = accuracy.worst[0].batch if accuracy.worst else 0
        try:
            candidate = self.specs.get_accuracy_spec(model, settings)
            if (reference := self.baseline.spec.component_specs.get(candidate.component)) is None:
                return None
            feeds = [self.runner.get_timed_feeds(spec, index) for spec in (reference, candidate)]
            self.pool.close()
            return compute_divergence(
                reference.model,
                candidate.model,
                partial(self.pool.create_probe_session, reference),
                partial(self.pool.create_probe_session, candidate),
                list(zip(*feeds, strict=False)),
            )
        except context.InferenceError, TargetError:
            return None

"""The latency of models on the target."""

import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from timeit import timeit

import numpy as np
import onnx_ir as ir

from burnish.passes import capabilities

from ..data.dataset import Dataset
from ..metrics.generation import GenerationOutputs
from ..recipe.spec import LatencySpec
from ..results.measurements import GenerationLatency, Latency, LatencyComparison
from ..support.errors import TargetError
from ..support.progress import Progress
from ..support.temporary_directory import create_machine_lock
from ..targets.registry import Target
from ..tasks.base import Call, Phase
from ..tasks.generation import GenerationTask
from . import latency
from .batch_runner import BatchRunner, build_feed
from .bundle_specs import BundleSpecFactory
from .generation_latency import GenerationTimer, summarize_generation_latency
from .session_pool import SessionPool, SessionSpec

_SAMPLED_BATCH_COUNT = 15
_MAX_EMULATED_RUN_SECONDS = 1
_SHARED_ENCODER_RUN_COUNT = 3


def find_median_batch(dataset: Dataset) -> int:
    """Return the index of the batch of median size among an evenly spaced sample of `dataset`."""
    indices = range(0, len(dataset), max(len(dataset) // _SAMPLED_BATCH_COUNT, 1))
    ranked = sorted(indices, key=lambda index: sum(getattr(value, "size", 0) for value in dataset[index].feed.values()))
    return ranked[len(ranked) // 2]


@dataclass
class LatencyBaseline:
    """The source on the target, with the provider's defaults."""

    get_spec: Callable[[], SessionSpec]
    is_available: bool
    """False for stored outputs, and once the target has rejected the source."""
    encoder_seconds: dict[Hashable, float] = field(default_factory=dict)


@dataclass
class LatencyBenchmark:
    """Times models on one batch of median size, interleaved with the source if the target runs that."""

    target: Target
    limits: LatencySpec
    baseline: LatencyBaseline
    pool: SessionPool
    runner: BatchRunner
    specs: BundleSpecFactory
    progress: Progress

    def measure_latency(self, model: ir.Model, settings: capabilities.SessionSettings) -> Latency | None:
        """None on an emulated device that is too slow to benchmark."""
        self.progress.set_status("Measuring latency")
        spec = self.specs.get_deployment_spec(model, settings)
        if self._is_slow_emulation(spec):
            return None
        if self.baseline.is_available:
            try:
                self.runner.get_startup_times(self.baseline.get_spec(), self._batch_index)
            except TargetError:
                self.baseline.is_available = False
        baseline = self.baseline.get_spec() if self.baseline.is_available else None
        return self._measure_spec(spec, baseline)

    def measure_source_latency(self, paired: Latency | None) -> Latency | None:
        """Return the source's side of `paired`, so that the two rows agree. If it has none, time the source alone."""
        spec = self.baseline.get_spec()
        if paired is None or paired.host.baseline is None:
            return None if self._is_slow_emulation(spec) else self._measure_spec(spec, None)
        load_seconds, first_seconds = self.runner.get_startup_times(spec, self._batch_index)
        return replace(paired.select_baseline(), load_ms=load_seconds * 1000, first_run_ms=first_seconds * 1000)

    def compare_latency(self, spec: SessionSpec, baseline: SessionSpec) -> LatencyComparison:
        """Time each with its own IO binding setting. A pass decides by the result, so this takes twice `seconds`."""
        io_binding = spec.settings.io_binding, baseline.settings.io_binding
        return self._compare_with_lock(spec, baseline, io_binding, LatencySpec(seconds=2 * self.limits.seconds))[0]

    def is_emulated(self, spec: SessionSpec) -> bool:
        return not self.target.is_cpu and self.pool.get_session(spec).placement.emulated

    def _is_slow_emulation(self, spec: SessionSpec) -> bool:
        """Dozens of such runs would take minutes, for a latency that says nothing of the hardware."""
        if not self.is_emulated(spec):
            return False
        calls = self.runner.get_timed_calls(spec, self._batch_index)
        run_call = self.runner.bind_sessions(spec, self._batch_index, reuses_encoder=False)
        # The first run of a shape may also compile shaders, so a slow one is repeated.
        return all(timeit(lambda: list(map(run_call, calls)), number=1) > _MAX_EMULATED_RUN_SECONDS for _ in range(2))

    @cached_property
    def _batch_index(self) -> int:
        return find_median_batch(self.runner.dataset)

    def _measure_spec(self, spec: SessionSpec, baseline: SessionSpec | None) -> Latency:
        load_seconds, first_seconds = self.runner.get_startup_times(spec, self._batch_index)
        host, generation = self._compare_with_lock(spec, baseline, (False, False), self.limits)
        on_device = generation_on_device = None
        if self.target.memory_type != "cpu":
            on_device, generation_on_device = self._compare_with_lock(spec, baseline, (True, True), self.limits)
        return Latency(
            provider=self.target.provider,
            inputs=self._describe_inputs(spec, generation),
            load_ms=load_seconds * 1000,
            first_run_ms=first_seconds * 1000,
            host=host,
            on_device=on_device,
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
            generation=generation,
            generation_on_device=generation_on_device,
        )

    def _describe_inputs(self, spec: SessionSpec, generation: GenerationLatency | None) -> str:
        index = self._batch_index
        feed = self.runner.get_batch(index).feed if generation else self.runner.get_feed(spec, index)
        shapes = [f"{name} {list(value.shape)}" for name, value in feed.items() if isinstance(value, np.ndarray)]
        return ", ".join([*shapes, *([f"{generation.new_tokens} generated tokens"] if generation else [])])

    def _compare_with_lock(
        self, spec: SessionSpec, baseline: SessionSpec | None, io_binding: tuple[bool, bool], limits: LatencySpec
    ) -> tuple[LatencyComparison, GenerationLatency | None]:
        reference, task = self.runner.get_reference(self._batch_index), spec.task or self.runner.task
        token_count = GenerationOutputs(**reference).step_count if reference else 0
        timers = GenerationTimer(token_count), GenerationTimer(token_count)
        # Computing the feeds may open sessions, which must not evict those that are being timed.
        calls, *_ = [self.runner.get_timed_calls(each, self._batch_index) for each in (spec, baseline) if each]
        create_timer = partial(self._create_warm_timer, spec, baseline, io_binding[0], timers[0])
        with create_machine_lock("latency"):
            if baseline is None:
                comparison = latency.measure_standalone(create_timer(), limits.seconds)
            else:
                create_baseline_timer = partial(self._create_warm_timer, baseline, spec, io_binding[1], timers[1])
                if any(part.is_large for each in (spec, baseline) for part in each.component_specs.values()):
                    comparison = latency.measure_in_blocks(create_timer, create_baseline_timer, limits)
                else:
                    comparison = latency.measure_interleaved(create_timer(), create_baseline_timer(), limits)
        if not isinstance(task, GenerationTask):
            return comparison, None
        return comparison, summarize_generation_latency(task, calls, *timers)

    def _create_warm_timer(
        self, spec: SessionSpec, other: SessionSpec | None, io_binding: bool, generation: GenerationTimer
    ) -> latency.Timer:
        """An encoder that `spec` shares with `other` cannot affect which is faster, so it is timed once in a job."""
        timers: dict[Phase, latency.Timer] = {}
        parts = spec.component_specs

        def create_timer(call: Call) -> latency.Timer:
            session = self.pool.get_session(parts[call.component], parts.values())
            timer = session.create_timer(
                build_feed(parts[call.component], call.feed, self._batch_index), bound=io_binding
            )
            latency.run_warmup(timer)
            return timer

        for call in self.runner.get_timed_calls(spec, self._batch_index):
            if call.phase == "encode" and other and parts[call.component] in other.component_specs.values():
                key, seconds = (parts[call.component].session_key, io_binding), self.baseline.encoder_seconds
                if key not in seconds:
                    timer = create_timer(call)
                    seconds[key] = statistics.median(timer() for _ in range(_SHARED_ENCODER_RUN_COUNT))
                timers[call.phase] = partial(float, seconds[key])
            else:
                timers[call.phase] = create_timer(call)
        return timers.get("forward") or generation.combine_timers(timers)

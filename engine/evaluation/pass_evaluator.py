"""The measurements that a pass can ask for."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from burnish.passes import capabilities, context

from ..data.dataset import Dataset
from ..metrics.aggregation import aggregate_scores
from ..metrics.trial_evaluation import evaluate_trial
from ..support.progress import Progress
from ..targets.registry import Target
from ..tasks import sampling
from ..tasks.generation import GenerationTask
from .accuracy_evaluator import AccuracyEvaluator
from .baseline import Baseline
from .batch_runner import BatchRunner, complete_run
from .bundle_specs import BundleSpecFactory
from .coverage import CoverageEvaluator
from .diagnostics import Diagnostics
from .latency_benchmark import LatencyBenchmark
from .range_watcher import RangeWatcher
from .session_pool import SessionPool, SessionSpec

_PRIORITY_BATCH_COUNT = 2


@dataclass
class EnginePassEvaluator:
    """Implements `context.PassEvaluator` for one run of one pass."""

    _target: Target
    _dataset: Dataset
    _pool: SessionPool
    _runner: BatchRunner
    _specs: BundleSpecFactory
    _baseline: Baseline
    _accuracy: AccuracyEvaluator
    _coverage: CoverageEvaluator
    _benchmark: LatencyBenchmark
    _diagnostics: Diagnostics
    _progress: Progress
    _settings: capabilities.SessionSettings
    _pass_name: str
    _budget_fraction: float = 1.0
    """The fraction of each limit ratio that the pass may use. The rest is left for the components that follow."""
    is_timing_dependent: bool = False
    """The pass asked for a timing, so its result is valid only on this machine."""
    has_undecided_timing: bool = False
    _trial_count: int = 0
    _priority_batches: tuple[int, ...] = ()
    _switched_spec: tuple[ir.Model, SessionSpec] | None = None

    @property
    def batch_count(self) -> int:
        return len(self._dataset)

    @property
    def coverage_batches(self) -> Sequence[int]:
        return self._coverage.get_indices()

    def count_samples(self, batches: Sequence[int]) -> int:
        return sum(len(self._runner.get_batch(index).sample_names) for index in batches)

    @property
    def simulates_fp16(self) -> bool:
        return not (self.is_on_target and self._target.computes_fp16)

    @property
    def has_generated_inputs(self) -> bool:
        return self._dataset.generated

    @property
    def is_on_target(self) -> bool:
        return self._specs.is_on_target

    def get_feed(self, batch: int) -> context.Tensors:
        return next(self._runner.iter_feeds(self._specs.component, batch))

    def iter_feeds(self, batches: Iterable[int], *, prefill_only: bool = False) -> Iterator[context.Tensors]:
        task, component = self._runner.task, self._specs.component
        for index in batches:
            run = None
            if prefill_only and isinstance(task, GenerationTask) and component == task.decoder.prefill.component:
                feed = self._runner.get_batch(index).feed
                run = task.run_whole_sequence(feed, self._baseline.get_outputs(index), with_step=False)
            yield from self._runner.iter_feeds(component, index, run)

    def generate_text_feeds(self, token_count: int) -> Iterator[context.Tensors]:
        task = self._runner.task
        if isinstance(task, GenerationTask) and not task.encoder and self._specs.component == task.input_component:
            self._progress.set_status(f"{self._pass_name}: sampling text to calibrate on")
            spec = self._runner.get_source_spec()
            run_call = self._runner.bind_sessions(spec, 0)
            for run in sampling.create_sampling_runs(task, self._baseline.source, token_count):
                yield from complete_run(run, run_call)
            self._pool.release_unless_benchmarked(spec)

    def close_large_sessions(self) -> None:
        self._pool.close_large_sessions()

    def collect_tensors(
        self, model: ir.Model, names: Sequence[str], batches: Sequence[int] | None = None, *, repeatable: bool = True
    ) -> Iterator[context.Tensors]:
        instrumented = model.clone()
        values = ir.convenience.create_value_mapping(instrumented.graph, include_subgraphs=False)
        instrumented.graph.outputs.extend(
            values[name] for name in dict.fromkeys(names) if not values[name].is_graph_output()
        )
        # A merged decoder's placeholders contradict their declared shapes, by which the runtime would reuse buffers.
        for value in (value for node in instrumented.graph if node.op_type == "If" for value in node.outputs):
            value.shape = None
        indices, spec = (
            range(self.batch_count) if batches is None else batches,
            self._specs.get_deterministic_spec(instrumented),
        )
        spec = spec if repeatable else self._specs.factory.get_disposable_spec(spec, len(indices))
        runs = self._runner.collect_tensors(spec, indices, names)
        try:
            for tensors in self._progress.track_items(runs, f"{self._pass_name}: collecting activations", len(indices)):
                yield from tensors
        finally:
            runs.close()
            self._pool.release_session(spec)

    def watch_abs_maxima(self, names: Collection[str]) -> Callable[[], Mapping[str, float] | None] | None:
        if not self.simulates_fp16 or self._runner.task.name != "forward":
            return None
        self._runner.range_watcher = RangeWatcher(names, self.batch_count)
        return self._runner.range_watcher.get_abs_maxima

    def evaluate_candidate(self, model: ir.Model, batches: Sequence[int] | None = None) -> context.TrialResult:
        return self._evaluate_trial(self._specs.get_accuracy_spec(model, self._settings), batches)

    def evaluate_switched(
        self, model: ir.Model, switches: context.Tensors, batches: Sequence[int]
    ) -> context.TrialResult:
        if self._switched_spec is None or self._switched_spec[0] is not model:
            self._switched_spec = model, self._specs.get_switched_spec(model, self._settings, len(batches))
        return self._evaluate_trial(replace(self._switched_spec[1], switches=switches), batches)

    def _evaluate_trial(self, spec: SessionSpec, batches: Sequence[int] | None) -> context.TrialResult:
        """Evaluate the data batches first, and the coverage feeds among `batches` only if those pass."""
        self._trial_count += 1
        indices = [*range(self.batch_count), *self.coverage_batches] if batches is None else batches
        data_indices = [index for index in indices if index < self.batch_count]
        result = self._evaluate_data(spec, data_indices) if data_indices else context.TrialResult(0, 0)
        result = replace(result, limit_ratio=result.limit_ratio / self._budget_fraction)
        coverage_indices = [index for index in indices if index >= self.batch_count] if result.passed else []
        for index, checks in self._coverage.check_limits(spec, coverage_indices).items():
            ratio = max((check.strain for check in checks), default=0)
            ranked = (index, *result.worst_batches) if ratio > result.limit_ratio else (*result.worst_batches, index)
            missed = (*result.violations, *(check.text for check in checks if not check.passed))
            error = math.inf if math.isinf(ratio) else result.error or ratio
            result = context.TrialResult(max(result.limit_ratio, ratio), error, missed, ranked)
        return result

    def _evaluate_data(self, spec: SessionSpec, batch_indices: Sequence[int]) -> context.TrialResult:
        # A failing trial mostly fails on the same batches as the last one, and then the others need not run.
        priority = [index for index in self._priority_batches if index in batch_indices]
        plan = self._baseline.get_or_create_plan()
        for subset in (priority, batch_indices) if 0 < len(priority) < len(batch_indices) else (batch_indices,):
            scores = self._accuracy.compute_scores(spec, subset, f"{self._pass_name}: trial {self._trial_count}")
            fraction = len(scores) / self._dataset.sample_count
            result, is_conclusive = evaluate_trial(
                plan, aggregate_scores(plan, scores, spec.execution_info), scores, fraction
            )
            if is_conclusive:
                break
        if not result.passed and len(subset) > _PRIORITY_BATCH_COUNT:
            self._priority_batches = result.worst_batches[:_PRIORITY_BATCH_COUNT]
        return result

    def is_emulated(self, model: ir.Model) -> bool:
        return self._benchmark.is_emulated(self._specs.get_deployment_spec(model, self._settings))

    def measure_speedup(
        self, model: ir.Model, over: ir.Model, settings: capabilities.SessionSettings | None = None
    ) -> context.Speedup:
        self.is_timing_dependent = True
        spec = self._specs.get_deployment_spec(model, settings or self._settings)
        comparison = self._benchmark.compare_latency(spec, self._specs.get_deployment_spec(over, self._settings))
        assert comparison.speedup is not None
        self.has_undecided_timing |= not comparison.speedup.is_decided()
        return comparison.speedup

    def profile_nodes(self, model: ir.Model, *, minimum: bool = False) -> Mapping[str, float]:
        self.is_timing_dependent = True
        return self._diagnostics.profile_model(model, self._settings).get_node_seconds(minimum=minimum)

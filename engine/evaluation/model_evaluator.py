"""Measure the accuracy, latency and node placement of one model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from burnish.passes import capabilities, inference, simulation, traversal

from ..models.temporary_model_store import TemporaryModelStore
from ..results.measurements import Accuracy
from ..results.placement import Placement
from ..results.records import Row
from ..runtime.predicted_placement import predict_placement
from ..support.errors import TargetError
from ..targets.registry import Target
from .accuracy_evaluator import AccuracyEvaluator
from .baseline import Baseline
from .bundle_specs import BundleSpecFactory
from .coverage import CoverageEvaluator
from .latency_benchmark import LatencyBenchmark
from .output_store import OutputStore
from .session_pool import SessionPool, SessionSpec


@dataclass
class ModelEvaluator:
    target: Target
    model_store: TemporaryModelStore
    pool: SessionPool
    specs: BundleSpecFactory
    outputs: OutputStore
    baseline: Baseline
    accuracy: AccuracyEvaluator
    coverage: CoverageEvaluator
    benchmark: LatencyBenchmark

    def measure_model(
        self, row: Row, model: ir.Model, settings: capabilities.SessionSettings, holdout: Sequence[int] = ()
    ) -> Row:
        """Return `row` with the accuracy and placement of `model`, and its latency unless it is the source.

        A target's rejection is recorded in `row.refusal` and not raised, since a later pass may fix its cause.
        """
        is_exact = row.kind in ("source", "exact")
        self.model_store.freeze_model(model)
        self.baseline.get_or_create_plan()  # First, so that bad data is reported before a target's errors.
        if not self.coverage.has_selected_feeds:
            self.coverage.select_feeds()
            self.pool.release_unless_benchmarked(self.baseline.spec)
        try:
            spec = self.specs.get_accuracy_spec(model, settings)
            accuracy = self._measure_accuracy(row, spec, is_exact)
            self.pool.release_unless_benchmarked(spec)
            if self.specs.is_on_target:
                row = replace(
                    row, latency=None if row.kind == "source" else self.benchmark.measure_latency(model, settings)
                )
            if not self.target.is_cpu and self.specs.is_on_target:
                parts = self.specs.get_deployment_spec(model, settings).component_specs.values()
                row = replace(
                    row, placement=_merge_placements([self.pool.get_session(part).placement for part in parts])
                )
            elif not self.target.is_cpu and self.target.rules:
                models = self.specs.bundle.with_component(self.specs.component, model).components.values()
                rows = [predict_placement(row, each, self.target) for each in models]
                placement = _merge_placements([each.placement for each in rows if each.placement])
                row = replace(row, placement=placement, refusal=next(filter(None, (r.refusal for r in rows)), None))
            if not self.specs.is_on_target and spec.execution_info.method == "simulated":
                self.pool.check_loadable(model)
        except TargetError as error:
            spec = self.specs.get_simulation_spec(model, settings)
            accuracy = self._measure_accuracy(row, spec, is_exact)
            row = replace(row, refusal=str(error))
        if row.kind == "source":
            return replace(row, accuracy=accuracy, notes=tuple(self.baseline.warnings))
        records = (record for record in self.coverage.select_feeds() if not is_exact or record.kind != "input_range")
        if self.target.is_cpu and not is_exact:
            row = replace(row, failures=(*row.failures, *_find_faulty_kernels(model, self.target.capabilities)))
        holdout_accuracy = self.accuracy.measure_accuracy(spec, "", holdout) if holdout else None
        return replace(row, accuracy=accuracy, unseen=holdout_accuracy, coverage=(*row.coverage, *records))

    def _measure_accuracy(self, row: Row, spec: SessionSpec, is_exact: bool) -> Accuracy:
        """Return the accuracy on the data, with the checks that a lossy model misses on the coverage feeds."""
        accuracy = self.accuracy.measure_accuracy(spec, f"Evaluating {row.title}: accuracy", store_outputs=is_exact)
        if row.kind == "exact" and self.target.is_cpu and spec.execution_info.method == "run":
            self.outputs.record_outputs(
                spec, self.coverage.get_indices(with_extremes=False), f"Evaluating {row.name}: coverage"
            )
        if is_exact or accuracy.failed_checks:
            return accuracy
        missed = (check for checks in self.coverage.check_limits(spec).values() for check in checks if not check.passed)
        return replace(accuracy, checks=(*accuracy.checks, *missed))


def _merge_placements(placements: Sequence[Placement]) -> Placement:
    """Return the total over the components of a bundle."""
    return replace(
        placements[0],
        target_nodes=sum(placement.target_nodes for placement in placements),
        cpu_nodes=tuple(name for placement in placements for name in placement.cpu_nodes),
        partitions=sum(placement.partitions for placement in placements),
        notes=tuple(dict.fromkeys(note for placement in placements for note in placement.notes)),
    )


def _find_faulty_kernels(model: ir.Model, target: capabilities.TargetCapabilities) -> Iterator[str]:
    """Yield a failure if an fp16 node of `model` would hit a kernel that is known to be wrong on some device."""
    if any(map(target.has_fp16_kernel_bug, traversal.iter_nodes(model.graph))) and simulation.has_16_bit_floats(model):
        model = model.clone()
        inference.annotate_model(model)
        for node in traversal.iter_nodes(model.graph):
            if node.outputs[0].dtype == ir.DataType.FLOAT16 and target.has_fp16_kernel_bug(node):
                yield (
                    f"the fp16 {node.op_type} {node.name!r} is known to give wrong results on some devices. "
                    "Keep it in fp32, or name the device that will run it with --target"
                )
                return

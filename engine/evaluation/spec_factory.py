"""Choose how a model is run: as the reference, as deployed, or as the target computes it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from burnish.passes import (
    capabilities,
    context,
    deterministic_random,
    list_unmodelled_kernels,
    lower_fp32_nodes,
    simulation,
    traversal,
)

from ..models.temporary_model_store import TemporaryModelStore
from ..results.measurements import ExecutionInfo
from ..runtime.session_factory import NO_ARENA
from ..targets.precision import describe_lowered_execution, get_fp32_format
from ..targets.registry import CPU, Target
from .batch_parallelism import compute_worker_count, should_parallelize
from .batch_runner import BatchRunner
from .reference_model import create_reference_model
from .session_pool import SessionPool, SessionSpec

_ACCURACY_SPEC_CACHE_SIZE = 3
"""A search revisits only its last few trials."""

# With none of these in a model, the runtime's default optimizations equal those of the reference.
_LOSSY_FUSION_OP_KEYWORDS = ("Quantize", "Dequantize", "QLinear", "Integer", "MatMulNBits")
_THREAD_COUNT_OPTION = "intra_op_num_threads"

_MAX_UNOPTIMIZED_BATCHES, _MIN_UNOPTIMIZED_NODES = 16, 2000
"""Optimizing a graph of this many nodes takes longer than it saves on this many batches."""
_UNOPTIMIZED_OPTIONS: dict[str, capabilities.SettingValue] = {
    "graph_optimization_level": "disable",
    "mlas.qnbit.force_fp32": True,
    "enable_mem_pattern": False,
}


@dataclass
class SpecFactory:
    """Creates the spec of one component. `source` is the source's main component."""

    source: ir.Model
    source_settings: capabilities.SessionSettings
    target: Target
    is_on_target: bool
    model_store: TemporaryModelStore
    pool: SessionPool
    runner: BatchRunner
    _accuracy_specs: dict[SessionSpec, SessionSpec] = field(default_factory=dict)

    def get_deployment_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        """Return the spec of `model` on the target, as users will run it."""
        path = self.model_store.write_model(model)
        return SessionSpec(path, "target", repr(settings), model, settings, ExecutionInfo(self.target.provider))

    def get_reference_spec(self, model: ir.Model) -> SessionSpec:
        """Return the spec of `model` on the CPU, with lossy optimizations off and random operators seeded."""
        spec = self.get_deterministic_spec(model)
        # The accuracy and latency measurements of a CPU target reuse a session with the `target` backend.
        return self._parallelize_spec(spec) if spec.backend == "target" else self.get_disposable_spec(spec)

    def get_deterministic_spec(self, model: ir.Model) -> SessionSpec:
        """As `get_reference_spec`, without parallel batches: they are chosen by timing and change summation order."""
        cpu_model = create_reference_model(simulation.create_cpu_model(model))
        spec = self._get_seeded_spec(cpu_model, capabilities.SessionSettings())
        if self.target.is_cpu and not _may_fuse_lossily(model):
            return spec
        return replace(spec, backend="reference", settings_key="", execution_info=ExecutionInfo(CPU.provider))

    def get_disposable_spec(self, spec: SessionSpec, batch_count: int | None = None) -> SessionSpec:
        """Return the cheapest way to run `batch_count` batches, by default all, of a CPU `spec` that is never timed."""
        is_short = (batch_count or len(self.runner.dataset)) <= _MAX_UNOPTIMIZED_BATCHES
        if (
            not is_short
            or self.runner.task.name != "forward"
            or traversal.count_nodes(spec.model) < _MIN_UNOPTIMIZED_NODES
        ):
            return self._parallelize_spec(spec)
        has_user_options = spec.settings.session.keys() - NO_ARENA.keys()
        if spec.backend == "target" and (has_user_options or _may_fuse_lossily(spec.model)):
            return self._parallelize_spec(spec)
        # Without prepacking, every run packs the weights again. With it, they are in memory twice.
        options = _UNOPTIMIZED_OPTIONS | {"session.disable_prepacking": batch_count == 1 or spec.is_large}
        settings = capabilities.SessionSettings(session=options)
        return replace(spec, backend="unoptimized", settings_key=repr(settings), settings=settings)

    def get_user_options_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        """As `get_deterministic_spec`, but the `cpu` target uses `settings` and the runtime's default fusions."""
        return self._get_seeded_spec(model, settings) if self.target.is_cpu else self.get_deterministic_spec(model)

    def get_simulation_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        """Return the spec of `model` on the CPU, with fp16 nodes that round as on the target."""
        fp32_format = get_fp32_format(self.target, model)
        lowered = lower_fp32_nodes(model, self.target, fp32_format)
        spec = self._simulate_typed_nodes(lowered, settings)
        info = spec.execution_info if lowered is model else describe_lowered_execution(spec.execution_info, fp32_format)
        info = replace(info, unmodelled_kernels=list_unmodelled_kernels(model, self.target))
        return replace(spec, execution_info=info)

    def _simulate_typed_nodes(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        if not simulation.has_16_bit_floats(model):
            spec = self.get_user_options_spec(model, settings)
            return self._parallelize_spec(spec) if self.target.is_cpu else self.get_disposable_spec(spec)
        seeded, target = _seed_random_ops(model), self.target.capabilities
        settings = replace(settings, session={**settings.session, **NO_ARENA})
        simulated = simulation.simulate_rounding(seeded, target)
        self.runner.range_watcher.add_probes(simulated)
        spec = self.get_disposable_spec(self.get_user_options_spec(simulated, settings))
        format_name = " and ".join(float_format.name for float_format in simulation.find_float_formats(model))
        assumptions = simulation.describe_assumptions(target, model)
        execution_info = ExecutionInfo(CPU.provider, "simulated", assumptions, format_name)
        return replace(spec, execution_info=execution_info, is_seeded=seeded is not model)

    def get_accuracy_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        """Return a spec on the target, or a simulation if the target is absent or would hide fp16 rounding."""
        key = self.get_deployment_spec(model, settings)
        if key not in self._accuracy_specs:
            self._accuracy_specs = dict(list(self._accuracy_specs.items())[1 - _ACCURACY_SPEC_CACHE_SIZE :])
            self._accuracy_specs[key] = self._create_accuracy_spec(key)
        return self._accuracy_specs[key]

    def _create_accuracy_spec(self, spec: SessionSpec) -> SessionSpec:
        has_fp16 = simulation.has_16_bit_floats(spec.model)
        if not self.is_on_target or (has_fp16 and not self.target.capabilities.computes_fp16):
            return self.get_simulation_spec(spec.model, spec.settings)
        if deterministic_random.has_random_ops(spec.model):
            spec = self._get_seeded_spec(spec.model, spec.settings)
        if not has_fp16:
            return self._parallelize_spec(spec) if self.target.is_cpu else spec
        fallback_nodes = set(self.pool.get_session(spec).placement.cpu_nodes)
        if not any(
            _may_use_fp16(node) for node in traversal.iter_nodes(spec.model.graph) if node.name in fallback_nodes
        ):
            return spec
        mixed = simulation.simulate_rounding(spec.model, self.target.capabilities, node_names=fallback_nodes)
        assumptions = simulation.describe_assumptions(capabilities.TargetCapabilities())
        info = ExecutionInfo(self.target.provider, "partly_simulated", assumptions)
        return replace(self.get_deployment_spec(mixed, spec.settings), execution_info=info, is_seeded=spec.is_seeded)

    def _get_seeded_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        seeded = _seed_random_ops(model)
        return replace(self.get_deployment_spec(seeded, settings), is_seeded=seeded is not model)

    def _parallelize_spec(self, spec: SessionSpec) -> SessionSpec:
        """Make a CPU `spec` run several batches concurrently, if that is faster."""
        if _THREAD_COUNT_OPTION in spec.settings.session or spec.is_large or self._worker_count == 1:
            return spec
        settings = replace(spec.settings, session={**spec.settings.session, _THREAD_COUNT_OPTION: 1})
        return replace(spec, settings=settings, settings_key=repr(settings), worker_count=self._worker_count)

    @cached_property
    def _worker_count(self) -> int:
        """Chosen once, from the source's latency, so that every model of a job sums in the same order."""
        batch_count = len(self.runner.dataset)
        worker_count = compute_worker_count(batch_count)
        # The pool opens the sessions of the other tasks during a batch, and it is not thread-safe.
        if (
            worker_count == 1
            or self.runner.task.name != "forward"
            or _THREAD_COUNT_OPTION in self.source_settings.session
        ):
            return 1
        # With one worker, the latency benchmark of a CPU target reuses this session.
        spec = self.get_deployment_spec(self.source, self.source_settings)
        spec = spec if self.target.is_cpu else self.get_deterministic_spec(self.source)
        try:
            if spec.is_large or not should_parallelize(batch_count, *self.runner.get_startup_times(spec, 0)):
                return 1
        except context.InferenceError:  # The baseline run reports the cause.
            return 1
        self.pool.release_session(spec)
        return worker_count


def _seed_random_ops(model: ir.Model) -> ir.Model:
    return deterministic_random.replace_random_ops(model) if deterministic_random.has_random_ops(model) else model


def _may_fuse_lossily(model: ir.Model) -> bool:
    """A ReduceMean that is subtracted may become a layer normalization. An RMS normalization has no cancellation."""
    return any(
        node.domain not in ("", "com.microsoft")
        or node.op_type == "LayerNormalization"
        or any(keyword in node.op_type for keyword in _LOSSY_FUSION_OP_KEYWORDS)
        or (node.op_type == "ReduceMean" and any(user.op_type == "Sub" for user in node.successors()))
        for node in traversal.iter_nodes(model.graph)
    )


def _may_use_fp16(node: ir.Node) -> bool:
    """Also true for an unknown type, since simulating a node without fp16 values changes nothing."""
    return any(value and value.dtype in (None, ir.DataType.FLOAT16) for value in (*node.inputs, *node.outputs))

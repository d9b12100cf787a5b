"""An ONNX Runtime session in this process. ONNX Runtime's exceptions propagate unchanged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import onnxruntime as ort

from ..support.interrupts import add_interrupt_listener, raise_if_interrupted
from ..targets.registry import CPU
from ..targets.session_config import SessionConfig
from . import devices
from . import ort_values as values
from .io_binding import IoBindingTimer, can_bind

_CONTROL_FLOW_OPS = frozenset({"If", "Loop", "Scan"})

_RUN_OPTIONS = ort.RunOptions()
"""Shared by all inferences of the process, so that an interrupt terminates those on every thread."""
add_interrupt_listener(partial(setattr, _RUN_OPTIONS, "terminate"))


@dataclass(frozen=True)
class ProviderAssignment:
    """A group of nodes assigned to one provider, as (name, op_type) after ONNX Runtime's basic optimizations."""

    provider: str
    nodes: tuple[tuple[str, str], ...]


class RuntimeSession:
    def __init__(self, model: Path | bytes, config: SessionConfig, profile_directory: Path | None = None) -> None:
        self._model, self._config = model, config
        self._notes: dict[str, None] = {}
        start = perf_counter()
        self._session = self._create_session(config, profile_directory)
        self._load_seconds = perf_counter() - start
        self._outputs = {output.name: output for output in self._session.get_outputs()}
        self._bfloat16_outputs = {name for name, each in self._outputs.items() if each.type == values.BFLOAT16_TENSOR}
        if devices.is_emulated(config):
            self._add_note("The device is emulated on the CPU: accuracy is valid, but latency is not representative.")
        if config.options.get("use_tf32") == "0":
            self._add_note("TF32 is off (use_tf32: 0), so fp32 nodes use full precision.")

    def get_load_seconds(self) -> float:
        return self._load_seconds

    def get_device_name(self) -> str:
        return devices.get_device_name(self._config)

    def get_notes(self) -> tuple[str, ...]:
        return tuple(self._notes)

    def get_assignments(self) -> list[ProviderAssignment]:
        return [
            ProviderAssignment(group.ep_name, tuple((node.name, node.op_type) for node in group.get_nodes()))
            for group in self._session.get_provider_graph_assignment_info()
        ]

    def run(self, feed: Mapping[str, Any], names: Sequence[str] | None = None) -> dict[str, Any]:
        try:
            return self._run_inference(feed, names)
        except Exception:
            raise_if_interrupted()
            raise

    def _run_inference(self, feed: Mapping[str, Any], names: Sequence[str] | None) -> dict[str, Any]:
        output_names = list(self._outputs if names is None else names)
        results: dict[str, Any] = {}
        if not self._bfloat16_outputs.isdisjoint(output_names):
            tensors = [name for name in output_names if values.is_numeric_tensor(self._outputs[name])]
            ort_values = {name: values.to_ort_value(value) for name, value in feed.items()}
            arrays = map(values.from_ort_value, self._session.run_with_ort_values(tensors, ort_values, _RUN_OPTIONS))
            results.update(zip(tensors, arrays, strict=True))
        if remaining_names := [name for name in output_names if name not in results]:
            inputs = {name: values.to_feed_value(value) for name, value in feed.items()}
            results.update(zip(remaining_names, self._session.run(remaining_names, inputs, _RUN_OPTIONS), strict=True))
        return {name: results[name] for name in output_names}

    def create_timer(self, feed: Mapping[str, Any], bound: bool = False) -> Callable[[], float]:
        if bound and can_bind(self._session, feed):
            return self._create_capture_timer(feed) or IoBindingTimer(self._session, self._config, feed)
        if bound:
            self._add_note("Latency includes host copies: strings, sequences, bf16 and initializers cannot be bound.")

        def time_one_run() -> float:
            start = perf_counter()
            self.run(feed)
            return perf_counter() - start

        return time_one_run

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())

    def _create_capture_timer(self, feed: Mapping[str, Any]) -> IoBindingTimer | None:
        """Time graph replay in a second session, because the first must keep accepting new inputs."""
        if not self._config.use_graph_capture:
            return None
        option = self._config.target.capture_option
        if reason := self._find_capture_blocker():
            self._add_note(f"{option} is off, because {reason}.")
            return None
        outputs = self.run(feed)
        try:
            session = self._create_session(self._config.with_graph_capture())
            replay = IoBindingTimer(session, self._config, feed, outputs)
            replay()
        except Exception as error:  # The runtime's exceptions share no base class.
            self._add_note(f"{option} is off, because graph capture failed: {error}")
            return None
        self._add_note(f"Runs with IO binding use graph capture ({option}).")
        return replay

    def _find_capture_blocker(self) -> str | None:
        if not all(map(values.has_fixed_shape, [*self._session.get_inputs(), *self._session.get_outputs()])):
            return "the model has dynamic axes (add the fix_shapes pass)"
        groups = self.get_assignments()
        if any(group.provider == CPU.provider for group in groups):
            return "some nodes run on the CPU"
        if any(operator in _CONTROL_FLOW_OPS for group in groups for _, operator in group.nodes):
            return "the model has control flow"
        return None

    def _create_session(self, config: SessionConfig, profile_directory: Path | None = None) -> Any:
        options = devices.create_session_options(config)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if profile_directory:
            profile_directory.mkdir(parents=True, exist_ok=True)
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_directory / "profile")
        # A `providers` argument would override the plugin device in `options`.
        providers = None if config.target.plugin_module else config.providers
        session = ort.InferenceSession(
            self._model, options, providers, enable_fallback=False, disabled_optimizers=config.disabled_optimizers
        )
        # Despite `enable_fallback=False`, a built-in provider whose libraries fail to load is dropped with a warning.
        if config.target.provider not in session.get_providers():
            raise devices.DeviceNotFoundError("ONNX Runtime could not start its provider")
        return session

    def _add_note(self, text: str) -> None:
        self._notes[text] = None


def run_on_device(model: bytes, config: SessionConfig, feed: Mapping[str, Any]) -> dict[str, Any] | None:
    """Run `model` once. Return None if a MatMul, Gemm or Conv of it falls back to the CPU."""
    session = RuntimeSession(model, config)
    cpu_groups = (group for group in session.get_assignments() if group.provider == CPU.provider)
    has_fallback = any(op_type in ("MatMul", "Gemm", "Conv") for group in cpu_groups for _, op_type in group.nodes)
    return None if has_fallback else session.run(feed)

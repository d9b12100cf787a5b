"""Open, reuse and close the inference sessions of a job."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from burnish.passes import capabilities, context, simulation, traversal

from ..models.components import DEFAULT_COMPONENT
from ..models.temporary_model_store import TemporaryModelStore
from ..results.measurements import ExecutionInfo
from ..runtime.session import Session
from ..runtime.session_factory import open_reference_session, open_session
from ..targets.registry import CPU, Target
from ..targets.session_config import ShapeRanges
from ..tasks.base import Task

LARGE_MODEL_BYTES = 1 << 30
"""A model with more weight bytes is never open at the same time as another."""


@dataclass(frozen=True)
class SessionSpec:
    """A serialized model with its backend and session settings. Equal specs share a session."""

    path: Path
    backend: Literal["reference", "unoptimized", "target"]
    settings_key: str
    model: ir.Model = field(compare=False)
    settings: capabilities.SessionSettings = field(compare=False)
    execution_info: ExecutionInfo = field(compare=False)
    is_seeded: bool = field(compare=False, default=False)
    worker_count: int = field(compare=False, default=1)
    """The number of batches that run concurrently. Above 1, each has one thread."""
    switches: context.Tensors = field(compare=False, default_factory=dict)
    """Additional inputs for every batch. They are part of `cache_key`, but not of equality."""
    component: str = field(compare=False, default=DEFAULT_COMPONENT)
    companions: Mapping[str, SessionSpec] = field(compare=False, default_factory=dict)
    """The other components of the bundle, which have their own sessions."""
    task: Task | None = field(compare=False, default=None)
    """Replaces the job's task."""

    @property
    def component_specs(self) -> dict[str, SessionSpec]:
        return {**self.companions, self.component: self}

    @property
    def session_key(self) -> Hashable:
        return self.path, self.backend, self.settings_key

    @property
    def cache_key(self) -> Hashable:
        """Identifies the spec's results without keeping its graph in memory."""
        switches = tuple((name, np.asarray(value).tobytes()) for name, value in self.switches.items())
        return frozenset(part.session_key for part in self.component_specs.values()), switches

    @cached_property
    def input_dtypes(self) -> dict[str, np.dtype[Any] | None]:
        """None for an input that is not cast."""
        return {
            value.name or "": None if value.dtype is None or value.dtype == ir.DataType.STRING else value.dtype.numpy()
            for value in self.model.graph.inputs
        }

    @cached_property
    def is_large(self) -> bool:
        return sum(tensor.nbytes for _, tensor in traversal.iter_initializers(self.model)) > LARGE_MODEL_BYTES


@dataclass
class SessionPool:
    """Keeps the sessions of the two most recently used bundles open: a candidate's and its baseline's."""

    target: Target
    shape_ranges: ShapeRanges
    model_store: TemporaryModelStore
    component_count: int = 1
    _sessions: OrderedDict[SessionSpec, Session] = field(default_factory=OrderedDict)

    def get_session(self, spec: SessionSpec, pinned: Collection[SessionSpec] = ()) -> Session:
        """The sessions of `pinned` are in use, and are not closed to make room."""
        if spec not in self._sessions:
            capacity = 1 if any(other.is_large for other in (spec, *self._sessions)) else 2 * self.component_count
            for other in [other for other in self._sessions if other not in pinned]:
                if len(self._sessions) >= capacity:
                    self.release_session(other)
            self._sessions[spec] = self.create_session(spec)
        self._sessions.move_to_end(spec)
        return self._sessions[spec]

    def create_session(self, spec: SessionSpec, profile_directory: Path | None = None) -> Session:
        """Return a session outside the pool, which the caller closes."""
        if spec.backend == "unoptimized":
            return open_session(spec.path, CPU, spec.settings)
        if spec.backend == "reference":
            return open_reference_session(spec.path, thread_count=1 if spec.worker_count > 1 else 0)
        return open_session(
            spec.path, self.target, spec.settings, shapes=self.shape_ranges, profile_directory=profile_directory
        )

    def create_probe_session(self, spec: SessionSpec, model: ir.Model) -> Session:
        """Return a session for `model`, an instrumented copy of `spec.model` that runs once or twice."""
        path = self.model_store.write_model(model)
        if spec.backend != "target" or spec.execution_info.method == "simulated":
            # Optimizing thousands of probes takes longer than running them.
            return open_reference_session(path, optimize=False)
        return self.create_session(replace(spec, path=path, model=model))

    def check_loadable(self, model: ir.Model) -> None:
        """Raise `InferenceError` if the optimizations that ONNX Runtime applies for every provider break `model`."""
        options = {
            "graph_optimization_level": "all" if self.target.is_cpu else "basic",
            "session.disable_prepacking": True,
        }
        path = self.model_store.write_model(simulation.create_cpu_model(model))
        open_session(path, CPU, capabilities.SessionSettings(session=options)).close()

    def release_session(self, spec: SessionSpec) -> None:
        if session := self._sessions.pop(spec, None):
            session.close()

    def release_unless_benchmarked(self, spec: SessionSpec) -> None:
        """Close the session unless `spec` is a deployment spec, which the latency benchmark reuses."""
        if spec.backend != "target" or spec.worker_count > 1 or spec.execution_info.method != "run":
            self.release_session(spec)

    def close_large_sessions(self) -> None:
        for spec in [spec for spec in self._sessions if spec.is_large]:
            self.release_session(spec)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()

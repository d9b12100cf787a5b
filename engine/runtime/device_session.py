"""A session on a non-CPU provider. It runs, and is timed, in a subprocess."""

import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..results.placement import Placement
from ..support.errors import TargetError
from ..targets.session_config import SessionConfig
from . import devices, retained_values
from .compilation_cache import prepare_engine_cache
from .ort_session import RuntimeSession
from .placement import compute_placement
from .subprocess_client import RemoteCallError, get_shared_client
from .subprocess_server import RemoteHandle


class DeviceSession:
    def __init__(
        self,
        path: Path,
        model: ir.Model,
        config: SessionConfig,
        notes: Sequence[str] = (),
        profile_directory: Path | None = None,
    ) -> None:
        """`model` is the content of `path`."""
        target = self._target = config.target
        if target.cache_options:
            directory = prepare_engine_cache(path, model, config)
            config = config.with_options({key: text.format(directory) for key, text in target.cache_options.items()})
            if any(directory.iterdir()):
                notes = [*notes, "Load time was measured with a warm compilation cache."]

        client = self._client = get_shared_client(target)
        self._finalizers: list[Callable[[], object]] = []
        with self._translate_errors("rejected the model", "model_rejected"):
            self._runtime = client.create_remote_object(RuntimeSession, path, config, profile_directory)
            self._register_finalizer(self, self._runtime)
            self.load_seconds = self._call_method(RuntimeSession.get_load_seconds)
            assigned = compute_placement(model, self._call_method(RuntimeSession.get_assignments), target.provider)
            device = self._call_method(RuntimeSession.get_device_name)
            self._runtime_notes = self._call_method(RuntimeSession.get_notes)
            emulated = client.call_function(devices.is_emulated, config)
        self._placement = replace(assigned, device=device, notes=(*assigned.notes, *notes), emulated=emulated)

    @property
    def placement(self) -> Placement:
        return replace(self._placement, notes=(*self._placement.notes, *self._runtime_notes))

    def run(self, feed: Mapping[str, Any], names: Sequence[str] | None = None) -> dict[str, Any]:
        with self._translate_errors("could not run the model", "inference_failed"):
            return self._call_method(RuntimeSession.run, dict(feed), None if names is None else list(names))

    def run_retaining(self, feed: Mapping[str, Any], retained_names: Collection[str]) -> dict[str, Any]:
        """As `run`, but the outputs `retained_names` stay in the subprocess, and may be part of a later `feed`."""
        with self._translate_errors("could not run the model", "inference_failed"):
            return retained_values.run_retaining(self._client, self._runtime, feed, retained_names)

    def create_timer(self, feed: Mapping[str, Any], *, bound: bool = False) -> Callable[[], float]:
        with self._translate_errors("could not run the model", "inference_failed"):
            timer = self._client.create_remote_object(RuntimeSession.create_timer, self._runtime, dict(feed), bound)
            self._runtime_notes = self._call_method(RuntimeSession.get_notes)

        def time_one_run() -> float:
            with self._translate_errors("could not run the model", "inference_failed"):
                seconds: float = self._client.call_function(operator.call, timer)
            return seconds

        self._register_finalizer(time_one_run, timer)
        return time_one_run

    def end_profiling(self) -> Path:
        with self._translate_errors("could not write its profile", "profiling_failed"):
            return self._call_method(RuntimeSession.end_profiling)

    def close(self) -> None:
        for finalize in self._finalizers:
            finalize()
        self._client.flush_releases()

    def _call_method[Result](self, method: Callable[..., Result], *arguments: Any) -> Result:
        return self._client.call_function(method, self._runtime, *arguments)

    def _register_finalizer(self, owner: object, handle: RemoteHandle) -> None:
        """Release `handle` when `owner` is garbage-collected or the session is closed."""
        self._finalizers.append(weakref.finalize(owner, self._client.release_handle, handle))

    @contextmanager
    def _translate_errors(self, description: str, code: str) -> Iterator[None]:
        try:
            yield
        except RemoteCallError as failure:
            name = self._target.name
            raise TargetError(
                f"The {name} provider {description}: {failure}{self._client.read_log_tail()}\n"
                f"`burnish inspect MODEL --target {name}` lists the unsupported nodes.",
                code,
            ) from None

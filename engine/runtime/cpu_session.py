"""A session on the CPU provider, in this process."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from burnish.passes import context

from ..results.placement import Placement
from ..support.memory import trim_heap
from ..targets.registry import CPU
from ..targets.session_config import SessionConfig
from .ort_session import RuntimeSession

_ERROR_BOILERPLATE_PATTERN = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:"
    r"|\S+\.(?:h|cc):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?"
)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The runtime's exceptions share no base class.
        # Strip the status code, the temporary model path and the C++ function signature.
        cause = " ".join(_ERROR_BOILERPLATE_PATTERN.sub("", str(error)).split())
        raise context.InferenceError(f"ONNX Runtime's CPU provider cannot {action} the model: {cause}") from error


class CpuSession:
    def __init__(self, path: Path, config: SessionConfig, profile_directory: Path | None = None) -> None:
        trim_heap()
        with _translate_errors("load"):
            self._runtime = RuntimeSession(path, config, profile_directory)
        self.load_seconds = self._runtime.get_load_seconds()

    @property
    def placement(self) -> Placement:
        count = sum(len(group.nodes) for group in self._runtime.get_assignments())
        return Placement(CPU.provider, self._runtime.get_device_name(), count, notes=self._runtime.get_notes())

    def run(self, feed: Mapping[str, Any], names: Sequence[str] | None = None) -> dict[str, Any]:
        with _translate_errors("run"):
            return self._runtime.run(feed, names)

    def create_timer(self, feed: Mapping[str, Any], *, bound: bool = False) -> Callable[[], float]:
        with _translate_errors("run"):
            return _translate_errors("run")(self._runtime.create_timer(feed, bound))

    def end_profiling(self) -> Path:
        return self._runtime.end_profiling()

    def close(self) -> None:
        vars(self).pop("_runtime", None)

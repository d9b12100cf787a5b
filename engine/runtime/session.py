"""The interface of an inference session on any target."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..results.placement import Placement as Placement


class Session(Protocol):
    """Failures raise `InferenceError` on the CPU, and `TargetError` on any other target."""

    @property
    def placement(self) -> Placement: ...

    @property
    def load_seconds(self) -> float:
        """The time to load and compile the model."""

    def run(self, feed: Mapping[str, Any], names: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the outputs in `names`, or all outputs in graph order."""

    def create_timer(self, feed: Mapping[str, Any], *, bound: bool = False) -> Callable[[], float]:
        """Return a function that runs `feed` once and returns the elapsed seconds.

        With `bound`, it uses IO binding and includes device synchronization.
        """

    def end_profiling(self) -> Path:
        """Return the path of ONNX Runtime's profile. The session must have a `profile_directory`."""

    def close(self) -> None: ...

"""Read ONNX Runtime's profile as runs of kernel calls."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...support.errors import ModelError

_KERNEL_EVENT_SUFFIX = "_kernel_time"
_RUN_EVENT_NAME = "model_run"
_DECODER = json.JSONDecoder(strict=False)


class Kernel(NamedTuple):
    """A node of the graph that ONNX Runtime ran, after its own optimizations."""

    name: str
    operator: str
    provider: str
    node_index: str
    """Its index in its own graph."""
    parent: Kernel | None = None
    """The If, Loop or Scan that it ran inside."""


class KernelInvocation(NamedTuple):
    """Times are whole microseconds, and `start` counts from that of the run."""

    kernel: Kernel
    start: int
    duration: int
    thread: int


@dataclass(frozen=True)
class ProfiledRun:
    duration: int
    calls: list[KernelInvocation]
    """In the order of their start."""


def read_runs(path: Path, skip_count: int = 0) -> list[ProfiledRun]:
    """Return the complete runs after the first `skip_count`. ONNX Runtime records at most a million events."""
    runs: list[ProfiledRun] = []
    calls: list[KernelInvocation] = []
    interned: dict[Kernel, Kernel] = {}
    # An event is written when it ends, so a run follows its kernels.
    for event in _read_events(path, skip_count):
        if event["cat"] == "Node" and event["name"].endswith(_KERNEL_EVENT_SUFFIX):
            name, args = event["name"].removesuffix(_KERNEL_EVENT_SUFFIX), event["args"]
            kernel = Kernel(name, args["op_name"], args["provider"], args["node_index"])
            calls.append(KernelInvocation(interned.setdefault(kernel, kernel), event["ts"], event["dur"], event["tid"]))
        elif _is_run_event(event):
            runs.append(ProfiledRun(event["dur"], _assign_parents(calls, event["ts"], interned)))
            calls = []
    return runs


def _read_events(path: Path, skip_count: int) -> Iterator[dict[str, Any]]:
    """The file is a JSON list with one event on each line, so it can be streamed."""
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if not line.startswith("{"):
                continue
            if not skip_count:
                yield _parse_event(line)
            elif _RUN_EVENT_NAME in line and _is_run_event(_parse_event(line)):
                skip_count -= 1


def _parse_event(line: str) -> dict[str, Any]:
    try:
        event: dict[str, Any] = _DECODER.raw_decode(line)[0]
    except ValueError as error:
        raise ModelError(
            f"ONNX Runtime wrote a profile that is not JSON, at {line[:200]!r}. Older releases do so "
            "for node names with quotes, backslashes or line breaks: upgrade onnxruntime.",
            "invalid_profile",
        ) from error
    return event


def _is_run_event(event: dict[str, Any]) -> bool:
    return (event["cat"], event["name"]) == ("Session", _RUN_EVENT_NAME)


def _assign_parents(
    calls: list[KernelInvocation], run_start: int, interned: dict[Kernel, Kernel]
) -> list[KernelInvocation]:
    """Give each kernel its parent: the innermost call on its thread that began before it and ended after."""
    enclosing: dict[int, list[KernelInvocation]] = {}
    nested = []
    for call in reversed(calls):
        stack = enclosing.setdefault(call.thread, [])
        start = call.start - run_start
        while stack and stack[-1].start > start:
            stack.pop()
        kernel = call.kernel._replace(parent=stack[-1].kernel) if stack else call.kernel
        stack.append(KernelInvocation(interned.setdefault(kernel, kernel), start, call.duration, call.thread))
        nested.append(stack[-1])
    return sorted(nested, key=lambda call: call.start)

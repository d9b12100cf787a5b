"""Run a model with the profiler on, and sum its kernels' times by node and by operator type."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import traversal

from ...results.profile import Profile, ProfileEntry, TimelineSpan, sort_by_latency
from ...runtime.session import Session
from ...support.errors import ModelError
from . import kernel_names
from .attribution import attribute_kernels
from .events import Kernel, ProfiledRun, read_runs

WARMUP_RUNS = 2
DEFAULT_RUNS = 20
MIN_RUNS = 3
TIME_LIMIT_SECONDS = 3.0

_MAX_KERNEL_CALLS = 100_000
"""The runtime keeps about 3 kB for each call that it records, so large graphs get fewer runs by default."""

_ASYNC_PROVIDERS = ("CUDA", "Dml", "WebGpu", "Tensorrt", "NvTensorRTRTX")


def measure_profile(
    model: ir.Model, open_session: Callable[[], Session], feed: Mapping[str, Any], *, runs: int | None = None
) -> Profile:
    """Profile `runs` warm runs of one feed. `open_session` opens this normalized model with the profiler on."""
    with closing(open_session()) as session:
        for _ in range(WARMUP_RUNS):
            session.run(feed)
        run_count = _run_repeatedly(session, feed, runs or MIN_RUNS, runs or _compute_max_runs(model))
        cpu_nodes = session.placement.cpu_nodes
        warm_runs = read_runs(session.end_profiling(), skip_count=WARMUP_RUNS)
    if not warm_runs:
        raise ModelError(
            "ONNX Runtime's profiler, which holds a million kernel calls, was full before the first warm run ended. "
            "Profile with an input on which the model's loops are shorter."
        )
    shapes = (f"{name} {list(array.shape)}" for name, array in feed.items() if isinstance(array, np.ndarray))
    profile = replace(summarize_runs(model, warm_runs, cpu_nodes), inputs=", ".join(shapes))
    if len(warm_runs) < run_count:
        note = f"ONNX Runtime's profiler was full after {len(warm_runs)} of the {run_count} runs."
        return replace(profile, notes=(*profile.notes, note))
    return profile


def _compute_max_runs(model: ir.Model) -> int:
    return min(DEFAULT_RUNS, _MAX_KERNEL_CALLS // max(traversal.count_nodes(model), 1))


def _run_repeatedly(session: Session, feed: Mapping[str, Any], min_runs: int, max_runs: int) -> int:
    """Return the run count. Runs beyond `min_runs` start only within `TIME_LIMIT_SECONDS`."""
    run_count, deadline = 0, time.perf_counter() + TIME_LIMIT_SECONDS
    while run_count < min_runs or (run_count < max_runs and time.perf_counter() < deadline):
        session.run(feed)
        run_count += 1
    return run_count


def summarize_runs(model: ir.Model, runs: Sequence[ProfiledRun], cpu_nodes: Collection[str] = ()) -> Profile:
    """Aggregate the kernel calls of `runs` by node, operator type and partition."""
    table = _KernelTimeTable(runs)
    attribution = attribute_kernels(model, list(table.columns), cpu_nodes)
    by_node, by_operator, by_type = defaultdict(list), defaultdict(list), defaultdict(list)
    partitions, row_names = [], {}
    for kernel in table.columns:
        if node := attribution.main_nodes.get(kernel):
            row_names[kernel], operator = node.name or "", _get_display_operator(node, kernel, model)
            by_node[node].append(kernel)
            by_operator[operator, kernel.provider].append(kernel)
        elif kernel_names.is_partition(kernel):
            row_names[kernel] = kernel.name
            partitions.append(kernel)
        else:
            row_names[kernel] = kernel.operator
            by_type[kernel.operator, kernel.provider].append(kernel)

    def create_entry(name: str, operator: str, kernels: Sequence[Kernel]) -> ProfileEntry:
        fused = tuple(node.name or "" for kernel in kernels for node in attribution.fused_nodes.get(kernel, ()))
        return table.create_entry(name, operator, kernels, fused)

    median_run = sorted(runs, key=lambda run: run.duration)[len(runs) // 2]
    return Profile(
        runs=len(runs),
        run_ms=sum(run.duration for run in runs) / len(runs) / 1000,
        kernel_ms=float(table.microseconds.sum()) / len(runs) / 1000,
        nodes=sort_by_latency(
            create_entry(node.name or "", _get_display_operator(node, kernels[0], model), kernels)
            for node, kernels in by_node.items()
        ),
        operators=sort_by_latency(table.create_entry(name, name, group) for (name, _), group in by_operator.items()),
        partitions=sort_by_latency(create_entry(kernel.name, "partition", [kernel]) for kernel in partitions),
        unassigned=sort_by_latency(table.create_entry(name, name, group) for (name, _), group in by_type.items()),
        timeline=tuple(_iter_timeline(median_run, row_names)),
        notes=_format_provider_notes({kernel.provider for kernel in table.columns}),
    )


class _KernelTimeTable:
    """The self time of each kernel in each run: that of a Loop excludes its body."""

    def __init__(self, runs: Sequence[ProfiledRun]) -> None:
        kernels = dict.fromkeys(call.kernel for run in runs for call in run.calls)
        self.columns = {kernel: column for column, kernel in enumerate(kernels)}
        self.call_counts = [0] * len(kernels)
        rows = [[0] * len(kernels) for _ in runs]
        for row, run in zip(rows, runs, strict=True):
            for call in run.calls:
                column = self.columns[call.kernel]
                self.call_counts[column] += 1
                row[column] += call.duration
                if call.kernel.parent:
                    row[self.columns[call.kernel.parent]] -= call.duration
        self.microseconds = np.array(rows, np.int64).clip(min=0)

    def create_entry(
        self, name: str, operator: str, kernels: Sequence[Kernel], fused: tuple[str, ...] = ()
    ) -> ProfileEntry:
        columns = [self.columns[kernel] for kernel in kernels]
        times = (self.microseconds[:, columns].sum(axis=1) / 1000).tolist()
        mean = sum(times) / len(times)
        return ProfileEntry(
            name=name,
            operator=operator,
            provider=kernels[0].provider,
            count=max(1, round(sum(self.call_counts[column] for column in columns) / len(times))),
            mean_ms=round(mean, 6),
            spread_ms=round((sum((time_ms - mean) ** 2 for time_ms in times) / len(times)) ** 0.5, 6),
            min_ms=min(times),
            max_ms=max(times),
            first_ms=times[0],
            last_ms=times[-1],
            kernels=tuple(dict.fromkeys(kernel.operator for kernel in kernels)),
            fused=fused,
        )


def _get_display_operator(node: ir.Node, kernel: Kernel, model: ir.Model) -> str:
    if node.op_identifier() in model.functions:
        return node.op_type
    return kernel_names.get_display_operator(kernel.operator, node.op_type)


def _iter_timeline(run: ProfiledRun, row_names: Mapping[Kernel, str]) -> Iterator[TimelineSpan]:
    threads: dict[int, int] = {}
    for kernel, start, duration, thread in run.calls:
        yield TimelineSpan(row_names[kernel], start / 1000, duration / 1000, threads.setdefault(thread, len(threads)))


def _format_provider_notes(providers: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        f"{provider} executes asynchronously. The profiler times the kernel launch, so device time appears "
        "at the next synchronization: in a later node, in a copy, or between kernels."
        for provider in sorted(providers)
        if provider.startswith(_ASYNC_PROVIDERS)
    )

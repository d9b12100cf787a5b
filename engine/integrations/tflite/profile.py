"""Summarize the profile protobuf of TFLite's benchmark tool, and color its model by it."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from ...output.atomic_directory import AtomicOutputDirectory
from ...rendering.profile.benchmark_schema import create_benchmark_message
from ...rendering.profile.node_data import LATENCY_STYLE, ExplorerId, write_categories, write_node_data
from ...rendering.profile.profile_files import write_summary
from ...results.profile import Profile, ProfileEntry, sort_by_latency
from ...support.errors import ModelError
from ...support.files import read_prefix

MAX_BYTES = 8 << 20
MAX_ENTRIES = 100_000
"""Subgraphs, delegates and operators together. A real entry takes over 100 bytes, an empty one only two."""

_USAGE_HINT = (
    "Give an .onnx file, or what TFLite's benchmark_model writes with --enable_op_profiling=true "
    "--op_profiling_output_mode=proto --op_profiling_output_file=FILE."
)
_NODE_NAME = re.compile(r".*:([0-9]{1,10})", re.DOTALL)
_DELEGATE_PREFIX = "Delegate/"
_MAX_PROVIDER_LENGTH = 64
"""A delegate's name is in the file once, and in the summary once for each of its operators."""


@dataclass(frozen=True)
class TfliteBenchmark:
    profile: Profile
    nodes: dict[ExplorerId, ProfileEntry]
    """Model Explorer knows a TFLite node by its subgraph's name and its index."""


def summarize_benchmark(path: Path, output_directory: Path) -> Profile:
    benchmark = read_benchmark(path)
    with AtomicOutputDirectory(output_directory, [path]).begin_transaction() as directory:
        write_summary(benchmark.profile, directory)
        write_benchmark_overlays(benchmark, directory)
    return benchmark.profile


def read_benchmark(path: Path) -> TfliteBenchmark:
    """Totals are those of the subgraph that was run, as a WHILE or IF includes the time of those that it calls."""
    runtime = _parse_benchmark(path).runtime_profile
    groups = (runtime.subgraph_profiles, runtime.delegate_profiles)
    count = sum(map(len, groups))
    if (
        count > MAX_ENTRIES
        or count + sum(len(graph.per_op_profiles) for group in groups for graph in group) > MAX_ENTRIES
    ):
        raise ModelError(f"{path} exceeds the limit of {MAX_ENTRIES:,} entries for a profile.", "too_many_entries")
    subgraphs = [(graph, rows) for graph in runtime.subgraph_profiles if (rows := _read_timings(graph, "", path))]
    if not subgraphs:
        raise ModelError(
            f"{path} is neither an ONNX model nor a profile with operator times. {_USAGE_HINT}", "empty_profile"
        )

    outermost, rows = max(subgraphs, key=lambda subgraph: _sum_mean_ms(subgraph[1]))
    nested_rows = [
        replace(row, name=f"subgraph {graph_profile.subgraph_index}/{row.name}")
        for graph_profile, graph_rows in subgraphs
        if graph_profile is not outermost
        for row in graph_rows
    ]
    for delegate in runtime.delegate_profiles:
        provider = _decode_text(delegate.delegate_name[:_MAX_PROVIDER_LENGTH]) or "delegate"
        nested_rows += _read_timings(delegate, provider, path)
    nodes = [row for row in rows if _NODE_NAME.fullmatch(row.name)]
    note = "Totals count the nodes of inner subgraphs and of delegates only in the node that calls them."
    profile = Profile(
        runs=max(1, *(op.inference_microseconds.count // max(op.times_called, 1) for op in outermost.per_op_profiles)),
        run_ms=_sum_mean_ms(rows),
        kernel_ms=_sum_mean_ms(rows),
        nodes=sort_by_latency(nodes + nested_rows),
        operators=_aggregate_by_operator(nodes),
        unassigned=sort_by_latency(row for row in rows if not _NODE_NAME.fullmatch(row.name)),
        notes=(note,) if nested_rows else (),
    )
    return TfliteBenchmark(profile, _key_by_explorer_id(subgraphs))


def write_benchmark_overlays(benchmark: TfliteBenchmark, directory: Path) -> list[Path]:
    latencies = {explorer_id: {"value": row.mean_ms} for explorer_id, row in benchmark.nodes.items()}
    operators = {explorer_id: row.operator for explorer_id, row in benchmark.nodes.items()}
    paths = write_node_data(directory, "latency", latencies, LATENCY_STYLE)
    return paths + write_categories(directory, "operator", operators)


def _parse_benchmark(path: Path) -> Any:
    content = read_prefix(path, MAX_BYTES + 1, ModelError)
    if len(content) > MAX_BYTES:
        message = (
            f"{path} is not an ONNX model, and exceeds the {MAX_BYTES >> 20} MB limit for a profile. {_USAGE_HINT}"
        )
        raise ModelError(message, "profile_too_large")
    benchmark = create_benchmark_message()
    try:
        benchmark.ParseFromString(content)
    except DecodeError as error:
        raise ModelError(
            f"{path} is neither an ONNX model nor a valid profile. {_USAGE_HINT}", "invalid_profile"
        ) from error
    return benchmark


def _read_timings(graph_profile: Any, provider: str, path: Path) -> list[ProfileEntry]:
    """The file names no provider but a delegate."""
    return [_read_timing(op, provider, path) for op in graph_profile.per_op_profiles]


def _read_timing(op: Any, provider: str, path: Path) -> ProfileEntry:
    stat, name = op.inference_microseconds, _decode_text(op.name)
    if min(stat.first, stat.last, stat.avg, stat.min, stat.max, stat.count, op.times_called) < 0:
        raise ModelError(
            f"{path} has a negative time or count for {name[:200]!r}. Rerun the benchmark.", "negative_time"
        )
    # Times are per call. `times_called` is rounded down, to 0 for a rare branch.
    count = max(op.times_called, 1)
    return ProfileEntry(
        name=name,
        operator=_decode_text(op.node_type),
        provider=provider or ("delegate" if name.startswith(_DELEGATE_PREFIX) else ""),
        count=count,
        mean_ms=stat.avg * count / 1000,
        # TFLite takes the square root of a variance that rounding can make negative.
        spread_ms=abs(stat.stddev) * count / 1000 if math.isfinite(stat.stddev) else 0.0,
        min_ms=stat.min * count / 1000,
        max_ms=stat.max * count / 1000,
        first_ms=stat.first * count / 1000,
        last_ms=stat.last * count / 1000,
    )


def _aggregate_by_operator(nodes: Sequence[ProfileEntry]) -> tuple[ProfileEntry, ...]:
    """The file has no per-run times, so variances are summed as if independent, and extremes are bounds."""
    groups = defaultdict(list)
    for row in nodes:
        groups[row.operator, row.provider].append(row)
    return sort_by_latency(
        ProfileEntry(
            name=operator,
            operator=operator,
            provider=provider,
            count=sum(row.count for row in rows),
            mean_ms=_sum_mean_ms(rows),
            spread_ms=math.hypot(*(row.spread_ms for row in rows)),
            min_ms=sum(row.min_ms for row in rows),
            max_ms=sum(row.max_ms for row in rows),
            first_ms=sum(row.first_ms for row in rows),
            last_ms=sum(row.last_ms for row in rows),
        )
        for (operator, provider), rows in groups.items()
    )


def _key_by_explorer_id(subgraphs: Sequence[tuple[Any, list[ProfileEntry]]]) -> dict[ExplorerId, ProfileEntry]:
    """A delegate's operators end in a number too, but it counts in the delegate's own graph."""
    nodes = {}
    for graph_profile, rows in subgraphs:
        graph = _decode_text(graph_profile.subgraph_name)
        for row in rows:
            if (match := _NODE_NAME.fullmatch(row.name)) and not row.name.startswith(_DELEGATE_PREFIX):
                nodes[ExplorerId(graph, match[1])] = row
    return nodes


def _sum_mean_ms(rows: Sequence[ProfileEntry]) -> float:
    return math.fsum(row.mean_ms for row in rows)


def _decode_text(raw: bytes) -> str:
    return raw.decode(errors="replace")

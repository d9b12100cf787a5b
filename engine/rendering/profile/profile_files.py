"""Write a profile as JSON, as a trace for Perfetto, and in the TFLite benchmark's format."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...results.codec import to_json
from ...results.profile import Profile, ProfileEntry
from .benchmark_schema import create_benchmark_message

if TYPE_CHECKING:
    import onnx_ir as ir

FORMAT_VERSION = 1
PROFILE_FILES = SUMMARY_FILE, TRACE_FILE, PROTOBUF_FILE = ("profile.json", "profile.trace.json", "profile.pb")


def write_profile(profile: Profile, model: ir.Model, directory: Path) -> list[Path]:
    """Write `PROFILE_FILES` for the model that was profiled."""
    trace, protobuf = directory / TRACE_FILE, directory / PROTOBUF_FILE
    summary = write_summary(profile, directory)
    trace.write_text(json.dumps(_build_trace(profile)), encoding="utf-8")
    protobuf.write_bytes(_build_benchmark_message(profile, model).SerializeToString())
    return [summary, trace, protobuf]


def write_summary(profile: Profile, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / SUMMARY_FILE
    path.write_text(serialize_summary(profile), encoding="utf-8")
    return path


def serialize_summary(profile: Profile) -> str:
    """Everything but the timeline, which the trace holds."""
    summary = {"format_version": FORMAT_VERSION, "mapped_share": profile.mapped_share, **vars(profile)}
    del summary["timeline"]
    return to_json(summary)


def _build_trace(profile: Profile) -> dict[str, Any]:
    """Chrome's trace event format, whose times are microseconds."""
    rows = {row.name: row for row in (*profile.unassigned, *profile.partitions, *profile.nodes)}
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "The median run"}}]
    for span in profile.timeline:
        row = rows[span.name]
        times = {"ts": round(span.start_ms * 1000), "dur": round(span.duration_ms * 1000)}
        args = {"provider": row.provider, "kernels": row.kernels, "mean_ms": row.mean_ms}
        event = {"ph": "X", "pid": 1, "tid": span.thread + 1, "name": span.name, "cat": row.operator}
        events.append({**event, **times, "args": args})
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _build_benchmark_message(profile: Profile, model: ir.Model) -> Any:
    """A node's time excludes its subgraphs, so the flat list sums to `profile.kernel_ms`."""
    benchmark = create_benchmark_message()
    benchmark.model_name = (model.graph.name or "main").encode()
    subgraph = benchmark.runtime_profile.subgraph_profiles.add(subgraph_name=benchmark.model_name, subgraph_index=0)
    names = {
        node.name: f"[{', '.join(value.name or '' for value in node.outputs)}]:{index}"
        for index, node in enumerate(model.graph.all_nodes())
    }
    rows = [(names[row.name], row) for row in profile.nodes]
    # The benchmark numbers a delegate's kernels after the last node too, and its tools need the number.
    others = enumerate((*profile.partitions, *profile.unassigned), start=len(names))
    rows += [(f"{row.name}:{index}", row) for index, row in others]
    starts = {span.name: span.start_ms for span in reversed(profile.timeline)}
    rows.sort(key=lambda entry: starts.get(entry[1].name, profile.run_ms))
    for order, (name, row) in enumerate(rows):
        subgraph.per_op_profiles.add(
            node_type=row.operator.encode(),
            name=name.encode(),
            run_order=order,
            times_called=row.count,
            inference_microseconds=_compute_call_statistics(row, profile.runs),
        )
    return benchmark


def _compute_call_statistics(row: ProfileEntry, run_count: int) -> dict[str, float]:
    scale = 1000 / row.count
    return {
        "first": round(row.first_ms * scale),
        "last": round(row.last_ms * scale),
        "avg": round(row.mean_ms * scale),
        "stddev": row.spread_ms * scale,
        "variance": (row.spread_ms * scale) ** 2,
        "min": round(row.min_ms * scale),
        "max": round(row.max_ms * scale),
        "sum": round(row.mean_ms * 1000 * run_count),
        "count": row.count * run_count,
    }

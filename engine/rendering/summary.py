"""The verdict line and the details of each row, as plain text."""

from collections.abc import Iterator, Mapping, Sequence

from burnish.passes import base, context

from ..results.measurements import Accuracy, LabelAccuracy, Latency, LatencyStatistics, MetricSummary
from ..results.profile import Profile
from ..results.records import Report, Row, TargetInfo
from . import formatting, generation, limits
from .formatting import MAX_LISTED_NAMES, format_count, format_milliseconds, format_names, format_number

VERDICT_LABELS = {
    "passed": "Passed",
    "passed_on_generated_inputs": "Passed on generated inputs",
    "unverified": "Unverified",
    "failed": "Failed",
    "incomplete": "Incomplete",
}

COVERAGE_STATUSES = {"not_covered": "not covered", "full_precision": "kept in fp32", "exercised": "exercised"}
"""Labels, in display order."""


def format_target(target: TargetInfo) -> str:
    return f"{target.name} on {target.device}" if target.device else target.name


def format_headline(report: Report) -> str:
    """Return the text after the verdict: the limited metrics with their limits, then size and speedup."""
    source, result = report.source, report.result
    if result.kind == "candidate" and len(report.rows) > 2:
        passed = sum(not (row.failures or row.unchecked) for row in report.rows[1:])
        shown = limits.select_limits(check for row in report.rows if row.accuracy for check in row.accuracy.checks)
        suffix = f": {', '.join(map(limits.format_limit, shown))}" if shown else ""
        return f"{passed} of {len(report.rows) - 1} candidates meet the limits{suffix}."
    ratio = f" ({result.size_bytes / source.size_bytes:.0%} of the source)" if source.size_bytes else ""
    parts = [
        "The model is unchanged" if result is source else f"Size {formatting.format_size(result.size_bytes)}{ratio}"
    ]
    if result.accuracy and (values := ", ".join(_iter_limit_values(result, result.accuracy))):
        parts.append(f"{values} [{result.accuracy.witness}]")
    if result.latency and (speedup := result.latency.host.speedup):
        parts.append(f"{format_speedup(speedup)} on {report.target.name}")
    return "; ".join(parts) + "."


def _iter_limit_values(row: Row, accuracy: Accuracy) -> Iterator[str]:
    """Yield the value of each limit on all samples, or on the holdout if only that does not meet it."""
    unmet = [check for check in row.unseen.checks if check.undecided or not check.passed] if row.unseen else []
    for check in limits.select_limits([*accuracy.checks, *unmet]):
        value = limits.format_check_value(check) + ("" if check in accuracy.checks else " on the holdout")
        status = ", undecided" if check.undecided else "" if check.passed or row.failures else ", not enforced"
        yield f"{limits.format_limit(check, value)[:-1]}{status})"


def format_speedup(speedup: context.Speedup) -> str:
    if speedup.is_significant:
        finding = f"{'slower, at' if speedup.is_slower else 'speedup'} {speedup.ratio:.2f}x"
    else:
        finding = "no significant speedup" if speedup.is_decided() else "speedup undecided"
    return f"{finding} (95% CI {speedup.low:.2f} to {speedup.high:.2f})"


def list_notes(report: Report) -> list[str]:
    """Return the notes of `report`, and one for the last of its benchmarks that ran on a noisy machine."""
    latencies = [row.latency for row in reversed(report.rows) if row.latency]
    causes = (each.noise_text for latency in latencies for each in (latency.host, latency.on_device) if each)
    if not (cause := next(filter(None, causes), None)):
        return list(report.notes)
    option = ", with --no-cache" if report.recipe else ""  # `compare` and `apply` have neither a recipe nor a cache.
    return [*report.notes, f"The machine was noisy: {cause}. For reliable times, run again when it is idle{option}."]


def iter_row_details(report: Report, *, brief: bool = False) -> Iterator[tuple[Row, list[str]]]:
    """Yield each row that has details or a summary. `brief` summarizes the coverage entries."""
    for row in report.rows:
        details = list(format_row_details(row, full=is_result_row(report, row)))
        details += summarize_coverage(row.coverage) if brief else map(format_coverage, sort_coverage(row.coverage))
        if details or row.summary:
            yield row, details


def sort_coverage(entries: Sequence[base.Coverage]) -> list[base.Coverage]:
    return sorted(entries, key=lambda entry: list(COVERAGE_STATUSES).index(entry.status))


def format_coverage(entry: base.Coverage) -> str:
    return _append_nodes(f"Coverage, {COVERAGE_STATUSES[entry.status]}: {entry.text.rstrip('.')}.", entry.nodes)


def _append_nodes(text: str, nodes: Sequence[str]) -> str:
    return f"{text.rstrip('.')} ({format_count(len(nodes), 'node')}: {format_names(nodes)})." if nodes else text


def summarize_coverage(entries: Sequence[base.Coverage]) -> Iterator[str]:
    """Yield one line with the kinds that were covered, then each of the first cases that were not."""
    groups = []
    for status in ("exercised", "full_precision"):
        if kinds := dict.fromkeys(entry.kind.replace("_", " ") for entry in entries if entry.status == status):
            groups.append(f"{COVERAGE_STATUSES[status]}: {', '.join(kinds)}")
    if groups:
        yield f"Coverage, {'; '.join(groups)}."
    uncovered = [entry for entry in entries if entry.status == "not_covered"]
    yield from map(format_coverage, uncovered[:MAX_LISTED_NAMES])
    if len(uncovered) > MAX_LISTED_NAMES:
        yield f"Coverage, not covered: {len(uncovered) - MAX_LISTED_NAMES:,} more, in report.json."


def format_row_details(row: Row, *, full: bool) -> Iterator[str]:
    """Yield the findings and notes of `row`. `full` adds placement, metrics and latency."""
    for finding in row.findings:
        yield _append_nodes(finding.text, finding.nodes)
    yield from row.notes
    if row.refusal:
        yield row.refusal
    if row.exactness and row.exactness.passed:
        error, tolerance = format_number(row.exactness.error), format_number(row.exactness.tolerance)
        yield f"Equivalence check: relative error {error} against the pass's input (tolerance {tolerance})."
    if not full:
        return
    if placement := row.placement:
        provider, cpu_nodes = formatting.format_provider_name(placement.provider), placement.cpu_nodes
        partitions = format_count(placement.partitions, "partition")
        fallback = f"; {len(cpu_nodes):,} fall back to the CPU: {format_names(cpu_nodes)}" if cpu_nodes else ""
        nodes = format_count(placement.target_nodes, "node")
        yield f"Placement: {nodes} on {provider} in {partitions} ({placement.basis}){fallback}."
        yield from placement.notes
    if row.accuracy:
        yield from _format_accuracy_details(row.accuracy)
    if row.unseen and (checks := limits.select_limits(row.unseen.checks)):
        status = ", undecided" if checks[0].undecided else ""
        values = (limits.format_limit(check, limits.format_check_value(check)) for check in checks)
        yield f"Holdout ({format_count(row.unseen.samples, 'sample')}{status}): {', '.join(values)}."
    if row.latency:
        yield from _format_latency_details(row.latency, row.cached)


def _format_accuracy_details(accuracy: Accuracy) -> Iterator[str]:
    ratios = {check.output: check.strain for check in sorted(accuracy.checks, key=lambda check: check.strain)}
    outputs = [output for output in accuracy.outputs if output.metrics and not accuracy.generation]
    if accuracy.generation:
        yield from generation.format_generation_accuracy(accuracy.generation)
        differing = [text for text in accuracy.generation.texts if text.first_differing_token is not None]
        yield from map(generation.format_text_difference, differing)
    for output in sorted(outputs, key=lambda output: -ratios.get(output.name, 0))[:MAX_LISTED_NAMES]:
        yield f"{output.name}: {_format_metrics(output.metrics)}"
    if len(outputs) > MAX_LISTED_NAMES:
        yield f"and {format_count(len(outputs) - MAX_LISTED_NAMES, 'more output')}, in report.json"
    if accuracy.labels:
        yield format_label_accuracy(accuracy.labels)
    if accuracy.witness.assumptions:
        yield f"Simulation: {accuracy.witness.assumptions}"


def _format_metrics(metrics: Mapping[str, MetricSummary]) -> str:
    """An agreement is a fraction of all samples. Any other metric is given for its worst sample."""
    means = [f"{name} {format_number(metric.mean)}" for name, metric in metrics.items() if "agreement" in name]
    worst = [f"{name} {format_number(metric.worst)}" for name, metric in metrics.items() if "agreement" not in name]
    return "; ".join(filter(None, (f"{', '.join(worst)} on the worst sample" if worst else "", ", ".join(means))))


def format_label_accuracy(labels: LabelAccuracy) -> str:
    top5 = f" Top-5 {labels.top5:.1%} (fp32 {labels.baseline_top5:.1%})." if labels.top5 is not None else ""
    return (
        f"Top-1 {labels.top1:.1%} (fp32 {labels.baseline_top1:.1%}): {labels.lost} lost, {labels.gained} gained, "
        f"95% CI of the change {100 * labels.change_low:+.1f} to {100 * labels.change_high:+.1f} points.{top5}"
    )


def _format_latency_details(latency: Latency, cached: bool) -> Iterator[str]:
    provider, inputs = formatting.format_provider_name(latency.provider), formatting.summarize_shapes(latency.inputs)
    startup = f"load {format_milliseconds(latency.load_ms)}, first run {format_milliseconds(latency.first_run_ms)}"
    date = f" Cached, measured {formatting.format_timestamp(latency.measured_at)}." if cached else ""
    yield f"Latency on {provider} for {inputs}: {_format_timing(latency.host.timing)}; {startup}.{date}"
    if latency.generation:
        yield generation.format_generation_latency(latency.generation)
    if bound := latency.on_device:
        speedup = f"; {format_speedup(bound.speedup)}" if bound.speedup else ""
        yield f"With IO binding: {_format_timing(bound.timing)}{speedup}."
    if latency.generation_on_device:
        yield f"With IO binding: {generation.format_generation_latency(latency.generation_on_device)}"


def _format_timing(timing: LatencyStatistics) -> str:
    median, p90, p99 = map(format_milliseconds, (timing.median_ms, timing.p90_ms, timing.p99_ms))
    return f"median {median}, p90 {p90}, p99 {p99} over {format_count(timing.runs, 'run')}"


def format_profile_totals(profile: Profile) -> str:
    run, kernels = format_milliseconds(profile.run_ms), format_milliseconds(profile.kernel_ms)
    return (
        f"Mean of {format_count(profile.runs, 'warm run')} with the profiler on: {run}. "
        f"Kernel time: {kernels}, {base.format_percent(profile.mapped_share)} attributed to nodes."
    )


def is_result_row(report: Report, row: Row) -> bool:
    """Return whether `row` is the output model or a candidate of `compare`."""
    return row is report.result or row.kind == "candidate"

"""The page's sections for limits, coverage, latency, error by layer, placement, profiles and samples."""

import heapq
import math
from collections.abc import Iterator, Sequence

from burnish.passes import base

from ..results.divergence import Divergence, LayerDivergence
from ..results.measurements import Accuracy, GenerationLatency, Latency, LatencyComparison, LimitCheck, WorstSample
from ..results.profile import Profile
from ..results.records import Report, Row
from . import formatting, generation, html_components, limits, summary, tables
from .charts import build_error_chart, build_latency_chart, build_speedup_chart, get_finite_error
from .formatting import format_count, format_milliseconds, format_number, format_provider_name
from .html_components import MAX_ROWS, HtmlSection, render_node_list, render_panel, render_paragraph, render_table
from .markup import Html
from .tables import Cell, compute_bar_fraction

MAX_LISTED_LAYERS = 4
MAX_LISTED_NODES = 10
MAX_LISTED_OPERATORS = 6
MAX_LISTED_METRICS = 16


def render_limits(report: Report) -> HtmlSection:
    panels = [
        render_panel(
            _render_limits(row, result), row.title, f"{format_count(result.samples, 'sample')}, {result.witness}"
        )
        for row in report.rows
        if summary.is_result_row(report, row) and (result := row.accuracy)
    ]
    description = (
        "The error budget is linear in the error, so KL divergence and cosine distance count by their square roots. "
        "Where a limit needs a 95% confidence bound, the bound counts."
    )
    return HtmlSection("limits", "Accuracy and limits", panels, description)


def _render_limits(row: Row, accuracy: Accuracy) -> Iterator[Html]:
    groups = {"Limit": accuracy.checks}
    if row.unseen:
        groups[f"Holdout ({format_count(row.unseen.samples, 'sample')})"] = row.unseen.checks
    for heading, checks in groups.items():
        if ranked := sorted(checks, key=limits.rank_check):
            yield render_table([_build_check_cells(row, check, heading) for check in ranked], MAX_LISTED_METRICS)
    metrics = [
        {"Metric": Cell(f"{name} of {output.name!r}")}
        | {key: Cell(format_number(getattr(metric, key.lower()))) for key in ("Worst", "p99", "Mean")}
        for output in accuracy.outputs
        for name, metric in output.metrics.items()
    ]
    if metrics:
        yield render_table(metrics, MAX_LISTED_METRICS)
    if accuracy.generation:
        yield from map(render_paragraph, generation.format_generation_accuracy(accuracy.generation))
    if accuracy.labels:
        yield render_paragraph(summary.format_label_accuracy(accuracy.labels))
    if accuracy.witness.assumptions:
        yield render_paragraph(f"Simulation: {accuracy.witness.assumptions}", "muted")


def _build_check_cells(row: Row, check: LimitCheck, heading: str) -> dict[str, Cell]:
    if check.passed:
        result = Cell("Undecided", severity="warn") if check.undecided else Cell("Met", severity="good")
    else:
        result = Cell("Missed", severity="bad") if row.failures else Cell("Missed", "not enforced", severity="warn")
    severity = None if result.severity == "good" else result.severity
    ratio = Cell(_format_limit_ratio(check.strain), bar=check.strain if check.passed else 1, severity=severity)
    return {
        heading: Cell(check.text, "stated" if check.stated else "default"),
        "Error budget used": ratio,
        "Result": result,
    }


def _format_limit_ratio(limit_ratio: float) -> str:
    if limit_ratio <= 1:
        return f"{limit_ratio:.0%}"
    if limit_ratio < 2:
        return f"{math.ceil(100 * limit_ratio)}%"  # Rounded up, so that a miss never reads as 100%.
    if limit_ratio < 1000:
        return f"{limit_ratio:.3g} times"
    return "over 1,000 times" if math.isfinite(limit_ratio) else "exceeded"


def render_coverage(report: Report) -> HtmlSection:
    panels = [
        render_panel([render_table(table, MAX_ROWS)], row.title)
        for row in report.rows
        if (table := list(map(_build_coverage_cells, summary.sort_coverage(row.coverage))))
    ]
    return HtmlSection(
        "coverage", "Coverage", panels, "Branches, states and input shapes that the data did not exercise."
    )


def _build_coverage_cells(entry: base.Coverage) -> dict[str, Cell]:
    severity: tables.Severity = "warn" if entry.status == "not_covered" else "good"
    return {
        "Case": Cell(entry.text, formatting.format_names(entry.nodes)),
        "Kind": Cell(entry.kind.replace("_", " ")),
        "Status": Cell(summary.COVERAGE_STATUSES[entry.status].capitalize(), severity=severity),
    }


def render_latency(report: Report) -> HtmlSection:
    timed = [(row, row.latency) for row in report.rows if row.latency]
    if not timed:
        note = render_paragraph(f"Latency was not measured: no model ran on {report.target.name}.", "muted")
        return HtmlSection("latency", "Latency", [render_panel([note])] if report.data else [])
    series, table = [], []
    for row, latency in timed:
        for name, comparison in ((row.title, latency.host), (f"{row.title}, IO binding", latency.on_device)):
            if comparison:
                series.append((name, comparison))
                table.append(
                    {"Model": Cell(name, tables.format_cache_date(row))} | _build_latency_cells(comparison, latency)
                )
    description = f"On {report.target.name}, for {formatting.summarize_shapes(timed[-1][1].inputs)}."
    if any(latency.host.baseline for _, latency in timed):
        description += " Speedup is measured from runs interleaved with those of the source."
    # Times from different benchmarks differ with the machine's load, and the ratios within each benchmark do not.
    if ratios := [(name, comparison.ratio_percentiles) for name, comparison in series if comparison.ratio_percentiles]:
        chart = build_speedup_chart(ratios, report.target.name)
    else:
        chart = build_latency_chart([(name, comparison.timing) for name, comparison in series], report.target.name)
    phases = [
        {"Model": Cell(row.title + suffix)} | cells
        for row, latency in timed
        for suffix, timings in (("", latency.generation), (", IO binding", latency.generation_on_device))
        if timings
        for cells in _iter_phase_cells(timings)
    ]
    panel = render_panel([chart.render_html(), *map(render_table, filter(None, (table, phases)))])
    return HtmlSection("latency", "Latency", [panel], description)


def _iter_phase_cells(latency: GenerationLatency) -> Iterator[dict[str, Cell]]:
    first_token = Cell("First token", f"for a prompt of {format_count(latency.prompt_tokens, 'token')}")
    step = Cell("Decode step", f"{latency.tokens_per_second:,.1f} tokens/s at a length of {latency.context_tokens:,}")
    for phase, comparison in ((first_token, latency.first_token), (step, latency.decode_step)):
        median = Cell(format_milliseconds(comparison.timing.median_ms))
        yield {"Phase": phase, "Median": median, **_build_comparison_cells(comparison)}


def _build_latency_cells(comparison: LatencyComparison, latency: Latency) -> dict[str, Cell]:
    timing = comparison.timing
    times = {"Median": timing.median_ms, "p90": timing.p90_ms, "p99": timing.p99_ms}
    times |= {"Load": latency.load_ms, "First run": latency.first_run_ms}
    cells = {heading: Cell(format_milliseconds(value)) for heading, value in times.items()}
    return cells | {"Runs": Cell(f"{timing.runs:,}"), **_build_comparison_cells(comparison)}


def _build_comparison_cells(comparison: LatencyComparison) -> dict[str, Cell]:
    cells = tables.build_speedup_cells(comparison.speedup)
    if comparison.baseline:
        cells["Speedup"].note = f"source: {format_milliseconds(comparison.baseline.median_ms)}"
    return cells


def render_layers(report: Report) -> HtmlSection:
    panels = []
    for row in report.rows:
        if row.divergence and row.divergence.layers and row.accuracy:
            chart = build_error_chart(row.divergence, str(row.accuracy.witness)).render_html()
            panels.append(render_panel([chart, *_render_layer_table(row.divergence)], row.title))
    description = "Relative error of each tensor against the fp32 source. A gap is a tensor that the source lacks."
    return HtmlSection("layers", "Error by layer", panels, description)


def _render_layer_table(divergence: Divergence) -> Iterator[Html]:
    layers_with_error = (layer for layer in divergence.layers if layer.relative_error)
    largest = heapq.nlargest(MAX_LISTED_LAYERS, layers_with_error, key=lambda layer: layer.relative_error or 0)
    rows: dict[str, dict[str, Cell]] = {}
    for layer, reason in (
        (divergence.first_overflow, Cell("First overflow", severity="bad")),
        (divergence.first_jump, Cell("First jump", severity="warn")),
        *((layer, Cell("Largest error", severity="muted")) for layer in largest),
    ):
        if layer:
            rows.setdefault(layer.tensor, _build_layer_cells(layer, reason))
    if rows:
        yield render_table(list(rows.values()))


def _build_layer_cells(layer: LayerDivergence, reason: Cell) -> dict[str, Cell]:
    text = "" if (value := get_finite_error(layer)) is None else format_number(value)
    error = (
        Cell("inf or NaN", text and f"{text} on finite elements", severity="bad") if layer.non_finite else Cell(text)
    )
    node = Cell(layer.node, f"{layer.op_type} \N{RIGHTWARDS ARROW} {layer.tensor}", is_code=True)
    return {"Node": node, "Error": error, "Reason": reason}


def render_placement(report: Report) -> HtmlSection:
    table = []
    details: list[Html] = []
    for row in report.rows:
        if placement := row.placement:
            target_count, cpu_count = placement.target_nodes, len(placement.cpu_nodes)
            device = Cell(placement.device or f"not executed: {placement.basis}")
            on_target = Cell(f"{target_count:,}", bar=target_count / max(target_count + cpu_count, 1))
            on_cpu = Cell(f"{cpu_count:,}", severity="warn" if cpu_count else None)
            heading = f"Nodes on {report.target.name}"
            counts = {heading: on_target, "Partitions": Cell(f"{placement.partitions:,}"), "CPU fallback": on_cpu}
            table.append({"Model": Cell(row.title), "Device": device, **counts})
            if summary.is_result_row(report, row):
                details += [render_node_list(f"CPU fallback in {row.title}", placement.cpu_nodes)] if cpu_count else []
                details += map(render_paragraph, placement.notes)
    return HtmlSection("placement", "Placement", [render_panel([render_table(table), *details])] if table else [])


def render_profiles(report: Report) -> HtmlSection:
    profiles = [(row, row.profile) for row in report.rows if row.profile]
    groups = ((*profile.nodes, *profile.partitions, *profile.unassigned) for _, profile in profiles)
    max_mean_ms = max((entry.mean_ms for entries in groups for entry in entries), default=0)
    panels = []
    for row, profile in profiles:
        title = f"{'Before' if row.kind == 'source' else 'After'}: {row.title}"
        panels.append(
            render_panel(_render_profile(profile, max_mean_ms), title, formatting.summarize_shapes(profile.inputs))
        )
    description = "Mean time per warm run, with the profiler on. The bars of all nodes have the same scale."
    return HtmlSection("nodes", "Slowest nodes", panels, description, side_by_side=True)


def _render_profile(profile: Profile, max_mean_ms: float) -> Iterator[Html]:
    groups = {"": profile.nodes, "compiled partition": profile.partitions, "unattributed": profile.unassigned}
    entries = ((entry, kind) for kind, group in groups.items() for entry in group[:MAX_LISTED_NODES])
    nodes, operators = [], []
    for entry, kind in heapq.nlargest(MAX_LISTED_NODES, entries, key=lambda pair: pair[0].mean_ms):
        fused = format_count(len(entry.fused), "fused node") if entry.fused else ""
        note = ", ".join(filter(None, (f"{entry.operator} on {format_provider_name(entry.provider)}", kind, fused)))
        time = Cell(format_milliseconds(entry.mean_ms), bar=compute_bar_fraction(entry.mean_ms, max_mean_ms))
        nodes.append({"Node": Cell(entry.name, note, is_code=True), "Time": time})
    for entry in profile.operators[:MAX_LISTED_OPERATORS]:
        fraction, time = (
            compute_bar_fraction(entry.mean_ms, profile.kernel_ms),
            Cell(format_milliseconds(entry.mean_ms)),
        )
        operators.append({"Operator": Cell(entry.name), "Time": time, "Share": Cell(f"{fraction:.0%}", bar=fraction)})
    yield render_paragraph(summary.format_profile_totals(profile), "muted")
    yield from map(render_table, filter(None, (nodes, operators)))
    yield from (render_paragraph(note, "muted") for note in profile.notes)


def render_samples(report: Report) -> HtmlSection:
    panels = [
        render_panel([_render_worst_samples(row.accuracy.worst)], row.title, str(row.accuracy.witness))
        for row in report.rows
        if summary.is_result_row(report, row) and row.accuracy and row.accuracy.worst
    ]
    description = "Relative error of each sample's worst output, or the fraction of unequal elements for integers."
    if report.result.accuracy and report.result.accuracy.generation:
        description = "Relative error of each sample's next-token probabilities."
    return HtmlSection("samples", "Worst samples", panels, description)


def _render_worst_samples(samples: Sequence[WorstSample]) -> Html:
    max_error = max(sample.error for sample in samples)
    table = [
        {
            "Sample": Cell(sample.name, is_code=True),
            "Error": Cell(format_number(sample.error), bar=compute_bar_fraction(sample.error, max_error)),
            "Prediction": _build_prediction_cell(sample),
        }
        for sample in samples
    ]
    if any(sample.picture for sample in samples):
        from .thumbnails import create_thumbnail

        data_uris = [sample.picture and create_thumbnail(sample.picture) for sample in samples]
        if any(data_uris):
            return html_components.render_gallery(data_uris, table)
    return render_table(table)


def _build_prediction_cell(sample: WorstSample) -> Cell:
    if sample.candidate_class is None:
        return Cell("")
    label = "" if sample.label is None else f"label {sample.label}"
    if sample.candidate_class == sample.baseline_class:
        return Cell(f"class {sample.candidate_class}, as in fp32", label)
    return Cell(f"class {sample.candidate_class}, was {sample.baseline_class}", label, severity="warn")

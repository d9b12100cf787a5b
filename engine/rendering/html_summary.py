"""The page's sections for key metrics, trials, passes, findings and provenance."""

import math
from collections.abc import Iterator
from dataclasses import replace

from burnish.passes import base

from ..results.records import Report, Row
from . import formatting, limits, summary, tables
from . import html_components as components
from .charts import build_size_chart, build_trial_chart
from .html_components import MAX_ROWS, HtmlSection, render_panel, render_paragraph, render_table
from .markup import Html, render_tag, render_truncated
from .tables import Cell


def render_overview(report: Report) -> list[Html]:
    """Render the summary under the verdict. A comparison of several candidates has no key metrics."""
    target = summary.format_target(report.target) + ("" if report.target.device else " (not executed)")
    data = formatting.summarize_shapes(report.data.description) if report.data else "none"
    key_values = components.render_key_values({"Model": report.model, "Target": target, "Data": data})
    has_one_result = sum(row.kind == "candidate" for row in report.rows) <= 1
    return [_render_key_metrics(report), key_values] if has_one_result else [key_values]


def _render_key_metrics(report: Report) -> Html:
    source, result, accuracy = report.source, report.result, report.result.accuracy
    source_size = (
        f"from {formatting.format_size(source.size_bytes)}" if result is not source and source.size_bytes else ""
    )
    cells = {"Size": Cell(formatting.format_size(result.size_bytes), source_size)}
    latency = Cell("not measured", severity="muted")
    if accuracy is None:
        cells["Accuracy"] = latency
    else:
        note = f"{formatting.format_count(accuracy.samples, 'sample')}, {accuracy.witness}"
        shown = tables.build_limit_cells(
            accuracy.checks, limits.select_limits(accuracy.checks), fatal=bool(result.failures)
        )
        cells |= {title: replace(cell, note=note, bar=None) for title, cell in shown.items()}
        if labels := accuracy.labels:
            cells["Top-1"] = Cell(f"{labels.top1:.1%}", f"from {labels.baseline_top1:.1%}, {accuracy.witness}")
    if host := result.latency and result.latency.host:
        notes = (summary.format_speedup(host.speedup) if host.speedup else "", tables.format_cache_date(result))
        latency = Cell(formatting.format_milliseconds(host.timing.median_ms), "; ".join(filter(None, notes)))
    if generation := result.latency and result.latency.generation:
        step = generation.decode_step
        note = summary.format_speedup(step.speedup) if step.speedup else ""
        cells["Decode tokens/s"] = Cell(f"{generation.tokens_per_second:,.1f}", note)
    return components.render_tiles(cells | {tables.format_latency_heading(report): latency})


def render_trials(report: Report) -> HtmlSection:
    trials = report.trials
    if not trials:
        return HtmlSection("trials", "", [])
    checks = report.result.accuracy.checks if report.result.accuracy else ()
    thresholds = {check.limit for check in checks if check.metric == "relative_error"}
    limit = thresholds.pop() if len(thresholds) == 1 else None
    plotted = {index: trial for index, trial in enumerate(trials) if trial.error is not None and trial.error < math.inf}
    times = {index: trial.median_ms for index, trial in plotted.items() if trial.median_ms}
    sizes = {index: float(trial.size_bytes) for index, trial in plotted.items() if trial.size_bytes}
    axes = (
        (times, tables.format_latency_heading(report), formatting.format_milliseconds),
        (sizes, "Size", formatting.format_size),
    )
    panels = [
        render_panel([build_trial_chart(trials, costs, title, format_label, limit).render_html()])
        for costs, title, format_label in axes
        if costs
    ]
    table = tables.build_trial_table(report)
    for number, row in enumerate(table, 1):
        row["Pipeline"].text = f"{number}. {row['Pipeline'].text}"
    panels.append(render_panel([render_table(table)], wide=True))
    description = "Lower and further left is better. Speedup is relative to the source."
    return HtmlSection("trials", "Pipelines evaluated", panels, description, side_by_side=True)


def render_passes(report: Report) -> HtmlSection:
    description = "Accuracy is relative to the fp32 source." if report.data else ""
    if any(row.latency and row.latency.host.speedup for row in report.rows):
        description += " Latency varies with the machine's load, so compare models by speedup."
    title = "Models" if report.rows[-1].kind == "candidate" else "Passes"
    return HtmlSection("passes", title, [render_panel([render_table(tables.build_pass_table(report))])], description)


def render_findings(report: Report) -> HtmlSection:
    panels = [render_panel(blocks, row.title) for row in report.rows if (blocks := list(_render_row_findings(row)))]
    return HtmlSection("findings", "Changes and findings", panels)


def _render_row_findings(row: Row) -> Iterator[Html]:
    if tiles := {_format_key(key): Cell(base.format_percent(value), bar=value) for key, value in row.shares.items()}:
        yield components.render_tiles(tiles)
    if counts := {_format_key(key): f"{count:,}" for key, count in row.counts.items()}:
        yield components.render_key_values(counts, "counts")
    if row.size_curve:
        yield build_size_chart(row.size_curve).render_html()
    for finding in row.findings[:MAX_ROWS]:
        yield (
            components.render_node_list(finding.text, finding.nodes)
            if finding.nodes
            else render_paragraph(finding.text)
        )
    if len(row.findings) > MAX_ROWS:
        yield components.render_omitted_count(len(row.findings) - MAX_ROWS)
    details = summary.format_row_details(replace(row, findings=(), notes=row.notes[:MAX_ROWS]), full=False)
    yield from map(render_paragraph, details)


def _format_key(key: str) -> str:
    return key.replace("multiply_adds", "MACs").replace("_", " ")


def render_provenance(report: Report) -> HtmlSection:
    entries = {**report.environment, "created": formatting.format_timestamp(report.created)}
    entries |= {
        "duration": f"{report.seconds:.1f} s",
        "device": report.target.device or "",
        "files": ", ".join(report.files),
    }
    key_values = components.render_key_values({name: value for name, value in entries.items() if value})
    panels = [render_panel([key_values], "Versions and hardware")]
    if report.recipe:
        panels.append(render_panel([render_tag("pre", render_truncated(report.recipe, 20_000))], "Recipe"))
    return HtmlSection("run", "Environment", panels, side_by_side=True)

"""The tables of passes and of `optimize` trials, as cells that each output format renders."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from burnish.passes import context

from ..results.measurements import LimitCheck
from ..results.records import PipelineTrial, Report, Row
from .formatting import format_milliseconds, format_number, format_size, format_timestamp
from .limits import find_check, format_check_value, format_limit, select_limits

type Severity = Literal["good", "warn", "bad", "muted"] | None
type Table = Sequence[Mapping[str, Cell]]
"""Rows of cells by column heading."""

_DRIFT_TOLERANCE = 0.1
_STATUS_LABELS = {"unchanged": "unchanged", "undone": "reverted", "not_run": "not run"}


@dataclass
class Cell:
    """Only the HTML page shows the fields after `text`."""

    text: str = ""
    note: str = ""
    bar: float | None = None
    """The length of a bar under the text, from 0 to 1."""
    severity: Severity = None
    is_code: bool = False


def get_headings(table: Table) -> list[str]:
    """Return the headings of the columns that are not empty."""
    return [heading for heading in table[0] if any(row[heading].text for row in table)] or list(table[0])


def get_text_rows(table: Table) -> list[list[str]]:
    """Return the headings, then the texts of each row."""
    headings = get_headings(table)
    return [headings, *([row[heading].text for heading in headings] for row in table)]


def build_tables(report: Report) -> list[Table]:
    """The pass table is omitted if `optimize` kept the source, since it would repeat the first trial."""
    if not report.trials:
        return [build_pass_table(report)]
    return [build_trial_table(report), *([build_pass_table(report)] if len(report.rows) > 1 else [])]


def build_pass_table(report: Report) -> Table:
    limits = select_limits(check for row in report.rows if row.accuracy for check in row.accuracy.checks)
    table = [dict(_iter_pass_cells(report, row, limits)) for row in report.rows]
    for column in zip(*(row.values() for row in table), strict=True):
        max_value = max((cell.bar for cell in column if cell.bar and not math.isnan(cell.bar)), default=0)
        for cell in column:
            has_bar = cell.bar is not None and not math.isnan(cell.bar) and len(table) > 1
            cell.bar = compute_bar_fraction(cell.bar or 0, max_value) if has_bar else None
    return table


def _iter_pass_cells(report: Report, row: Row, limits: Sequence[LimitCheck]) -> Iterator[tuple[str, Cell]]:
    """Yield cells whose `bar` is not yet scaled."""
    accuracy, host = row.accuracy, row.latency and row.latency.host
    labels, error = accuracy and accuracy.labels, accuracy and accuracy.relative_error
    status = "failed" if row.failures else "incomplete" if row.unchecked else ""
    severity: Severity = "bad" if row.failures else "warn" if row.unchecked else None if row.has_model else "muted"
    name = Cell(row.title, "; ".join(filter(None, (status, row.summary))), severity=severity)
    yield "Model" if report.rows[-1].kind == "candidate" else "Pass", name
    has_size, placeholder = row.has_model and row.size_bytes, Cell(_STATUS_LABELS.get(row.status, ""), severity="muted")
    yield "Size", Cell(format_size(row.size_bytes), bar=row.size_bytes) if has_size else placeholder
    yield "Nodes", Cell(f"{row.nodes:,}" if has_size else "")
    yield from build_limit_cells(accuracy.checks if accuracy else (), limits, fatal=bool(row.failures)).items()
    if report.task not in ("generation", "encoder_decoder") and all(
        limit.metric != "relative_error" for limit in limits
    ):
        yield "Max relative error", Cell(format_number(error.worst), bar=error.worst) if error else Cell()
    yield "Top-1", Cell(f"{labels.top1:.1%}" if labels else "")
    yield "Evaluated on", Cell(str(accuracy.witness) if accuracy else "")
    generation = row.latency and row.latency.generation
    yield "First token", Cell(format_milliseconds(generation.first_token.timing.median_ms) if generation else "")
    yield "Tokens/s", Cell(f"{generation.tokens_per_second:,.1f}" if generation else "")
    latency = Cell("not measured" if accuracy else "")
    if host:
        latency = Cell(format_milliseconds(host.timing.median_ms), format_cache_date(row), host.timing.median_ms)
    yield format_latency_heading(report), latency
    yield from build_speedup_cells(host.speedup if host else None).items()
    # If the machine's load changed, the latency in the source's row does not explain this row's speedup.
    paired_ms, source = host.baseline.median_ms if host and host.baseline else 0, report.source.latency
    is_stable = not source or math.isclose(paired_ms, source.host.timing.median_ms, rel_tol=_DRIFT_TOLERANCE)
    yield "Source, remeasured", Cell(format_milliseconds(paired_ms) if paired_ms and not is_stable else "")


def build_limit_cells(checks: Sequence[LimitCheck], limits: Sequence[LimitCheck], *, fatal: bool) -> dict[str, Cell]:
    """Return the value of `checks` for each of `limits`. `fatal` means that a failed check fails the run."""
    cells = {}
    for limit in limits:
        cell = cells[format_limit(limit)] = Cell()
        if check := find_check(checks, limit):
            cell.text, cell.bar = format_check_value(check), check.value if check.metric == "relative_error" else None
            cell.severity = "bad" if fatal and not check.passed else "warn" if check.undecided else None
    return cells


def build_speedup_cells(speedup: context.Speedup | None) -> dict[str, Cell]:
    if speedup is None:
        return {"Speedup": Cell(), "95% CI": Cell()}
    ratio = Cell("not significant") if speedup.is_decided() else Cell("undecided", severity="warn")
    if speedup.is_significant:
        ratio = Cell(f"{speedup.ratio:.2f}x", severity="warn" if speedup.is_slower else None)
    return {"Speedup": ratio, "95% CI": Cell(f"{speedup.low:.2f} to {speedup.high:.2f}")}


def build_trial_table(report: Report) -> Table:
    limits = select_limits(check for trial in report.trials for check in trial.checks)
    has_error_limit = any(limit.metric == "relative_error" for limit in limits)
    return [
        {
            "Pipeline": Cell(trial.name, trial.note),
            "Size": Cell(format_size(trial.size_bytes) if trial.size_bytes else ""),
            **build_limit_cells(trial.checks, limits, fatal=not trial.within_limits),
            "Relative error": Cell("" if trial.error is None or has_error_limit else format_number(trial.error)),
            "Evaluated on": Cell(str(trial.witness or "")),
            format_latency_heading(report): Cell(format_milliseconds(trial.median_ms) if trial.median_ms else ""),
            **build_speedup_cells(trial.speedup),
            "Outcome": _build_outcome_cell(trial),
        }
        for trial in report.trials
    ]


def _build_outcome_cell(trial: PipelineTrial) -> Cell:
    if trial.chosen or trial.within_limits:
        return Cell("selected", severity="good") if trial.chosen else Cell("within the limits")
    overrides = " ".join(f"--set {assignment}" for assignment in trial.needs)
    if not trial.size_bytes:
        return Cell("no result", severity="muted")
    return Cell(f"needs {overrides}" if overrides else "outside the limits", severity="bad")


def list_trial_notes(report: Report) -> list[str]:
    """Return the notes of the trials, for formats that do not show `Cell.note`."""
    return [f"{trial.name}: {trial.note}" for trial in report.trials if trial.note]


def format_latency_heading(report: Report) -> str:
    return f"Median latency ({report.target.name})"


def format_cache_date(row: Row) -> str:
    return f"cached, measured {format_timestamp(row.latency.measured_at)}" if row.cached and row.latency else ""


def compute_bar_fraction(value: float, max_value: float) -> float:
    """Return `value / max_value`. An infinite `max_value` gives 1 for itself and 0 for finite values."""
    return value / max_value if value < max_value else float(bool(value))

"""A report in the terminal."""

import sys
from pathlib import Path

from .. import engine
from .console import print_error, print_table, print_text

_TEXT_HEADINGS = ("Pass", "Model", "Pipeline", "Evaluated on", "Outcome")
_VERDICT_COLORS = {"passed": "green", "failed": "red"}


def print_report(report: engine.Report, *, as_json: bool) -> None:
    if as_json:
        sys.stdout.write(engine.to_json(report))
        return
    summary = engine.summary
    print_text(f"{report.name}: {_shorten_path(report.model)} for {summary.format_target(report.target)}", "bold")
    print_text()
    for rows in map(engine.tables.get_text_rows, engine.tables.build_tables(report)):
        print_table(rows, right_aligned=set(rows[0]).difference(_TEXT_HEADINGS), split=True)
        print_text()
    row_details = list(summary.iter_row_details(report, brief=True))
    for row, details in row_details:
        print_text(
            row.title + (" (cached)" if row.cached else "") + (f": {row.summary}" if row.summary else ""), "bold"
        )
        for detail in details:
            print_text(detail, indent=2)
    if row_details:
        print_text()
    for note in (*engine.tables.list_trial_notes(report), *summary.list_notes(report)):
        print_text(note, "yellow")
    color = _VERDICT_COLORS.get(report.verdict, "yellow")
    print_text(f"{summary.VERDICT_LABELS[report.verdict]}. {summary.format_headline(report)}", f"bold {color}")
    for reason in report.reasons:
        print_text(reason, "red", indent=2)
    if report.output:
        print_text(f"Wrote {_shorten_path(report.output)}: {', '.join(report.files)}")


def print_job_results(batch: engine.Batch) -> None:
    """Each job's report or error, then a line for each."""
    for job in batch.jobs:
        if job.report:
            print_report(job.report, as_json=False)
        else:
            print_error(f"{job.name}: {job.error}")
        print_text()
    print_table([("Job", "Target", "Verdict", "Exit code", "Result"), *map(_build_job_cells, batch.jobs)])


def _build_job_cells(job: engine.JobResult) -> tuple[str, ...]:
    if report := job.report:
        target, verdict = report.target.name, engine.summary.VERDICT_LABELS[report.verdict]
        outcome = report.reasons[0] if report.reasons else engine.summary.format_headline(report)
    else:
        target, verdict, outcome = "", "Error", job.error or ""
    return job.name, target, verdict, str(job.exit_code), outcome.partition("\n")[0]


def _shorten_path(location: str) -> str:
    """Return `location` relative to the working directory, if it is inside it."""
    path = Path(location)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else location

"""The report as a summary for a pull request."""

import re

from ..results.records import Report
from . import formatting, summary, tables

_MARKUP = re.compile(r"[\\`*\[\]<>|#!~&$]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word is no markup.
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?= |$|-)")
_LINK_STARTS = re.compile(r"@|:(?=//)|(?<=www)\.")


def render_markdown(report: Report) -> str:
    lines = [f"### {summary.VERDICT_LABELS[report.verdict]}: {escape_markdown(report.name)}", ""]
    lines += [escape_markdown(summary.format_headline(report)), ""]
    lines += _format_list([*report.reasons, *summary.list_notes(report)])
    for headings, *rows in map(tables.get_text_rows, tables.build_tables(report)):
        lines += [_format_table_row(headings), "|" + "---|" * len(headings), *map(_format_table_row, rows), ""]
    lines += _format_list(tables.list_trial_notes(report))
    data = [f"Data: {formatting.summarize_shapes(report.data.description)}"] if report.data else []
    lines += _format_list([f"Target: {summary.format_target(report.target)}", *data])
    for row, details in summary.iter_row_details(report):
        title = f"**{escape_markdown(row.title)}**{': ' if row.summary else ''}{escape_markdown(row.summary)}"
        lines += [title, "", *_format_list(details)]
    return "\n".join(lines)


def escape_markdown(text: str) -> str:
    """Escape `text` so that it creates no markup, HTML, link or mention."""
    text = _MARKUP.sub(r"\\\g<0>", formatting.escape_unprintable(" ".join(text.split())))
    return _LINK_STARTS.sub("\\g<0>\N{WORD JOINER}", _LIST_MARKER.sub(r"\1\\\2", text))


def _format_list(entries: list[str]) -> list[str]:
    return [*(f"- {escape_markdown(entry)}" for entry in entries), ""] if entries else []


def _format_table_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(escape_markdown, cells))} |"

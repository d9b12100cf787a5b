"""The report as one HTML file, with no script and nothing to fetch."""

from pathlib import Path

from ..results.records import Report
from ..results.redaction import redact_paths
from . import html_evidence, html_generation, html_summary, summary, tables
from .html_components import format_omitted_count
from .markup import Html, render_document, render_tag

MAX_REASONS = 12

_STYLE_SHEET = Path(__file__).with_name("style.css")
_SECTION_RENDERERS = (
    html_summary.render_trials,
    html_summary.render_passes,
    html_generation.render_components,
    html_evidence.render_limits,
    html_generation.render_texts,
    html_evidence.render_coverage,
    html_evidence.render_latency,
    html_evidence.render_layers,
    html_summary.render_findings,
    html_evidence.render_placement,
    html_evidence.render_profiles,
    html_evidence.render_samples,
    html_summary.render_provenance,
)
_VERDICT_SEVERITIES = {"passed": "good", "failed": "bad"}


def render_notebook_view(report: Report) -> str:
    """Render a summary in the notebook's styles, with the full page in a collapsed, sandboxed iframe."""
    report = redact_paths(report)
    verdict = render_tag("strong", summary.VERDICT_LABELS[report.verdict])
    # In a `srcdoc` iframe, a fragment link would load the notebook's URL.
    page_html, style = render_page(report, include_links=False), "width: 100%; height: 720px; border: 0"
    frame = render_tag("iframe", title="Burnish report", sandbox="", style=style, srcdoc=page_html)
    return render_tag(
        "div",
        render_tag("p", verdict, ": ", report.name, ". ", summary.format_headline(report)),
        render_tag(
            "ul", (render_tag("li", line) for line in (*_truncate_reasons(report), *summary.list_notes(report)))
        ),
        map(_render_plain_table, tables.build_tables(report)),
        render_tag("details", render_tag("summary", "Full report"), frame),
        # These classes stop a notebook from typesetting the text between two dollar signs in a name.
        class_="tex2jax_ignore mathjax_ignore",
    )


def render_page(report: Report, *, include_links: bool = True) -> Html:
    sections = [section for build in _SECTION_RENDERERS if (section := build(report)).panels]
    contents = (render_tag("a", section.title, href=f"#{section.anchor}") for section in sections)
    header = render_tag(
        "header",
        render_tag("p", "Burnish report", class_="brand"),
        _render_verdict(report),
        html_summary.render_overview(report),
        render_tag("nav", contents, aria_label="Sections") if include_links else None,
    )
    title = f"{summary.VERDICT_LABELS[report.verdict]}: {report.name} \N{MIDDLE DOT} Burnish"
    main = render_tag("main", (section.render_html() for section in sections))
    return render_document(title, _STYLE_SHEET.read_text(encoding="utf-8"), [header, main])


def _render_verdict(report: Report) -> Html:
    reasons = [render_tag("li", reason) for reason in _truncate_reasons(report)]
    label = render_tag("strong", summary.VERDICT_LABELS[report.verdict])
    return render_tag(
        "div",
        render_tag("h1", label, " ", render_tag("span", report.name)),
        render_tag("p", summary.format_headline(report), class_="headline"),
        render_tag("ul", reasons, class_="reasons") if reasons else None,
        (render_tag("p", note) for note in summary.list_notes(report)),
        class_=f"verdict {_VERDICT_SEVERITIES.get(report.verdict, 'warn')}",
    )


def _truncate_reasons(report: Report) -> tuple[str, ...]:
    omitted_count = len(report.reasons) - MAX_REASONS
    return (*report.reasons[:MAX_REASONS], format_omitted_count(omitted_count)) if omitted_count > 0 else report.reasons


def _render_plain_table(table: tables.Table) -> Html:
    headings, *rows = tables.get_text_rows(table)
    head = render_tag("tr", (render_tag("th", heading) for heading in headings))
    body = (render_tag("tr", (render_tag("td", text) for text in row)) for row in rows)
    return render_tag("table", render_tag("thead", head), render_tag("tbody", body))

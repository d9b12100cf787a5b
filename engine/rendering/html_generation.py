"""The page's sections for generated texts and for the components of a bundle."""

from ..results.generation import TextComparison
from ..results.records import Report
from . import summary
from .formatting import format_size
from .generation import format_differing_token
from .html_components import HtmlSection, render_panel, render_table
from .markup import Html, render_tag
from .tables import Cell


def render_texts(report: Report) -> HtmlSection:
    panels = [
        render_panel(map(_render_comparison, row.accuracy.generation.texts), row.title, str(row.accuracy.witness))
        for row in report.rows
        if summary.is_result_row(report, row) and row.accuracy and row.accuracy.generation
    ]
    description = "Free greedy generation, each model on its own cache. The samples that differ earliest come first."
    return HtmlSection("texts", "Generated text", panels, description)


def _render_comparison(text: TextComparison) -> Html:
    def render_text(title: str, content: str, is_marked: bool) -> Html:
        # A token may end inside a character, and the prefix then decodes to a replacement character.
        prefix = text.common_prefix.rstrip("\N{REPLACEMENT CHARACTER}") if is_marked else content
        suffix = content.removeprefix(prefix)
        body = render_tag("dd", prefix if content.startswith(prefix) else "", suffix and render_tag("mark", suffix))
        return render_tag("div", render_tag("dt", title), body)

    differs = text.first_differing_token is not None
    columns = [render_text("fp32", text.baseline, differs), render_text("This model", text.candidate, differs)]
    columns += [] if text.reference is None else [render_text("Reference", text.reference, False)]
    caption = render_tag("p", f"{text.sample} {format_differing_token(text)}")
    return render_tag("div", caption, render_tag("dl", columns), class_="texts")


def render_components(report: Report) -> HtmlSection:
    table = [
        {
            "Component": Cell(component.name),
            "File": Cell(component.file, is_code=True),
            "Source size": Cell(format_size(component.source_size_bytes)),
            "Size": Cell(format_size(component.size_bytes)),
        }
        for component in report.components
    ]
    return HtmlSection("components", "Components", [render_panel([render_table(table)])] if len(table) > 1 else [])

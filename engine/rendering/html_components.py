"""The components of the HTML report. Their `str` arguments are escaped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .formatting import format_count, format_names
from .markup import Html, format_css_percent, render_fragment, render_tag, render_truncated
from .tables import Cell, Severity, Table, get_headings

MAX_ROWS = 40
MAX_NAMES = 100

_MAX_NOWRAP_LENGTH = 12
"""Cell text up to this length, such as `2.2e-07` or `1.94 to 2.06`, is not wrapped."""


@dataclass
class HtmlSection:
    """A section with no panels is omitted."""

    anchor: str
    title: str
    panels: Sequence[Html]
    description: str = ""
    side_by_side: bool = False

    def render_html(self) -> Html:
        panels = render_tag("div", self.panels, class_=_join_css_classes("panels", side_by_side=self.side_by_side))
        description = self.description and render_tag("p", self.description, class_="lead")
        return render_tag("section", render_tag("h2", self.title), description, panels, id=self.anchor)


def render_cell(cell: Cell) -> Html:
    classes = _join_css_classes("value", cell.severity, code=cell.is_code, figure=len(cell.text) <= _MAX_NOWRAP_LENGTH)
    parts = [render_tag("span", cell.text, class_=classes)]
    if cell.bar is not None:
        filled = render_tag("rect", height="100%", width=format_css_percent(100 * min(1, cell.bar)))
        parts.append(render_tag("svg", filled, class_=_join_css_classes("bar", cell.severity), aria_hidden="true"))
    return render_fragment([*parts, cell.note and render_tag("small", cell.note)])


def render_panel(blocks: Iterable[Html], title: str = "", subtitle: str = "", *, wide: bool = False) -> Html:
    """A `wide` panel spans the full width, even in a `side_by_side` section."""
    heading = title and render_tag("h3", title, " ", render_tag("span", subtitle))
    return render_tag("div", heading, blocks, class_=_join_css_classes("panel", wide=wide))


def render_paragraph(text: str, severity: Severity = None) -> Html:
    return render_tag("p", text, class_=severity)


def render_table(table: Table, max_rows: int | None = None) -> Html:
    """Render the first `max_rows` rows, without the empty columns."""
    first, *others = headings = get_headings(table[:max_rows])
    rows = []
    for row in table[:max_rows]:
        cells = [render_tag("td", row[key].text and render_cell(row[key]), data_heading=key) for key in others]
        rows.append(render_tag("tr", render_tag("th", render_cell(row[first]), scope="row"), cells))
    head = render_tag("thead", render_tag("tr", (render_tag("th", heading, scope="col") for heading in headings)))
    element = render_tag("table", head, render_tag("tbody", rows), class_="many" if len(others) > 2 else "few")
    return render_fragment([element, render_omitted_count(len(table) - len(rows))])


def render_tiles(cells: Mapping[str, Cell]) -> Html:
    return render_key_values({title: render_cell(cell) for title, cell in cells.items()}, "tiles")


def render_key_values(entries: Mapping[str, str], style: str = "facts") -> Html:
    items = (render_tag("div", render_tag("dt", term), render_tag("dd", text)) for term, text in entries.items())
    return render_tag("dl", items, class_=style)


def render_node_list(text: str, names: Sequence[str]) -> Html:
    """Render `text` as a collapsed element that expands to the node `names`."""
    count = render_tag("span", format_count(len(names), "node"), class_="count")
    summary = render_tag("summary", text, " ", count, render_tag("small", render_truncated(format_names(names), 300)))
    items = render_tag(
        "ul", (render_tag("li", render_truncated(name, 200)) for name in names[:MAX_NAMES]), class_="names code"
    )
    return render_tag("details", summary, items, render_omitted_count(len(names) - MAX_NAMES))


def render_gallery(data_uris: Sequence[str | None], captions: Table) -> Html:
    """Render each image above its caption, with a placeholder where the URI is None."""
    placeholder, figures = render_tag("div", "no image", class_="absent"), []
    for data_uri, caption in zip(data_uris, captions, strict=True):
        image = render_tag("img", src=data_uri, alt="The sample named below") if data_uri else placeholder
        lines = [render_tag("div", render_cell(cell)) for cell in caption.values()]
        figures.append(render_tag("figure", image, render_tag("figcaption", lines)))
    return render_tag("div", figures, class_="gallery")


def render_omitted_count(count: int) -> Html:
    return render_fragment(render_paragraph(format_omitted_count(count), "muted") if count > 0 else None)


def format_omitted_count(count: int) -> str:
    return f"and {count:,} more, in report.json"


def _join_css_classes(*names: str | None, **flags: bool) -> str:
    return " ".join([*filter(None, names), *(name.replace("_", "-") for name, enabled in flags.items() if enabled)])

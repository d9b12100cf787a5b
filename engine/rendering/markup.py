"""Build HTML in which every `str` is escaped. Only this module creates `Html`, which is not escaped."""

from collections.abc import Iterable
from html import escape

from .formatting import escape_unprintable, truncate_middle

MAX_TEXT_LENGTH = 1000

_VOID_ELEMENTS = frozenset({"img", "link", "meta"})


class Html(str):
    """Joining or formatting it gives a plain string again, which is escaped."""


type HtmlContent = str | Iterable[HtmlContent] | None


def render_tag(name: str, /, *content: HtmlContent, **attributes: object) -> Html:
    """Render an element. `data_heading` becomes `data-heading` and `class_` becomes `class`; None is omitted."""
    attribute_text = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    suffix = "" if name in _VOID_ELEMENTS else f"{render_fragment(content)}</{name}>"
    return Html(f"<{name}{attribute_text}>{suffix}")


def render_fragment(content: HtmlContent) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return render_truncated(content)
    return Html("".join(map(render_fragment, content or ())))


def render_truncated(text: str, max_length: int = MAX_TEXT_LENGTH) -> Html:
    return Html(_escape_text(truncate_middle(text, max_length)))


def render_document(title: str, style_sheet: str, body: HtmlContent) -> Html:
    """Render a page whose Content Security Policy blocks scripts and network requests."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        render_tag("meta", charset="utf-8"),
        render_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        render_tag("meta", http_equiv="Content-Security-Policy", content=policy),
        render_tag("link", rel="icon", href="data:,"),
        render_tag("title", title),
        render_tag("style", Html(style_sheet)),
    )
    root = render_tag("html", render_tag("head", head), render_tag("body", body), lang="en")
    return Html(f"<!doctype html>\n{root}\n")


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(text, keep="\t\n\r"))


def format_css_percent(percentage: float) -> str:
    return f"{percentage:.2f}%"

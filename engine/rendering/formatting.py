"""Format the numbers and names that the terminal, Markdown and HTML reports share."""

import math
import re
from collections.abc import Sequence

from ..results.placement import format_provider_name as format_provider_name

MAX_LISTED_NAMES = 4

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LIST_SEPARATOR = re.compile(r"(?<=\]), ")


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def format_number(value: float) -> str:
    """Format with two significant digits, counted from 1 for a `value` just below 1."""
    if 0.9 < value < 1:
        return f"{value:.{min(1 - math.floor(math.log10(1 - value)), 9)}f}"
    return f"{value:.2g}" if abs(value) < 10 or not abs(value) < 1e6 else f"{value:.1f}"


def format_milliseconds(value: float) -> str:
    return f"{value:.3g} ms" if value < 999.5 else f"{value / 1000:.3g} s"


def format_timestamp(timestamp: str) -> str:
    return timestamp.replace("T", " ").replace("+00:00", " UTC")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join the first `max_count` names on one line, and count the rest."""
    omitted = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]).replace("\n", r"\n") + omitted


def summarize_shapes(shapes: str) -> str:
    """Shorten a list such as `x [1, 3], mask [1]`, which has an entry for each layer of a KV cache."""
    return format_names(_LIST_SEPARATOR.split(shapes)) or "no inputs"


def truncate_middle(text: str, max_length: int) -> str:
    """Keep both ends of `text`, since long node names tend to differ in their suffix."""
    half_length = max_length // 2
    return text if len(text) <= max_length else f"{text[:half_length]}\N{HORIZONTAL ELLIPSIS}{text[-half_length:]}"


def escape_unprintable(text: str, keep: str = "") -> str:
    """Replace each unprintable character that is not in `keep` by its Python escape sequence."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)

"""Read the lines of a UTF-8 file, and normalize names in it, without importing NumPy."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..support.errors import DataError


def read_text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.", "invalid_encoding") from error


def read_nonblank_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its 1-based line number."""
    return ((number, line.rstrip("\n")) for number, line in enumerate(read_text_lines(path), 1) if line.strip())


def normalize_label(text: str) -> str:
    """Remove differences of case, Unicode form and surrounding whitespace."""
    return unicodedata.normalize("NFKC", text).strip().casefold()

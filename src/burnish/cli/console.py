"""Print text, tables and progress. Markup and escape sequences in the text are never interpreted."""

import contextlib
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import ModuleType

from burnish.engine import progress

from .. import engine

_COLUMN_GAP = "  "
_MAX_CELL_LENGTH = 300
_CI_COMMAND = re.compile(r"^\s*:(?=:)|:(?=:[a-z-]+(?:::| [a-z]+=))|##(?=(?:vso|teamcity)?\[)")
"""The start of a command that a CI runner would execute from its log."""


def _import_terminal() -> ModuleType:
    """Only a terminal needs rich, whose import takes longer than writing all the reports."""
    from . import terminal

    return terminal


def escape_line(text: str) -> str:
    """Return `text` as one line, with control characters and CI commands escaped."""
    return _CI_COMMAND.sub(r"\g<0>\\", engine.formatting.escape_unprintable(text))


def print_text(text: str = "", style: str = "", *, indent: int = 0, stderr: bool = False) -> None:
    """Print a paragraph: styled and wrapped on a terminal, and as one line to a file or pipe."""
    stream = sys.stderr if stderr else sys.stdout
    if stream.isatty():
        _import_terminal().print_paragraph(escape_line(text), style, indent, stderr=stderr)
    else:
        stream.write(f"{' ' * indent}{escape_line(text)}\n")


def print_error(message: str) -> None:
    """Print an error. Continuation lines are prefixed, since a newline may come from a name in the model."""
    for index, line in enumerate(message.split("\n")):
        print_text(f"| {line}" if index else line, "red", stderr=True)


def print_table(rows: Iterable[Sequence[str]], *, right_aligned: Collection[str] = (), split: bool = False) -> None:
    """Print `rows`, of which the first has the headings. With `split`, a narrow terminal gets several tables."""
    cells = ([escape_line(engine.formatting.truncate_middle(text, _MAX_CELL_LENGTH)) for text in row] for row in rows)
    columns = list(zip(*cells, strict=True))
    if sys.stdout.isatty():
        _import_terminal().print_columns(columns, right_aligned, split=split)
        return
    layout = [(str.rjust if column[0] in right_aligned else str.ljust, max(map(len, column))) for column in columns]
    padded = ([pad(text, width) for text in column] for column, (pad, width) in zip(columns, layout, strict=True))
    heading, *lines = (_COLUMN_GAP.join(row).rstrip() for row in zip(*padded, strict=True))
    for line in (heading, "-" * max(map(len, [heading, *lines])), *lines):
        print_text(line)


class LogProgress(progress.Progress):
    """Prints one line as each stage starts. The stage is the part of a status before ": "."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._status = ""
        self._logged_stages = {""}

    def log_message(self, text: str) -> None:
        print_text(text, stderr=True)

    def set_status(self, text: str) -> None:
        if (stage := text.partition(": ")[0]) != self._status:
            self._status = stage
            self._log_stage(stage)

    def track_items[Item](self, items: Iterable[Item], text: str, total: int | None = None) -> Iterator[Item]:
        # Loops over the data recur in every trial, so only the first of each stage is logged.
        if (stage := text.partition(": ")[0]) not in self._logged_stages:
            self._log_stage(stage)
        yield from items

    def _log_stage(self, stage: str) -> None:
        self._logged_stages.add(stage)
        self.log_message(f"[{time.perf_counter() - self._start:6.1f} s] {stage}")


@contextlib.contextmanager
def show_progress() -> Iterator[progress.Progress]:
    """Show progress on standard error: transient bars on a terminal, or else a line for each stage."""
    with _import_terminal().show_bars() if sys.stderr.isatty() else contextlib.nullcontext(LogProgress()) as listener:
        yield listener

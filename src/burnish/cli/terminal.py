"""The part of `console` that uses rich, for a stream that is a terminal."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .console import LogProgress, escape_line

_COLUMN_GAP = 2


@functools.cache
def get_console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_paragraph(text: str, style: str, indent: int, *, stderr: bool) -> None:
    console = get_console(stderr=stderr)
    for line in Text(text, style).wrap(console, console.width - indent):
        line.rstrip()
        console.print(" " * indent, line, sep="")


def print_columns(columns: Sequence[Sequence[str]], right_aligned: Collection[str], *, split: bool) -> None:
    """With `split`, print the columns in groups that fit the terminal, each with the first column."""
    console, groups = get_console(stderr=False), [[columns[0]]]
    for column in columns[1:]:
        width = sum(max(map(len, texts)) + _COLUMN_GAP for texts in (*groups[-1], column)) - _COLUMN_GAP
        if split and len(groups[-1]) > 1 and width > console.width:
            groups.append([columns[0]])
        groups[-1].append(column)
    for group in groups:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        headings, *rows = zip(*group, strict=True)
        for heading in headings:
            table.add_column(heading, justify="right" if heading in right_aligned else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        if group is not groups[0]:
            console.print()
        console.print(table)


class _BarProgress(LogProgress):
    def __init__(self, display: bars.Progress) -> None:
        self._display = display
        self._status_task = display.add_task("Starting", total=None)

    def set_status(self, text: str) -> None:
        self._display.update(self._status_task, description=escape_line(text))

    def track_items[Item](self, items: Iterable[Item], text: str, total: int | None = None) -> Iterator[Item]:
        task = self._display.add_task(escape_line(text), total=total)
        self._display.update(self._status_task, visible=False)
        try:
            for item in items:
                yield item
                self._display.advance(task)
        finally:
            self._display.remove_task(task)
            self._display.update(self._status_task, visible=True)


@contextlib.contextmanager
def show_bars() -> Iterator[LogProgress]:
    text, console = bars.TextColumn("{task.description}", markup=False), get_console(stderr=True)
    columns = bars.SpinnerColumn(), text, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
    # The refresh rate is low because each redraw competes with the latency benchmark for a core.
    with bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    ) as display:
        yield _BarProgress(display)

"""Read the rows of a .csv, .tsv or .jsonl file one at a time, by column name."""

import csv
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.errors import DataError
from .text_files import normalize_label, read_nonblank_lines, read_text_lines

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES_SUFFIXES)

_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 20
_MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class TableRow:
    path: Path
    line_number: int
    cells: Mapping[str, Any]
    """By normalized column name."""

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"

    def get_text(self, column: str, hint: str = "Give it text, or remove the row.") -> str:
        """Return a cell that is text or a number, and is not empty."""
        value = self.cells.get(column)
        if not isinstance(value, str | int | float) or not str(value).strip():
            problem = "is empty" if value is None or isinstance(value, str) else f"is a JSON {type(value).__name__}"
            raise DataError(f"{self.location}: '{column}' {problem}. {hint}", "invalid_cell")
        return str(int(value) if isinstance(value, bool) else value).strip()

    def get_label(self, column: str | None) -> str | None:
        return column and self.get_text(column, "Give it a class, or set `data.labels: none`.")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Sequence[str]
    delimiter: str | None = None
    """None for JSON Lines."""
    header_line: int = 0
    quoting: Any = csv.QUOTE_MINIMAL

    def __iter__(self) -> Iterator[TableRow]:
        if self.delimiter is None:
            yield from _iter_json_rows(self.path)
            return
        for line_number, cells in _iter_csv_rows(self.path, self.delimiter, self.quoting):
            if line_number <= self.header_line or list(map(normalize_column, cells)) == self.columns:
                continue  # Concatenated files repeat the header.
            row = TableRow(self.path, line_number, dict(zip(self.columns, cells, strict=False)))
            if any(cell.strip() for cell in cells[len(self.columns) :]):
                raise DataError(f"{row.location} has more cells than the header. Quote text cells.", "extra_cells")
            yield row

    def select_column(self, key: str, name: str | None, defaults: Sequence[str] = ()) -> str | None:
        """Return the column `name`, which the recipe's `key` gives, or else the first of `defaults` that exists."""
        column = normalize_column(name) if name else next((item for item in defaults if item in self.columns), None)
        if column is not None and self.columns.count(column) != 1:
            problem = "several columns" if column in self.columns else "no column"
            raise self.create_column_error(f"has {problem} '{name or column}'", key)
        return column

    def create_column_error(self, problem: str, key: str) -> DataError:
        columns = ", ".join(f"'{name[:40]}'" for name in self.columns[:_MAX_LISTED_COLUMNS])
        return DataError(f"{self.path} {problem}. Its header has {columns}. Set `data.{key}`.", "unknown_column")


def normalize_column(name: str) -> str:
    return "_".join(normalize_label(name).replace("-", " ").split())


def open_table(path: Path, expected_columns: Collection[str]) -> Table:
    """The header of a delimited file is the first row that has one of `expected_columns`, or else its first row."""
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        table = next((Table(path, list(row.cells)) for row in _iter_json_rows(path)), None)
    else:
        table = _find_header(path, set(map(normalize_column, expected_columns)))
    if table is None:
        raise DataError(f"{path} has no rows.", "no_samples")
    return table


def _find_header(path: Path, expected_columns: set[str]) -> Table | None:
    lines = itertools.islice(read_nonblank_lines(path), _MAX_TITLE_ROWS)
    headers = [
        Table(path, list(map(normalize_column, cells)), delimiter, line_number)
        for line_number, line in lines
        for delimiter in (_DELIMITERS if path.suffix.lower() == ".csv" else "\t")
        for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    ]
    matching = [table for table in headers if expected_columns.intersection(table.columns)] or headers
    table = min(matching, key=lambda table: (table.header_line, -len(table.columns)), default=None)
    if table and table.delimiter == "\t":
        try:
            sum(1 for _ in table)
        except DataError:  # Data sets such as GLUE write tab-separated cells with their quotation marks unescaped.
            return Table(path, table.columns, "\t", table.header_line, csv.QUOTE_NONE)
    return table


def _iter_csv_rows(path: Path, delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the number of its first line."""
    reader = csv.reader(read_text_lines(path), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line_number}: {error}. Check its quotation marks.", "invalid_csv") from error


def _iter_json_rows(path: Path) -> Iterator[TableRow]:
    for line_number, line in read_nonblank_lines(path):
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError(f"it is a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            problem = f"{path}, line {line_number} is not a JSON object ({getattr(error, 'msg', error)})"
            raise DataError(f"{problem}. Write one object on each line.", "invalid_json") from error
        yield TableRow(path, line_number, {normalize_column(key): value for key, value in record.items()})

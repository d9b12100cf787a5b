"""Label files: an array, one label per line, or a delimited table."""

import csv
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..support.errors import DataError
from .array_files import load_arrays
from .batching import DataRequest
from .discovery import ARRAY_SUFFIXES, DataSource
from .inputs import format_truncated_list
from .labels import LabelEncoder, is_class_index
from .text_files import normalize_label, read_nonblank_lines, read_text_lines
from .text_samples import LABEL_COLUMNS

_DELIMITERS = "\t;|, "


class _LabelRow(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_ordered_labels(path: Path, classes: LabelEncoder, sample_lines: Sequence[int] = ()) -> list[int]:
    """Return a label for each sample, in the samples' order. `sample_lines` are the line numbers of text samples."""
    if path.suffix.lower() in ARRAY_SUFFIXES:
        arrays = load_arrays(path)
        if "labels" not in arrays and len(arrays) != 1:
            raise DataError(f"{path} has no array called 'labels'. Add one.")
        return classes.encode_array(arrays.get("labels", next(iter(arrays.values()))), str(path))
    rows = _read_rows(path, _DELIMITERS.strip(" "))
    for index, row in enumerate(rows):
        # In a single column, a later "target" is a class name and not a header.
        if (index == 0 or len(row.cells) > 1) and (column := _find_label_column(row)) is not None:
            column_count, rows = len(row.cells), rows[index + 1 :]
            break
    else:
        column, column_count = 0, 1
        rows = [_LabelRow(number, [line.strip()]) for number, line in read_nonblank_lines(path)]
    _check_blank_lines([row.line_number for row in rows], sample_lines, path)
    return _read_column(rows, column, column_count, path, classes)


def check_label_count(labels: Sequence[int] | None, sample_count: int, source: DataSource) -> None:
    if labels is not None and len(labels) != sample_count:
        raise DataError(
            f"{source.label_path or source.path} has {len(labels):,} labels, but {source.path.name} has "
            f"{sample_count:,} samples. Provide one label per sample.",
            "label_count_mismatch",
        )


def list_labelled_members(source: DataSource, request: DataRequest) -> tuple[Sequence[str], list[int] | None]:
    """Return the file names, with labels from the label file or else from the subdirectory names."""
    classes = LabelEncoder.from_request(request)
    if source.label_path or request.spec.labels == "none":
        return source.members, read_member_labels(source, classes)
    nested_names = [name for name in source.members if "/" in name]
    directories = [name.partition("/")[0] for name in nested_names]
    if len(nested_names) * 2 <= len(source.members):
        return source.members, None
    if len(set(directories)) == 1 and not classes.file and not is_class_index(directories[0]):
        return source.members, None
    if skipped := [name for name in source.members if "/" not in name]:
        request.progress.log_message(f"Skipped, not in a class directory: {format_truncated_list(skipped)}.")
    return nested_names, classes.encode_names(directories, lambda index: str(source.path / directories[index]))


def read_member_labels(source: DataSource, classes: LabelEncoder) -> list[int] | None:
    """Return a label for each of the source's members, if it has a label file."""
    path, members = source.label_path, source.members
    if path is None:
        return None
    if path.suffix.lower() in ARRAY_SUFFIXES:
        labels = read_ordered_labels(path, classes)
        check_label_count(labels, len(members), source)
        return labels
    entries: dict[int, tuple[int, int]] = {}
    for line, member, label in _read_file_labels(path, source, classes):
        if member is not None and entries.setdefault(member, (line, label))[1] != label:
            raise DataError(
                f"{path}, lines {entries[member][0]} and {line}: {members[member]} has two labels. Keep one.",
                "conflicting_labels",
            )
    if missing := [name for index, name in enumerate(members) if index not in entries]:
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise DataError(f"{path} has no row for {missing[0]}{others}. Add one, or remove the file from the directory.")
    return [entries[index][1] for index in range(len(members))]


def _read_file_labels(path: Path, source: DataSource, classes: LabelEncoder) -> list[tuple[int, int | None, int]]:
    """Return, for each row about a file, its line, the index of that member if it exists, and its label."""
    rows, members = _read_rows(path, _DELIMITERS), _MemberIndex(source)

    def score_column(column: int) -> tuple[int, int]:
        # Beside 0.png and 1.png, a column of class numbers matches file stems too, so extensions break the tie.
        cells = {cell for row in rows if members.find_index(cell := row.get_cell(column)) is not None}
        return len(cells), sum("." in cell for cell in cells)

    file_column = max(range(max((len(row.cells) for row in rows), default=1)), key=score_column)
    if not score_column(file_column)[0]:
        raise DataError(f"{path} lists no file of {source.path}. Use the columns `file,label`.", "no_matching_file")
    # Rows for absent files are kept, since their class names count in the sorted order of the classes.
    suffixes = {PurePosixPath(name).suffix.lower() for name in source.members} - {""}
    indices = {row.line_number: members.find_index(row.get_cell(file_column)) for row in rows}
    suffix_lines = {row.line_number for row in rows if Path(row.get_cell(file_column)).suffix.lower() in suffixes}
    body = [row for row in rows if indices[row.line_number] is not None or row.line_number in suffix_lines]
    header = next((row for row in reversed(rows) if row.line_number < body[0].line_number), None)
    if header and (column := _find_label_column(header)) is not None and column != file_column:
        column_count = len(header.cells)
    else:
        columns = {column for row in body for column, cell in enumerate(row.cells) if cell} - {file_column}
        if len(columns) != 1:
            raise DataError(f"{path}: the label column is ambiguous. Give it the header `label`.", "ambiguous_column")
        (column,) = columns
        column_count = max(file_column, column) + 1
    labels = _read_column(body, column, column_count, path, classes)
    return [(row.line_number, indices[row.line_number], label) for row, label in zip(body, labels, strict=True)]


def _read_rows(path: Path, delimiters: str) -> list[_LabelRow]:
    """Return the non-empty rows, split at the first of `delimiters` that occurs in most lines."""
    lines = list(read_text_lines(path))
    line_count = sum(bool(line.strip()) for line in lines)
    counts = {mark: sum(mark in line for line in lines if line.strip()) for mark in delimiters}
    delimiter = next((mark for mark, count in counts.items() if 2 * count > line_count), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_LabelRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error
    return [row for row in rows if any(row.cells)]


def _find_label_column(header: _LabelRow) -> int | None:
    names = [normalize_label(cell) for cell in header.cells]
    return next((names.index(name) for name in LABEL_COLUMNS if name in names), None)


def _read_column(rows: list[_LabelRow], column: int, column_count: int, path: Path, classes: LabelEncoder) -> list[int]:
    for row in rows:
        if any(row.cells[column_count:]):
            raise DataError(f"{path}, line {row.line_number} has more cells than the header. Quote text cells.")
    names = [row.get_cell(column) for row in rows]
    return classes.encode_names(names, lambda index: f"{path}, line {rows[index].line_number}")


def _check_blank_lines(label_lines: Sequence[int], sample_lines: Sequence[int], path: Path) -> None:
    """Raise if both files have interior blank lines, at different offsets: skipping them would shift the labels."""
    if not all(lines and lines[-1] - lines[0] >= len(lines) for lines in (label_lines, sample_lines)):
        return
    for label_line, sample_line in zip(label_lines, sample_lines, strict=False):
        if label_line - label_lines[0] != sample_line - sample_lines[0]:
            raise DataError(
                f"{path}, line {label_line} would label line {sample_line} of the text, because the two files have "
                "blank lines at different positions. Remove the blank lines, and give every sample a label."
            )


class _MemberIndex:
    """Resolves a cell to a member: by its path, a longer path that ends in it, or its name or stem."""

    def __init__(self, source: DataSource) -> None:
        self._exact = {name: index for index, name in enumerate(source.members)}
        self._paths = {normalize_label(name) for name in source.members}
        self._aliases: dict[str, int | None] = {}
        for name, index in self._exact.items():
            path = PurePosixPath(normalize_label(name))
            for alias in {str(path), path.name, path.stem}:
                self._aliases[alias] = None if alias in self._aliases else index  # None marks an ambiguous alias.

    def find_index(self, cell: str) -> int | None:
        if cell in self._exact:
            return self._exact[cell]
        parts = normalize_label(cell).replace("\\", "/").split("/")
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            # A row about dogs/1.jpg must not match cats/1.jpg.
            if self._aliases.get(tail) is not None and (start == 0 or tail in self._paths):
                return self._aliases[tail]
        return None

"""The samples of a .txt, .csv, .tsv or .jsonl file: texts, sentence pairs or conversations."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.errors import DataError
from .spec import DataSpec
from .tables import TableRow, open_table
from .text_files import read_nonblank_lines

REFERENCE_COLUMNS = (
    *("reference", "transcript", "transcription", "translation", "summary"),
    *("completion", "response", "target", "answer", "output"),
)
LABEL_COLUMNS = ("label", "labels", "class", "target")

_CHAT_COLUMNS = ("messages", "conversation")
_TEXT_COLUMNS = (
    *("text", "prompt", "sentence", "source", "question", "instruction"),
    *("input", "query", "review", "content", "article", "document"),
)
_PAIR_COLUMNS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *((first, second) for first in ("query", "question") for second in ("passage", "document", "context", "sentence")),
    *(("premise", "hypothesis"), ("text", "text_pair"), ("query", "text")),
)


@dataclass(frozen=True)
class TextSample:
    name: str
    texts: tuple[str, ...] = ()
    """One text, or the two of a pair. Empty for a conversation."""
    messages: Sequence[Mapping[str, Any]] = ()
    label: str | None = None
    reference: str | None = None
    line_number: int = 0


def iter_text_samples(path: Path, spec: DataSpec, *, generates: bool, classifies: bool) -> Iterator[TextSample]:
    """Unless `spec` names them, references are read only if the model `generates`, and labels if it `classifies`."""
    if path.suffix.lower() == ".txt":
        if spec.text or spec.label or spec.reference:
            raise DataError(f"{path} has no columns. Remove `data.text`, `label` and `reference`, or use a .csv file.")
        for number, line in read_nonblank_lines(path):
            yield TextSample(f"line {number}", (line,), line_number=number)
        return
    pairs = () if generates else _PAIR_COLUMNS
    table = open_table(path, spec.text or [*_CHAT_COLUMNS, *_TEXT_COLUMNS, *(pair[0] for pair in pairs)])
    candidates = [*zip(_CHAT_COLUMNS), *pairs, *zip(_TEXT_COLUMNS)]
    names = spec.text or next(filter(set(table.columns).issuperset, candidates), ())
    if not names:
        raise table.create_column_error("has no column with a usual name for text", "text")
    text_columns = [str(table.select_column("text", name)) for name in names]
    uses_label_column = classifies and not generates and spec.labels is None
    label_column = table.select_column("label", spec.label, LABEL_COLUMNS if uses_label_column else ())
    references = [name for name in REFERENCE_COLUMNS if generates and name not in text_columns]
    reference_column = table.select_column("reference", spec.reference, references)
    for row in table:
        messages, reference = _read_conversation(row, text_columns[0]) if len(text_columns) == 1 else ((), None)
        yield TextSample(
            f"line {row.line_number}",
            () if messages else tuple(map(row.get_text, text_columns)),
            messages,
            None if spec.labels == "none" else row.get_label(label_column),
            row.get_text(reference_column) if reference_column else reference,
            row.line_number,
        )


def _read_conversation(row: TableRow, column: str) -> tuple[Sequence[Mapping[str, Any]], str | None]:
    """Return the messages in a cell, if it has any, and separately the assistant's final reply."""
    messages = row.cells.get(column)
    if isinstance(messages, str) and column in _CHAT_COLUMNS:
        try:
            messages = json.loads(messages)
        except ValueError, RecursionError:
            messages = []
    if not isinstance(messages, list):
        return (), None
    is_valid = all(
        isinstance(item, dict) and isinstance(item.get("role"), str) and "content" in item for item in messages
    )
    has_reply = is_valid and bool(messages) and messages[-1]["role"] == "assistant"
    if not is_valid or len(messages) <= has_reply:
        expected = '[{"role": "user", "content": "..."}]'
        raise DataError(f"{row.location}: '{column}' is not a list of messages such as {expected}.", "invalid_messages")
    return (messages[:-1], str(messages[-1]["content"])) if has_reply else (messages, None)

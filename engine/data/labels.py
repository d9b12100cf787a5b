"""Convert labels (numbers, names or one-hot rows) to class indices."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..models import auxiliary_files
from ..models.model_directory import CONFIG_FILE, read_json_file
from ..support.errors import DataError
from .batching import DataRequest
from .inputs import format_truncated_list
from .text_files import normalize_label, read_nonblank_lines

_DECIMAL = re.compile(r"\+?\d{1,9}([.,]\d+)?(e\+?\d{1,2})?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\+?\d+[.,]\d{3}")
_ANY_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"(\d+)\s*[:,;.\s]\s*(\S.*)")


def is_class_index(text: str) -> bool:
    """Accept 3.0 and 3e+00, which spreadsheets and NumPy write, but not 3.000, which may mean three thousand."""
    return bool(_DECIMAL.fullmatch(text)) and not _THOUSANDS.fullmatch(text) and _parse_decimal(text).is_integer()


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def _read_class_names(file: Path, class_count: int | None) -> list[tuple[int, str]]:
    """Return each class index with its name. A blank line before the last name stands for an unnamed class."""
    indexed_names = [(number - 1, line.strip()) for number, line in read_nonblank_lines(file)]
    names = [name for _, name in indexed_names]
    prefixed = [(int(match[1]), match[2]) for match in map(_NUMBERED_LINE.fullmatch, names) if match]
    if sorted(index for index, _ in prefixed) == list(range(len(names))):
        indexed_names = prefixed
    elif len(names) == class_count:  # Every class has a name, so blank lines are only spacing.
        indexed_names = list(enumerate(names))
    line_count = max((index + 1 for index, _ in indexed_names), default=0)
    if class_count and line_count > class_count:
        raise DataError(
            f"{file} has {line_count:,} lines, but the model has {class_count:,} classes. "
            "List one name per line, with no header. A blank line counts as an unnamed class."
        )
    return indexed_names


@dataclass(frozen=True)
class LabelEncoder:
    file: Path | None
    indices_by_name: dict[str, set[int]]
    """The class indices that each name in `file` matches."""
    class_count: int | None
    """The model's class count, if it is known."""
    request: DataRequest

    @classmethod
    def from_request(cls, request: DataRequest) -> LabelEncoder:
        file, class_count = request.spec.classes, request.inputs.infer_class_count()
        indexed_names = _read_class_names(file, class_count) if file else []
        full_names, aliases = defaultdict(set), defaultdict(set)
        for index, name in indexed_names:
            full_names[normalize_label(name.strip("\"'"))].add(index)
            for alias in (name.split()[0], name.split(",")[0]):  # ImageNet's lists have "n01440764 tench, Tinca tinca".
                aliases[normalize_label(alias)].add(index)
        return cls(file, {**aliases, **full_names}, class_count, request)

    def encode_names(self, names: Sequence[str], locate: Callable[[int], str]) -> list[int]:
        """Return the class index of each name. `locate(index)` locates `names[index]` in error messages."""
        keys = [normalize_label(name) for name in names]
        if "" in keys:
            raise DataError(f"{locate(keys.index(''))} has no label. Add one.")
        is_numeric = [is_class_index(key) for key in keys]
        if all(is_numeric) and not all(key in self.indices_by_name for key in keys):
            return [int(_parse_decimal(key)) for key in keys]
        if self.file:
            for index, key in enumerate(keys):
                if len(self.indices_by_name.get(key, ())) != 1:
                    problem = "is duplicated in" if key in self.indices_by_name else "is not in"
                    raise DataError(f"{locate(index)}: the class '{names[index]}' {problem} {self.file}. Fix either.")
            return [min(self.indices_by_name[key]) for key in keys]
        if (configured := self._read_configured_classes()).keys() >= set(keys):
            return [configured[key] for key in keys]
        if any(map(_ANY_NUMBER.fullmatch, keys)):
            index = is_numeric.index(False)
            raise DataError(
                f"{locate(index)}: '{names[index]}' is not a class index. Use only integers from 0, "
                "or list the names in a `data.classes` file."
            )
        order = {key: index for index, key in enumerate(dict.fromkeys(map(normalize_label, sorted(set(names)))))}
        if self.class_count and len(order) > self.class_count:
            raise DataError(
                f"{locate(0)}: there are {len(order):,} class names, but the model has {self.class_count:,} "
                "classes. Remove the extra names, or set `data.labels: none`."
            )
        numbering = format_truncated_list([f"{key} is {index}" for key, index in order.items()])
        self.request.progress.log_message(f"Classes are numbered in sorted order: {numbering}. Or set `data.classes`.")
        self.request.sorted_classes[:] = order
        return [order[key] for key in keys]

    def _read_configured_classes(self) -> dict[str, int]:
        """Return the class indices in the `id2label` of the model's config.json, for names that are unique."""
        file = auxiliary_files.find_auxiliary_file(self.request.model_location, CONFIG_FILE, self.request.progress)
        names = read_json_file(file).get("id2label")
        if not isinstance(names, dict) or len(names) != self.class_count or not all(map(is_class_index, names)):
            return {}
        indices = {int(_parse_decimal(index)): normalize_label(str(name)) for index, name in names.items()}
        counts = Counter(indices.values())
        return {name: index for index, name in indices.items() if counts[name] == 1}

    def encode_array(self, labels: Any, location: str) -> list[int]:
        """Return the class indices of `labels`, which holds indices, one-hot rows or names."""
        try:
            array = np.asarray(labels)
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(f"{location}: the labels cannot be converted to an array: {error}") from error
        if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
            array = array.argmax(1)
        if array.dtype.kind not in "biufSU" or array.size != len(np.atleast_1d(array)):
            raise DataError(f"{location}: expected one class per sample, not {array.dtype}{list(array.shape)}.")
        array = array.reshape(-1)
        if array.dtype.kind in "SU":
            if not self.file and not all(map(is_class_index, array.astype(str))):
                raise DataError(f"{location}: the labels are names. List the model's classes in a `data.classes` file.")
            return self.encode_names(array.astype(str).tolist(), lambda _: location)
        is_invalid = ~np.isfinite(array) | (array < 0) | (array != np.floor(array))
        if is_invalid.any():
            raise DataError(f"{location}: the label {array[is_invalid][0]} is not a class index (0, 1, 2, ...).")
        return [int(label) for label in array.tolist()]

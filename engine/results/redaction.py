"""Keep absolute paths, and with them the user's account name, out of the files that are shared."""

import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..support.cache_paths import get_cache_directory
from .measurements import Accuracy
from .records import Report

REPORT_DIRECTORY = "."
"""The `output` of a `report.json`, whose other paths are relative to its directory."""

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_MIN_PREFIX_PARTS = 3
"""The root and two names. A node name such as `/model/Conv` must not be taken for a path in `/model`."""
_VERBATIM_FIELDS = frozenset({"picture", "node", "nodes", "cpu_nodes", "tensor", "layers", "timeline"})


def format_portable_path(path: Path, base_directory: Path) -> str | None:
    """Return `path` relative to `base_directory`, which is resolved, or to `~`. None if it is unrelated to both."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (pathlib's raises without a home directory)
    for candidate in (Path(os.path.normpath(path)), _resolve_path(path.parent) / path.name):
        for root in (home, home.resolve()):
            if home.name and candidate.is_relative_to(root) and not base_directory.is_relative_to(root):
                return Path("~", candidate.relative_to(root)).as_posix()
        if candidate.parts[:2] == base_directory.parts[:2]:
            relative = candidate.relative_to(base_directory, walk_up=True)
            if home.name not in relative.parts[:-1] or not relative.is_relative_to(".."):
                return f"./{relative.as_posix()}" if str(relative).startswith("~") else relative.as_posix()
    return None


def redact_paths(report: Report, input_files: Iterable[Path] = ()) -> Report:
    """Rewrite each absolute path relative to `report.output`, except image paths, which the HTML report opens."""
    base_directory = _resolve_path(Path(report.output or "."))
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    directories = {file.absolute().parent for file in (*input_files, Path(report.model))}
    directories |= {base_directory, Path.cwd(), get_cache_directory().absolute()}
    directories |= {Path(sys.prefix), Path(tempfile.gettempdir())}
    directories |= set(map(_resolve_path, directories))
    ancestors = {ancestor for directory in directories for ancestor in (directory, *directory.parents)}
    prefixes = {
        prefix: directory
        for directory in (*ancestors, home)
        if len(directory.parts) >= _MIN_PREFIX_PARTS or (directory == home and home.name and home.is_absolute())
        for prefix in (str(directory), directory.as_posix(), repr(str(directory))[1:-1])
    }
    alternatives = "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w./~])(?:{alternatives})(?![\w-]|\.\w)")

    def redact_text(text: str) -> str:
        return pattern.sub(lambda match: format_portable_path(prefixes[match[0]], base_directory) or _ELLIPSIS, text)

    redacted: Report = _map_strings(report, redact_text)
    model = redact_location(report.model, base_directory)
    return replace(redacted, model=model, output=report.output and REPORT_DIRECTORY)


def redact_location(location: str, base_directory: Path) -> str:
    path = Path(location)
    if not path.is_absolute():
        return location
    return format_portable_path(path, base_directory) or f"{_ELLIPSIS}/{path.name}"


def restore_paths(report: Report, directory: Path) -> Report:
    """Make `output`, `model` and the image paths of a report that was read from `directory` absolute again."""

    def restore_location(location: str) -> str:
        if location.startswith(_ELLIPSIS) or "://" in location:
            return location
        return os.path.normpath(directory / os.path.expanduser(location))  # noqa: PTH111

    if report.output != REPORT_DIRECTORY:
        return report
    restored = map_image_paths(report, restore_location)
    return replace(restored, output=str(directory), model=restore_location(report.model))


def map_image_paths(report: Report, convert: Callable[[str], str | None]) -> Report:
    """Replace the image path of each worst sample. The page embeds a thumbnail of every sample that has one."""

    def map_accuracy(accuracy: Accuracy | None) -> Accuracy | None:
        if accuracy is None:
            return None
        worst = (replace(sample, picture=sample.picture and convert(sample.picture)) for sample in accuracy.worst)
        return replace(accuracy, worst=tuple(worst))

    rows = (replace(row, accuracy=map_accuracy(row.accuracy), unseen=map_accuracy(row.unseen)) for row in report.rows)
    return replace(report, rows=tuple(rows))


def _resolve_path(path: Path) -> Path:
    try:
        return path.resolve()
    except ValueError:  # A loaded report may hold any text, such as a null character.
        return path.absolute()


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(_map_strings(entry, convert) for entry in value)
    if isinstance(value, dict):
        return {_map_strings(key, convert): _map_strings(entry, convert) for key, entry in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.name not in _VERBATIM_FIELDS)
        return replace(value, **{name: _map_strings(getattr(value, name), convert) for name in names})
    return value

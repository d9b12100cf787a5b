"""Detect the format of a data path and list its files, without importing NumPy or ONNX."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ..models import auxiliary_files
from ..support import plugin_loader
from ..support.errors import DataError
from ..support.model_uri import HUB_PREFIX
from .spec import DataSpec
from .tables import TABLE_SUFFIXES, open_table

ARRAY_SUFFIXES = (".npz", ".npy")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
AUDIO_COLUMNS = ("file_name", "audio", "audio_filepath", "audio_path", "path", "file", "filename")
"""The columns of a manifest that may name its audio files."""

_MANIFEST_STEMS = ("metadata", "manifest", "transcripts")
_TEST_SET = re.compile(r"test_data_set_?\d+", re.IGNORECASE)
_SYSTEM_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SUPPORTED_FORMATS = (
    "an .npz or .npy file, a .txt, .csv, .tsv or .jsonl file, loader.py:function, "
    "or a directory of images, of audio files, of .npz files or of test_data_set_N directories"
)

DataFormat = Literal["arrays", "feed files", "test sets", "images", "audio", "text", "loader"]


@dataclasses.dataclass(frozen=True)
class DataSource:
    data_format: DataFormat
    path: Path
    label_path: Path | None
    members: tuple[str, ...] = ()
    """The relative POSIX paths of a directory's files or test sets. A `Path` would take six times the memory."""
    manifest_path: Path | None = None
    """The table that lists the members of audio data."""


def find_source(path: Path, labels_option: Path | Literal["none"] | None) -> DataSource:
    labels = labels_option if isinstance(labels_option, Path) else None
    if plugin_loader.is_symbol_reference(str(path)):
        return DataSource("loader", path, labels)
    try:
        if path.is_dir():
            source = _find_directory_source(path, labels)
            return dataclasses.replace(source, label_path=None) if labels_option == "none" else source
        path.stat()
    except FileNotFoundError:
        raise DataError(f"There is no data at {path}. Check the path.", "data_not_found") from None
    except OSError as error:
        raise DataError(f"The data at {error.filename} cannot be read: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if suffix in ARRAY_SUFFIXES:
        return DataSource("arrays", path, labels)
    if suffix in IMAGE_SUFFIXES:
        return DataSource("images", path.parent, labels, (path.name,))
    if suffix in AUDIO_SUFFIXES:
        return DataSource("audio", path.parent, labels, (path.name,))
    if suffix in TABLE_SUFFIXES:
        return _find_manifest_source(path, labels) or DataSource("text", path, labels)
    if suffix == ".txt":
        return DataSource("text", path, labels)
    if suffix == ".py":
        raise DataError(f"Name the function in {path} that yields the feeds: {path.name}:function.")
    raise DataError(f"{path} has an unsupported format. Use {_SUPPORTED_FORMATS}.")


def list_data_files(spec: DataSpec) -> list[Path]:
    """Return every local file that the data is read from. For a loader, only its own file is known."""
    tokenizer_files = []
    if spec.tokenizer and not spec.tokenizer.startswith(HUB_PREFIX):
        tokenizer_files = auxiliary_files.list_tokenizer_files(auxiliary_files.resolve_local_tokenizer(spec.tokenizer))
    if spec.path is None:
        return tokenizer_files
    source = find_source(spec.path, spec.labels)
    files = [source.path / name for name in source.members] or [source.path]
    if source.data_format == "loader":
        files = [plugin_loader.split_symbol_reference(str(source.path))[0]]
    elif source.data_format == "test sets":
        files = [file for path in files for prefix in ("input", "output") for file in list_numbered_files(path, prefix)]
    elif source.data_format == "audio":
        files += [transcript for file in files if (transcript := file.with_suffix(".txt")).is_file()]
    return [*files, *filter(None, (source.label_path, source.manifest_path, spec.classes)), *tokenizer_files]


def list_numbered_files(directory: Path, prefix: str) -> list[Path]:
    """Return the files `<prefix>_<index>.pb`, sorted by index."""
    pattern = re.compile(rf"{prefix}_\d+\.pb", re.IGNORECASE)
    return [directory / name for name in _list_visible_names(directory) if pattern.fullmatch(name)]


def _find_directory_source(directory: Path, labels: Path | None) -> DataSource:
    names = _list_visible_names(directory)
    labels = labels or next((directory / name for name in names if name.lower() == "labels.csv"), None)
    if test_sets := [name for name in names if _TEST_SET.fullmatch(name) and (directory / name).is_dir()]:
        return DataSource("test sets", directory, labels, tuple(test_sets))
    if list_numbered_files(directory, "input"):
        return DataSource("test sets", directory.parent, labels, (directory.name,))
    arrays = [name for name in names if name.lower().endswith(ARRAY_SUFFIXES) and directory / name != labels]
    arrays = [name for name in arrays if name.lower().endswith(".npz")] or arrays
    media = sorted(_find_media_files(directory), key=_get_natural_sort_key)
    if not arrays and not media:
        raise DataError(f"{directory} contains no supported data. Use {_SUPPORTED_FORMATS}.")
    members: dict[DataFormat, list[str]] = {
        "audio": [name for name in media if name.lower().endswith(AUDIO_SUFFIXES)],
        "images": [name for name in media if name.lower().endswith(IMAGE_SUFFIXES)],
        "feed files": arrays,
    }
    # The minority formats are ignored: a plot among arrays, or saved statistics among images.
    data_format = max(members, key=lambda key: len(members[key]))
    if data_format == "audio":
        tables = [directory / name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
        if manifest := next((table for table in tables if table.stem.lower() in _MANIFEST_STEMS), None):
            problem = f"{manifest} has no column of audio file names. Give it the header `file_name,transcript`."
            if not (source := _find_manifest_source(manifest, labels)):
                raise DataError(problem, "unknown_column")
            return source
    return DataSource(data_format, directory, labels, tuple(members[data_format]))


def _find_manifest_source(path: Path, labels: Path | None) -> DataSource | None:
    """Return the audio data that the table `path` lists, unless it is a table of text."""
    table = open_table(path, AUDIO_COLUMNS)
    columns = [column for column in AUDIO_COLUMNS if column in table.columns]
    first_row = next(iter(table), None) if columns else None
    for column in columns:
        if first_row and str(first_row.cells.get(column)).strip().lower().endswith(AUDIO_SUFFIXES):
            members = tuple(row.get_text(column).replace("\\", "/") for row in table)
            return DataSource("audio", path.parent, labels, members, path)
    return None


def _find_media_files(directory: Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise error

    for parent, children, names in os.walk(directory, onerror=raise_error, followlinks=True):
        current = Path(parent)
        # Class directories are often symlinks. One that points to an ancestor would recurse forever.
        ancestors = [path.resolve() for path in (current, *current.parents)] if children else []
        children[:] = [name for name in children if _is_visible(name) and (current / name).resolve() not in ancestors]
        path_parts = current.relative_to(directory).parts
        for name in filter(_is_visible, names):
            if name.lower().endswith(IMAGE_SUFFIXES + AUDIO_SUFFIXES):
                yield "/".join((*path_parts, name))


def _list_visible_names(directory: Path) -> list[str]:
    return sorted((entry.name for entry in directory.iterdir() if _is_visible(entry.name)), key=_get_natural_sort_key)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_DIRECTORIES


def _get_natural_sort_key(name: str) -> tuple[tuple[str | int, ...], str]:
    """Sort `2.png` before `10.png`, identically on every platform."""
    parts = re.split(r"(\d+)", name.casefold())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts)), name

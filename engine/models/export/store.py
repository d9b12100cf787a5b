"""The directory of finished exports in Burnish's cache."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ...support.cache_paths import get_cache_directory
from ...support.errors import ModelError
from ...support.files import compute_checksum, list_files

EXPORT_FORMAT = 4
"""Part of the store's name. Increment it when the same checkpoint would be exported differently."""

type ExportWriter = Callable[[Path], None]


def get_export_root(label: str, *identity: object) -> Path:
    """Return the directory for the exports of one source with one set of options, which `identity` describes."""
    name = re.sub(r"[^\w.-]+", "--", label)[-60:].strip(".-")
    return get_cache_directory() / f"exports-{EXPORT_FORMAT}" / f"{name}-{compute_version(*identity)}"


def compute_version(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def ensure_export(root: Path, version: str, write_export: ExportWriter) -> Path:
    """Return `root / version`, which is written if it is missing. A concurrent run waits for it."""
    directory = root / version
    if not any(directory.glob("*.onnx")):
        with _create_partial_directory(root) as partial_directory:
            if not any(directory.glob("*.onnx")):
                write_export(partial_directory)
                _replace_versions(partial_directory, directory)
    return directory


def store_export(root: Path, write_export: ExportWriter) -> Path:
    """Export a source that has no version, such as a function. Equal results get the same directory."""
    with _create_partial_directory(root) as partial_directory:
        write_export(partial_directory)
        directory = root / compute_version(*map(compute_checksum, list_files(partial_directory)))
        if not any(directory.glob("*.onnx")):
            _replace_versions(partial_directory, directory)
    return directory


@contextmanager
def _create_partial_directory(root: Path) -> Iterator[Path]:
    directory = root / "partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "export.lock"):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        raise ModelError(
            f"The export cannot be written to {root}: {error.strerror}. "
            "Set BURNISH_CACHE to a directory with enough free space."
        ) from error


def _replace_versions(partial_directory: Path, directory: Path) -> None:
    """Earlier versions are removed, so that repeated fine-tuning does not fill the disk."""
    for entry in directory.parent.iterdir():
        if entry.is_dir() and entry != partial_directory:
            shutil.rmtree(entry, ignore_errors=True)
    partial_directory.rename(directory)

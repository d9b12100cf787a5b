"""Listing and fingerprinting files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

LFS_POINTER_PREFIX = b"version https://git-lfs"
"""The first bytes of a file that Git LFS has not fetched."""


def list_files(directory: Path) -> list[Path]:
    """List files recursively, in sorted order. Symbolic links are listed and not followed."""
    return [path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir()]


def read_prefix(path: Path, byte_count: int, error_type: type[Exception]) -> bytes:
    """Read at most `byte_count` bytes, so that an oversized file is rejected without loading it."""
    try:
        with path.open("rb") as file:
            return file.read(byte_count)
    except OSError as error:
        raise error_type(f"{path} cannot be read: {error.strerror}.") from error


def compute_total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def compute_checksum(path: Path) -> str:
    """Detects edits and corruption, four times as fast as `compute_file_digest`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return a collision-resistant hash of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_signature(file: Path | int) -> tuple[int, ...]:
    """Return metadata that changes when `file`, a path or a descriptor, is replaced or written. Empty if missing."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileSnapshot:
    """Computes each file's digest once, and detects whether any file has changed since."""

    def __init__(self) -> None:
        self._entries: dict[Path, tuple[tuple[int, ...], str]] = {}

    def compute_digest(self, path: Path) -> str:
        if path not in self._entries:
            self._entries[path] = read_signature(path), compute_file_digest(path)
        return self._entries[path][1]

    def find_changed_file(self) -> Path | None:
        return next((path for path, (signature, _) in self._entries.items() if read_signature(path) != signature), None)

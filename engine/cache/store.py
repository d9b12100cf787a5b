"""A size-limited store of directories by content key, safe under concurrent and killed runs."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..support.cache_paths import get_cache_directory
from ..support.errors import RecipeError
from ..support.files import compute_checksum, compute_total_size, list_files

DEFAULT_LIMIT_GB = 10.0

_MANIFEST_NAME = ".manifest.json"
_STAGING_PREFIX = ".burnish-unfinished-"
_KEY_PATTERN = re.compile("[0-9a-f]{40}")
_STALE_STAGING_SECONDS = 3600


@dataclass(frozen=True)
class CacheUsage:
    folder: Path
    entries: int
    bytes: int
    limit_bytes: int


class Cache:
    """An entry appears by one rename and is checked against its checksums when it is read.

    So no lock is needed, and any cache failure is only a miss.
    """

    def __init__(self) -> None:
        self.directory = get_cache_directory() / "results"
        setting = os.environ.get("BURNISH_CACHE_GB") or DEFAULT_LIMIT_GB
        try:
            self.limit_bytes = int(float(setting) * 1e9)
        except ValueError, OverflowError:
            raise RecipeError(f"BURNISH_CACHE_GB is {setting!r}. Set it to a number of gigabytes.") from None

    def fetch_entry(self, key: str, destination: Path) -> bool:
        """Copy the entry's files into the new directory `destination`. A corrupt entry is removed."""
        entry = self.directory / key
        if not entry.is_dir():
            return False
        try:
            shutil.copytree(
                entry, destination, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns(_MANIFEST_NAME)
            )
            if _compute_checksums(destination) == json.loads((entry / _MANIFEST_NAME).read_bytes()):
                with contextlib.suppress(OSError):
                    os.utime(entry)
                return True
        except OSError, ValueError:
            pass
        _remove_directory(destination)
        _evict_entry(entry)
        return False

    def store_entry(self, key: str, size: int, write_entry: Callable[[Path], object]) -> None:
        """Store the files that `write_entry` creates, unless their estimated `size` exceeds half the limit."""
        if size > self.limit_bytes // 2:
            return
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            staging_directory = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self.directory))
            try:
                write_entry(staging_directory)
                (staging_directory / _MANIFEST_NAME).write_text(
                    json.dumps(_compute_checksums(staging_directory)), encoding="utf-8"
                )
                _evict_entry(self.directory / key)
                staging_directory.rename(self.directory / key)
            finally:
                _remove_directory(staging_directory)
            self._enforce_size_limit()

    def get_usage(self) -> CacheUsage:
        sizes = [size for _, size, _ in self._stat_entries()]
        return CacheUsage(self.directory, len(sizes), sum(sizes), self.limit_bytes)

    def clear_entries(self) -> CacheUsage:
        """Return the usage of the removed entries."""
        usage = self.get_usage()
        for entry in (*self._list_entries(), *self.directory.glob(f"{_STAGING_PREFIX}*")):
            _evict_entry(entry)
        return usage

    def _list_entries(self) -> list[Path]:
        """`BURNISH_CACHE` may name a directory that holds the user's own `results`, which are no entries."""
        manifests = self.directory.glob(f"*/{_MANIFEST_NAME}")
        return [
            path.parent
            for path in manifests
            if _KEY_PATTERN.fullmatch(path.parent.name) and not path.parent.is_symlink()
        ]

    def _stat_entries(self) -> list[tuple[float, int, Path]]:
        """Each entry's last use and size, most recent first."""
        entries = []
        for entry in self._list_entries():
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime, compute_total_size(list_files(entry)), entry))
        return sorted(entries, reverse=True)

    def _enforce_size_limit(self) -> None:
        total = 0
        for _, size, entry in self._stat_entries():
            total += size
            if total > self.limit_bytes:
                _evict_entry(entry)
        for staging_directory in self.directory.glob(f"{_STAGING_PREFIX}*"):
            if time.time() - staging_directory.stat().st_mtime > _STALE_STAGING_SECONDS:
                _remove_directory(staging_directory)


def _evict_entry(entry: Path) -> None:
    """Rename `entry` first: one that a kill left without its manifest would no longer be recognized."""
    with contextlib.suppress(OSError):
        _remove_directory(entry.rename(entry.with_name(f"{_STAGING_PREFIX}{uuid.uuid4().hex}")))


def _remove_directory(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)


def _compute_checksums(directory: Path) -> dict[str, str]:
    return {file.relative_to(directory).as_posix(): compute_checksum(file) for file in list_files(directory)}

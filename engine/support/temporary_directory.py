"""The temporary directory of one job, and locks between jobs."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from .errors import OutputError

_DIRECTORY_PREFIX, _LOCK_FILE_NAME = "burnish-job-", "in-use.lock"
_LOCK_GRACE_SECONDS = 60
"""The job of a newer directory may not have acquired its lock yet."""


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a job's temporary directory. An `OSError` in the block, such as a full disk, becomes `OutputError`."""
    try:
        _remove_stale_directories()
        with (
            tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, ignore_cleanup_errors=True) as directory,
            FileLock(Path(directory, _LOCK_FILE_NAME)),
        ):
            yield Path(directory)
    except OSError as error:
        temporary_root, name = tempfile.gettempdir(), error.filename
        hint = f"Temporary files go in {temporary_root}: if that is full, set TMPDIR to a directory with free space."
        if isinstance(error, PermissionError) and name and _DIRECTORY_PREFIX not in str(name):
            hint = "Check its permissions."
        message = f"{name or 'A temporary file'} cannot be used: {error.strerror or error}. {hint}"
        raise OutputError(message, "temporary_file_error") from error


def _remove_stale_directories() -> None:
    """Remove the directories of killed jobs, which are recognized by a lock that is no longer held."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with contextlib.suppress(OSError):  # In use, or another user's.
            lock_file = directory / _LOCK_FILE_NAME
            if not directory.is_symlink() and time.time() - lock_file.stat().st_mtime > _LOCK_GRACE_SECONDS:
                FileLock(lock_file).acquire(blocking=False).lock.release()
                shutil.rmtree(directory)


def create_machine_lock(name: str) -> BaseFileLock:
    """A lock among this user's processes on this machine, which the system releases if its holder is killed."""
    key = hashlib.sha256(os.fsencode(f"{Path.home()}:{name}")).hexdigest()[:24]
    return FileLock(Path(tempfile.gettempdir()) / f"burnish-{key}.lock")

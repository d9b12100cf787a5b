"""Write an output directory atomically, and never overwrite a file that Burnish did not write."""

import contextlib
import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from ..support.errors import OutputError
from ..support.files import compute_checksum, list_files

MANIFEST_FILE = ".burnish-files.json"
"""Maps each file that a run wrote to its checksum."""

_STAGING_SUFFIX = ".burnish-unfinished"
_REPLACED_SUFFIX = ".burnish-replaced"
_LOCK_FILE = ".burnish-lock"


class AtomicOutputDirectory:
    """A directory that may also contain the user's files, which are preserved."""

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the files that this run reads."""
        self.path = path.resolve()
        self._inputs = {file.resolve() for file in inputs}
        self._sibling_staging = self.path.parent / f".{self.path.name}{_STAGING_SUFFIX}"
        self._replaced_directory = self.path.parent / f".{self.path.name}{_REPLACED_SUFFIX}"
        self._nested_staging = self.path / _STAGING_SUFFIX

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `OutputError` before any work if the entries in `names` could not be written."""
        with self._acquire_lock(create=False):
            self._check_overwrites(names, self._find_owned_files())
            existing = next(directory for directory in (self.path, *self.path.parents) if directory.exists())
            if not existing.is_dir():
                raise _create_conflict_error(
                    f"{existing} is a file, so the output cannot go in {self.path}", "not_a_directory"
                )
            tempfile.TemporaryFile(dir=existing).close()

    @contextlib.contextmanager
    def begin_transaction(self) -> Iterator[Path]:
        """Yield an empty directory whose files replace those of the last run if the block ends without an error."""
        with self._acquire_lock(create=True):
            can_swap = self._can_swap()
            staging = self._sibling_staging if can_swap else self._nested_staging / "new"
            try:
                staging.mkdir(parents=True)
                yield staging
                written = {_get_relative_name(file, staging): compute_checksum(file) for file in list_files(staging)}
                owned_files = self._find_owned_files()
                self._check_overwrites(written, owned_files)
                (staging / MANIFEST_FILE).write_text(json.dumps(written, indent=1), encoding="utf-8")
                if not (can_swap and self._contains_only(owned_files) and self._try_swap()):
                    self._publish_with_journal(staging, written, owned_files)
            finally:
                self._recover_transaction()

    def remove_output(self) -> None:
        """Remove what an earlier run wrote here, and the directory too if nothing else is in it."""
        if not self.path.is_dir():
            return
        with self._acquire_lock(create=True):
            was_written = self._remove_published()
        if was_written:
            _remove_empty_directories(self.path)

    def _remove_published(self) -> bool:
        """Remove the manifest and the unmodified files that it lists. Return whether there was a manifest."""
        for name in self._find_owned_files():
            (self.path / name).unlink()
        was_written = (self.path / MANIFEST_FILE).exists()
        (self.path / MANIFEST_FILE).unlink(missing_ok=True)
        return was_written

    @contextlib.contextmanager
    def _acquire_lock(self, *, create: bool) -> Iterator[None]:
        """Hold the directory's lock. A directory that does not exist is created and locked only with `create`."""
        try:
            if create or self.path.is_dir():
                with _lock_directory(self.path):
                    self._recover_transaction()
                    yield
            else:
                yield
        except OSError as error:
            raise OutputError(
                f"The output cannot be written to {self.path}: {error.strerror or error}. Earlier results there are "
                "unchanged. Check space and permissions, or choose another directory with --output.",
                "write_failed",
            ) from error

    def _find_owned_files(self) -> set[str]:
        """The files that are still as an earlier run wrote them, and that this run does not read."""
        try:
            manifest = dict(json.loads((self.path / MANIFEST_FILE).read_bytes()))
        except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
            return set()
        files = {name: self.path / name for name in manifest if isinstance(name, str)}
        return {
            name
            for name, file in files.items()
            if file.is_file() and file.resolve() == file and file.is_relative_to(self.path)
            if file not in self._inputs and compute_checksum(file) == manifest[name]
        }

    def _check_overwrites(self, names: Iterable[str], owned_files: set[str]) -> None:
        for name in names:
            path = self.path / name
            for file in list_files(path) if path.is_dir() and not path.is_symlink() else [path]:
                if file.resolve() in self._inputs:
                    raise _create_conflict_error(f"{file} is an input of this run and would be replaced", "is_input")
                if os.path.lexists(file) and _get_relative_name(file, self.path) not in owned_files:
                    problem = f"{file} would be replaced, and it is not as Burnish wrote it"
                    raise _create_conflict_error(problem, "user_file")

    def _can_swap(self) -> bool:
        """Return whether the directory can be replaced whole. That would invalidate a working directory inside it."""
        return os.access(self.path.parent, os.W_OK) and not (
            self._replaced_directory.exists() or self.path.is_mount() or Path.cwd().is_relative_to(self.path)
        )

    def _contains_only(self, owned_files: set[str]) -> bool:
        """Return whether the directory has no entry of the user's. One that has is never swapped away."""
        directories = {parent.as_posix() for name in owned_files for parent in Path(name).parents}
        expected = {MANIFEST_FILE, _LOCK_FILE, *owned_files, *directories}
        return all(_get_relative_name(entry, self.path) in expected for entry in self.path.rglob("*"))

    def _try_swap(self) -> bool:
        """Publish with one atomic exchange. Return False if the file system does not support it."""
        # `_recover_transaction` deletes all of an unfinished directory, but only the listed files of a replaced one.
        self._sibling_staging.rename(self._replaced_directory)
        with contextlib.suppress(OSError):
            shutil.copymode(self.path, self._replaced_directory)
            # The lock stays held across the swap.
            (self._replaced_directory / _LOCK_FILE).hardlink_to(self.path / _LOCK_FILE)
            if _exchange_directories(self._replaced_directory, self.path):
                return True
        self._replaced_directory.rename(self._sibling_staging)
        return False

    def _publish_with_journal(self, staging: Path, written: dict[str, str], owned_files: set[str]) -> None:
        """Publish file by file, with a journal from which `_recover_transaction` can roll back."""
        checksums = written | {MANIFEST_FILE: compute_checksum(staging / MANIFEST_FILE)}
        incoming = sorted(checksums, key=lambda name: name == "report.json")
        manifests = {MANIFEST_FILE} if (self.path / MANIFEST_FILE).exists() else set()
        outgoing = sorted(owned_files | manifests, key=lambda name: name != "report.json")
        self._nested_staging.mkdir(exist_ok=True)
        journal = self._nested_staging / "journal.json"
        partial_journal = journal.with_suffix(".part")
        added = {name: checksums[name] for name in incoming if name not in outgoing}
        partial_journal.write_text(json.dumps(added), encoding="utf-8")
        partial_journal.replace(journal)
        for name in outgoing:
            _move_file(self.path / name, self._nested_staging / "old" / name)
        for name in incoming:
            _move_file(staging / name, self.path / name)
        journal.unlink()
        for directory in {name.partition("/")[0] for name in outgoing if "/" in name}:
            _remove_empty_directories(self.path / directory)

    def _recover_transaction(self) -> None:
        """Roll back an interrupted transaction, and remove its staging directories."""
        journal = self._nested_staging / "journal.json"
        if journal.is_file():
            added = json.loads(journal.read_bytes())
            for name in added if isinstance(added, dict) else ():
                file = self.path / name
                is_inside = file.is_file() and file.resolve().is_relative_to(self.path)
                if is_inside and compute_checksum(file) == added[name]:
                    file.unlink()
            for file in list_files(self._nested_staging / "old"):
                _move_file(file, self.path / _get_relative_name(file, self._nested_staging / "old"))
            journal.unlink()
        for stale_directory in (self._nested_staging, self._sibling_staging):
            shutil.rmtree(stale_directory, ignore_errors=True)
        if self._replaced_directory.is_dir() and not self._replaced_directory.is_symlink():
            with contextlib.suppress(OSError):  # The next run continues it.
                self._remove_replaced()

    def _remove_replaced(self) -> None:
        """Remove the directory that a swap replaced, and move back what another process had just created in it."""
        AtomicOutputDirectory(self._replaced_directory)._remove_published()
        (self._replaced_directory / _LOCK_FILE).unlink(missing_ok=True)
        for _ in range(2):  # A file whose creation began before the swap can appear after the first listing.
            for file in list_files(self._replaced_directory):
                destination = self.path / _get_relative_name(file, self._replaced_directory)
                while os.path.lexists(destination):
                    destination = destination.with_name(f"{destination.name}.recovered")
                _move_file(file, destination)
            _remove_empty_directories(self._replaced_directory)


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """The lock file is in `directory`, so it excludes runs of any user, container or `TMPDIR`."""
    is_new = not directory.exists()
    try:
        with FileLock(directory / _LOCK_FILE):
            try:
                yield
            finally:
                # filelock retries if the file that it locked has been unlinked. On Windows, it unlinks on release.
                with contextlib.suppress(OSError):
                    (directory / _LOCK_FILE).unlink()
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()


def _create_conflict_error(problem: str, code: str) -> OutputError:
    return OutputError(f"{problem}. Move it, or choose another directory with --output.", code)


def _get_relative_name(file: Path, directory: Path) -> str:
    return file.relative_to(directory).as_posix()


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _remove_empty_directories(directory: Path) -> None:
    for subdirectory, _, _ in os.walk(directory, topdown=False):
        with contextlib.suppress(OSError):
            Path(subdirectory).rmdir()


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically. Linux and macOS can, on most file systems; Python has no call for it."""
    if sys.platform == "win32":
        return False
    libc, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    exchange_flag, working_directory = 2, -100  # RENAME_EXCHANGE (RENAME_SWAP on macOS) and AT_FDCWD.
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(working_directory, paths[0], working_directory, paths[1], exchange_flag) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(*paths, exchange_flag) == 0)

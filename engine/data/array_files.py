"""The arrays of an .npy or .npz file, read a slice at a time."""

import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import DataError
from ..support.files import LFS_POINTER_PREFIX
from .inputs import Array

DEFAULT_ARRAY_NAME = "arr_0"
"""The name that `numpy.savez` gives its first positional array."""

_ZIP_HEADER = struct.Struct("<26xHH")
_MAX_MAPPED_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredArray:
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool

    def read_array(self, axis: int = 0, selection: slice | int | None = None) -> Array:
        """Return a copy of the array, restricted to `selection` along `axis`."""
        if isinstance(selection, int):
            return self.read_array(axis, slice(selection, selection + 1)).squeeze(axis)
        if not self.shape:
            return self._read_slice((1,), 0, slice(None)).reshape(())
        if self.fortran_order:
            transposed = self._read_slice(self.shape[::-1], len(self.shape) - 1 - axis, selection or slice(None))
            return np.ascontiguousarray(transposed.T)
        return self._read_slice(self.shape, axis, selection or slice(None))

    def _read_slice(self, shape: tuple[int, ...], axis: int, selection: slice) -> Array:
        """Read through many small memory maps, since a map keeps every accessed page resident."""
        leading_dims, length, trailing_dims = shape[:axis], shape[axis], shape[axis + 1 :]
        rows = np.empty((math.prod(leading_dims), len(range(length)[selection]), *trailing_dims), self.dtype)
        if rows.nbytes:
            row_bytes = length * math.prod(trailing_dims) * self.dtype.itemsize
            step = max(1, _MAX_MAPPED_BYTES // row_bytes)
            with _translate_read_errors(self.path), self.path.open("rb") as file:
                for start in range(0, len(rows), step):
                    block, offset = rows[start : start + step], self.offset + start * row_bytes
                    mapped = np.memmap(file, self.dtype, "r", offset, (len(block), length, *trailing_dims))
                    block[...] = mapped[:, selection]
        return rows.reshape(*leading_dims, *rows.shape[1:])


def open_arrays(path: Path, directory: Path) -> dict[str, StoredArray]:
    """Return the arrays by name, unread. Compressed ones are extracted into `directory`."""
    with _translate_read_errors(path):
        if not _is_archive(path):
            return {DEFAULT_ARRAY_NAME: _open_array_at(path, 0, path.stat().st_size, str(path))}
        with zipfile.ZipFile(path) as archive:
            members = _list_archive_members(archive).items()
            return {name: _open_archive_member(archive, info, path, directory) for name, info in members}


def load_arrays(path: Path) -> dict[str, Array]:
    with _translate_read_errors(path):
        if not _is_archive(path):
            return {DEFAULT_ARRAY_NAME: np.load(path, allow_pickle=False)}
        with zipfile.ZipFile(path) as archive:
            members = _list_archive_members(archive).items()
            return {name: np.lib.format.read_array(archive.open(info), allow_pickle=False) for name, info in members}


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        magic_bytes = file.read(32)
    if magic_bytes.startswith(LFS_POINTER_PREFIX):
        raise DataError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the file.", "lfs_pointer")
    if not magic_bytes.startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
        raise DataError(f"{path} is not a NumPy file. Save it with numpy.savez or numpy.save.", "not_numpy")
    return magic_bytes.startswith(b"PK")


def _list_archive_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {info.filename.removesuffix(".npy"): info for info in archive.infolist() if info.filename.endswith(".npy")}


def _open_archive_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, directory: Path) -> StoredArray:
    location = f"{path}: '{member.filename.removesuffix('.npy')}'"
    with archive.open(member) as member_stream:
        if member.compress_type != zipfile.ZIP_STORED:
            with translate_write_errors(directory):
                directory.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
                    shutil.copyfileobj(member_stream, file, 1 << 20)
            return _open_array_at(Path(file.name), 0, member.file_size, location)
    with path.open("rb") as raw:
        raw.seek(member.header_offset)
        start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(raw.read(_ZIP_HEADER.size)))
    return _open_array_at(path, start, start + member.file_size, location)


def _open_array_at(path: Path, start: int, end: int, location: str) -> StoredArray:
    with path.open("rb") as file:
        file.seek(start)
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise DataError(
            f"{location} holds Python objects, which could run code when loaded. Save arrays of numbers or strings; "
            "samples of different shapes go in a directory, one .npz each.",
            "object_array",
        )
    if min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > end:
        raise DataError(f"{location} is truncated. Save or download the file again.")
    return StoredArray(path, offset, dtype, shape, fortran_order)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (
        *(ValueError, EOFError, RuntimeError, MemoryError, SyntaxError, TypeError),
        *(zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError),
    ) as error:
        raise DataError(f"{path} is damaged, or does not hold plain NumPy arrays ({error}). Save it again.") from error


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot write to {directory}: {error.strerror}. Free space, or set `data.samples`.") from error

"""Split files into messages of bounded size, and reassemble them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...support.errors import OutputError

CHUNK_BYTES = 8 * 2**20
"""Below the 10 MB at which Dask warns of a large task."""
_MAX_FILES_PER_CHUNK = 1000

FileRange = tuple[str, int, int]
"""A file's name, with `/` between its directories, then an offset and a length."""


def plan_chunks(sizes: Mapping[str, int]) -> Iterator[list[FileRange]]:
    """Large files are cut, and small ones share a chunk."""
    chunk: list[FileRange] = []
    remaining_bytes = CHUNK_BYTES
    for name, size in sizes.items():
        for offset in range(0, max(size, 1), CHUNK_BYTES):
            length = min(size - offset, CHUNK_BYTES)
            if length > remaining_bytes or len(chunk) == _MAX_FILES_PER_CHUNK:
                yield chunk
                chunk, remaining_bytes = [], CHUNK_BYTES
            chunk.append((name, offset, length))
            remaining_bytes -= length
    if chunk:
        yield chunk


def read_chunk(files: Mapping[str, Path], file_ranges: Sequence[FileRange]) -> list[bytes]:
    payloads = []
    for name, offset, length in file_ranges:
        with files[name].open("rb") as file:
            file.seek(offset)
            payloads.append(file.read(length))
    return payloads


def write_chunk(directory: Path, file_ranges: Sequence[FileRange], payloads: Sequence[bytes]) -> None:
    for (name, offset, length), payload in zip(file_ranges, payloads, strict=True):
        if len(payload) != length:
            raise OutputError(f"{name} changed while it was being sent. Run the job again.")
        path = resolve_contained_path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Names that differ only in case are one file on some systems: the second must not replace the first.
        with path.open("ab" if offset else "xb") as file:
            file.write(payload)


def resolve_contained_path(directory: Path, name: str) -> Path:
    """Return `directory / name` for an untrusted `name`. Raises `OutputError` on path traversal."""
    if "\0" in name or directory.resolve() not in (directory / name).resolve().parents:
        raise OutputError(f"The file name {name!r} from another machine escapes its directory, and was refused.")
    return directory / name

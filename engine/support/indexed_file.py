"""A temporary file of items keyed by batch index, so that memory does not grow with the dataset."""

import os
import pickle
import tempfile
import threading
from array import array
from pathlib import Path

_MISSING_OFFSET = -1


class IndexedFile[Item]:
    """A thread-safe mapping from index to item, stored in a new owner-only file under `directory`.

    Only bytes that this instance pickled are unpickled. Deleting `directory` is the caller's responsibility.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix="items-", dir=directory)
        os.close(descriptor)
        self._path = Path(name)
        self._offsets = array("q")
        self._lock = threading.Lock()
        self.size_bytes = 0

    def __contains__(self, index: int) -> bool:
        return 0 <= index < len(self._offsets) and self._offsets[index] != _MISSING_OFFSET

    def __getitem__(self, index: int) -> Item:
        if index not in self:
            raise KeyError(index)
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            item: Item = pickle.load(file)
            return item

    def __setitem__(self, index: int, item: Item) -> None:
        """Append `item`. After an `OSError`, such as a full disk, earlier items remain readable."""
        with self._lock:
            with self._path.open("r+b") as file:
                file.seek(self.size_bytes)
                pickle.dump(item, file, protocol=5)
                end_offset = file.tell()
            self._offsets.extend([_MISSING_OFFSET] * (index + 1 - len(self._offsets)))
            self._offsets[index], self.size_bytes = self.size_bytes, end_offset

"""Progress callbacks. The engine itself never prints."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Progress:
    """Ignores all progress events. The command line's subclass renders them."""

    def set_status(self, text: str) -> None:
        """Report the start of a stage of unknown length."""

    def log_message(self, text: str) -> None:
        """Report a message without waiting for the end of the run."""

    def track_items[Item](self, items: Iterable[Item], text: str, total: int | None = None) -> Iterator[Item]:
        """Yield the items, counting them as they are done."""
        yield from items


class DeadlineExceeded(BaseException):
    """Not an `Exception`, so that no pass handles it as a model error."""


class DeadlineProgress(Progress):
    """Forwards to `delegate`. Inside `enforce_deadline`, raises `DeadlineExceeded` between items after `deadline`."""

    def __init__(self, delegate: Progress, deadline: float) -> None:
        self._delegate = delegate
        self._deadline = deadline
        self._is_enforced = False

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.perf_counter()

    @contextmanager
    def enforce_deadline(self) -> Iterator[None]:
        self._is_enforced = True
        try:
            self._check_deadline()
            yield
        finally:
            self._is_enforced = False

    def set_status(self, text: str) -> None:
        self._delegate.set_status(text)

    def log_message(self, text: str) -> None:
        self._delegate.log_message(text)

    def track_items[Item](self, items: Iterable[Item], text: str, total: int | None = None) -> Iterator[Item]:
        for item in self._delegate.track_items(items, text, total):
            self._check_deadline()
            yield item

    def _check_deadline(self) -> None:
        if self._is_enforced and self.remaining_seconds <= 0:
            raise DeadlineExceeded

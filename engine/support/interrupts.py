"""Make SIGINT and SIGTERM stop native code. Python runs a signal handler only between two bytecode instructions."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PARENT_POLL_SECONDS = 1

_is_interrupted = False
_listeners: list[Callable[[bool], None]] = []


def add_interrupt_listener(listener: Callable[[bool], None]) -> None:
    """`listener` is called with True from another thread on an interrupt, and with False once the job has ended."""
    _listeners.append(listener)
    listener(_is_interrupted)


def is_interrupted() -> bool:
    return _is_interrupted


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` after an interrupt, so that an error that it caused is never blamed on the model."""
    if _is_interrupted:
        raise KeyboardInterrupt


def _set_interrupted(value: bool) -> None:
    global _is_interrupted
    _is_interrupted = value
    for listener in _listeners:
        listener(value)


@contextlib.contextmanager
def watch_signals(
    handler: object = signal.default_int_handler, on_interrupt: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Notify the listeners and call `on_interrupt` as soon as a signal arrives whose Python handler is `handler`.

    A signal with another handler belongs to the application, and need not end the job.
    """
    numbers = {number for number in _SIGNALS if signal.getsignal(number) is handler}
    if not numbers or threading.current_thread() is not threading.main_thread():
        yield
        return

    def read_signals() -> None:
        # The byte 0 is no signal number, and ends the thread. A forked process may hold the socket open.
        while (received := reader.recv(1)) not in (b"", b"\0"):
            if received[0] in numbers:
                _set_interrupted(True)
                on_interrupt()
            if previous_descriptor != -1:  # An event loop relies on it.
                with contextlib.suppress(OSError):
                    os.write(previous_descriptor, received)

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=read_signals, name="burnish-signals", daemon=True)
        try:
            watcher.start()
            yield
        finally:
            signal.set_wakeup_fd(previous_descriptor)
            writer.send(b"\0")
            try:
                watcher.join()
            finally:
                _set_interrupted(False)


def exit_with_parent() -> None:
    """Exit this process once its parent has been killed, even during an inference that does not terminate."""
    parent_id = os.getppid()

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()

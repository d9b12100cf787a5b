"""Run provider code in a subprocess, so that a native crash becomes a `TargetError`.

Client and server exchange pickles over the subprocess's standard streams, to which nothing else can write.
"""

import atexit
import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..support import interrupts
from ..support.errors import TargetError
from ..targets.registry import Target
from . import subprocess_server
from .subprocess_server import CallRequest, CallResponse, RemoteHandle

_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
_ORT_LOG_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d [\d:.]+ \[[^\]]*\] ")
_MAX_LOG_LINES = 4
_EXIT_TIMEOUT_SECONDS = 5
_ENTRY_POINT = (
    f"import {interrupts.__name__} as interrupts; interrupts.exit_with_parent(); "
    f"import {subprocess_server.__name__} as server; server.main()"
)


class RemoteCallError(Exception):
    """A function raised an exception in the subprocess, which is still running."""


class SubprocessClient:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._lock = threading.Lock()
        self._handle_ids = itertools.count()
        self._released_handles: list[RemoteHandle] = []
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It lives as long as the process.
        self._log_offset = 0
        # Not multiprocessing, which would import the user's main module again. -P omits the cwd from sys.path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _ENTRY_POINT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        atexit.register(self.close)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call_function[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in the subprocess. Each `RemoteHandle` argument is replaced by its object."""
        result: Result = self._send_request(function, arguments, None)
        return result

    def create_remote_object(self, function: Callable[..., Any], *arguments: Any) -> RemoteHandle:
        """Like `call_function`, but the result stays in the subprocess until it is released."""
        handle = RemoteHandle(next(self._handle_ids))
        self._send_request(function, arguments, handle)
        return handle

    def release_handle(self, handle: RemoteHandle) -> None:
        """Drop the object at the next call. This takes no lock, so a finalizer may use it."""
        self._released_handles.append(handle)

    def flush_releases(self) -> None:
        """Drop the released objects now, with the device memory and the files that they hold."""
        with suppress(TargetError):  # A dead subprocess has nothing to release.
            self.call_function(tuple)

    def read_log_tail(self) -> str:
        """Return the last `_MAX_LOG_LINES` lines that the last call logged, indented for an error message."""
        self._log.seek(self._log_offset)
        # ONNX Runtime logs in UTF-16 on Windows, which leaves a zero byte after each letter.
        lines = _ANSI_COLOR_PATTERN.sub("", self._log.read().decode(errors="replace").replace("\0", "")).splitlines()
        messages = dict.fromkeys(_ORT_LOG_PREFIX.sub("", line).strip() for line in lines if line.strip())
        return "".join(f"\n  {line}" for line in list(messages)[-_MAX_LOG_LINES:])

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stop_process()
        self._log.close()

    def _send_request(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], result_handle: RemoteHandle | None
    ) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            if not self.is_alive:
                raise self._create_crash_error()
            released_handles = tuple(self._released_handles.pop() for _ in range(len(self._released_handles)))
            self._log_offset = self._log.seek(0, os.SEEK_END)
            request = CallRequest(function, arguments, result_handle, released_handles)
            try:
                pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
                response: CallResponse = pickle.load(self._process.stdout)
            except OSError, EOFError, pickle.UnpicklingError:
                raise self._create_crash_error() from None
            except BaseException:
                self._process.kill()  # A pipe may contain a partial message.
                self._stop_process()
                raise
        if response.burnish_error:
            raise response.burnish_error
        if response.error_message:
            raise RemoteCallError(response.error_message.strip())
        return response.result

    def _create_crash_error(self) -> TargetError:
        cause = _format_exit_code(self._stop_process())
        interrupts.raise_if_interrupted()  # A signal to the process group also terminates the subprocess.
        return TargetError(
            f"The {self._target.name} provider crashed its process ({cause}). Update its driver and package, "
            f"or add --simulate to prepare the model without running it there.{self.read_log_tail()}",
            "provider_crashed",
        )

    def _stop_process(self) -> int:
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()
        try:
            return self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def _format_exit_code(code: int) -> str:
    """Windows reports a crash as a status such as 0xC0000005, which is documented in that form."""
    if code < 0:
        return signal.strsignal(-code) or f"signal {-code}"
    return f"exit code {code}" if code < 256 else f"status 0x{code:08X}"


_shared_clients: dict[tuple[int, str], SubprocessClient] = {}


def get_shared_client(target: Target) -> SubprocessClient:
    """Return this process's client for `target`, restarting its subprocess after a crash."""
    key = (os.getpid(), target.name)
    if key not in _shared_clients or not _shared_clients[key].is_alive:
        _shared_clients[key] = SubprocessClient(target)
    return _shared_clients[key]

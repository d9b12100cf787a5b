"""The subprocess side of `subprocess_client`: serve requests from standard input until EOF."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from burnish.passes import base


@dataclass(frozen=True)
class RemoteHandle:
    """A reference to an object in the subprocess."""

    handle_id: int


@dataclass(frozen=True)
class CallRequest:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result_handle: RemoteHandle | None
    """If set, the result is stored under this handle instead of being returned."""
    released_handles: tuple[RemoteHandle, ...]


@dataclass(frozen=True)
class CallResponse:
    result: Any = None
    error_message: str | None = None
    burnish_error: base.BurnishError | None = None
    """A user-facing error, which the client re-raises unchanged."""


def serve_requests(requests: BinaryIO, responses: BinaryIO) -> None:
    objects: dict[RemoteHandle, Any] = {}
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        response = _handle_request(request, objects)
        sys.stdout.flush()
        pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()


def _handle_request(request: CallRequest, objects: dict[RemoteHandle, Any]) -> CallResponse:
    for handle in request.released_handles:
        objects.pop(handle, None)
    try:
        arguments = [objects[value] if isinstance(value, RemoteHandle) else value for value in request.arguments]
        result = request.function(*arguments)
    except base.BurnishError as error:
        return CallResponse(burnish_error=error)
    except Exception as error:  # The runtime's exceptions share no base class, and cannot all be pickled.
        return CallResponse(error_message=str(error) or type(error).__name__)
    if request.result_handle is None:
        return CallResponse(result)
    objects[request.result_handle] = result
    return CallResponse()


def main() -> None:
    # The parent handles Ctrl-C. On Windows it cannot interrupt the parent's read, so it terminates this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    # Providers print from native code, so responses use a duplicate descriptor and stdout is redirected to the log.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    serve_requests(sys.stdin.buffer, responses)

"""The client's connection to the scheduler and its workers. No call blocks on a disconnected worker."""

import contextlib
import importlib.metadata
import ipaddress
import operator
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...support.errors import BurnishError, TargetError

CONNECT_TIMEOUT_SECONDS = 10
ALLOW_UNENCRYPTED = "BURNISH_ALLOW_UNENCRYPTED"
"""An environment variable. The value 1 permits unencrypted connections to other machines."""

_SECURE_SCHEMES = ("tls", "wss", "inproc")
_POLL_SECONDS = 1
_SCHEDULER_TIMEOUT_SECONDS = 120
_TASKS_MODULE = f"{__package__}.worker_tasks"


class WorkerLostError(Exception):
    """The worker left the cluster before it answered."""


@dataclass(frozen=True, order=True)
class WorkerInfo:
    name: str
    address: str
    host: str
    local_directory: str
    """It tells a worker from one that was restarted at the same address."""

    def __str__(self) -> str:
        return self.address if self.name == self.address else f"{self.name} ({self.address})"


def _import_distributed() -> Any:
    try:
        import distributed
    except ImportError as error:
        message = f"A scheduler needs Dask ({error}). Run `pip install distributed`."
        raise TargetError(message, "missing_package") from error
    return distributed


def find_encryption_problem(address: str) -> str | None:
    """Return why no file may be sent to `address`, if so. Raises `ValueError` for a malformed address."""
    addressing = _import_distributed().comm.addressing
    scheme, location = addressing.parse_address(address)
    if scheme in _SECURE_SCHEMES or os.environ.get(ALLOW_UNENCRYPTED) == "1":
        return None
    host, _ = addressing.parse_host_port(location, 0)
    with contextlib.suppress(ValueError):  # A host name is not resolved: its address could change before the upload.
        if host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return (
        f"{address} is not a loopback address, and {scheme}:// would send the model, data and code unencrypted. "
        f"Use a tls:// address, or set {ALLOW_UNENCRYPTED}=1 on a trusted network."
    )


@contextlib.contextmanager
def connect_to_cluster(address: str) -> Iterator[ClusterClient]:
    client_type, address = _import_distributed().Client, address.strip()
    address_hint = "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
    if not address:
        raise BurnishError(f"The scheduler's address is empty. {address_hint}")
    try:
        if problem := find_encryption_problem(address):
            raise BurnishError(f"The scheduler {problem}", "unencrypted_connection")
    except ValueError as error:
        raise BurnishError(f"The scheduler {address!r} cannot be used: {error}. {address_hint}") from error
    # Allocated before `__init__`, so that a client that fails to start is closed too. Otherwise Python's exit blocks.
    client = client_type.__new__(client_type)
    with contextlib.closing(client):
        try:
            client.__init__(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False, direct_to_workers=False)
        except OSError as error:
            cause = str(error.__cause__ or error).rpartition(">: ")[2]  # Dask begins with its connector's repr.
            message = f"Cannot connect to the scheduler at {address} ({cause}). Check the address, or start it."
            raise TargetError(message, "scheduler_unreachable") from error
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            raise BurnishError(f"The scheduler {address!r} cannot be used: {error}. {address_hint}") from error
        yield ClusterClient(client, address)


class ClusterClient:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._stopped = threading.Event()

    def cancel_calls(self) -> None:
        """End the calls in all threads."""
        self._stopped.set()

    def list_workers(self) -> list[WorkerInfo]:
        """Return the connected workers. Raises `TargetError` if the scheduler is unreachable."""
        client = self._client
        try:
            # Not `scheduler_info`, which gives its last answer again when there is no new one.
            identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=_SCHEDULER_TIMEOUT_SECONDS)
        except Exception as error:  # Which one depends on how far the client has got in closing itself.
            raise TargetError(f"The scheduler at {self._address} was lost. Start it, and run the job again.") from error
        return sorted(
            WorkerInfo(str(info["name"]), address, info["host"], info["local_directory"])
            for address, info in identity["workers"].items()
        )

    def get_burnish_version(self, worker: WorkerInfo) -> str | None:
        version = self._submit_task(worker, importlib.metadata.version, "burnish")
        self._wait_for_future(worker, version)
        return None if version.status == "error" else str(self._get_result(worker, version))

    def call_task(self, worker: WorkerInfo, task: str, *arguments: Any) -> Any:
        """Call `task` of `worker_tasks`. It is sent by name, because the scheduler unpickles what passes through it."""
        function = self._submit_task(worker, pkgutil.resolve_name, f"{_TASKS_MODULE}:{task}")
        return self._get_result(worker, self._submit_task(worker, operator.call, function, *arguments))

    def _submit_task(self, worker: WorkerInfo, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._translate_errors(worker):
            return self._client.submit(function, *arguments, workers=[worker.address], pure=False)

    def _wait_for_future(self, worker: WorkerInfo, future: Any) -> None:
        # Dask would keep the task for ever, in case a worker of that address came back.
        while not future.done():
            with self._translate_errors(worker), contextlib.suppress(TimeoutError):
                future.exception(timeout=_POLL_SECONDS)
            if not future.done():
                self._require_worker(worker)
        if future.status != "finished":
            self._require_worker(worker)

    def _get_result(self, worker: WorkerInfo, future: Any) -> Any:
        timeout = CONNECT_TIMEOUT_SECONDS
        while True:
            self._wait_for_future(worker, future)
            with self._translate_errors(worker):
                if future.status == "error":
                    raise future.exception()
                with contextlib.suppress(TimeoutError):
                    return future.result(timeout=timeout)
            timeout *= 2  # Either the worker went with the result, which the next wait finds, or the link is slow.

    def _require_worker(self, worker: WorkerInfo) -> None:
        if self._stopped.is_set() or worker not in self.list_workers():
            raise WorkerLostError

    @contextlib.contextmanager
    def _translate_errors(self, worker: WorkerInfo) -> Iterator[None]:
        if self._stopped.is_set():
            raise WorkerLostError
        try:
            yield
        except Exception as error:  # A task's own error comes back as it was raised, whatever its type.
            self._require_worker(worker)
            raise TargetError(f"The worker {worker} failed ({type(error).__name__}: {error}). See its log.") from error

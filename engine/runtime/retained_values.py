"""Keep a model's state in the subprocess of its session, so that a KV cache is not pickled at every step."""

import operator
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .ort_session import RuntimeSession
from .subprocess_client import SubprocessClient
from .subprocess_server import RemoteHandle


class _RemoteOutputs:
    """The outputs of one run, which are released with the last `RetainedValue` that refers to them."""

    def __init__(self, client: SubprocessClient, handle: RemoteHandle) -> None:
        self.client, self.handle = client, handle
        weakref.finalize(self, client.release_handle, handle)


@dataclass(frozen=True)
class RetainedValue:
    outputs: _RemoteOutputs
    name: str
    dtype: Any

    def fetch_array(self) -> Any:
        return self.outputs.client.call_function(operator.getitem, self.outputs.handle, self.name)


def run_retaining(
    client: SubprocessClient, runtime: RemoteHandle, feed: Mapping[str, Any], retained_names: Collection[str]
) -> dict[str, Any]:
    """Run `feed`, which may hold `RetainedValue`s, and return one for each output in `retained_names`."""
    retained = {name: value for name, value in feed.items() if isinstance(value, RetainedValue)}
    handles = list(dict.fromkeys(value.outputs.handle for value in retained.values()))
    locations = {name: (handles.index(value.outputs.handle), value.name) for name, value in retained.items()}
    arrays = {name: value for name, value in feed.items() if name not in retained}
    outputs = _RemoteOutputs(client, client.create_remote_object(_run_feed, runtime, arrays, locations, *handles))
    results = client.call_function(_replace_with_dtypes, outputs.handle, frozenset(retained_names))
    return results | {name: RetainedValue(outputs, name, results[name]) for name in retained_names}


def _run_feed(
    runtime: RuntimeSession, arrays: dict[str, Any], locations: Mapping[str, tuple[int, str]], *runs: Mapping[str, Any]
) -> dict[str, Any]:
    return runtime.run(arrays | {name: runs[index][output] for name, (index, output) in locations.items()})


def _replace_with_dtypes(outputs: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value.dtype if name in names else value for name, value in outputs.items()}

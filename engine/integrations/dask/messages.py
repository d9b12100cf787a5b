"""The messages between a client and a worker. They are sent as JSON, so the scheduler needs no Burnish."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...results.records import Report

# The contents of a job directory on the worker.
INPUT_DIRECTORY, OUTPUT_DIRECTORY = "in", "out"
RECIPE_FILE, REQUEST_FILE, RESPONSE_FILE, LEASE_FILE = "recipe.yaml", "request.json", "response.json", "lease"


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must have to take a job."""

    target: str
    runs_on_target: bool
    compiles: bool
    passes: tuple[str, ...]
    """Those that come from entry points."""
    options: str
    """The provider options as JSON, since they may choose the device."""


@dataclass(frozen=True)
class JobRequest:
    recipe: str
    """YAML whose paths are relative to the job's directory."""
    client_paths: Mapping[str, str]
    """The client's path of each uploaded directory, with a trailing separator."""
    cache: bool


@dataclass(frozen=True)
class JobResponse:
    exit_code: int
    report: Report | None = None
    error: str | None = None
    messages: tuple[str, ...] = ()
    file_sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of each file to fetch. The client writes the reports and the recipe itself."""

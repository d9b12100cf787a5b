"""A profile as plain data. Times are in milliseconds, for one warm run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProfileEntry:
    """The time per run of one node, operator type or runtime-internal kernel."""

    name: str
    operator: str
    provider: str
    count: int
    """Kernel calls in one run."""
    mean_ms: float
    spread_ms: float
    """The standard deviation from run to run."""
    min_ms: float
    max_ms: float
    first_ms: float
    last_ms: float
    kernels: tuple[str, ...] = ()
    """The kernels that executed it, such as `FusedConv` for a `Conv`."""
    fused: tuple[str, ...] = ()
    """Nodes with no kernel of their own, whose work is part of this time."""


@dataclass(frozen=True)
class TimelineSpan:
    """One kernel call on the timeline of a run."""

    name: str
    """The name of the `ProfileEntry` that it counts towards."""
    start_ms: float
    duration_ms: float
    thread: int


@dataclass(frozen=True)
class Profile:
    """Each kernel's time counts once, in `nodes`, `partitions` or `unassigned`. Rows are slowest first."""

    runs: int
    run_ms: float
    """A whole run with the profiler on: `kernel_ms`, and the time between kernels."""
    kernel_ms: float
    nodes: tuple[ProfileEntry, ...]
    operators: tuple[ProfileEntry, ...]
    partitions: tuple[ProfileEntry, ...] = ()
    """Parts of the graph that a provider compiled into one kernel, and timed only as a whole."""
    unassigned: tuple[ProfileEntry, ...] = ()
    """Kernels that belong to no node, such as layout changes and copies between devices."""
    timeline: tuple[TimelineSpan, ...] = ()
    """The run of median length. A subgraph's calls lie inside those of the node that holds it."""
    inputs: str = ""
    """The names and shapes of the feed that was timed."""
    notes: tuple[str, ...] = ()

    @property
    def mapped_share(self) -> float:
        """The fraction of kernel time that is attributed to the model's nodes."""
        return 1 - sum(row.mean_ms for row in self.unassigned) / self.kernel_ms if self.kernel_ms else 0.0

    def get_node_seconds(self, *, minimum: bool = False) -> dict[str, float]:
        """The mean or `minimum` time of each node with a kernel. A fused kernel counts for its main node alone."""
        return {row.name: (row.min_ms if minimum else row.mean_ms) / 1000 for row in self.nodes}


@dataclass(frozen=True)
class GenerationProfile(Profile):
    """The profile of a decode step, from `burnish profile`."""

    phases: Mapping[str, Profile] = field(default_factory=dict)
    """The profiles of `encode` and `prefill`."""


def sort_by_latency(rows: Iterable[ProfileEntry]) -> tuple[ProfileEntry, ...]:
    return tuple(sorted(rows, key=lambda row: -row.mean_ms))

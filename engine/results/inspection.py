"""The records of `burnish inspect`. Field names are the keys of `inspect --json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

CompatibilitySource = Literal["provider", "compiler", "rules"]


@dataclass(frozen=True)
class CompatibilityIssue:
    """A group of nodes that the target does not support for the same reason."""

    reason: str
    nodes: tuple[str, ...]
    """Empty if the whole model was rejected and the error named no node."""
    operators: tuple[str, ...]
    mended_by: str | None
    """The name of the pass that fixes the nodes."""
    fatal: bool
    """The target rejects the model or may compute it incorrectly. Otherwise the nodes fall back to the CPU."""
    source: CompatibilitySource


@dataclass(frozen=True)
class TargetCompatibility:
    """The placement and the unsupported nodes of a model on one target."""

    name: str
    answered_by: CompatibilitySource | None
    """None if the target is unavailable and has no rules."""
    basis: str
    """A description of `answered_by` for display."""
    target_nodes: int | None = None
    cpu_nodes: int | None = None
    partitions: int | None = None
    obstacles: tuple[CompatibilityIssue, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class InterfaceEntry:
    """One input or output."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None
    """The size, name or None of each axis. None if the rank is unknown."""
    optional: bool = False
    """An input that has a default value."""


@dataclass(frozen=True)
class WeightSummary:
    """All the constants of one element type."""

    tensors: int
    elements: int
    size_bytes: int


@dataclass(frozen=True)
class AttentionEntry:
    """One attention block."""

    node: str
    """The name of its fused node or of its Softmax."""
    is_fused: bool
    description: str
    reason: str = ""
    """Why `fuse` would leave the block unfused on the target. Empty if it would fuse it."""
    code: str = ""


@dataclass(frozen=True)
class Inspection:
    """A summary of a model file, or the totals of a directory. Counts include subgraphs and function bodies."""

    model: str
    size_bytes: int
    """Includes external data."""
    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    inputs: tuple[InterfaceEntry, ...]
    outputs: tuple[InterfaceEntry, ...]
    node_count: int
    operators: Mapping[str, int]
    """Node counts by operator, in descending order."""
    weights: Mapping[str, WeightSummary]
    """By element type, in descending order of size."""
    target: TargetCompatibility | None = None
    attention: tuple[AttentionEntry, ...] = ()
    task: str | None = None
    """The task that is inferred for the model. None for a component."""
    components: Mapping[str, Inspection] = field(default_factory=dict)
    """Only for a directory of several. Their inputs, outputs, attention blocks and compatibility are listed here."""

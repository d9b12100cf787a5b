"""The interface between the evaluators and a way of using a model."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from burnish.passes import context

type TaskName = Literal["forward", "generation", "encoder_decoder", "streaming"]
type Phase = Literal["forward", "encode", "prefill", "decode"]
type Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A task's request to run one component on one feed."""

    component: str
    feed: context.Tensors
    phase: Phase = "forward"
    is_timed: bool = True
    """Benchmarks, profiles and layer traces use this feed. They skip all but one of the decode steps."""
    is_last: bool = False
    """The component is not called again for this batch."""
    state_outputs: frozenset[str] = frozenset()
    """Outputs that the task only feeds back, which therefore need not leave the session's process."""


type TaskRun[Result] = Generator[Call, Outputs, Result]
"""A coroutine that yields each call, receives its outputs, and returns the result."""


class Task(Protocol):
    """Opens no session, and keeps no state between batches."""

    @property
    def name(self) -> TaskName: ...

    @property
    def input_component(self) -> str:
        """The component for whose inputs the data is read."""

    @property
    def main_component(self) -> str:
        """The component that runs most often, which session settings are tuned for."""

    def run_batch(self, feed: context.Tensors, reference: Outputs | None) -> TaskRun[Outputs]:
        """Run the bundle end to end on a batch's `feed`, and return the outputs that are scored.

        A task that generates follows the tokens in `reference`, the source's outputs. Without it, it chooses them.
        """

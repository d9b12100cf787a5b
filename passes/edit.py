"""The contract of a pass that changes what a model's inputs or outputs mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from .base import InterfaceAspect, Outcome, Pass
from .context import Tensors

type TensorConverter = Callable[[Tensors], Tensors]


@dataclass(frozen=True, kw_only=True)
class Edit(Pass):
    """A pass that changes the interface. It runs before the other passes, and its result becomes the baseline."""

    exact: ClassVar[bool] = True

    def may_change(self) -> frozenset[InterfaceAspect]:
        return frozenset({"types", "shapes"})


@dataclass(frozen=True, kw_only=True)
class EditOutcome(Outcome):
    """The result of an `Edit`, with the same change as NumPy functions, against which the engine checks it."""

    convert_outputs: TensorConverter | None = None
    """Maps the input model's outputs to the expected outputs of the edited one. Without it, nothing is compared."""
    restore_feed: TensorConverter | None = None
    """If the inputs changed: maps a feed of the edited model to the equivalent feed of the input model."""
    convert_feed: TensorConverter | None = None
    """The inverse of `restore_feed`. With both, data that fits the source's inputs serves the edited model too."""

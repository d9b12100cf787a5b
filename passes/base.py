"""The base class of passes, and their result.

`burnish list` and recipe checking read the pass definitions, so this module and every module that defines a
pass import nothing heavy at the top: a pass imports its graph code inside `run`.
"""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from .errors import BurnishError as BurnishError

if TYPE_CHECKING:
    import onnx_ir as ir

    from .capabilities import SessionSettings
    from .context import Context

InterfaceAspect = Literal["types", "shapes"]
Objective = Literal["size", "speed"]


class PassError(BurnishError):
    """A pass cannot do what its options ask on this model."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Suggest the closest of `valid_names` to `name`, or list them if none is close."""
    names = {choice.casefold(): choice for choice in valid_names}
    if matches := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    choices = list(names.values())
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}" if choices else ""


def format_percent(fraction: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(round(1000 * fraction, 6)) / 10:g}%" if math.isfinite(fraction) else str(fraction)


def doc(text: str, *, rest: bool = False, **constraints: Any) -> dict[str, Any]:
    """The metadata of a dataclass field that is a recipe key.

    `constraints` are JSON Schema keywords, such as `minimum=1`. A mapping field marked `rest` collects the keys
    that name no other field, as the axis names do in `fix_shapes: {batch: 1}`.
    """
    return {"doc": text, "rest": rest, "constraints": constraints}


@dataclass(frozen=True)
class Finding:
    """An actionable message on why `nodes` were changed or skipped."""

    text: str
    nodes: tuple[str, ...] = ()
    code: str = ""
    """A stable identifier of the reason, such as `overflow`."""


@dataclass(frozen=True)
class Coverage:
    """One use of the model that the data did not exercise, and how the run covered it."""

    kind: Literal[
        "branch", "state", "dynamic_sum", "empty_output", "axis_size", "mixed_batch", "input_range", "attention"
    ]
    status: Literal["exercised", "full_precision", "not_covered"]
    """Burnish ran the case on its own feeds, or kept the affected nodes in fp32, or could do neither."""
    text: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SizePoint:
    """One point of a pass's trade-off between size and error."""

    size_bytes: int
    limit_ratio: float
    """The error relative to the tightest accuracy limit, on the tuning batches."""
    kind: Literal["chosen", "trial", "predicted"]


@dataclass(frozen=True)
class Outcome:
    """The model that a pass produced, with its entries for the report."""

    model: ir.Model
    changed: bool
    summary: str
    """One short line for the pass's row in the report."""
    counts: Mapping[str, int] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    """Fractions from 0 to 1, such as that of the weight bytes in fp16."""
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    failure: str | None = None
    """Why the run must not pass, whatever the measurements say."""
    unchecked: tuple[str, ...] = ()
    """Why the evidence cannot support a verdict, each with the next step. Any entry makes the run `incomplete`."""
    unseen: tuple[int, ...] = ()
    """Indices of the holdout batches, which the pass neither calibrated nor tuned on. They must meet the limits."""
    coverage: tuple[Coverage, ...] = ()
    size_curve: tuple[SizePoint, ...] = ()
    settings: SessionSettings | None = None
    """New session settings, for this and later passes."""
    artifacts: tuple[Path, ...] = ()
    """Files from `Context.compile_model`, to be published beside the model."""

    def __post_init__(self) -> None:
        if isinstance(self.notes, str) or not all(isinstance(text, str) for text in (self.summary, *self.notes)):
            raise TypeError("an Outcome's `summary` is a string, and its `notes` are a tuple of strings")


@dataclass(frozen=True, kw_only=True)
class Pass(ABC):
    """One step of a recipe. Its fields are its options, and the first line of its docstring is its summary."""

    name: ClassVar[str]
    exact: ClassVar[bool]
    """An exact pass is checked against its own input, and a lossy one against the recipe's limits."""

    keep_if: Literal["auto", "always", "faster"] = field(
        default="auto",
        metadata=doc(
            "`auto` undoes a pass that aims at size or speed and makes the model larger or slower. "
            "`faster` undoes any pass that is not measurably faster. `always` keeps it."
        ),
    )

    components: tuple[str, ...] = field(
        default=(), metadata=doc("The components to transform, such as `[decoder]`. By default all.")
    )

    def may_change(self) -> frozenset[InterfaceAspect]:
        """Return the aspects of the graph inputs and outputs that it may change. Any other change fails the run."""
        return frozenset()

    def get_objectives(self) -> frozenset[Objective]:
        """Return what the pass is meant to improve. The engine undoes a pass that makes the model worse in that."""
        return frozenset()

    @abstractmethod
    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Transform `model`, which is the pass's own copy and has been through `normalize_model`."""

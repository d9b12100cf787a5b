"""The per-layer error of a candidate model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerDivergence:
    """One output of one of the candidate's nodes."""

    node: str
    op_type: str
    tensor: str
    relative_error: float | None
    """Over the elements that are finite in both models. None if the baseline has no such tensor to compare with."""
    non_finite: bool
    """The tensor contains an inf or NaN that the baseline does not."""


@dataclass(frozen=True)
class Divergence:
    """Where a candidate's error starts."""

    layers: tuple[LayerDivergence, ...]
    """In graph order."""
    first_overflow: LayerDivergence | None
    """The first layer with a new inf or NaN, other than a mask that the model absorbs."""
    first_jump: LayerDivergence | None
    """The first layer whose error is many times that of everything before it."""

"""The `export` section of a recipe, and the request that the export subprocess receives."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.passes import base

GENERATION_TASKS = ("generation", "encoder_decoder")
UNNAMED_INPUT = "arr_0"
"""The key of an example input that has no name, as in `numpy.savez`."""

type Feed = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ExportSpec:
    """How a PyTorch model is exported to ONNX."""

    opset: int | None = field(
        default=None,
        metadata=base.doc("By default 17 for a checkpoint, and 18 for a module.", minimum=11),
    )
    image_size: int | tuple[int, ...] | None = field(
        default=None, metadata=base.doc("One number, or [height, width]. By default that of the checkpoint.")
    )
    dynamic_axes: Mapping[str, Mapping[str, int]] | None = field(
        default=None,
        metadata=base.doc(
            "By input name, the index of each dynamic axis by its name, such as {x: {batch: 0, height: 2}}. "
            "By default the batch and sequence axes."
        ),
    )
    outputs: tuple[str, ...] = field(
        default=(), metadata=base.doc("The outputs to keep, in order, or names for the tensors that a module returns.")
    )

    def __post_init__(self) -> None:
        sides = (self.image_size,) if isinstance(self.image_size, int) else self.image_size
        if sides is not None and (len(sides) not in (1, 2) or min(sides) < 1):
            raise ValueError("`image_size` must be a positive number of pixels, or [height, width].")
        if len(set(self.outputs)) != len(self.outputs):
            raise ValueError("`outputs` repeats a name.")

    @property
    def image_shape(self) -> tuple[int, int] | None:
        sides = (self.image_size,) if isinstance(self.image_size, int) else self.image_size
        return (sides[0], sides[-1]) if sides else None


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The parts of a recipe that decide whether and how its model is exported."""

    spec: ExportSpec = field(default_factory=ExportSpec)
    task: str | None = None
    validate_data: Callable[[Path], None] = lambda checkpoint: None
    """Called before an export, with the directory of the checkpoint's config and tokenizer."""
    read_example_feeds: Callable[[], Sequence[Feed]] = tuple
    """Returns example inputs for a module."""


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    source: Any
    """The `Path` of a checkpoint, a `torch.nn.Module`, or the `file.py:function` that returns one."""
    name: str
    """Identifies the model in messages."""
    spec: ExportSpec = field(default_factory=ExportSpec)
    with_cache: bool = False
    """Whether to write components with a KV cache, in Optimum's layout."""
    example_feeds: Sequence[Feed] = ()


def get_forward_parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except AttributeError, ValueError:  # A traced module has no signature.
        return {}


def list_parameter_names(module: Any) -> list[str]:
    """Return the positional parameters of the `forward` method of `module`."""
    return [name for name, item in get_forward_parameters(module).items() if item.kind <= item.POSITIONAL_OR_KEYWORD]

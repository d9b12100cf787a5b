"""The built-in edits of a model's interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Outcome, doc
from ..detection_options import HeadOptions, define_option
from ..edit import Edit

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


class _BuiltinEdit(Edit):
    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transforms import TRANSFORMS

        return TRANSFORMS[self.name](model, self, context)


@dataclass(frozen=True, kw_only=True)
class Select(_BuiltinEdit):
    """Keep the named outputs or inputs, which may be internal tensors, and remove the nodes that they do not need."""

    name: ClassVar[str] = "select"
    shorthand: ClassVar[str] = "outputs"

    outputs: tuple[str, ...] = define_option("The outputs, in order. By default the model's own.", ())
    inputs: tuple[str, ...] = define_option("The inputs, in order. By default those that the outputs need.", ())

    def __post_init__(self) -> None:
        if not self.outputs and not self.inputs:
            raise ValueError("give `outputs` or `inputs`, as in `select: [logits]`")
        if any(len(set(names)) < len(names) for names in (self.outputs, self.inputs)):
            raise ValueError("a name is listed twice. Remove the duplicate")


@dataclass(frozen=True, kw_only=True)
class Rename(_BuiltinEdit):
    """Rename inputs and outputs."""

    name: ClassVar[str] = "rename"

    names: Mapping[str, str] = field(default_factory=dict, metadata=doc("An old name with its new name.", rest=True))

    def __post_init__(self) -> None:
        if not self.names or not all(self.names.values()):
            raise ValueError("give an old and a new name, as in `rename: {input.1: image}`")


@dataclass(frozen=True, kw_only=True)
class Freeze(_BuiltinEdit):
    """Turn the weights that are also listed as inputs into constants, so that other passes can rewrite them."""

    name: ClassVar[str] = "freeze"

    keep: tuple[str, ...] = define_option("Inputs with a default value that stay overridable.", ())


@dataclass(frozen=True, kw_only=True)
class Preprocess(_BuiltinEdit):
    """Fold the normalization of an image input into the model, so that it takes uint8 RGB pixels."""

    name: ClassVar[str] = "preprocess"
    shorthand: ClassVar[str] = "preset"

    preset: str | None = define_option("A preset of `data.image`. By default that section or the checkpoint decides.")
    scale: float | None = define_option("Multiplies pixels of 0 to 255. By default 1/255.", exclusiveMinimum=0)
    mean: float | tuple[float, ...] | None = define_option("Subtracted after scaling: one number, or one per channel.")
    std: float | tuple[float, ...] | None = define_option("Divisor after `mean`: one number, or one per channel.")
    channels: Literal["rgb", "bgr"] | None = define_option("The channel order that the source model takes.")
    input: str | None = define_option("The image input, if the model has several.")
    layout: Literal["nhwc", "nchw"] = define_option("The layout of the new input.", "nhwc")


@dataclass(frozen=True, kw_only=True)
class Softmax(_BuiltinEdit):
    """Replace an output of logits by probabilities."""

    name: ClassVar[str] = "softmax"
    shorthand: ClassVar[str] = "output"

    output: str | None = define_option("The output, if the model has several.")
    axis: int = define_option("The class axis.", -1)
    to: str = define_option("The name of the new output.", "probabilities", minLength=1)


@dataclass(frozen=True, kw_only=True)
class TopK(_BuiltinEdit):
    """Replace an output by the `scores` and `indices` of its k largest elements."""

    name: ClassVar[str] = "top_k"
    shorthand: ClassVar[str] = "k"

    k: int = define_option("The number of classes to return.", 5, minimum=1)
    output: str | None = define_option("The output, if the model has several.")
    axis: int = define_option("The class axis.", -1)


@dataclass(frozen=True, kw_only=True)
class Nms(_BuiltinEdit, HeadOptions):
    """Replace a raw detection head by `boxes`, `scores`, `classes` and `count`, after non-maximum suppression."""

    name: ClassVar[str] = "nms"

    max_detections: int = define_option("The number of rows for each image, padded with zeros.", 100, minimum=1)

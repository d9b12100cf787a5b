"""The options that describe a detection head, for `accuracy.detections` and the `nms` pass."""

# ruff: noqa: RUF009 (`define_option` returns a `dataclasses.field`)

from dataclasses import dataclass, field
from typing import Any, Literal

from .base import doc

BoxFormat = Literal["xyxy", "cxcywh", "xywh"]
Activation = Literal["softmax", "sigmoid", "none"]
Background = Literal["first", "last", "none"]

_BOX_FORMAT_ALIASES: dict[str, BoxFormat] = {
    **dict.fromkeys(("xyxy", "corners"), "xyxy"),
    **dict.fromkeys(("cxcywh", "center", "centre"), "cxcywh"),
    **dict.fromkeys(("xywh", "corner_size"), "xywh"),
}


def define_option(description: str, default: Any = None, **constraints: Any) -> Any:
    return field(default=default, metadata=doc(description, **constraints))


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """An option that is None is inferred from the shapes and values of the model's outputs."""

    boxes: str | None = define_option("The output with the boxes, if it is not evident.")
    scores: str | None = define_option("The output with the scores.")
    box_format: Literal["xyxy", "cxcywh", "xywh", "corners", "center", "centre", "corner_size"] | None = define_option(
        "Two corners, the center and size, or the first corner and size."
    )
    min_score: float | None = define_option(
        "The score that a detection must exceed. By default 0.25 with NMS, 0.5 without, and 0 if already decoded."
    )
    activation: Activation | None = define_option("What turns a raw head's class scores into probabilities.")
    background: Background | None = define_option("The class of a raw head that means no object.")
    objectness: bool | None = define_option("A raw head has an objectness score between the box and the classes.")
    class_count: int | None = define_option("The number of class scores, if other columns follow them.", minimum=1)
    nms_iou: float | None = define_option(
        "The IoU above which a raw head's boxes suppress each other, or 1 for no NMS.", minimum=0, maximum=1
    )

    def get_box_format(self) -> BoxFormat | None:
        """Return `box_format` under its canonical name."""
        return None if self.box_format is None else _BOX_FORMAT_ALIASES[self.box_format]

"""The `accuracy.detections` section of a recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from burnish.passes import HeadOptions, base


@dataclass(frozen=True, kw_only=True)
class DetectionSpec(HeadOptions):
    """How detections are decoded, and matched regardless of their order and count."""

    shorthand: ClassVar[str] = "min"

    min: float | None = field(
        default=None, metadata=base.doc("The minimum fraction of matched detections.", minimum=0, maximum=1)
    )
    over: Literal["all", "worst", "p99", "mean"] | None = field(
        default=None,
        metadata=base.doc("`all` pools the detections of all images, and is the default for a raw head."),
    )
    iou: float = field(
        default=0.5, metadata=base.doc("The minimum IoU of matching boxes.", exclusiveMinimum=0, maximum=1)
    )
    score_tolerance: float = field(default=0.1, metadata=base.doc("The tolerance of matching scores.", minimum=0))
    classes: str | None = field(default=None, metadata=base.doc("The output with the classes."))
    annotations: Path | None = field(default=None, metadata=base.doc("A COCO instances file for the data's images."))
    map_drop: float | None = field(
        default=None,
        metadata=base.doc("The maximum loss of COCO mAP, as a fraction. Needs `annotations`.", exclusiveMinimum=0),
    )

    def __post_init__(self) -> None:
        if self.min is None and self.map_drop is None:
            raise ValueError("give `min` or `map_drop`")
        if (self.map_drop is None) != (self.annotations is None):
            raise ValueError("`map_drop` and `annotations` need each other. Give both")
        if (self.map_drop or 0) >= 1:
            raise ValueError("`map_drop` is a fraction: write 0.01 for one point")

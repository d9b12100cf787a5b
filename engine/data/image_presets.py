"""Named image preprocessing conventions, for `data.image.preset`."""

from dataclasses import dataclass
from typing import Literal

PresetName = Literal["imagenet", "clip", "inception", "caffe", "unit", "raw"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]


@dataclass(frozen=True)
class ImagePreset:
    """Defaults for the `data.image` keys that a recipe omits."""

    scale: float | None = None
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    channels: Literal["bgr"] | None = None
    interpolation: Interpolation = "bilinear"
    size: int | None = None
    """The image side, if neither the model nor the recipe fixes one."""
    crop_fraction: float = 1.0
    """The ratio of the crop's side to the shorter side of the resized image."""


PRESETS: dict[PresetName, ImagePreset] = {
    "imagenet": ImagePreset(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), size=224, crop_fraction=0.875),
    "clip": ImagePreset(
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        interpolation="bicubic",
        size=224,
    ),
    "inception": ImagePreset(mean=0.5, std=0.5),
    "caffe": ImagePreset(scale=1, mean=(103.939, 116.779, 123.68), channels="bgr", size=224, crop_fraction=0.875),
    "unit": ImagePreset(),
    "raw": ImagePreset(scale=1),
}

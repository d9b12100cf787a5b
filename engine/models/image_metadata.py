"""Convert a checkpoint's image processor settings to metadata for the exported model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .model_directory import CONFIG_FILE, PREPROCESSOR_FILE, PROCESSOR_FILE, read_json_file

METADATA_KEY = "burnish.image"

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_MIN_STRETCH_SIZE = 384


def read_processor_settings(checkpoint: Path) -> dict[str, Any]:
    """Return the image processor's settings. As in Transformers, those nested in `processor_config.json` win."""
    if timm_settings := read_json_file(checkpoint / CONFIG_FILE).get("pretrained_cfg"):
        return convert_timm_settings(timm_settings)
    nested_settings = read_json_file(checkpoint / PROCESSOR_FILE).get("image_processor")
    return nested_settings or read_json_file(checkpoint / PREPROCESSOR_FILE)


def convert_timm_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` under the keys of an image processor."""
    channel_count, height, width = settings.get("input_size", (3, 224, 224))
    filter_ids = {name: filter_id for filter_id, name in PILLOW_FILTERS.items()}
    return {
        "num_channels": channel_count,
        "size": int(min(height, width) / (settings.get("crop_pct") or 1)),
        "crop_size": {"height": height, "width": width},
        "resample": filter_ids.get(settings.get("interpolation", "bilinear"), 2),
        "image_mean": settings.get("mean"),
        "image_std": settings.get("std"),
    } | ({"size": (height, width), "do_center_crop": False} if settings.get("crop_mode") == "squash" else {})


def get_output_size(settings: Mapping[str, Any], default: int | Sequence[int]) -> tuple[int, int]:
    """Return the height and width that the preprocessing `settings` produce."""
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = crop or settings.get("size") or default
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else min(filter(None, size.values()))
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def serialize_processor_settings(
    settings: Mapping[str, Any], output_size: tuple[int, int], exported_size: tuple[int, int] | None = None
) -> str:
    """Return the JSON of the `data.image` keys that reproduce `settings`, which produce images of `output_size`.

    For another `exported_size`, the crop covers the same fraction of the image.
    """
    height, size = output_size[0], settings.get("size") or output_size[0]
    side = (size.get("shortest_edge") or size.get("height") or height) if isinstance(size, dict) else size
    interpolation = PILLOW_FILTERS.get(settings.get("resample", 2), "bilinear")
    keys: dict[str, Any] = {} if interpolation == "bilinear" else {"interpolation": interpolation}
    scale = max(exported_size) / max(output_size) if exported_size else 1
    if settings.get("crop_pct") and side < _CONVNEXT_MIN_STRETCH_SIZE:
        keys["resize"] = int(scale * side / settings["crop_pct"])
    elif settings.get("crop_size") and settings.get("do_center_crop", True):
        keys["resize"] = round(scale * max(side, min(output_size)))
    else:
        keys["fit"] = "stretch"
    keys["scale"] = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    if settings.get("do_normalize", True):
        keys |= {key: settings[f"image_{key}"] for key in ("mean", "std") if settings.get(f"image_{key}")}
    if settings.get("do_flip_channel_order"):
        keys["channels"] = "bgr"
    return json.dumps(keys)

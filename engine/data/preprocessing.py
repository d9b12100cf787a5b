"""Select the image preprocessing from `data.image` and the model's metadata."""

import json
import operator
from dataclasses import replace

import onnx_ir as ir

from ..models.image_metadata import METADATA_KEY, PILLOW_FILTERS
from ..support.errors import DataError
from .spec import ImageSpec

_MAX_RESIZE = 4096


def select_image_spec(provided: ImageSpec | None, model: ir.Model) -> tuple[ImageSpec, str | None]:
    """Return the preprocessing to apply, and the origin of its normalization, or None if that is unknown."""
    if provided and provided.has_explicit_normalization:
        return provided, f"preset {provided.preset}" if provided.preset else "from `data.image`"
    exported = read_image_metadata(model)
    if exported is None:
        return provided or ImageSpec(), None
    if provided is None:
        return exported, "the checkpoint's preprocessing"
    channels = provided.channels or exported.channels
    merged = replace(provided, scale=exported.scale, mean=exported.mean, std=exported.std, channels=channels)
    return merged, "the checkpoint's normalization"


def read_image_metadata(model: ir.Model) -> ImageSpec | None:
    if METADATA_KEY not in model.metadata_props:
        return None
    try:
        keys = json.loads(model.metadata_props[METADATA_KEY])
        spec = ImageSpec(**(keys | {key: tuple(value) for key, value in keys.items() if isinstance(value, list)}))
        has_valid_size = not spec.final_size and operator.index(spec.resize or 0) in range(_MAX_RESIZE + 1)
        if not (has_valid_size and spec.interpolation in (None, *PILLOW_FILTERS.values()) and (spec.scale or 1) > 0):
            raise ValueError("invalid size, interpolation or scale")
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DataError(f"The model's metadata `{METADATA_KEY}` cannot be used ({error}). Set `data.image`.") from error
    return spec

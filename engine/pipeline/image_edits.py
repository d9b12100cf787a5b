"""Keep the `preprocess` edit, `data.image` and the model's image metadata consistent."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import Preprocess, base

from ..data.image_presets import PRESETS
from ..data.preprocessing import select_image_spec
from ..data.spec import ImageSpec
from ..models.image_metadata import METADATA_KEY
from ..support.errors import RecipeError

_NORMALIZATION_KEYS = ("preset", "scale", "mean", "std", "channels")


def resolve_normalization(
    step: Preprocess, provided: ImageSpec | None, model: ir.Model
) -> tuple[Preprocess, ImageSpec]:
    """Return `step` with explicit constants, and the `data.image` that prepares images for `model` in the same way."""
    if step.preset is not None and step.preset not in PRESETS:
        raise RecipeError(
            f"preprocess: no preset is named {step.preset!r}. {base.format_suggestion(step.preset, PRESETS)}"
        )
    options = {key: value for key in _NORMALIZATION_KEYS if (value := getattr(step, key)) is not None}
    spec, origin = select_image_spec(provided, model)
    try:
        stated = ImageSpec(**options)
    except ValueError as error:
        raise RecipeError(f"preprocess: {error}") from error
    if stated.has_explicit_normalization:
        if provided and provided.has_explicit_normalization and not _has_same_normalization(stated, provided):
            message = "preprocess and `data.image` state different normalizations. State it in only one of them."
            raise RecipeError(message, "normalization_mismatch")
        spec = replace(spec, preset=stated.preset or spec.preset, scale=stated.scale, mean=stated.mean, std=stated.std)
    elif origin is None:
        raise RecipeError(
            "preprocess needs the normalization that the model was trained with. Give a preset, as in "
            f"`preprocess: imagenet` ({', '.join(PRESETS)}), or `mean` and `std`.",
            "unknown_normalization",
        )
    spec = replace(spec, channels=step.channels or spec.channels)
    scale, mean, std, is_bgr = _get_normalization(spec)
    return replace(step, preset=None, scale=scale, mean=mean, std=std, channels="bgr" if is_bgr else "rgb"), spec


def remove_normalization_metadata(model: ir.Model) -> None:
    """The model now takes raw pixels, so its metadata keeps only the resizing."""
    if METADATA_KEY in model.metadata_props:
        keys = json.loads(model.metadata_props[METADATA_KEY])
        geometry = {key: value for key, value in keys.items() if key not in _NORMALIZATION_KEYS}
        model.metadata_props[METADATA_KEY] = json.dumps(geometry)


def _get_normalization(spec: ImageSpec) -> tuple[float, tuple[float, ...], tuple[float, ...], bool]:
    spec = spec.apply_preset()
    return spec.scale or 1 / 255, spec.channel_means, spec.channel_stds, spec.channels == "bgr"


def _has_same_normalization(first: ImageSpec, second: ImageSpec) -> bool:
    pairs: Iterable[tuple[Any, Any]] = zip(_get_normalization(first)[:3], _get_normalization(second)[:3], strict=True)
    return all(np.allclose(*pair, rtol=1e-3) for pair in pairs)

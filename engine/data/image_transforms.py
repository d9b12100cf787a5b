"""Decode, resize and normalize images for a model input."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from burnish.passes import axis_expressions

from ..support.errors import DataError
from . import preprocessing
from .batching import DataRequest
from .dataset import ImagePlacement
from .extremes import EXTREME_IMAGES, FeedTransform, replace_inputs
from .image_files import convert_for_display, open_image
from .image_presets import PRESETS
from .inputs import Array, Dim, ModelInput, Shape
from .spec import ImageSpec

_LETTERBOX_GRAY = 114
_DRAFT_MARGIN = 3
"""A JPEG is decoded at reduced scale as long as each side keeps this multiple of the required size."""


@dataclass(frozen=True)
class ImageInput:
    """A model's image input and its preprocessing."""

    model_input: ModelInput
    layout: str
    """A letter for each axis, such as NCHW."""
    is_grayscale: bool
    size: tuple[int, int] | None
    """Height and width. None keeps each image's own size."""
    spec: ImageSpec
    normalization_origin: str | None
    """Where `scale`, `mean` and `std` come from. None if they are only the defaults."""

    @classmethod
    def from_request(cls, request: DataRequest) -> ImageInput:
        inputs = request.inputs
        spec, origin = preprocessing.select_image_spec(request.spec.image, inputs.model)
        spec = spec.apply_preset()
        candidates = [(item, layout) for item in inputs.required if (layout := _infer_layout(item))]
        if not candidates:
            raise DataError(f"No input has 1 or 3 image channels: the model takes {inputs}.", "no_image_input")
        model_input, layout = max(candidates, key=lambda pair: len(pair[1]))
        dims = dict(zip(layout, model_input.dims or (), strict=True))
        channels = dims.get("C", 1)
        is_grayscale = spec.channels == "gray" if spec.channels and not isinstance(channels, int) else channels == 1
        if is_grayscale and spec.channels in ("rgb", "bgr"):
            raise DataError(f"{model_input} has one channel. Change `image.channels` from {spec.channels} to gray.")
        if is_grayscale and not spec.accepts_channel_count(1):
            raise DataError(f"{model_input} has one channel. Use one `image.mean` and `std`.", "channel_mismatch")
        is_integer = not model_input.dtype.is_floating_point()
        if is_integer and spec.scale is None and (set(spec.channel_means), set(spec.channel_stds)) != ({0}, {1}):
            raise DataError(f"{model_input} takes integers. Remove `image.preset`, `mean` and `std`.", "integer_pixels")
        height, width = request.get_axis_size(dims["H"]), request.get_axis_size(dims["W"])
        size = spec.final_size or ((height, width) if height and width else None)
        if size is None and (side := spec.defaults.size):
            size = (height or _round_size(dims["H"], side), width or _round_size(dims["W"], side))
        if size and spec.defaults.crop_fraction < 1 and spec.fit == "crop" and not (spec.resize or spec.size):
            spec = replace(spec, resize=int(max(size) / spec.defaults.crop_fraction))
        sides = zip((dims["H"], dims["W"]), size or (None, None), strict=True)
        if any(_round_size(dim, side) != side if side else isinstance(dim, int) for dim, side in sides):
            requested = f"`image` gives {size[0]}x{size[1]}" if size else "`image.size` is not set"
            raise DataError(f"{requested}, but the model takes {model_input}.", "image_size_mismatch")
        if size and spec.resize and spec.resize < min(size):
            raise DataError(f"Raise `image.resize` ({spec.resize}) to fit the crop, {size}.", "resize_too_small")
        if origin is None and is_integer:
            origin = "integer pixels"
        return cls(model_input, layout, is_grayscale, size, spec, origin)

    def check_normalization(self) -> None:
        """Raise if the normalization is unknown: a lossy pass would be calibrated and verified on the wrong range."""
        if self.normalization_origin is None:
            raise DataError(
                f"A lossy pass needs the normalization of the image input '{self.model_input.name}'. "
                f"Set `data.image` to a preset ({', '.join(PRESETS)}), as in `--set data.image=imagenet`, "
                "or set `data.image.mean` and `data.image.std`. `inception` is -1..1, `unit` is 0..1, `raw` is 0..255.",
                "unknown_normalization",
            )

    def describe_preprocessing(self) -> str:
        spec = self.spec
        steps = [f"resize {spec.resize}"] if spec.resize else []
        if self.size:
            steps.append(f"{spec.fit} to {self.size[0]}x{self.size[1]}")
        steps.append(str(spec.interpolation) if steps else "original size")
        steps.append(spec.channels or ("gray" if self.is_grayscale else "rgb"))
        steps.append("scale 1/255" if math.isclose(self._scale, 1 / 255) else f"scale {self._scale:g}")
        for key, values in (("mean", spec.channel_means), ("std", spec.channel_stds)):
            steps.append(f"{key} {' '.join(f'{value:g}' for value in values)}")
        return f"preprocessing: {', '.join(steps)} ({self.normalization_origin or 'no normalization stated'})"

    def generate_input(self, generate_image: Callable[[int, int, int], Array], shape: Shape) -> Array:
        """Return an input of this `shape`, from one call of `generate_image(height, width, channels)` per image."""
        sizes = dict(zip(self.layout, shape, strict=True))
        pixels = np.empty([sizes.get(letter, 1) for letter in "NHWC"], np.uint8)
        for image in pixels if pixels.size else ():
            image[...] = generate_image(*image.shape)
        return self.convert_pixels(pixels)

    def list_extremes(self) -> dict[str, FeedTransform]:
        generators = {key: partial(self.generate_input, generate) for key, generate in EXTREME_IMAGES.items()}
        return {key: replace_inputs({self.model_input.name: generate}) for key, generate in generators.items()}

    @property
    def _scale(self) -> float:
        return self.spec.scale or (1 / 255 if self.model_input.dtype.is_floating_point() else 1)

    def read_output_size(self, file: Path) -> tuple[int, int]:
        """Return the height and width after preprocessing, reading only the header."""
        with open_image(file) as image:
            if self.size:
                return self.size
            width, height = self._compute_resized_size(_get_oriented_size(image))
        return height, width

    def locate_image(self, file: Path) -> ImagePlacement:
        with open_image(file) as image:
            file_size = _get_oriented_size(image)
        resized_size = self._compute_resized_size(file_size)
        height, width = self.size or resized_size[::-1]
        scale = tuple(resized / original for resized, original in zip(resized_size, file_size, strict=True))
        excess = resized_size[0] - width, resized_size[1] - height
        return ImagePlacement((height, width), scale, tuple(-round(n / 2) if n > 0 else -n // 2 for n in excess))

    def decode_image(self, file: Path) -> Array:
        """Return the oriented, resized and cropped pixels in 0..255, as [height, width, channels]."""
        with open_image(file) as image:
            oriented_size = _get_oriented_size(image)
            resized_size = self._compute_resized_size(oriented_size)
            draft_size = resized_size if oriented_size == image.size else resized_size[::-1]
            image.draft(None, (draft_size[0] * _DRAFT_MARGIN, draft_size[1] * _DRAFT_MARGIN))
            converted = convert_for_display(image, "L" if self.is_grayscale or self.spec.channels == "gray" else "RGB")
            if converted.size != resized_size:
                converted = converted.resize(resized_size, Image.Resampling[str(self.spec.interpolation).upper()])
            pixels = np.atleast_3d(np.asarray(converted))
        return _center_crop_or_pad(pixels, self.size) if self.size else pixels

    def convert_pixels(self, pixels: Array) -> Array:
        """Convert `pixels` of shape [count, height, width, channels] to the input's layout and scale."""
        if self.spec.channels == "bgr":
            pixels = pixels[..., ::-1]
        is_float = self.model_input.dtype.is_floating_point()
        count, height, width, _ = pixels.shape
        planes = np.empty((count, 1 if self.is_grayscale else 3, height, width), np.float32)
        planes[...] = pixels.transpose(0, 3, 1, 2)
        planes *= np.float32(self._scale)
        planes -= np.array(self.spec.channel_means, np.float32).reshape(-1, 1, 1)
        planes /= np.array(self.spec.channel_stds, np.float32).reshape(-1, 1, 1)
        absent = tuple(axis for axis, letter in enumerate("NCHW") if letter not in self.layout)
        present = [letter for letter in "NCHW" if letter in self.layout]
        array = planes.squeeze(absent).transpose([present.index(letter) for letter in self.layout])
        return array if is_float else np.rint(array).astype(np.int64)

    def _compute_resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height after resizing, before cropping or padding."""
        width, height = size
        if self.spec.resize:
            shorter = min(size)  # The longer side is rounded down, as torchvision and Transformers do.
            width, height = width * self.spec.resize // shorter, height * self.spec.resize // shorter
        if self.size is None:
            dims = dict(zip(self.layout, self.model_input.dims or (), strict=True))
            return _round_size(dims["W"], width), _round_size(dims["H"], height)
        if self.spec.resize:
            return width, height
        if self.spec.fit == "stretch":
            return self.size[1], self.size[0]
        factor = (max if self.spec.fit == "crop" else min)(self.size[1] / width, self.size[0] / height)
        if self.spec.crop:  # A crop alone keeps the scale, unless the image is too small for it.
            factor = max(factor, 1)
        return max(1, round(width * factor)), max(1, round(height * factor))

    def get_input_shape(self, count: int, size: tuple[int, int]) -> tuple[int, ...]:
        sizes = {"N": count, "C": 1 if self.is_grayscale else 3, "H": size[0], "W": size[1]}
        return tuple(sizes[letter] for letter in self.layout)


def _round_size(dim: Dim, size: int) -> int:
    """Return the size nearest above `size` that the axis accepts, such as a multiple of 4 for `4*h`."""
    return axis_expressions.bind_axis_size(dim, size, {})[dim] if isinstance(dim, str) else dim or size


def _infer_layout(model_input: ModelInput) -> str | None:
    match model_input.dims if model_input.rank else None:
        case (_, 3, _, _):
            return "NCHW"
        case (_, _, _, 3):
            return "NHWC"
        case (_, channels, _, 1) if channels != 1:
            return "NHWC"
        case (_, 1 | str() | None, _, _):
            return "NCHW"
        case (3, _, _):
            return "CHW"
        case (_, _, 1 | 3):
            return "HWC"
        case (_, _, _):
            return "NHW"
    return None


def _get_oriented_size(image: Image.Image) -> tuple[int, int]:
    # Pillow rotates a TIFF itself, and reports the rotated size.
    is_rotated = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_rotated else image.size


def _center_crop_or_pad(pixels: Array, size: tuple[int, int]) -> Array:
    """Center-crop `pixels` to `size`, padding any side that is too short."""
    size_differences = [actual - expected for actual, expected in zip(pixels.shape[:2], size, strict=True)]
    top, left = (max(0, round(difference / 2)) for difference in size_differences)
    cropped = pixels[top : top + size[0], left : left + size[1]]
    if min(size_differences) >= 0:
        return np.ascontiguousarray(cropped)
    padding = [(max(0, -difference) // 2, (max(0, -difference) + 1) // 2) for difference in size_differences]
    return np.pad(cropped, [*padding, (0, 0)], constant_values=_LETTERBOX_GRAY)

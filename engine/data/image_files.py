"""Open image files safely. NumPy is not imported, since the HTML report uses this module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from ..support.errors import DataError

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow detects the format from the content, and some of its other decoders start external programs."""

# Corrupt metadata does not affect the pixels. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, which corrupts a rotated one.
        with file.open("rb") as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DataError(f"{file} is not a supported image. Fix or remove it.", "not_an_image") from error
    except (OSError, ValueError, SyntaxError, KeyError, Image.DecompressionBombError) as error:
        raise DataError(f"{file} cannot be read ({error}). Fix or remove it.", "unreadable_image") from error


def convert_for_display(image: Image.Image, mode: str) -> Image.Image:
    """Apply the EXIF orientation, composite on white and convert to `mode`. 16-bit gray becomes floats in 0..255."""
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError("its pixel type has no known range; save the pixels in an .npz")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255 instead of scaling them.
        return image.convert("F").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

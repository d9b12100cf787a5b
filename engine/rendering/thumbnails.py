"""Thumbnails of image samples, to embed in the page."""

import base64
import io
from pathlib import Path

from ..data.image_files import convert_for_display, open_image
from ..support.errors import DataError

THUMBNAIL_SIZE = 224


def create_thumbnail(path: str) -> str | None:
    """Return a JPEG data URI, or None if the image at `path` is missing or unreadable."""
    try:
        with open_image(Path(path)) as opened:
            opened.draft(None, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            image = convert_for_display(opened, "RGB").convert("RGB")
    except DataError:
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"

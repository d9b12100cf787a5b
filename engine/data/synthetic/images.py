"""Synthetic uint8 images of shape [height, width, channels] with natural statistics."""

import numpy as np

from ..inputs import Array

_RECTANGLE_COUNT = 24
_CHROMA_WEIGHT = 0.35


def generate_natural_image(height: int, width: int, channels: int, random: np.random.Generator) -> Array:
    """Return 1/f noise with correlated channels, overlaid with rectangles of all sizes, which supply sharp edges."""
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)).astype(np.float32)
    frequencies[0, 0] = np.inf
    spectrum = np.fft.rfft2(random.standard_normal((channels + 1, height, width), np.float32)) / frequencies
    planes = np.fft.irfft2(spectrum, (height, width))
    planes /= planes.std() or 1
    for _ in range(_RECTANGLE_COUNT):
        top, left = random.integers(0, (height, width))
        rows, columns = np.ceil(np.array([height, width]) * 2 ** random.uniform(-5, -1, 2)).astype(int)
        region = planes[:, top : top + rows, left : left + columns]
        region[...] = region * random.uniform(0.1, 1) + random.standard_normal((channels + 1, 1, 1))
    pixels = random.uniform(80, 160) + random.uniform(40, 75) * (planes[0] + _CHROMA_WEIGHT * planes[1:])
    image: Array = np.clip(pixels, 0, 255).astype(np.uint8).transpose(1, 2, 0)
    return image

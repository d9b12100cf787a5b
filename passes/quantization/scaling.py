"""Activation-aware scaling: multiplying a channel's weights by s and dividing its input by s is exact in float.

The channels of a block share one step. Scaling a channel up divides its squared error by s^2, and may widen the step.
For error weights d and weight magnitudes w, the sum over a block is least near s = (d / w^2)^(1/4).
"""

import numpy as np

from ..graph.lazy_tensors import Array
from .blocks import BlockFormat, search_grid

_EXPONENTS = (0.125, 0.1875, 0.25)
_MAX_SCALE = 16.0


def search_channel_scales(weights: Array, error_weights: Array, block_format: BlockFormat) -> tuple[Array, float]:
    """Return the best scale of each channel, and the ratio of the measured squared errors without and with them.

    `weights` has the shape [input channels, outputs], and may be a sample of the outputs.
    """
    mean_square = np.square(weights, dtype=np.float64).mean(1)
    ratios = error_weights / np.maximum(mean_square, max(1e-4 * mean_square.mean(), 1e-60))
    ratios /= np.median(ratios)
    candidates = [
        (ratios**exponent).clip(1 / _MAX_SCALE, _MAX_SCALE).astype(np.float32) for exponent in (0, *_EXPONENTS)
    ]
    errors = [search_grid(weights * each[:, None], error_weights / each**2, block_format)[1] for each in candidates]
    best_index = int(np.argmin(errors))
    return candidates[best_index], errors[0] / errors[best_index] if errors[best_index] else 1.0

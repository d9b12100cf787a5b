"""The byte layout of MatMulNBits and GatherBlockQuantized: the earlier of two 4-bit levels is in the low bits."""

import numpy as np

from ..graph.lazy_tensors import Array


def pack_levels(levels: Array, bits: int) -> Array:
    """Pack the last axis of the uint8 `levels`. At 4 bits, an odd length is padded with 0."""
    if bits == 8:
        return np.ascontiguousarray(levels)
    packed = levels[..., ::2].copy()
    packed[..., : levels.shape[-1] // 2] |= levels[..., 1::2] << 4
    return packed


def unpack_levels(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)

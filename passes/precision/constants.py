"""The value range of constants, and their conversion to a `FloatFormat`."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..simulation.float_format import FloatFormat

_BOUNDS_META_KEY = "burnish.extent"


@dataclass(frozen=True)
class TensorBounds:
    """The minimum and maximum of a tensor. A NaN makes both infinite."""

    minimum: float
    maximum: float

    @property
    def abs_max(self) -> float:
        return max(-self.minimum, self.maximum, 0.0)


def get_constant_or_default(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's constant, or its default if it is an input that has one."""
    return value.const_value if value is not None and value.is_initializer() else traversal.get_constant(value)


def compute_tensor_bounds(tensor: ir.TensorProtocol) -> TensorBounds:
    """Stream `tensor` once, and cache the result in its metadata."""
    if _BOUNDS_META_KEY not in tensor.meta:
        low, high = math.inf, -math.inf
        for block in lazy_tensors.iter_blocks(tensor):
            block_min, block_max = float(block.min()), float(block.max())
            low, high = (-math.inf, math.inf) if math.isnan(block_min) else (min(low, block_min), max(high, block_max))
        tensor.meta[_BOUNDS_META_KEY] = TensorBounds(low, high)
    bounds: TensorBounds = tensor.meta[_BOUNDS_META_KEY]
    return bounds


def compute_abs_min(tensor: ir.TensorProtocol) -> float:
    return min((float(np.abs(block).min()) for block in lazy_tensors.iter_blocks(tensor)), default=1.0)


def compute_abs_max(tensor: ir.TensorProtocol) -> float:
    return compute_tensor_bounds(tensor).abs_max


def is_in_range(tensor: ir.TensorProtocol, float_format: FloatFormat) -> bool:
    abs_max = compute_abs_max(tensor)
    return not float_format.overflows(abs_max) and not float_format.underflows(abs_max)


def downcast_tensor(tensor: ir.TensorProtocol, float_format: FloatFormat) -> ir.TensorProtocol:
    """Convert `tensor` to `float_format`. A large tensor is converted lazily, as it is written."""
    if lazy_tensors.is_large(tensor):
        return lazy_tensors.cast_tensor(tensor, float_format.dtype)
    return ir.Tensor(tensor.numpy().astype(float_format.dtype.numpy()), float_format.dtype)


def downcast_mask(tensor: ir.TensorProtocol, float_format: FloatFormat) -> ir.TensorProtocol:
    """Convert `tensor` to `float_format`, clamped to its `mask_limit`. Cached, so that trial models share it."""
    key, limit, dtype = f"burnish.as_{float_format.name}_mask", float_format.mask_limit, float_format.dtype
    if key not in tensor.meta:
        tensor.meta[key] = lazy_tensors.map_elements(
            tensor, lambda block: block.clip(-limit, limit).astype(dtype.numpy()), dtype
        )
    clamped: ir.TensorProtocol = tensor.meta[key]
    return clamped

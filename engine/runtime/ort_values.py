"""Convert values to and from ONNX Runtime, whose Python interface has no NumPy type for bfloat16."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort

BFLOAT16_TENSOR = "tensor(bfloat16)"
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_BFLOAT16_ELEMENT_TYPE = 16
"""`onnx.TensorProto.BFLOAT16`, as a literal because importing onnx would slow subprocess start-up."""


def to_feed_value(value: Any) -> Any:
    """Convert `value` to a type that `InferenceSession.run` accepts."""
    if isinstance(value, np.generic):
        value = np.asarray(value)
    return to_ort_value(value) if isinstance(value, np.ndarray) and value.dtype == _BFLOAT16 else value


def to_ort_value(value: Any) -> Any:
    array = np.asarray(value, order="C")
    if array.dtype == _BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16_ELEMENT_TYPE)
    return ort.OrtValue.ortvalue_from_numpy(array)


def from_ort_value(value: Any) -> Any:
    if value.data_type() != BFLOAT16_TENSOR:
        return value.numpy()
    content = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(content, ml_dtypes.bfloat16).reshape(value.shape())


def is_numeric_tensor(argument: Any) -> bool:
    """Whether an input or output of a session can be held in an `OrtValue` made from Python."""
    return bool(argument.type.startswith("tensor(") and argument.type != "tensor(string)")


def has_fixed_shape(argument: Any) -> bool:
    return all(isinstance(size, int) for size in argument.shape)

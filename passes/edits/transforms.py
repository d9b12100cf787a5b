"""The function that implements each built-in edit, by the edit's name."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ..base import Outcome
from ..context import Context
from .classification import append_softmax, append_top_k
from .image_input import fold_preprocessing
from .nms import append_nms
from .selection import freeze_weights, rename_values, select_values

TRANSFORMS: dict[str, Callable[[ir.Model, Any, Context], Outcome]] = {
    "freeze": freeze_weights,
    "nms": append_nms,
    "preprocess": fold_preprocessing,
    "rename": rename_values,
    "select": select_values,
    "softmax": append_softmax,
    "top_k": append_top_k,
}

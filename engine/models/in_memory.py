"""Write an ONNX model that a caller holds in memory, without changing the caller's object."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from burnish.passes import serialization

from ..support.errors import ModelError
from .export.graph_edits import remove_debug_metadata
from .model_directory import MODEL_FILE
from .writer import write_model


def write_onnx_object(source: Any, directory: Path) -> None:
    """`source` is an `onnx.ModelProto`, an `onnx_ir.Model` or a `torch.onnx.ONNXProgram`."""
    if isinstance(source, onnx.ModelProto):
        model = serialization.from_proto(source)
        if any(isinstance(value.const_value, ir.ExternalTensor) for value in model.graph.initializers.values()):
            raise ModelError(
                "The model's external data is not loaded. Give its path instead, or load it with its data."
            )
    elif isinstance(source, ir.Model):
        model = source.clone()
    elif isinstance(getattr(source, "model", None), ir.Model):
        model = source.model.clone()
        remove_debug_metadata(model)
    else:
        raise ModelError(
            "Give a path, an hf:// name, a torch.nn.Module, an ONNXProgram, an onnx_ir.Model or an onnx.ModelProto, "
            f"not a {type(source).__name__}.",
            "not_a_model",
        )
    write_model(model, directory / MODEL_FILE)

"""Resolve the arguments of `burnish profile`, without loading the model."""

import os
from pathlib import Path

from ..output.report_writer import REPORT_FILES
from ..recipe.loader import derive_model_name
from ..support.errors import OutputError

_ONNX_FIRST_BYTE = b"\x08"
"""The varint tag of `ir_version`. Every top-level field of a TFLite profile is length-delimited."""


def resolve_output_directory(model: str | os.PathLike[str], output: str | os.PathLike[str] | None) -> Path:
    """Return `output`, by default `out/<model name>-profile`, unless it holds the report of a run."""
    directory = Path(output or f"out/{derive_model_name(os.fspath(model).removesuffix('.pb'))}-profile")
    if (directory / REPORT_FILES[0]).exists():
        message = f"{directory} holds the results of a run. Choose another directory with --output."
        raise OutputError(message, "output_holds_run")
    return directory


def is_onnx_model(path: Path) -> bool:
    """Also true of a missing or unreadable file, so that the model reader reports the error."""
    if path.suffix.lower() == ".onnx" or not path.is_file() or not os.access(path, os.R_OK):
        return True
    with path.open("rb") as file:
        return file.read(1) == _ONNX_FIRST_BYTE

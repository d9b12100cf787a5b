"""Convert the exceptions and suppress the output of the libraries that load and trace a model."""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from ...support.errors import BurnishError, ModelError

EXPORT_HINT = "Export it yourself, and give the .onnx file as the model."
DATA_DEPENDENT_CODE = "data_dependent_branch"


@contextmanager
def translate_errors(message_prefix: str) -> Iterator[None]:
    """Loading and tracing run a model's own code, which can raise anything."""
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:
        cause: BaseException = error
        # torch.onnx wraps the actual error in a page of instructions for reporting it.
        while type(cause).__module__.startswith("torch.onnx") and cause.__cause__:
            cause = cause.__cause__
        if "DataDependent" in type(cause).__name__:
            problem = f"{message_prefix}: its Python code branches on the values of a tensor"
            raise ModelError(f"{problem}. Use torch.cond or torch.where there.", DATA_DEPENDENT_CODE) from error
        summary = textwrap.shorten(str(cause).strip().partition("\n\n")[0], 300).rstrip(".") or type(cause).__name__
        raise ModelError(f"{message_prefix}: {summary}. {EXPORT_HINT}", "export_failed") from error


def create_mismatch_error(name: str, output_name: str, condition: str) -> ModelError:
    problem = f"The export of {name} differs from PyTorch in '{output_name}' {condition}, so it was not kept."
    return ModelError(f"{problem} {EXPORT_HINT}", "export_mismatch")


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Tracing warns of every Python condition. The comparison with PyTorch detects those that matter."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)

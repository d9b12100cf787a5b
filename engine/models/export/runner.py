"""Run an `ExportRequest`, in this process or in a subprocess, which returns PyTorch's memory when it exits."""

import gc
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...support import interrupts
from ...support.errors import BurnishError, ModelError
from .. import export, image_metadata
from ..model_directory import MODEL_FILE, TOKENIZER_FILE, VOCABULARY_FILES, find_auxiliary_files
from .errors import EXPORT_HINT, suppress_library_output, translate_errors
from .spec import ExportRequest

_ENTRY_POINT = f"import {__name__} as runner; runner.serve_request()"
_ERROR_FILE = "error.pickle"
_MAX_LOG_CHARACTERS = 300
_GC_THRESHOLD = 1_000_000
"""Tracing allocates millions of long-lived objects, which the default threshold would scan again and again."""


def require_export_packages(name: str, *, is_checkpoint: bool) -> None:
    packages = ["torch", "transformers" if is_checkpoint else "onnxscript"]
    if not all(map(importlib.util.find_spec, packages)):
        raise ModelError(
            f"{name} has to be exported. Run `pip install torch transformers timm onnxscript`, or name an .onnx file.",
            "export_extra_missing",
        )


def export_in_subprocess(request: ExportRequest, directory: Path) -> None:
    # Not multiprocessing, which would import the user's main module again. -P omits the cwd from sys.path.
    process = subprocess.run(
        [sys.executable, "-P", "-c", _ENTRY_POINT],
        input=pickle.dumps((request, directory)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    interrupts.raise_if_interrupted()
    if (directory / _ERROR_FILE).is_file():
        raise pickle.loads((directory / _ERROR_FILE).read_bytes())
    if process.returncode:
        last_line = process.stdout.decode(errors="replace").strip().rpartition("\n")[2][-_MAX_LOG_CHARACTERS:]
        cause = last_line.rstrip(".") or "it may have run out of memory"
        raise ModelError(
            f"The process that exports {request.name} ended with code {process.returncode}: {cause}. {EXPORT_HINT}",
            "export_crashed",
        )


def serve_request() -> None:
    """The entry point of the subprocess."""
    interrupts.exit_with_parent()
    gc.set_threshold(_GC_THRESHOLD)
    request, directory = pickle.load(sys.stdin.buffer)
    try:
        export_in_process(request, directory)
    except BurnishError as error:
        (directory / _ERROR_FILE).write_bytes(pickle.dumps(error))


def export_in_process(request: ExportRequest, directory: Path) -> None:
    """Write the verified model into `directory`, with the config, tokenizer and preprocessor files of a checkpoint."""
    with suppress_library_output(), translate_errors(f"{request.name} cannot be exported"):
        if isinstance(request.source, Path):
            _export_checkpoint(request, directory)
        else:
            _export_module(request, directory)


def _export_checkpoint(request: ExportRequest, directory: Path) -> None:
    checkpoint, files = request.source, find_auxiliary_files(request.source)
    with translate_errors(f"{request.name} cannot be loaded"):
        network, untrained_outputs = export.checkpoint.load_network(checkpoint, request.name, request.spec.outputs)
    with export.module.prepare_for_inference(network):
        settings = image_metadata.read_processor_settings(checkpoint)
        _export_transformers_network(network, settings, untrained_outputs, request, directory)
    for name, file in files.items():
        shutil.copyfile(file, directory / name)
    if TOKENIZER_FILE not in files and files.keys() & VOCABULARY_FILES:
        # Only text data needs the result, and reports its absence. A tokenizer may need a package that is missing.
        with suppress(Exception):
            export.checkpoint.save_tokenizer(checkpoint, directory / TOKENIZER_FILE)


def _export_module(request: ExportRequest, directory: Path) -> None:
    source, feeds = request.source, request.example_feeds
    module, inputs = export.module.call_module_function(source) if isinstance(source, str) else (source, None)
    with export.module.prepare_for_inference(module) as network:
        if inputs is not None:
            feeds = [export.module.convert_example_inputs(network, inputs)]
        is_transformers_network = hasattr(network, "main_input_name") and hasattr(network, "config")
        if is_transformers_network and (request.with_cache or not feeds):
            _export_transformers_network(network, {}, set(), request, directory)
            for config in filter(None, (network.config, getattr(network, "generation_config", None))):
                config.save_pretrained(directory)
        elif request.with_cache:
            raise ModelError(f"{request.name} is not a Transformers model, so its KV cache is unknown. {EXPORT_HINT}")
        else:
            export.module.export_module(network, feeds, request, directory / MODEL_FILE)


def _export_transformers_network(
    network: Any, settings: dict[str, Any], untrained_outputs: set[str], request: ExportRequest, directory: Path
) -> None:
    examples = export.checkpoint.ExampleGenerator(network, settings, request.spec)
    if request.with_cache:
        export.generation.export_components(network, examples, request, directory)
    else:
        export.checkpoint.export_forward_pass(network, examples, request, directory / MODEL_FILE, untrained_outputs)

"""Compile a model ahead of time: an engine from a stand-alone compiler, or a provider's context model."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import capabilities, context, deterministic_random, traversal

from ..models.reader import read_raw_model
from ..support.errors import RecipeError, TargetError
from ..support.files import compute_total_size
from ..targets.registry import TARGETS, Target
from ..targets.session_config import ShapeRanges, create_session_config
from ..targets.session_files import CONTEXT_MODEL_NAME, ENGINE_NAME
from ..targets.shape_profiles import apply_fixed_axes, describe_ranges, find_dynamic_inputs
from . import tensorrt_compiler
from .availability import format_install_command, get_unavailable_reason, has_compiler, has_package
from .session import Session
from .session_factory import open_session
from .subprocess_client import RemoteCallError, SubprocessClient

_MAX_CONTEXT_MODEL_ERROR = 1e-3
"""A context model holds the code that its source session ran, so only the order of summation may differ."""


def require_compiler(target: Target) -> None:
    """Raise unless this machine can compile for `target`. Called before a run starts any work."""
    if not target.compiler and not target.supports_context_models:
        names = [entry.name for entry in TARGETS.values() if entry.compiler or entry.supports_context_models]
        message = f"The compile pass supports {' and '.join(names)}, not {target.name}. Remove it from `passes`."
        raise RecipeError(message, "compile_unsupported")
    if not has_compiler(target) and not _can_create_context_models(target):
        package = target.compiler or target.package
        requirement = f"{package.name}:\n{format_install_command(package)}"
        message = f"To compile for {target.name}, even with --simulate, this machine needs "
        raise TargetError(message + (target.required_hardware if has_package(package) else requirement), "no_compiler")


def compile_model(
    path: Path,
    target: Target,
    settings: capabilities.SessionSettings,
    shapes: ShapeRanges | None,
    directory: Path,
    feeds: Iterable[context.Tensors] = (),
) -> context.CompilationResult:
    """Write to `directory` the engine and the context model, whichever this machine can compile for `target`.

    The context model is loaded again, and compared on `feeds` with the session that wrote it.
    """
    require_compiler(target)
    directory.mkdir(parents=True, exist_ok=True)
    parts = []
    if has_compiler(target):
        parts.append(_build_engine(path, target, settings, shapes or {}, directory))
    if _can_create_context_models(target):
        parts.append(_build_context_model(path, target, settings, shapes, directory, feeds))
    files = tuple(file for part in parts for file in part.files)
    return replace(parts[-1], files=files, summary="; ".join(part.summary for part in parts))


def find_compiler_errors(path: Path, target: Target) -> list[tuple[str, str]]:
    """Return (node name, reason) for each node that the stand-alone compiler rejects."""
    return _call_compiler(target, tensorrt_compiler.find_parser_errors, path)


def _can_create_context_models(target: Target) -> bool:
    return target.supports_context_models and get_unavailable_reason(target) is None


def _build_engine(
    path: Path, target: Target, settings: capabilities.SessionSettings, shapes: ShapeRanges, directory: Path
) -> context.CompilationResult:
    model = read_raw_model(path)
    shapes = apply_fixed_axes(model, shapes)
    for name, axes in find_dynamic_inputs(model).items():
        if name not in shapes:
            ranges = ", ".join(f'"{axis}": [MIN, OPTIMAL, MAX]' for axis in axes if isinstance(axis, str))
            message = f"An engine requires a shape range for input {name!r}, and there is no data to infer it from."
            raise RecipeError(f"{message} Set target.shapes to {{{ranges}}}, or add fix_shapes.", "no_shape_range")
    engine, options = directory / ENGINE_NAME, create_session_config(target, settings).options
    version = _call_compiler(target, tensorrt_compiler.build_engine, path, options, shapes, engine)
    summary = f"{ENGINE_NAME} ({_format_megabytes(engine)}), built by TensorRT-RTX {version} and not run"
    summary = f"{summary}, for {describe_ranges(shapes)}" if shapes else summary
    return context.CompilationResult((engine,), summary, {"partitions": 1})


def _call_compiler[Result](target: Target, function: Callable[..., Result], *arguments: Any) -> Result:
    """Use a dedicated subprocess, to free the compiler's memory and isolate its libraries from the provider's."""
    with closing(SubprocessClient(target)) as client:
        try:
            return client.call_function(function, *arguments)
        except RemoteCallError as failure:
            raise TargetError(f"The {target.name} compiler failed: {failure}{client.read_log_tail()}") from None


def _build_context_model(
    path: Path,
    target: Target,
    settings: capabilities.SessionSettings,
    shapes: ShapeRanges | None,
    directory: Path,
    feeds: Iterable[context.Tensors],
) -> context.CompilationResult:
    model_path = directory / CONTEXT_MODEL_NAME
    if model_path.exists():  # The provider fails if any of its files exists.
        for stale in list_context_files(model_path):
            stale.unlink()
    # An embedded binary cannot exceed 2 GB.
    context_entries = {"ep.context_enable": "1", "ep.context_file_path": str(model_path), "ep.context_embed_mode": "0"}
    compile_settings = replace(settings, session={**settings.session, **context_entries})
    is_random = deterministic_random.has_random_ops(read_raw_model(path))
    with closing(open_session(path, target, compile_settings, shapes=shapes)) as source:
        placement, files = source.placement, list_context_files(model_path)
        with closing(open_session(model_path, target, settings, shapes=shapes)) as compiled:
            errors = [_compare_outputs(compiled, source, feed) for feed in (() if is_random else feeds)]

    summary = (
        f"{CONTEXT_MODEL_NAME} ({_format_megabytes(*files)}), a {target.name} context model for {placement.device}; "
    )
    error = max(errors, default=0.0)
    summary += f"reloaded, relative error {error:.2g} against the model" if errors else "reloaded and not run"
    failure = f"{CONTEXT_MODEL_NAME} differs from the model that it was compiled from: relative error {error:.2g}"
    counts = {"target_nodes": placement.target_nodes, "partitions": placement.partitions}
    return context.CompilationResult(
        files, summary, counts, placement.cpu_nodes, failure if error > _MAX_CONTEXT_MODEL_ERROR else None
    )


def list_context_files(model_path: Path) -> tuple[Path, ...]:
    """Return the context model, the binaries that its `EPContext` nodes name, and its external data."""
    model = read_raw_model(model_path)
    names = [
        node.attributes.get_string("ep_cache_context", "")
        for node in traversal.iter_nodes(model.graph)
        if node.op_type == "EPContext" and not node.attributes.get_int("embed_mode", 1)
    ]
    tensors = (tensor for _, tensor in traversal.iter_initializers(model))
    names += [str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
    for name in filter(None, names):
        if Path(name).name != name or not model_path.with_name(name).is_file():
            message = f"The provider's context model refers to {name!r}, which is not a file beside it."
            raise TargetError(f"{message} Remove cache paths from target.options.", "context_file_missing")
    return model_path, *(model_path.with_name(name) for name in dict.fromkeys(names) if name)


def _compare_outputs(actual: Session, expected: Session, feed: context.Tensors) -> float:
    """Return the largest relative L2 error of any output. A changed shape or a new NaN gives inf."""
    errors = [0.0]
    for value, reference in zip(actual.run(feed).values(), expected.run(feed).values(), strict=True):
        if isinstance(value, np.ndarray) and value.dtype != object:
            if value.shape != reference.shape:
                return np.inf
            value, reference = (
                np.nan_to_num(array.astype(np.float64), nan=1e30, posinf=1e30, neginf=-1e30)
                for array in (value, reference)
            )
            errors.append(float(np.linalg.norm(value - reference) / max(np.linalg.norm(reference), 1e-30)))
    return max(errors)


def _format_megabytes(*files: Path) -> str:
    return f"{compute_total_size(files) / 1e6:.2f} MB"

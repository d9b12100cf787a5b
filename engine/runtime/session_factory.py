"""Create inference sessions."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort

from burnish.passes import capabilities

from ..models.reader import read_raw_model
from ..results.placement import Placement
from ..support.errors import TargetError
from ..targets.precision import add_precision_options
from ..targets.registry import CPU, Target
from ..targets.session_config import ShapeRanges, create_session_config, is_valid_shape_profile
from ..targets.shape_profiles import apply_fixed_axes, describe_ranges
from .cpu_session import CpuSession
from .device_session import DeviceSession
from .session import Session

_DEFAULT_SETTINGS = capabilities.SessionSettings()

NO_ARENA = {"enable_cpu_mem_arena": False, "enable_mem_pattern": False}
"""For sessions that are never timed: an arena never shrinks, and several sessions are open at once."""

_EXACT_ARITHMETIC = {
    # These fusions turn DequantizeLinear and float operators into integer kernels, which round the activations too.
    "session.disable_quant_qdq": True,
    "session.disable_double_qdq_remover": True,
    "mlas.qnbit.force_fp32": True,
}
# Their kernels interpret masks differently, or compute variance as E[x^2] - E[x]^2, which cancels for a large mean.
_INEXACT_FUSIONS = ("AttentionFusion", "EmbedLayerNormFusion", "SkipLayerNormFusion")
_LEGACY_INEXACT_FUSIONS = ("LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2")


def has_legacy_kernels() -> bool:
    """Whether the runtime may have a one-pass LayerNormalization, and may run an invalid ConvTranspose."""
    return tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32)


def open_session(
    path: Path,
    target: Target,
    settings: capabilities.SessionSettings = _DEFAULT_SETTINGS,
    *,
    shapes: ShapeRanges | None = None,
    profile_directory: Path | None = None,
) -> Session:
    """Open the model at `path` on `target`. Raises `TargetError` if every node falls back to the CPU."""
    if target.is_cpu:
        return CpuSession(path, create_session_config(target, settings), profile_directory)
    model = read_raw_model(path)
    shapes = apply_fixed_axes(model, shapes) if shapes and target.profile_option else {}
    notes = [_format_range_note(shapes)] if shapes else []
    config = create_session_config(target, add_precision_options(target, settings, model), shapes)
    session = DeviceSession(path, model, config, notes, profile_directory)
    if session.placement.cpu_nodes and not session.placement.target_nodes:
        session.close()
        raise TargetError(
            f"The {target.name} provider supports none of the model's nodes, so all would run on the CPU. "
            f"`burnish inspect MODEL --target {target.name}` lists the reasons.",
            "no_supported_nodes",
        )
    return session


def query_placement(path: Path, target: Target) -> Placement:
    """Load the model to read its placement. Unlike `open_session`, this allows every node to fall back."""
    model = read_raw_model(path)
    config = create_session_config(target, add_precision_options(target, _DEFAULT_SETTINGS, model))
    with closing(CpuSession(path, config) if target.is_cpu else DeviceSession(path, model, config)) as session:
        return session.placement


def _format_range_note(shapes: ShapeRanges) -> str:
    if is_valid_shape_profile(shapes):
        return f"The engine accepts {describe_ranges(shapes)}. target.shapes sets the range."
    return "The provider chose the shape range, because a shape profile cannot contain an input name with ':' or ','."


def open_reference_session(path: Path, *, optimize: bool = True, thread_count: int = 0) -> Session:
    """Open the model on the CPU, with only the optimizations that preserve its arithmetic."""
    session = {
        **_EXACT_ARITHMETIC,
        "graph_optimization_level": "all" if optimize else "disable",
        "intra_op_num_threads": thread_count,
        **NO_ARENA,
    }
    config = create_session_config(CPU, capabilities.SessionSettings(session=session))
    fusions = (*_INEXACT_FUSIONS, *(_LEGACY_INEXACT_FUSIONS if has_legacy_kernels() else ()))
    return CpuSession(path, replace(config, disabled_optimizers=fusions))

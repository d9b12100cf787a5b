"""The provider options and arithmetic that depend on a model's float types."""

from dataclasses import replace

import onnx_ir as ir

from burnish.passes import capabilities, describe_lowering, float_format, simulation

from ..results.measurements import ExecutionInfo
from .registry import Target


def add_precision_options(
    target: Target, settings: capabilities.SessionSettings, model: ir.Model
) -> capabilities.SessionSettings:
    """Add the options that `target` needs for the types in `model`. Those of `settings` take precedence."""
    type_names = [name for name in target.precision_options if _has_type(model, name)]
    defaults = {key: value for name in type_names for key, value in target.precision_options[name].items()}
    return replace(settings, options={**defaults, **settings.options})


def get_fp32_format(target: Target, model: ir.Model) -> str:
    """Return the format in which `target` computes the fp32 nodes of `model`."""
    if target.mixed_fp32_format == target.fp32_format:
        return target.fp32_format
    if _has_type(model, "FLOAT16"):
        return target.mixed_fp32_format
    if _has_type(model, "BFLOAT16"):
        return target.with_options(target.precision_options.get("BFLOAT16", {})).mixed_fp32_format
    return target.fp32_format


def _has_type(model: ir.Model, type_name: str) -> bool:
    return simulation.has_16_bit_floats(model, replace(float_format.FP16, dtype=ir.DataType[type_name]))


def describe_lowered_execution(info: ExecutionInfo, fp32_format: str) -> ExecutionInfo:
    """Return `info` for a run in which fp32 nodes were also rounded to `fp32_format`."""
    assumptions = " ".join(filter(None, (info.assumptions, describe_lowering(fp32_format))))
    simulated_format = info.float_format if info.method == "simulated" else fp32_format
    return ExecutionInfo(info.provider, "simulated", assumptions, simulated_format)

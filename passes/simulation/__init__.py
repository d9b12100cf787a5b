"""Rewrite a model so that the CPU provider reproduces the arithmetic of a device."""

from . import deterministic_random, float_format
from .format_detection import find_float_formats, has_16_bit_floats, is_only_widened
from .rounding import create_cpu_model, describe_assumptions, is_exact_in_fp16, simulate_rounding

__all__ = [
    "create_cpu_model",
    "describe_assumptions",
    "deterministic_random",
    "find_float_formats",
    "float_format",
    "has_16_bit_floats",
    "is_exact_in_fp16",
    "is_only_widened",
    "simulate_rounding",
]

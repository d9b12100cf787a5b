"""Run an exported model, and compare its results with PyTorch's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ...support.environment import get_default_thread_count
from .spec import Feed

TOLERANCE = 1e-3
"""The relative error limit: far above fp32 rounding, far below the error of a frozen shape or branch."""


def open_session(path: Path) -> Callable[[Feed], dict[str, Any]]:
    """Return a function that runs the model on the CPU, on those entries of a feed that it has inputs for."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = get_default_thread_count()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run_feed(feed: Feed) -> dict[str, Any]:
        results = session.run(None, {value.name: np.asarray(feed[value.name]) for value in session.get_inputs()})
        return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}

    return run_feed


def is_within_tolerance(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    """Infinities and NaNs, such as those of masked logits, must be equal."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return False
    actual, expected = actual[is_finite], expected[is_finite]
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))

"""Regenerate engine/targets/qnn_kernel_errors.json: run each elementwise kernel on every finite fp16 number.

python scripts/measure_kernel_errors.py [KERNEL ...]    # needs onnxruntime-qnn
"""

import json
import sys

import numpy as np
import onnx

from burnish.engine.runtime.ort_session import RuntimeSession
from burnish.engine.targets.kernel_errors import TABLE_PATH
from burnish.engine.targets.registry import CPU, TARGETS, Target
from burnish.engine.targets.session_config import create_session_config
from burnish.passes.capabilities import SessionSettings
from burnish.passes.simulation.approximate_kernels import BIN_COUNT, BINS_PER_OCTAVE
from burnish.passes.simulation.float_format import FP16

OPERATORS = {
    **{name: name for name in ("Atan", "Cos", "Elu", "Exp", "Gelu", "HardSwish", "Reciprocal", "Selu", "Sigmoid")},
    **{name: name for name in ("Sin", "Softplus", "Tan", "Tanh")},
    "Gelu(approximate=tanh)": 'Gelu <approximate = "tanh">',
    "QuickGelu": "com.microsoft.QuickGelu <alpha = 1.702>",
    "QuickGelu(alpha=1)": "com.microsoft.QuickGelu <alpha = 1.0>",
}
"""The text of each kernel's node, by kernel name."""


FUSED_KERNELS = ("Gelu", "Gelu(approximate=tanh)", "HardSwish", "QuickGelu(alpha=1)", "Sigmoid", "Tanh")
"""The backend may fuse these into a preceding Conv, MatMul or Add, with another approximation."""
CHANNEL_COUNT = 32


def run_operator(operator: str, x: np.ndarray, target: Target, *, is_fused: bool = False) -> np.ndarray:
    """Apply `operator` to `x`, after an identity Conv if `is_fused`."""
    x = x.reshape(1, CHANNEL_COUNT, -1, 32)
    nodes = f"h = Conv(x, identity) y = {operator} (h)" if is_fused else f"y = {operator} (x)"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float{list(x.shape)} x) => (float{list(x.shape)} y) {{ {nodes} }}"""
    )
    identity = np.eye(CHANNEL_COUNT, dtype=np.float32)[:, :, None, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(identity, "identity"))
    settings = SessionSettings(session={"session.disable_cpu_ep_fallback": not target.is_cpu})
    session = RuntimeSession(model.SerializeToString(), create_session_config(target, settings))
    return np.asarray(session.run({"x": x})["y"], np.float64).ravel()


def compute_tables(x: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation of the normalized error in each bin, without the final rounding."""
    is_in_range = abs(expected) <= FP16.largest
    x, actual, expected = x[is_in_range], actual[is_in_range], expected[is_in_range]
    octaves = np.log2(np.maximum(abs(x) / FP16.smallest_normal, 1))
    indices = (octaves * BINS_PER_OCTAVE).astype(int) + BIN_COUNT * (x < 0)
    errors, rounding_errors = (
        (y.clip(-FP16.largest, FP16.largest).astype(np.float16) - expected) / (1 + abs(expected))
        for y in (actual, expected)
    )
    tables = np.zeros((2, 2 * BIN_COUNT))
    for index in np.unique(indices):
        selected = indices == index
        variance = max(errors[selected].var() - rounding_errors[selected].var(), 0)
        tables[:, index] = errors[selected].mean(), np.sqrt(variance)
    return tables


def measure_tables(name: str) -> list[list[float]]:
    """Whether the backend fuses a kernel cannot be predicted, so each bin has the larger of its two errors."""
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x, operator = x[np.isfinite(x)], OPERATORS[name]
    expected = run_operator(operator, x, CPU)
    tables = compute_tables(x, run_operator(operator, x, TARGETS["qnn"]), expected)
    if name in FUSED_KERNELS:
        fused = compute_tables(x, run_operator(operator, x, TARGETS["qnn"], is_fused=True), expected)
        tables = np.where(np.hypot(*fused) > np.hypot(*tables), fused, tables)
    return [[float(f"{value:.2g}") if abs(value) > 1e-9 else 0 for value in table] for table in tables]


if __name__ == "__main__":
    stored = json.loads(TABLE_PATH.read_text(encoding="utf-8"))
    stored |= {name: measure_tables(name) for name in sys.argv[1:] or OPERATORS}
    lines = [f"{json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(OPERATORS)]
    TABLE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

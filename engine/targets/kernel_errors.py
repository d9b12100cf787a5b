"""The errors of QNN's fp16 kernels beyond one rounding, as measured on its emulator of `soc_model` 60.

One rounding has a relative deviation of 2.1e-4. `scripts/measure_kernel_errors.py` regenerates the tables of the
elementwise functions, and a test holds the other entries to the emulator.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from burnish.passes import capabilities

TABLE_PATH = Path(__file__).with_name("qnn_kernel_errors.json")

_SINGLE_ROUNDING_KERNELS = """Add Cast Clip Conv ConvTranspose Einsum Gemm GlobalAveragePool GridSample
    InstanceNormalization LayerNormalization Log LpNormalization LRN MatMul Mul Pad PRelu RandomNormalLike
    RandomUniformLike ReduceMean ReduceSum Resize RMSNormalization SimplifiedLayerNormalization Sqrt Sub
    ThresholdedRelu Upsample"""


def load_qnn_kernel_errors() -> Mapping[str, capabilities.KernelError]:
    """Kernels that are absent have no model: those that accumulate in fp16 (CumSum, GRU, LSTM) or are not measured."""
    error = capabilities.KernelError
    tables = json.loads(TABLE_PATH.read_text(encoding="utf-8"))
    return {
        **dict.fromkeys(_SINGLE_ROUNDING_KERNELS.split(), error()),
        **{name: error(bin_means=means, bin_deviations=deviations) for name, (means, deviations) in tables.items()},
        **dict.fromkeys(("AveragePool", "LeakyRelu", "Mean", "Pow", "Sum"), error(relative_deviation=2.5e-4)),
        **dict.fromkeys(("BatchNormalization", "RotaryEmbedding"), error(relative_deviation=4.5e-4)),
        # It multiplies by the reciprocal, which is flushed to zero where it would be subnormal.
        "Div": error(relative_deviation=4.5e-4, max_divisor=2.0**14),
        # This covers `x * HardSigmoid(x)`, which the provider fuses into the less accurate HardSwish.
        "HardSigmoid": error(relative_deviation=7e-4, absolute_deviation=1.5e-4),
        # It is wrong by tens once the logits span several hundreds.
        "LogSoftmax": error(logit_deviation=5e-4, relative_deviation=3e-4, max_result=256.0),
        # The sum of squares is stored in fp16.
        "ReduceL2": error(relative_deviation=2.5e-4, max_result=256.0),
        "Softmax": error(logit_deviation=5e-4, relative_bias=-1.4e-3, relative_deviation=1e-3),
    }

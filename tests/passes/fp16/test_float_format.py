"""The analysis, the converter and the simulation take their limits from a `FloatFormat`."""

import ml_dtypes
import onnx_ir as ir
import pytest

from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.fp16 import Bf16, Fp16
from burnish.passes.simulation import simulate_rounding
from burnish.passes.simulation.float_format import BF16, FP16
from support.fp16 import compute_max_error, create_matmul_model, create_row_feed, create_weight, validate_model
from support.models import NoEvalContext, run_on_cpu, to_ir


def convert_model(proto, float_format):
    step = Bf16() if float_format is BF16 else Fp16()
    return step.run(to_ir(proto), NoEvalContext(TargetCapabilities(computes_bf16=True))).model


@pytest.mark.parametrize("float_format", [FP16, BF16], ids=lambda each: each.name)
def test_a_format_has_the_limits_of_its_dtype(float_format):
    limits = ml_dtypes.finfo(float_format.dtype.numpy())
    assert (float_format.largest, float_format.smallest_normal) == (float(limits.max), float(limits.tiny))
    assert float_format.precision_bits == limits.nmant + 1


@pytest.mark.parametrize("float_format", [FP16, BF16], ids=lambda each: each.name)
def test_the_simulated_error_follows_the_precision_bits(float_format):
    proto, feed = create_matmul_model("y = MatMul(h, w)"), create_row_feed()
    model = convert_model(proto, float_format)
    validate_model(model)
    simulated = simulate_rounding(model, TargetCapabilities())
    error = compute_max_error(run_on_cpu(simulated, feed), run_on_cpu(proto, feed))
    assert 0.4 < error * float_format.max_exact_integer < 2


@pytest.mark.parametrize(("float_format", "expected_dtype"), [(FP16, ir.DataType.FLOAT), (BF16, BF16.dtype)])
def test_a_large_weight_is_converted_only_if_the_format_has_the_range(float_format, expected_dtype):
    model = convert_model(create_matmul_model("[last] y = MatMul(h, v)", v=create_weight(2) * 1e6), float_format)
    assert model.graph.node("last").inputs[1].dtype == expected_dtype

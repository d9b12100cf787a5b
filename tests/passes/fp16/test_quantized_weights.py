"""fp16 after weight-only and static quantization."""

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.fp16 import Fp16
from burnish.passes.graph import traversal
from burnish.passes.int4 import Int4
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import FP16_ACCUMULATION_TARGET, compute_simulated_error, find_fp16_nodes, get_nodes_with_reason
from support.int4 import create_decoder, create_token_feeds
from support.models import apply_pass, parse_model, random_normal
from support.simulation import run_simulated, to_fp16

LAYER_NAMES = {"embed", "gate_0", "up_0", "down_0", "head"}


@pytest.mark.parametrize("form", ["nbits", "qdq"])
def test_block_quantized_layers_convert_with_no_cast_of_their_weights(form):
    quantized = ir.to_proto(apply_pass(Int4(form=form), create_decoder(1)).model)
    model = apply_pass(Fp16(), quantized).model
    assert find_fp16_nodes(model).keys() >= LAYER_NAMES
    cast_inputs = [node.inputs[0] for node in model.graph if node.op_type == "Cast"]
    assert not any(value.is_initializer() or traversal.is_dequantized(value) for value in cast_inputs)
    assert sum("scales" in name for name in model.graph.initializers) == 4
    assert compute_simulated_error(model, quantized, create_token_feeds(1)[0]) < 0.01


def test_a_layer_with_two_int8_operands_gets_no_cast():
    source = parse_model(
        """g (float[4, 64] x) => (float[4, 64] y) {
            q = QuantizeLinear(x, scale, zero)
            a = DequantizeLinear(q, scale, zero)
            w = DequantizeLinear(levels, scale, zero)
            [int8] b = MatMul(a, w)
            [float] y = MatMul(b, v)
        }""",
        opset=21,
        scale=np.float32(0.05),
        zero=np.int8(0),
        levels=np.ones((64, 64), np.int8),
        v=random_normal(0, 64, 64),
    )
    outcome = apply_pass(Fp16(), source)
    assert find_fp16_nodes(outcome.model).keys() == {"float"}
    assert "int8" in get_nodes_with_reason(outcome, Fp32Reason.QUANTIZED)


@pytest.mark.parametrize(("magnitude", "overflows"), [(100, False), (1000, True)])
def test_a_partial_sum_of_matmul_nbits_overflows_although_the_total_is_0(magnitude, overflows):
    levels = np.repeat(np.uint8([0x99, 0x77]), 4 * 16).reshape(1, 8, 16)  # 128 weights of +1, then 128 of -1.
    text = """g (float16[2, 256] x) => (float16[2, 1] y) {
        y = com.microsoft.MatMulNBits<K = 256, N = 1, bits = 4, block_size = 32>(x, levels, scales)
    }"""
    feed = {"x": to_fp16(np.full((2, 256), magnitude))}
    result = run_simulated(text, feed, FP16_ACCUMULATION_TARGET, levels=levels, scales=to_fp16(np.ones((1, 8))))["y"]
    assert np.isfinite(result).all() != overflows

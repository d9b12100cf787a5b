"""Fused operators are converted to fp16 unless a value inside their kernel overflows."""

import numpy as np
import onnx_ir as ir
import pytest

import burnish
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.fp16 import Fp16
from burnish.passes.precision.reasons import Fp32Reason
from burnish.passes.simulation import simulate_rounding
from support.fp16 import (
    FP16_ACCUMULATION_TARGET,
    compute_max_error,
    create_weight,
    get_fp16_op_types,
    get_nodes_with_reason,
    run_fp16_pass,
)
from support.fused_nodes import FusedNodeFactory
from support.models import NoEvalContext, apply_pass, list_op_types, parse_model, random_normal, run_on_cpu, to_ir

FUSED_NODES = {
    "MultiHeadAttention": "f = com.microsoft.MultiHeadAttention <num_heads = 2> (h, h, h)",
    "Attention": "f = com.microsoft.Attention <num_heads = 2> (h, packed, packed_bias)",
    "SkipLayerNormalization": "f = com.microsoft.SkipLayerNormalization(h, h, gain)",
    "SkipSimplifiedLayerNormalization": "f = com.microsoft.SkipSimplifiedLayerNormalization(h, h, gain)",
}


def create_model(op_type, *, in_branch=False):
    body, result = f"[fused] {FUSED_NODES[op_type]}", "r" if in_branch else "f"
    if in_branch:
        body = f"""r = If(flag) <then_branch = t () => (float[2,6,16] f) {{ {body} }},
                                else_branch = e () => (float[2,6,16] g) {{ g = Relu(h) }}>"""
    text = f"g (float[2,6,16] x) => (float[2,6,16] y) {{ h = MatMul(x, w) \n {body} \n y = MatMul({result}, w) }}"
    weights = {"w": np.eye(16, dtype=np.float32) + create_weight(0) / 100, "gain": random_normal(1, 16)}
    weights |= {"packed": create_weight(2, 16, 48), "packed_bias": random_normal(3, 48), "flag": np.array(True)}
    return parse_model(
        text, domains=["com.microsoft"], **{name: array for name, array in weights.items() if name in text}
    )


def create_feeds(abs_max):
    return [{"x": abs_max * np.tanh(3 * random_normal(seed, 2, 6, 16))} for seed in range(4)]


@pytest.mark.parametrize("op_type", FUSED_NODES)
def test_fused_node_in_range_is_converted(op_type):
    result, _ = run_fp16_pass(create_model(op_type), create_feeds(1), target="cuda", simulate=True)
    assert result.report.passed and op_type in get_fp16_op_types(to_ir(result.model))


@pytest.mark.parametrize(
    ("op_type", "abs_max", "in_branch"),
    [("MultiHeadAttention", 300, False), ("Attention", 300, True), ("SkipLayerNormalization", 12000, False)],
)
def test_measured_overflow_inside_a_fused_node_keeps_it_in_fp32(op_type, abs_max, in_branch):
    _, row = run_fp16_pass(
        create_model(op_type, in_branch=in_branch), create_feeds(abs_max), target="cuda", simulate=True
    )
    assert get_nodes_with_reason(row, Fp32Reason.OVERFLOW) == {"fused"}


@pytest.mark.parametrize("target", [TargetCapabilities(), FP16_ACCUMULATION_TARGET])
@pytest.mark.parametrize(("op_type", "abs_max"), [*zip(FUSED_NODES, (300, 300, 40000, 40000), strict=True)])
def test_simulation_overflows_inside_a_fused_node(op_type, abs_max, target):
    proto = create_model(op_type)
    simulated = simulate_rounding(apply_pass(Fp16(force_nodes=("*",)), proto).model, target)
    for scale, overflows in ((1, False), (abs_max, True)):
        feed = create_feeds(scale)[0]
        error = compute_max_error(run_on_cpu(simulated, feed), run_on_cpu(proto, feed))
        assert error == np.inf if overflows else 0 < error < 0.01


def test_skip_norm_of_a_zero_row_stays_in_fp32_because_its_inverse_deviation_overflows():
    feeds = create_feeds(1)
    feeds[0]["x"][0, 0] = 0
    _, row = run_fp16_pass(create_model("SkipLayerNormalization"), feeds, target="webgpu", simulate=True)
    assert get_nodes_with_reason(row, Fp32Reason.OVERFLOW) == {"fused"}


@pytest.mark.parametrize("method", [name for name in vars(FusedNodeFactory) if name.endswith("_attention")])
def test_every_form_of_attention_can_be_simulated(method):
    for seed in range(6):
        proto, feed = getattr(FusedNodeFactory(seed), method)()
        converted = ir.to_proto(Fp16(force_nodes=("*",)).run(to_ir(proto), NoEvalContext()).model)
        simulated = simulate_rounding(to_ir(converted), FP16_ACCUMULATION_TARGET)
        assert 0 < compute_max_error(run_on_cpu(simulated, feed), run_on_cpu(proto, feed)) < 0.01


def test_group_norm_is_evaluated_without_a_cpu_kernel():
    text = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        h = Conv(x, w)
        y = GroupNormalization <num_groups = 2> (h, gain, gain)
    }"""
    proto = parse_model(text, opset=21, ir_version=10, w=random_normal(0, 4, 4, 1, 1), gain=random_normal(1, 4))
    feeds = [{"x": random_normal(seed, 1, 4, 6, 6)} for seed in range(4)]
    result = burnish.apply(proto, ["fuse", "fp16"], feeds=feeds, target="cuda", simulate=True)
    assert result.report.passed and "GroupNorm" in get_fp16_op_types(to_ir(result.model))


def test_int8_quantizes_the_packed_weight_of_attention():
    result = burnish.apply(
        create_model("Attention"), [{"int8": {"mode": "dynamic", "keep_if": "always"}}], evaluate=False
    )
    op_types = list_op_types(to_ir(result.model))
    assert op_types.count("MatMulInteger") == 3 and "MultiHeadAttention" in op_types

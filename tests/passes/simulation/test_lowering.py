"""Simulation of providers that compute fp32 nodes in TF32 or fp16."""

import numpy as np
import pytest

from burnish.engine.targets.registry import TARGETS
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.simulation.lowering import lower_fp32_nodes
from support.fp16 import validate_model
from support.models import parse_model, random_normal, run_on_cpu, to_ir

DEVICE = TargetCapabilities(name="device", is_cpu=False)


def run_lowered(proto, fp32_format, feed, target=DEVICE):
    lowered = lower_fp32_nodes(to_ir(proto), target, fp32_format)
    validate_model(lowered)
    return run_on_cpu(lowered, feed)["y"]


def round_to_fp16(array):
    return array.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_tf32_rounds_operands_to_11_bits_and_keeps_the_range(seed):
    x, w = random_normal(seed, 8, 8), random_normal(seed + 10, 8, 8)
    proto = parse_model("g (float[8,8] x) => (float[8,8] y) { y = MatMul(x, w) }", w=w * 2**30)
    actual = run_lowered(proto, "tf32", {"x": x * 2**20}) / 2**50
    np.testing.assert_allclose(actual, round_to_fp16(x) @ round_to_fp16(w), atol=2e-6)
    assert abs(actual - x @ w).max() > 1e-4


def test_tf32_leaves_a_model_without_products_alone():
    model = to_ir(parse_model("g (float[4] x) => (float[4] y) { y = Exp(x) }"))
    assert lower_fp32_nodes(model, DEVICE, "tf32") is model


@pytest.mark.parametrize("seed", range(4))
def test_fp16_rounds_every_input_and_result_inside_branches_too(seed):
    text = """g (float[8] x, bool c) => (float[8] y) {
        a = Mul(x, w)
        y = If(c) <then_branch = t () => (float[8] p) { p = Add(a, x) },
            else_branch = e () => (float[8] q) { q = Neg(a) }>
    }"""
    x, w = random_normal(seed, 8), random_normal(seed + 10, 8)
    expected = np.float16(x) * np.float16(w) + np.float16(x)
    np.testing.assert_array_equal(run_lowered(parse_model(text, w=w), "fp16", {"x": x, "c": np.array(True)}), expected)


def test_fp16_overflows_results_and_saturates_constants():
    proto = parse_model("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([-3e38, 400]))
    assert run_lowered(proto, "fp16", {"x": np.float32([0, 400])}).tolist() == [0, np.inf]


def test_integer_kernels_and_cpu_nodes_are_not_lowered():
    text = """g (uint8[1,2] x) => (float[1,2] y) {
        a = DequantizeLinear(x, scale)
        s = Add(a, a)
        q = QuantizeLinear(s, scale)
        d = DequantizeLinear(q, scale)
        y = Shrink(d)
    }"""
    proto = parse_model(text, scale=np.float32(1e4))
    assert run_lowered(proto, "fp16", {"x": np.uint8([[10, 20]])}, TARGETS["qnn"]).tolist() == [[2e5, 4e5]]

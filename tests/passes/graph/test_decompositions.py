"""Decompositions against the CPU kernels, or against NumPy for an operator that has none."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.graph import decompositions, inference
from burnish.passes.graph.propagation import analyze_model
from support.fused_nodes import FusedNodeFactory
from support.models import list_op_types, parse_model, random_normal, run_on_cpu, to_ir

FACTORY_METHODS = [name for name in vars(FusedNodeFactory) if name.startswith("create_")]


def annotate_proto(proto):
    model = to_ir(proto)
    inference.annotate_model(model)
    return model


def assert_outputs_close(actual, expected, message=""):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=1e-4, err_msg=f"{name} {message}", strict=True)


@pytest.mark.parametrize("method", FACTORY_METHODS)
def test_decomposition_equals_the_cpu_kernel(method):
    for seed in range(60 if "attention" in method else 15):
        proto, feed = getattr(FusedNodeFactory(seed), method)()
        model = annotate_proto(proto)
        assert decompositions.decompose_nodes(model, list(model.graph)) == 1
        assert proto.graph.node[0].op_type not in list_op_types(model)
        assert_outputs_close(run_on_cpu(model, feed), run_on_cpu(proto, feed), f"seed {seed}")


@pytest.mark.parametrize("method", FACTORY_METHODS)
def test_inferred_shapes_agree_with_the_cpu_kernel(method):
    for seed in range(15):
        proto, feed = getattr(FusedNodeFactory(seed), method)()
        model, arrays = to_ir(proto), run_on_cpu(proto, feed)
        analysis = analyze_model(model)
        for value in model.graph.outputs:
            sizes = zip(analysis.get_shape(value), arrays[value.name].shape, strict=True)
            assert all(size == actual for size, actual in sizes if isinstance(size, int))


def test_extracted_projection_keeps_attention_fused_where_the_mask_allows():
    fused_count = 0
    for seed in range(40):
        proto, feed = FusedNodeFactory(seed).create_contrib_attention()
        model = annotate_proto(proto)
        decompositions.extract_projections(model, lambda node: True)
        assert model.graph[0].op_type == "MatMul" or "Softmax" in list_op_types(model)
        fused_count += "MultiHeadAttention" in list_op_types(model)
        assert_outputs_close(run_on_cpu(model, feed), run_on_cpu(proto, feed), f"seed {seed}")
    assert fused_count >= 10


@pytest.mark.parametrize("packed_count", [2, 3])
def test_cpu_model_unpacks_multi_head_attention(packed_count):
    factory = FusedNodeFactory(packed_count)
    parts = [factory.draw_tokens() for _ in range(3)]
    heads = [part.reshape(factory.batch, factory.length, factory.head_count, -1) for part in parts[-packed_count:]]
    inputs = [*parts[:-packed_count], np.stack(heads, axis=3)]
    packed, feed = factory.build_model("MultiHeadAttention", inputs, num_heads=factory.head_count)
    expected = run_on_cpu(*factory.build_model("MultiHeadAttention", parts, num_heads=factory.head_count))
    assert_outputs_close(run_on_cpu(decompositions.create_cpu_model(to_ir(packed)), feed), expected)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip_shape", [None, (2, 6), (2, 6, 3, 5)])
def test_cpu_model_computes_group_norm(channels_last, skip_shape):
    x, (gamma, beta, bias) = random_normal(0, 2, 6, 3, 5), random_normal(1, 3, 6, 1, 1)
    skip = skip_shape and random_normal(2, *skip_shape)
    groups = (x if skip is None else x + skip.reshape(*skip.shape, *[1] * (4 - skip.ndim)) + bias).reshape(2, 3, -1)
    normalized = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    affine = normalized.reshape(x.shape) * gamma + beta

    def convert_layout(array):
        return array.transpose(0, 2, 3, 1).copy() if channels_last and array.ndim == 4 else array

    inputs = [convert_layout(x), gamma.ravel(), beta.ravel()]
    op_type, extra = ("GroupNorm", []) if skip is None else ("SkipGroupNorm", [convert_layout(skip), bias.ravel()])
    options = {"groups": 3, "activation": 1, "channels_last": channels_last}
    proto, feed = FusedNodeFactory(0).build_model(op_type, [*inputs, *extra], **options)
    actual = run_on_cpu(decompositions.create_cpu_model(to_ir(proto)), feed)
    assert_outputs_close(actual, {"y": convert_layout(affine / (1 + np.exp(-affine)))})


def test_cpu_model_computes_fp16_device_operators_in_a_branch():
    text = """g (float16[2,3,8] x, bool c) => (float16[2,3,4] y) {
        y = If(c) <then_branch = a () => (float16[2,3,4] t) {
            sum = com.microsoft.BiasAdd(x, bias, x)
            t = com.microsoft.BiasSplitGelu(sum, bias)
        }, else_branch = b () => (float16[2,3,4] e) { e = com.microsoft.GemmFastGelu(x, w) }>
    }"""
    x, bias, w = (random_normal(0, *shape).astype(np.float16) for shape in ((2, 3, 8), (8,), (8, 4)))
    model = decompositions.create_cpu_model(to_ir(parse_model(text, domains=["com.microsoft"], bias=bias, w=w)))

    def compute_gelu(array):
        return array / 2 * (1 + np.vectorize(math.erf)(array / math.sqrt(2)))

    left, right = np.split(2 * (x.astype(np.float64) + bias), 2, axis=-1)
    for condition, expected in ((True, left * compute_gelu(right)), (False, compute_gelu(x.astype(np.float64) @ w))):
        actual = run_on_cpu(model, {"x": x, "c": np.array(condition)})["y"]
        assert actual.dtype == np.float16
        np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=5e-3)


def test_node_is_left_if_a_live_output_has_no_decomposition():
    factory = FusedNodeFactory(0)
    inputs = [factory.draw_tokens(), factory.draw_tokens(), factory.draw_floats(factory.hidden_size)]
    proto, _ = factory.build_model("SkipLayerNormalization", inputs, ["y", "mean"])
    model = annotate_proto(proto)
    assert decompositions.decompose_nodes(model, list(model.graph)) == 0
    assert ir.to_proto(model).graph.node == proto.graph.node
    assert all(len(value.uses()) == 1 for value in model.graph.inputs)

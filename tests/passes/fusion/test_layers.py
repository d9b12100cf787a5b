"""The fusions other than attention: seeded spellings, near misses and declines."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest

import burnish
from burnish.engine.commands.inspect import inspect_model
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.targets.registry import TARGETS
from burnish.passes.capabilities import TargetCapabilities, UnsupportedReason
from burnish.passes.fusion import Fuse
from burnish.passes.fusion.driver import apply_kinds
from burnish.passes.fusion.registry import KINDS
from burnish.passes.graph import decompositions
from support.fp16 import compute_max_error
from support.models import list_op_types, parse_model, random_normal, run_on_cpu, to_ir
from support.spelled_layers import WIDTH, SpelledLayerBuilder
from support.targets import TENSORRT_RTX, WEBGPU, needs_tensorrt_rtx_compiler, needs_webgpu, save_with_external_data

BUILD_METHODS = [name for name in vars(SpelledLayerBuilder) if name.startswith("build_")]
CUDA = TARGETS["cuda"].capabilities
FUSED_AWAY_OPS = {"Erf", "InstanceNormalization", "Neg", "ReduceMean", "Sigmoid", "Sqrt", "Sub", "Tanh"}


def fuse_proto(proto, target=CUDA, kind_names=None, **options):
    kinds = [kind for kind in KINDS if kind_names is None or kind.name in kind_names]
    return apply_kinds(to_ir(proto), kinds, target, Fuse(**options))


def assert_equivalent(model, proto, builder, tolerance=1e-5):
    for sizes in ((1, 1), (3, 5)):
        feed = builder.create_feed(*sizes)
        actual = run_on_cpu(decompositions.create_cpu_model(model), feed)
        assert compute_max_error(actual, run_on_cpu(proto, feed)) < tolerance


@pytest.mark.parametrize(("dtype", "seed_count", "tolerance"), [(np.float32, 30, 1e-5), (np.float16, 8, 5e-3)])
@pytest.mark.parametrize("method", BUILD_METHODS)
def test_every_spelling_is_fused_and_equivalent(method, dtype, seed_count, tolerance):
    for seed in range(seed_count):
        builder = SpelledLayerBuilder(seed, dtype)
        proto = getattr(builder, method)()
        result = fuse_proto(proto)
        op_types = list_op_types(result.model)
        assert [each for each in op_types if each in builder.expected_ops] == builder.expected_ops, seed
        assert FUSED_AWAY_OPS.isdisjoint(op_types) and not result.findings, seed
        assert [value.name for value in result.model.graph.outputs] == [info.name for info in proto.graph.output]
        assert_equivalent(result.model, proto, builder, tolerance)
        assert not apply_kinds(result.model, KINDS, CUDA, Fuse()).counts, seed


@needs_webgpu
@pytest.mark.parametrize("method", BUILD_METHODS)
def test_fused_layers_are_right_on_webgpu(method, tmp_path):
    for seed in range(3):
        builder = SpelledLayerBuilder(seed, opset=18)
        proto = getattr(builder, method)()
        fused, feed = ir.to_proto(fuse_proto(proto, WEBGPU.capabilities).model), builder.create_feed(2, 5)
        with closing(open_session(save_with_external_data(fused, tmp_path, f"{seed}.onnx"), WEBGPU)) as session:
            assert compute_max_error(session.run(feed), run_on_cpu(proto, feed)) < 1e-3


@needs_tensorrt_rtx_compiler
@pytest.mark.parametrize("opset", [17, 23])
def test_tensorrt_rtx_accepts_the_fused_rotary_embeddings(opset, tmp_path):
    for seed in range(4):
        result = fuse_proto(SpelledLayerBuilder(seed, np.float16, opset).build_rotary(), TENSORRT_RTX.capabilities)
        path = save_with_external_data(ir.to_proto(result.model), tmp_path, f"{seed}.onnx")
        assert result.counts == {"rotary": 2} and not inspect_model(path, "tensorrt-rtx").target.obstacles


def test_skip_norm_does_not_need_the_other_kinds():
    for seed in range(10):
        builder = SpelledLayerBuilder(seed)
        proto = builder.build_skip_norm()
        result = fuse_proto(proto, kind_names=["skip_norm"])
        assert result.counts == {"skip_norm": 1}
        assert_equivalent(result.model, proto, builder)


def test_rotary_is_fused_for_a_target_without_int64_kernels():
    """Its position ids are shape arithmetic, which the CPU computes."""
    for seed in range(12):
        assert fuse_proto(SpelledLayerBuilder(seed).build_rotary(), TARGETS["webgpu"].capabilities).counts["rotary"]


def test_a_new_node_that_the_target_rejects_is_reported():
    def reject_contrib_nodes(node):
        return [UnsupportedReason("no contrib operators", "operator")] if node.domain else []

    target = TargetCapabilities(fused_operators=CUDA.fused_operators, find_unsupported_reasons=reject_contrib_nodes)
    result = fuse_proto(SpelledLayerBuilder(0).build_rotary(), target)
    assert not result.counts and [finding.code for finding in result.findings] == ["unsupported_operator"]


def test_rotary_uses_the_standard_operator_if_the_target_has_only_that():
    target = TargetCapabilities(fused_operators={"RotaryEmbedding": frozenset({"FLOAT"})})
    for seed in range(12):
        builder = SpelledLayerBuilder(seed, opset=23)
        proto = builder.build_rotary()
        result = fuse_proto(proto, target)
        assert result.counts == {"rotary": 2} and {node.domain for node in result.model.graph} == {""}
        assert_equivalent(result.model, proto, builder)


@pytest.mark.parametrize(("defect", "codes"), [("sign", set()), ("angle", {"rotary_tables"})])
def test_near_rotary_is_left(defect, codes):
    for seed in range(12):
        result = fuse_proto(SpelledLayerBuilder(seed).build_rotary(defect))
        assert not result.counts and {finding.code for finding in result.findings} == codes


@pytest.mark.parametrize("mean", [1, 1000])
def test_layer_norm_is_not_fused_for_a_gpu_if_its_variance_would_cancel(mean):
    builder = SpelledLayerBuilder(0)
    total = builder.add_node("Add", *(builder.add_input("B", "S", WIDTH) for _ in range(2)))
    proto = builder.create_model(builder.add_norm(total, is_centered=True))
    feeds = [{name: array + mean for name, array in builder.create_feed(2, 3).items()} for _ in range(2)]
    row = burnish.apply(proto, ["fuse"], feeds=feeds, target="cuda", simulate=True).report.rows[-1]
    assert ("skip_norm" in row.counts) == (mean == 1)
    assert {finding.code for finding in row.findings} == (set() if mean == 1 else {"variance_cancellation"})


def test_norm_over_another_axis_is_declined_once():
    builder = SpelledLayerBuilder(0)
    result = fuse_proto(builder.create_model(builder.add_norm(builder.add_input("B", WIDTH, WIDTH), True, axis=1)))
    assert not result.counts and [finding.code for finding in result.findings] == ["normalized_axes"]


@pytest.mark.parametrize(
    ("shapes", "codes"),
    [(("2,3,4,8", "2,3,4,8"), ["unsupported_rank"]), (("B,3,8", "C,3,8"), []), (("2,3,8", "2,1,8"), [])],
)
def test_skip_norm_needs_two_operands_of_one_supported_shape(shapes, codes):
    text = "g (float[{}] a, float[{}] b) => (y) {{ sum = Add(a, b) y = LayerNormalization(sum, w) }}".format(*shapes)
    result = fuse_proto(parse_model(text, w=random_normal(0, 8)))
    assert not result.counts and [finding.code for finding in result.findings] == codes


def test_target_without_a_kernel_declines_with_the_operator_name():
    result = fuse_proto(SpelledLayerBuilder(0).build_group_norm(), TARGETS["cpu"].capabilities, ["group_norm"])
    (finding,) = result.findings
    assert finding.code == "unsupported_operator" and "GroupNorm" in finding.text


@pytest.mark.parametrize(("options", "op_type"), [({}, "BiasGelu"), ({"approximate_gelu": True}, "FastGelu")])
def test_gelu_changes_its_form_only_on_request(options, op_type):
    proto = parse_model("g (float[2,8] x) => (y) { h = Add(x, b) y = Gelu(h) }", opset=20, b=random_normal(0, 8))
    assert list_op_types(fuse_proto(proto, **options).model) == [op_type]
    assert Fuse(**options).exact == (not options)


def test_bias_with_another_consumer_stays_outside_gelu():
    proto = parse_model(
        "g (float[2,8] x) => (y) { h = Add(x, b) g = Gelu(h) y = Mul(g, h) }", opset=20, b=random_normal(0, 8)
    )
    assert not fuse_proto(proto).counts


def test_branches_that_share_weights_share_the_packed_weight():
    branch = "{0} () => (float[2,4] {0}y) {{ {0}a = MatMul(x, {1}) {0}b = MatMul(x, {2}) {0}y = Sub({0}a, {0}b) }}"
    text = f"""g (float[2,8] x, bool c) => (float[2,4] y) {{
        y = If(c) <then_branch = {branch.format("t", "v", "w")}, else_branch = {branch.format("e", "w", "v")}>
    }}"""
    proto = parse_model(text, v=random_normal(0, 8, 4), w=random_normal(1, 8, 4))
    model = fuse_proto(proto).model
    assert [tuple(value.shape) for value in model.graph.initializers.values()] == [(8, 8)]
    for condition in (True, False):
        feed = {"x": random_normal(2, 2, 8), "c": np.array(condition)}
        assert compute_max_error(run_on_cpu(model, feed), run_on_cpu(proto, feed)) < 1e-6


def test_partly_shared_weights_are_not_packed():
    text = "g (float[2,8] x) => (a, y) { a = MatMul(x, v) b = MatMul(x, w) y = MatMul(b, w) }"
    result = fuse_proto(parse_model(text, v=random_normal(0, 8, 8), w=random_normal(1, 8, 8)))
    assert not result.counts and [finding.code for finding in result.findings] == ["shared_weight"]


def test_group_query_attention_takes_the_packed_projection_without_a_split():
    text = """g (float[1,3,8] x, int32[1] last, int32 total) => (float[1,3,32] y) {
        v = MatMul(x, a) k = MatMul(x, b) q = MatMul(x, c)
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (q, k, v, , , last, total)
    }"""
    weights = {"a": random_normal(1, 8, 16), "b": random_normal(2, 8, 16), "c": random_normal(3, 8, 32)}
    proto = parse_model(text, domains=["com.microsoft"], **weights)
    model = fuse_proto(proto).model
    assert list_op_types(model) == ["MatMul", "GroupQueryAttention"]
    feed = {"x": random_normal(0, 1, 3, 8), "last": np.array([2], np.int32), "total": np.array(3, np.int32)}
    assert compute_max_error(run_on_cpu(model, feed), run_on_cpu(proto, feed)) < 1e-5

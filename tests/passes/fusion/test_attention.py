"""Attention fusion: seeded spellings, the form chosen for each target, and declines."""

from contextlib import closing

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.engine.runtime.session_factory import open_session
from burnish.engine.targets.registry import TARGETS
from burnish.passes.fusion import Fuse
from burnish.passes.fusion.attention.fusion import fuse_attention, list_attention_blocks
from burnish.passes.fusion.driver import apply_kinds
from burnish.passes.graph import traversal
from support.models import NoEvalContext, list_op_types, parse_model, random_normal, run_on_cpu, to_ir
from support.spelled_attention import LOWEST, SpelledAttention
from support.targets import WEBGPU, needs_webgpu, save_with_external_data

PLAIN = {
    "opset": 17,
    "axes": "named",
    "source": "self",
    "kv_heads": 2,
    "group_size": 1,
    "value_size": 4,
    "projection": "separate",
    "layout": "heads",
    "repeat": "Expand",
    "scale": "Mul",
    "qk_norm": False,
    "padding": "none",
    "causal": "none",
    "fill": LOWEST,
    "position_bias": False,
    "softmax": "plain",
    "guard": False,
    "branch": False,
}
KEY_LENGTHS, BIAS, PAST_KEY = 4, 5, 6


def create_block(**choices):
    return SpelledAttention(0, **PLAIN | choices)


def fuse_proto(proto, target="cuda", **options):
    return apply_kinds(to_ir(proto), [fuse_attention], TARGETS[target], Fuse(**options))


def assert_equivalent(model, proto, feeds, run=run_on_cpu):
    """Compare every element that the source defines, padded positions included."""
    for feed in feeds:
        actual = run(model, feed)
        for name, expected in run_on_cpu(proto, feed).items():
            assert actual[name].shape == expected.shape
            is_defined = np.isfinite(expected)
            np.testing.assert_allclose(actual[name][is_defined], expected[is_defined], atol=1e-4)


def fuse_block(block, target="cuda", feeds=None, **options):
    """Return the checked result of fusing `block`, and its first attention node."""
    proto = block.build_model()
    result = fuse_proto(proto, target, **options)
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)
    assert_equivalent(result.model, proto, feeds or block.iter_feeds())
    nodes = [node for node in traversal.iter_nodes(result.model.graph) if node.op_type.endswith("Attention")]
    return result, nodes[0] if nodes else None


def has_input(node, index):
    return traversal.get_optional_input(node, index) is not None


def parse_block(body, inputs="", outputs="", **initializers):
    """A model in which `body` computes `y` from `scores` and `v`."""
    text = f"""g (float[B,2,S,4] q, float[B,2,4,S] k, float[B,2,S,4] v {inputs}) => (float[B,2,S,4] y {outputs}) {{
        scores = MatMul(q, k)
        {body}
    }}"""
    return parse_model(text, **initializers)


def create_operands(batch=2, length=5):
    shapes = {"q": (batch, 2, length, 4), "k": (batch, 2, 4, length), "v": (batch, 2, length, 4)}
    return {name: random_normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("target", ["cpu", "cuda", "webgpu"])
def test_every_spelling_is_fused_and_equivalent(target):
    first_seed = 1000 * len(target)
    for seed in range(first_seed, first_seed + 40):
        block = SpelledAttention(seed)
        result, _ = fuse_block(block, target)
        assert result.counts == {"attention": 1 + block.branch} and not result.findings, (seed, block)
        assert {"Softmax", "IsNaN", "Einsum"}.isdisjoint(list_op_types(result.model)), (seed, block)
        assert not apply_kinds(result.model, [fuse_attention], TARGETS[target], Fuse()).counts


def test_tensorrt_gets_the_canonical_form():
    for seed in range(20):
        result, node = fuse_block(SpelledAttention(seed), "tensorrt-rtx")
        assert node is None
        for softmax in (node for node in traversal.iter_nodes(result.model.graph) if node.op_type == "Softmax"):
            assert [consumer.op_type for consumer in softmax.successors()] == ["MatMul"], seed
            assert softmax.inputs[0].producer().op_type in ("MatMul", "Add", "Mul", "Div"), seed
        again = apply_kinds(result.model, [fuse_attention], TARGETS["tensorrt-rtx"], Fuse())
        assert not again.counts and [finding.code for finding in again.findings] == ["fused_by_compiler"], seed


@needs_webgpu
def test_fused_attention_is_right_on_webgpu(tmp_path):
    for seed in range(8):
        block = SpelledAttention(seed, opset=17, softmax="plain", branch=False)
        proto = block.build_model()
        path = save_with_external_data(ir.to_proto(fuse_proto(proto, "webgpu").model), tmp_path, f"{seed}.onnx")
        with closing(open_session(path, WEBGPU)) as session:
            assert_equivalent(session, proto, block.iter_feeds(), lambda session, feed: session.run(feed))


@pytest.mark.parametrize("projection", ["separate", "Gather", "Split", "channels"])
@pytest.mark.parametrize("layout", ["heads", "merged", "einsum", "transposed_weights"])
def test_no_transpose_is_left(projection, layout):
    result, node = fuse_block(create_block(projection=projection, layout=layout, qk_norm=True, padding="additive"))
    assert "Transpose" not in list_op_types(result.model)
    assert node.attributes["num_heads"].value == 2


@pytest.mark.parametrize("causal", ["ranges", "Trilu", "table"])
@pytest.mark.parametrize("source", ["self", "cache"])
def test_causal_mask_becomes_a_flag(causal, source):
    result, node = fuse_block(create_block(causal=causal, source=source, fill=-np.inf))
    assert node.attributes["unidirectional"].value == 1 and not has_input(node, BIAS)
    assert has_input(node, PAST_KEY) == (source == "cache")
    assert {"Where", "Trilu", "Range"}.isdisjoint(list_op_types(result.model))


def test_window_is_not_taken_for_a_causal_mask():
    _, node = fuse_block(create_block(causal="window"))
    assert "unidirectional" not in node.attributes and has_input(node, BIAS)


@pytest.mark.parametrize("causal", ["none", "ranges"])
@pytest.mark.parametrize("padding", ["additive", "keep", "fill", "added_selection"])
def test_key_lengths_need_the_promise_of_right_padding(padding, causal):
    block = create_block(padding=padding, causal=causal)
    right_padded = list(block.iter_feeds())[1::2]
    _, node = fuse_block(block, feeds=right_padded, padding="right")
    assert has_input(node, KEY_LENGTHS) and not has_input(node, BIAS)
    assert ("unidirectional" in node.attributes) == (causal != "none")
    for target, option in (("cuda", "any"), ("webgpu", "right")):
        _, node = fuse_block(create_block(padding=padding, causal=causal), target, padding=option)
        assert has_input(node, BIAS) and not has_input(node, KEY_LENGTHS)


def test_key_lengths_do_not_replace_a_position_bias():
    _, node = fuse_block(create_block(padding="additive", position_bias=True), padding="right")
    assert has_input(node, BIAS) and not has_input(node, KEY_LENGTHS)


@pytest.mark.parametrize(("fill", "expected"), [(-np.inf, True), (LOWEST, False)])
def test_guard_is_kept_only_if_a_row_can_be_nan(fill, expected):
    _, node = fuse_block(create_block(padding="added_selection", fill=fill, guard=True))
    assert (node.successors()[0].op_type == "Mul") == expected


@pytest.mark.parametrize(
    ("target", "opset", "op_type", "is_repeated"),
    [
        ("cuda", 17, "MultiHeadAttention", False),
        ("cuda", 23, "Attention", False),
        ("webgpu", 23, "MultiHeadAttention", True),
    ],
)
def test_grouped_cache_is_repeated_only_where_necessary(target, opset, op_type, is_repeated):
    _, node = fuse_block(create_block(source="cache", group_size=3, causal="ranges", opset=opset), target)
    assert node.op_type == op_type
    assert ("past_key" not in [value.name for value in node.inputs if value]) == is_repeated


def test_softcap_needs_the_standard_operator():
    _, node = fuse_block(create_block(softcap=True, padding="additive", opset=23))
    assert node.attributes["softcap"].value == 2
    result, node = fuse_block(create_block(softcap=True))
    assert node is None and result.findings[0].code == "softcap" and "`opset: 23`" in result.findings[0].text


def test_masked_key_with_a_large_score_stays_masked():
    block = create_block(padding="additive", causal="ranges")
    feed = list(block.iter_feeds())[1]
    feed["x"][0, -1] *= 1e5
    proto = block.build_model()
    for padding in ("any", "right"):
        actual = run_on_cpu(fuse_proto(proto, padding=padding).model, feed)["y"]
        np.testing.assert_allclose(actual[0, :2], run_on_cpu(proto, feed)["y"][0, :2], atol=1e-4)


def test_layers_share_one_bias():
    body = """first = Where(keep, scores, fill)
        weights = Softmax(first)
        hidden = MatMul(weights, v)
        second_scores = MatMul(hidden, k)
        second = Where(keep, second_scores, fill)
        second_weights = Softmax(second)
        y = MatMul(second_weights, v)"""
    proto = parse_block(body, ", bool[B,1,1,S] keep", fill=np.float32(-1e4))
    model = fuse_proto(proto).model
    first, second = (node for node in model.graph if node.op_type == "MultiHeadAttention")
    assert first.inputs[BIAS] is second.inputs[BIAS]
    assert_equivalent(model, proto, [create_operands() | {"keep": np.arange(10).reshape(2, 1, 1, 5) > 6}])


@pytest.mark.parametrize("target", ["cuda", "webgpu", "directml"])
def test_shape_of_the_weights_does_not_keep_the_softmax(target):
    body = "weights = Softmax(scores) y = MatMul(weights, v) size = Shape(weights)"
    proto = parse_block(body, ", int64[B,S] ids", ", int64[4] size")
    proto.graph.input.insert(0, proto.graph.input.pop())  # The first holder of the sizes has an unsupported type.
    model = fuse_proto(proto, target).model
    assert "Softmax" not in list_op_types(model)
    assert_equivalent(model, proto, [create_operands() | {"ids": np.zeros((2, 5), np.int64)}])


def test_weights_that_are_masked_again_give_zero_rows():
    body = """masked = Where(hidden, fill, scores)
        weights = Softmax(masked)
        zeroed = Where(hidden, zero, weights)
        y = MatMul(zeroed, v)"""
    proto = parse_block(body, ", bool[B,2,S,S] hidden", fill=np.float32(LOWEST), zero=np.float32(0))
    result = fuse_proto(proto)
    assert result.counts == {"attention": 1}
    assert_equivalent(result.model, proto, [create_operands() | {"hidden": random_normal(0, 2, 2, 5, 5) > -1}])


def test_batch_of_one_is_broadcast_as_matmul_does():
    text = """g (float[A,2,3,4] q, float[B,2,4,5] k, float[B,2,5,4] v) => (float[?,2,3,4] y) {
        scores = MatMul(q, k)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }"""
    proto = parse_model(text)
    result = fuse_proto(proto)
    assert result.counts == {"attention": 1}
    feeds = [create_operands(b) | {"q": random_normal(5, a, 2, 3, 4)} for a, b in ((1, 3), (3, 1), (2, 2))]
    assert_equivalent(result.model, proto, feeds)


def test_mask_of_each_window_is_expanded_over_the_batch():
    body = """windows = Reshape(scores, split)
        masked = Add(windows, mask)
        merged = Reshape(masked, merge)
        weights = Softmax(merged)
        y = MatMul(weights, v)"""
    shapes = {"split": np.array([-1, 2, 2, 5, 5]), "merge": np.array([-1, 2, 5, 5])}
    proto = parse_block(body, mask=-100 * np.float32(random_normal(0, 1, 2, 1, 5, 5) > 0), **shapes)
    for info in proto.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, create_operands(6)[info.name].shape, strict=True):
            dim.dim_value = size
    result = fuse_proto(proto)
    assert result.counts == {"attention": 1}
    assert_equivalent(result.model, proto, [create_operands(6)])


@pytest.mark.parametrize(
    ("body", "outputs", "code"),
    [
        ("p = Softmax(scores) y = MatMul(p, v)", ", float[B,2,S,S] p", "shared_weights"),
        ("p = Softmax(scores) y = MatMul(p, v)", ", float[B,2,S,S] scores", "shared_scores"),
        ("p = Softmax <axis = 2> (scores) y = MatMul(p, v)", "", "softmax_axis"),
        ("s = Relu(scores) p = Softmax(s) y = MatMul(p, v)", "", "unsupported_scores"),
        ("s = Mul(scores, gate) p = Softmax(s) y = MatMul(p, v)", "", "unsupported_scores"),
        ("p = Softmax(scores) w = Mul(p, gate) y = MatMul(w, v)", "", "unsupported_weights"),
        ("c = Less(gate, fill) s = Where(c, scores, fill) p = Softmax(s) y = MatMul(p, v)", "", "mask_value"),
    ],
)
def test_block_that_no_kernel_computes_is_left_with_a_reason(body, outputs, code):
    proto = parse_block(body, ", float[B,2,S,S] gate", outputs, fill=np.float32(-5))
    result = fuse_proto(proto)
    assert not result.counts and [finding.code for finding in result.findings] == [code]
    assert list_op_types(result.model) == [node.op_type for node in proto.graph.node]
    (block,) = list_attention_blocks(to_ir(proto), TARGETS["cuda"])
    assert (block.is_fused, block.code) == (False, code) and block.reason


def test_shape_that_only_serves_another_shape_of_the_block_is_removed_with_it():
    text = """g (float[B,S,2,4] x, float[B,2,4,S] k, float[B,2,S,4] v) => (float[B,2,S,4] y, int64[4] size) {
        heads = Transpose <perm = [0, 2, 1, 3]> (x)
        target = Shape(heads)
        q = Reshape(heads, target)
        size = Shape(q)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }"""
    proto, feed = parse_model(text), create_operands()
    feed["x"] = feed.pop("q").swapaxes(1, 2).copy()
    result = fuse_proto(proto)
    assert result.counts == {"attention": 1}
    assert_equivalent(result.model, proto, [feed])
    assert "heads" not in {node.outputs[0].name for node in result.model.graph}


def test_block_in_a_loop_body_is_fused():
    body = """y = Loop(count, go, q) <body = step (int64 index, bool flag, float[B,2,S,4] state)
        => (bool next_flag, float[B,2,S,4] next_state) {
            next_flag = Identity(flag)
            inner_scores = MatMul(state, k)
            weights = Softmax(inner_scores)
            next_state = MatMul(weights, v)
        }>"""
    proto = parse_block(body, count=np.int64(2), go=np.bool_(True))
    result = fuse_proto(proto)
    assert result.counts == {"attention": 1}
    assert_equivalent(result.model, proto, [create_operands()])


def test_block_in_a_local_function_is_fused():
    text = """g (float[B,2,S,4] q, float[B,2,4,S] k, float[B,2,S,4] v) => (float[B,2,S,4] y)
    { y = local.Block(q, k, v) }
    <domain: "local", opset_import: ["" : 17]>
    Block (a, b, c) => (d) { scores = MatMul(a, b) weights = Softmax(scores) d = MatMul(weights, c) }"""
    proto = parse_model(text, domains=["local"])
    outcome = Fuse().run(to_ir(proto), NoEvalContext(TARGETS["cuda"]))
    assert outcome.counts == {"attention": 1}
    assert_equivalent(outcome.model, proto, [create_operands()])


def test_classifier_softmax_is_not_attention():
    text = "g (float[B,4] x) => (float[B,4] y) { logits = MatMul(x, w) p = Softmax(logits) y = MatMul(p, w) }"
    proto = parse_model(text, w=random_normal(0, 4, 4))
    result = fuse_proto(proto)
    assert not result.counts and not result.findings and not list_attention_blocks(to_ir(proto), TARGETS["cuda"])


def test_listing_describes_blocks_without_modifying_the_model():
    proto = create_block(group_size=3).build_model()
    model = to_ir(proto)
    (block,) = list_attention_blocks(model, TARGETS["cuda"])
    assert (block.is_fused, block.description, block.reason) == (False, "6 heads of size 4, 2 for keys and values", "")
    assert "Softmax" in list_op_types(model)
    assert list_attention_blocks(model, TARGETS["coreml"])[0].code == "unsupported_operator"
    assert [block.is_fused for block in list_attention_blocks(fuse_proto(proto).model, TARGETS["cuda"])] == [True]

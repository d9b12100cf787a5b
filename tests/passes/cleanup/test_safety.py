"""What cleanup must not believe, fold or merge."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.cleanup import Cleanup
from burnish.passes.graph import lazy_tensors, serialization, traversal
from support.cleanup import assert_same_results, generate_feeds, make_int64_array, run_checked_cleanup
from support.models import (
    NoEvalContext,
    apply_pass,
    list_op_types,
    parse_model,
    random_normal,
    to_ir,
)
from support.targets import requires_runtime_1_32


def test_axes_that_share_a_name_may_differ():
    proto = parse_model("g (float[N] a, float[N] b) => (float[?] y) { s = Shape(b) e = Expand(a, s) y = Relu(e) }")
    run_checked_cleanup(proto, [{"a": random_normal(0, 1), "b": random_normal(1, 5)}])


def test_declared_shapes_are_not_trusted():
    text = """g (float[N,4] x) => (float[1,4] y, int64[2] s, int64[2] t) <float[1,4] h> {
        h = Relu(x) s = Shape(h) y = Exp(x) twin = Exp(x) more = Tile(twin, twice) t = Shape(more)
    }"""
    result = run_checked_cleanup(parse_model(text, twice=make_int64_array(2, 1))).model
    assert [str(value.shape) for node in result.graph for value in node.outputs if value.name == "h"] == ["[None,4]"]
    assert not result.graph.outputs[0].uses()


def test_an_empty_axis_keeps_the_meaning_that_reshape_gives_it():
    text = """g (float[A,B] x) => (int64[2] y) {
        a = Shape <end = 1> (x) s = Concat <axis = 0> (rest, a) h = Reshape(x, s) y = Shape(h)
    }"""
    run_checked_cleanup(
        parse_model(text, rest=make_int64_array(-1)), [{"x": random_normal(0, 0, 3)}, {"x": random_normal(0, 2, 3)}]
    )


@pytest.mark.parametrize("rows", ["Mul(a, b)", "Identity(a)", "Concat <axis = 0> (a, b)"])
@requires_runtime_1_32
def test_minus_one_beside_a_literal_zero_keeps_the_meaning_that_the_runtime_gives_it(rows):
    text = f"""g (float[A,B,4] x) => (int64[?] y) {{
        a = Shape <end = 1> (x) b = Shape <start = 1, end = 2> (x) n = {rows}
        s = Concat <axis = 0> (n, rest) h = Reshape <allowzero = 1> (x, s) y = Shape(h)
    }}"""
    run_checked_cleanup(
        parse_model(text, rest=make_int64_array(-1)),
        [{"x": random_normal(0, 0, 3, 4)}, {"x": random_normal(0, 2, 3, 4)}],
    )


def test_a_default_that_callers_can_override_is_not_a_constant():
    text = """g (float[4] x, float[4] gain, float[4] unused) => (float[4] y) {
        a = Abs(gain) b = Mul(a, same) y = Mul(x, b)
    }"""
    proto = parse_model(
        text, gain=np.full(4, 2, np.float32), same=np.full(4, 2, np.float32), unused=random_normal(0, 4)
    )
    assert not run_checked_cleanup(proto, [{"x": random_normal(0, 4), "gain": random_normal(1, 4)}]).changed


def test_outputs_keep_their_names_when_they_turn_out_constant_or_the_same():
    text = """g (float[N,4] x) => (float[N,4] a, float[N,4] b, float[N,4] c, float[4] d, float[N,4] x) {
        a = Relu(x) b = Relu(x) c = Cast <to = 1> (x) d = Neg(w)
    }"""
    assert list_op_types(run_checked_cleanup(parse_model(text, w=random_normal(0, 4))).model) == [
        "Relu",
        "Identity",
        "Identity",
        "Identity",
    ]


@pytest.mark.parametrize(
    "draw",
    [
        "RandomUniformLike <seed = 1.0> (w)",
        "Bernoulli(w)",
        "Dropout(w, ratio, training)",
        "custom.Draw(w)",
        """If(pick) <then_branch = a () => (float[4] p) { p = RandomNormalLike(w) },
                     else_branch = b () => (float[4] q) { q = Neg(x) }>""",
    ],
)
def test_what_may_be_random_is_never_merged_or_folded(draw):
    text = f"g (float[4] x, bool pick) => (float[4] y) {{ [first] u = {draw} [second] v = {draw} y = Sub(u, v) }}"
    proto = parse_model(text, domains=["custom"], w=np.full(4, 0.5, np.float32), ratio=np.float32(0.5), training=True)
    assert [node.name for node in apply_pass(Cleanup(), proto).model.graph][:2] == ["first", "second"]


@pytest.mark.parametrize(
    ("body", "stored"),
    [
        ("w = Cast <to = 1> (stored)", random_normal(0, 4).astype(np.float16)),
        ("c = Cast <to = 1> (stored) w = Mul(c, scale)", np.arange(4, dtype=np.int8)),
        ("w = DequantizeLinear(stored, scale)", np.arange(4, dtype=np.int8)),
        ("h = Cast <to = 10> (stored) w = Cast <to = 1> (h)", random_normal(0, 4)),
        ("w = Expand(stored, size)", random_normal(0, 4)),
        ("w = Tile(stored, size)", random_normal(0, 1, 1)),
    ],
)
def test_folding_neither_enlarges_nor_unpacks_weights(body, stored):
    text = f"g (float[4] x) => (float y) {{ {body} m = Mul(x, w) y = ReduceSum <keepdims = 0> (m) }}"
    proto = parse_model(text, stored=stored, scale=np.float32(0.1), size=make_int64_array(4096, 4))
    assert list_op_types(run_checked_cleanup(proto).model) == [node.op_type for node in proto.graph.node]


def test_a_weight_that_is_also_read_as_it_is_does_not_get_a_second_copy():
    text = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t) }"
    assert not run_checked_cleanup(parse_model(text, w=random_normal(0, 64, 64))).changed


def test_a_constant_that_cannot_be_evaluated_does_not_stop_the_others():
    text = """g (float[4] x, bool pick) => (float[4] y) {
        y = If(pick) <
            then_branch = a () => (float[4] p) {
                good = Exp(w) bad = GatherElements(w, far) p = Sum(good, bad, x)
            },
            else_branch = b () => (float[4] q) { q = Neg(x) }>
    }"""
    proto = parse_model(text, w=random_normal(0, 4), far=make_int64_array(9, 9, 9, 9))
    result = run_checked_cleanup(proto, [{"x": random_normal(0, 4), "pick": np.array(False)}]).model
    assert list_op_types(result) == ["If", "GatherElements", "Sum", "Neg"]


def test_large_weights_are_not_read_until_the_model_is_written():
    text = """g (float[N,64] x) => (float[N,32] y) {
        t = Transpose(w) r = Reshape(t, size) h = Gemm(x, r) y = Mul(h, scale)
    }"""
    proto = parse_model(text, w=random_normal(0, 16, 128), size=make_int64_array(64, 32), scale=random_normal(1, 32))
    model, reads = to_ir(proto), []
    model.graph.initializers["w"].const_value = lazy_tensors.create_lazy_tensor(
        lambda: reads.append("w") or random_normal(0, 16, 128), ir.DataType.FLOAT, (16, 128)
    )
    Cleanup().run(model, NoEvalContext())
    assert (list_op_types(model), reads) == (["Gemm"], [])
    assert_same_results(proto, model, generate_feeds(proto))


def test_large_weights_that_differ_in_one_element_are_both_kept():
    near = random_normal(0, 64, 64)
    near[5, 1] += 1
    text = (
        "g (float[N,64] x) => (float[N,64] y) { p = MatMul(x, a) q = MatMul(x, b) r = MatMul(x, c) y = Sum(p, q, r) }"
    )
    result = run_checked_cleanup(
        parse_model(text, a=random_normal(0, 64, 64), b=near, c=random_normal(0, 64, 64))
    ).model
    assert list(result.graph.initializers) == ["a", "b"]
    assert list_op_types(result) == ["MatMul", "MatMul", "Sum"]


def test_an_if_on_a_known_size_is_replaced_by_its_branch():
    choice = """If(wide) <
        then_branch = a () => (float[N,4] p) <float k = {3}> { t = Mul(SOURCE, k) u = Identity(t) p = Tanh(u) },
        else_branch = b () => (float[N,4] p) { t = Exp(SOURCE) p = Neg(t) }>"""
    text = f"""g (float[N,4] x) => (float[N,4] y) {{
        n = Shape <start = 1> (x) wide = Greater(n, two)
        h = {choice.replace("SOURCE", "x")}
        y = {choice.replace("SOURCE", "h")}
    }}"""
    outcome = run_checked_cleanup(parse_model(text, two=make_int64_array(2)))
    assert list_op_types(outcome.model) == ["Mul", "Tanh", "Mul", "Tanh"]
    assert outcome.counts["constant_if"] == 2


@pytest.mark.parametrize(
    "body",
    [
        "k = Abs(count) h = Tile(x, k)",
        """k = Abs(count) pick = Cast <to = 9> (k)
        h = If(pick) <then_branch = a () => (float[?] p) { p = Exp(x) },
                      else_branch = b () => (float[?] q) { q = Tile(x, count) }>""",
        "k = CastLike(real, count) h = Tile(x, k)",
    ],
)
def test_a_constant_that_is_found_late_settles_the_sizes_after_it(body):
    text = f"g (float[4] x) => (int64[1] y) {{ {body} r = Relu(h) y = Shape(r) }}"
    assert list_op_types(
        run_checked_cleanup(parse_model(text, count=make_int64_array(2), real=np.float32([2]))).model
    ) == ["Identity"]


def test_a_subgraph_may_use_a_name_that_its_graph_defines_later():
    text = """g (float[4] x, bool pick) => (float[4] y) {
        h = If(pick) <then_branch = a () => (float[4] p) { t = Exp(x) p = Neg(t) },
                      else_branch = b () => (float[4] q) { q = Abs(x) }>
        t = Neg(w)
        y = Add(h, t)
    }"""
    run_checked_cleanup(parse_model(text, w=random_normal(0, 4)))


@pytest.mark.parametrize(
    ("step", "left"), [("Tanh(same)", "Loop Identity Tanh"), ("Concat <axis = 0> (same, x)", "Loop Identity Concat")]
)
def test_a_loop_body_is_cleaned_by_the_sizes_that_hold_in_every_iteration(step, left):
    text = f"""g (float[2,4] x) => (float[?,4] y, int64[2] size) {{
        y = Loop(turns, go, x) <body = b (int64 i, bool c, float[2,4] s) => (bool d, float[?,4] t) {{
            d = Identity(c) same = Slice(s, zero, four, one) t = {step}
        }}>
        size = Shape(y)
    }}"""
    proto = parse_model(
        text.replace("float[2,4] s", "float[?,4] s"),
        turns=np.int64(3),
        go=True,
        zero=make_int64_array(0),
        four=make_int64_array(4),
        one=make_int64_array(1),
    )
    assert list_op_types(run_checked_cleanup(proto).model)[:-1] == left.split()


def test_an_operator_of_another_domain_hides_its_shapes_but_not_the_rest():
    text = """g (float[N,4] x) => (float[N,4] y, int64[2] size) <float[1,4] h> {
        h = com.microsoft.Inverse(x) size = Shape(h) t = Transpose <perm = [1, 0]> (h) y = Transpose <perm = [1, 0]> (t)
    }"""
    result = apply_pass(Cleanup(), parse_model(text, domains=["com.microsoft"])).model
    assert list_op_types(result) == ["Inverse", "Shape", "Identity"]


def test_a_weight_is_not_described_a_second_time():
    model = to_ir(
        parse_model(
            "g (float[4] x) => (float[4] y, float[4] v) { y = Mul(x, w) }", w=random_normal(0, 4), v=random_normal(1, 4)
        )
    )
    proto = serialization.serialize_without_weights(model)
    onnx.checker.check_model(proto, full_check=True)
    assert "w" not in [info.name for info in proto.graph.value_info]
    assert model.graph.initializers["w"].shape == [4]


def test_a_deep_chain_needs_no_deep_recursion():
    nodes = [
        onnx.helper.make_node("Neg" if index % 2 else "Exp", [f"v{index}"], [f"v{index + 1}"]) for index in range(2000)
    ]
    proto = parse_model("g (float[4] v0) => (float[4] y) { y = Relu(v0) }")
    proto.graph.node.extend(nodes)
    outcome = apply_pass(Cleanup(), proto)
    assert outcome.counts == {"dead_code": 2000}
    assert len(list(traversal.iter_nodes(outcome.model.graph))) == 1

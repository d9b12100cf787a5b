"""Local functions, which are inlined so that the rules reach their bodies."""

import onnx_ir as ir
import pytest

from burnish.passes.base import BurnishError
from burnish.passes.cleanup import Cleanup
from burnish.passes.opset import Opset
from burnish.passes.simulation import deterministic_random
from support.cleanup import assert_same_results, generate_feeds, run_checked_cleanup
from support.models import NoEvalContext, apply_pass, list_op_types, parse_model, random_normal, to_ir

SCALE = """Scale <k: float = 2.0> (v) => (u) {
    c = Constant <value_float: float = @k> () same = Identity(v) m = Mul(same, c) u = Relu(m)
}"""
LOOP_WITH_AN_X = """F (v) => (u) {
    turns = Constant <value = int64 {2}> () start = Exp(v)
    u = Loop(turns, , start) <body = b (int64 i, bool c, float[4] x) => (bool d, float[4] t) {
        d = Identity(c) t = Add(x, v)
    }>
}"""
TAKES_A_GRAPH = """F <branch> (v) => (u) {
    c = Constant <value = bool {1}> () u = If(c) <then_branch: graph = @branch, else_branch: graph = @branch>
}"""


def model(body, *definitions, domain="local", opset=17):
    head = f'<domain: "{domain}", opset_import: ["" : {opset}, "{domain}" : 1]>'
    functions = "\n".join(f"{head} {definition}" for definition in definitions)
    return parse_model(f"g (float[4] x) => (float[4] y) {{ {body} }} {functions}", domains=[domain])


def test_each_call_is_cleaned_with_its_own_attributes():
    twice = "Twice (v) => (u) { h = local.Scale <k = 1.0> (v) u = local.Scale(h) }"
    proto = model("y = local.Twice(x)", SCALE, twice, "Unused (v) => (u) { u = Neg(v) }")
    outcome = run_checked_cleanup(proto)
    assert list_op_types(outcome.model) == ["Relu", "Mul", "Relu"]
    assert outcome.summary == "functions inlined, then 8 to 3 nodes"
    assert (dict(outcome.model.functions), dict(outcome.model.opset_imports)) == ({}, {"": 17})
    assert not run_checked_cleanup(proto, skip=("local_functions",)).changed


@pytest.mark.parametrize("step", [Cleanup(), Opset(version=18)])
@pytest.mark.parametrize(
    "proto",
    [
        model("y = local.F(x)", LOOP_WITH_AN_X),
        model('"", y = local.F(x)', "F (v) => (u, w) { u = Relu(v) w = Neg(u) }"),
        model("y = local.F(x)", "F (v) => (u) { u = Relu(v) }", opset=14),
    ],
    ids=["shadowed name", "output left out", "older opset"],
)
def test_inlining_keeps_the_results(step, proto):
    result = apply_pass(step, proto).model
    assert not result.functions
    assert_same_results(proto, result, generate_feeds(proto))


def test_random_nodes_draw_the_same_numbers_before_and_after():
    draw = "Draw (v) => (u) { same = Identity(v) u = RandomNormalLike(same) }"
    proto = model("a = local.Draw(x) b = local.Draw(x) y = Sub(a, b)", draw)
    before, after = (
        deterministic_random.replace_random_ops(each) for each in (to_ir(proto), apply_pass(Cleanup(), proto).model)
    )
    assert_same_results(before, after, [{"x": random_normal(0, 4), **deterministic_random.create_batch_feed(0)}])


def test_a_function_that_the_runtime_has_a_kernel_for_stays():
    proto = model("y = com.microsoft.Gelu(x)", "Gelu (v) => (u) { u = Relu(v) }", domain="com.microsoft")
    assert not run_checked_cleanup(proto).changed


def test_a_function_that_takes_a_subgraph_stays_or_is_refused():
    branch = "b () => (float[4] t) { t = Constant <value = float[4] {1, 2, 3, 4}> () }"
    proto = model(f"y = local.F <branch = {branch}> (x)", TAKES_A_GRAPH)
    assert ir.to_proto(run_checked_cleanup(proto).model).functions
    with pytest.raises(BurnishError, match="takes a subgraph as an attribute"):
        apply_pass(Opset(version=18), proto)


def test_functions_without_end_are_refused():
    with pytest.raises(BurnishError, match="'F' calls itself"):
        Cleanup().run(to_ir(model("y = local.F(x)", "F (v) => (u) { u = local.F(v) }")), NoEvalContext())
    doubling = [f"F{n} (v) => (u) {{ h = local.F{n + 1}(v) u = local.F{n + 1}(h) }}" for n in range(40)]
    with pytest.raises(BurnishError, match="more than 1,000,000 nodes"):
        Cleanup().run(to_ir(model("y = local.F0(x)", *doubling, "F40 (v) => (u) { u = Neg(v) }")), NoEvalContext())

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.simulation import has_16_bit_floats, simulate_rounding
from support.models import list_op_types, parse_model, random_normal, to_ir
from support.simulation import FP16_ACCUMULATION_TARGET, run_simulated, to_fp16

ROOT = "g (float16[2] x) => (float16[2] y) { [square] s = Mul(x, x) [root] y = Sqrt(s) }"
X = {"x": to_fp16([300, 3])}
STEPS = {
    "Add({0}, {1})": np.add,
    "Mul({0}, {1})": np.multiply,
    "Max({0}, {1})": np.maximum,
    "Neg({0})": lambda a, _: -a,
    "Relu({0})": lambda a, _: np.maximum(a, 0),
    "Cast<to=10>({0})": lambda a, _: a,
}


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8))
def test_random_graphs_give_the_bits_of_real_fp16(steps):
    values, lines = [to_fp16(random_normal(0, 16) / 3)], []
    for text, left, right in steps:
        left, right = left % len(values), right % len(values)
        lines.append(f"v{len(values)} = " + text.format(f"v{left}", f"v{right}"))
        values.append(STEPS[text](values[left], values[right]))
    last = f"v{len(steps)}"
    result = run_simulated(f"g (float16[16] v0) => (float16[16] {last}) {{ {' '.join(lines)} }}", {"v0": values[0]})
    np.testing.assert_array_equal(result[last], values[-1], strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "y = local.Root(x)",
        "q = SequenceConstruct(x) v = SequenceAt(q, zero) s = Mul(v, v) y = Sqrt(s)",
        "b = com.microsoft.Gelu(x) s = Mul(b, b) y = Sqrt(s)",
        "w = DequantizeLinear(packed, scale) s = Mul(x, w) y = Sqrt(s)",
        "n = RandomUniformLike<dtype=10, low=1.0, high=1.0001>(x) t = Mul(x, n) s = Mul(t, t) y = Sqrt(s)",
        """y = If(yes) <then_branch = a () => (float16[2] r) { s = Mul(x, x) r = Sqrt(s) },
                        else_branch = b () => (float16[2] e) { e = Neg(x) }>""",
        """y = Loop(one, yes, x) <body = b (int64 i, bool c, float16[2] v) => (bool d, float16[2] r) {
               d = Identity(c) s = Mul(v, x) r = Sqrt(s) }>""",
    ],
)
def test_overflow_shows_in_every_part_of_the_format(body):
    text = f"""g (float16[2] x) => (float16[2] y) {{ {body} }}
        <domain: "local", opset_import: ["" : 19]> Root (v) => (r) {{ s = Mul(v, v) r = Sqrt(s) }}"""
    parts = {"zero": np.int64(0), "one": np.int64(1), "yes": True, "packed": np.int8([100, 1]), "scale": to_fp16(3)}
    y = run_simulated(text, X, opset=19, ir_version=9, domains=["local", "com.microsoft"], **parts)["y"]
    assert y[0] == np.inf
    assert y[1] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("target", [TargetCapabilities(), FP16_ACCUMULATION_TARGET])
def test_names_and_interface_survive_and_the_argument_is_untouched(target):
    text = "g (float16[N,4] x) => (float16[N,4] h, float16[N,4] y) { h = MatMul(x, w) r = Relu(h) y = Add(r, h) }"
    model = to_ir(parse_model(text, w=to_fp16(random_normal(0, 4, 4))))
    before = ir.to_proto(model)
    after = ir.to_proto(simulate_rounding(model, target))
    onnx.checker.check_model(after, full_check=True)
    assert ir.to_proto(model) == before
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert {node.name for node in before.graph.node} <= {node.name for node in after.graph.node}
    assert "r" in {name for node in after.graph.node for name in node.output}


def test_only_the_named_nodes_are_simulated():
    assert run_simulated(ROOT, X, node_names=["square", "root"])["y"][0] == np.inf
    model = simulate_rounding(to_ir(parse_model(ROOT)), TargetCapabilities(), node_names=["root"])
    assert list_op_types(model) == ["Mul", "Cast", "Sqrt", "Cast"]


def test_exact_operators_are_not_rounded():
    model = to_ir(parse_model("g (float16[2] x) => (float16[2] y) { a = Relu(x) b = Neg(a) y = Abs(b) }"))
    assert list_op_types(simulate_rounding(model, TargetCapabilities())) == ["Cast", "Relu", "Neg", "Abs", "Cast"]


@pytest.mark.parametrize(("body", "held"), [("y = Neg(x)", False), ("h = Cast<to=10>(x) y = Cast<to=1>(h)", True)])
def test_fp16_is_found_inside_functions(body, held):
    text = f"""g (float[2] a) => (float[2] b) {{ b = local.F(a) }}
        <domain: "local", opset_import: ["" : 17]> F (x) => (y) {{ {body} }}"""
    assert has_16_bit_floats(to_ir(parse_model(text, domains=["local"]))) is held

import numpy as np
from onnxconverter_common.float16 import convert_float_to_float16

from burnish.engine.evaluation.divergence import compute_divergence
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.simulation import simulate_rounding
from support.models import parse_model, random_normal, to_ir
from support.simulation import OptimizedSession, to_fp16


def trace_divergence(baseline, candidate, x, candidate_type=np.float32):
    feeds = [({"x": np.float32(x)}, {"x": np.asarray(x, candidate_type)})]
    return compute_divergence(
        to_ir(baseline),
        simulate_rounding(to_ir(candidate), TargetCapabilities()),
        OptimizedSession,
        OptimizedSession,
        feeds,
    )


def create_graph(body, kind="float", **initializers):
    return parse_model(f"g ({kind}[N] x) => ({kind}[N] y) {{ {body} }}", **initializers)


def test_the_square_is_named_in_another_tools_conversion():
    body = "[square] s = Mul(x, x) [root] y = Sqrt(s)"
    divergence = trace_divergence(
        create_graph(body), convert_float_to_float16(create_graph(body), keep_io_types=True), [300, 1]
    )
    assert divergence.first_overflow.node == "square"
    assert [layer.node for layer in divergence.layers if layer.op_type != "Cast"] == ["square", "root"]


def test_renamed_values_are_matched_by_node_and_the_jump_is_found():
    baseline = create_graph("[a] p = Neg(x) [b] q = Mul(p, k) [c] y = Neg(q)", k=np.float32(1))
    candidate = create_graph("[a] u = Neg(x) [b] v = Mul(u, k) [c] y = Neg(v)", k=np.float32(1.5))
    divergence = trace_divergence(baseline, candidate, random_normal(0, 5000))
    np.testing.assert_allclose([layer.relative_error for layer in divergence.layers], [0, 0.5, 0.5], atol=1e-6)
    assert (divergence.first_jump.node, divergence.first_overflow) == ("b", None)


def test_a_mask_does_not_hide_the_culprit():
    body = "[masked] m = Add(x, mask) p = Softmax(m) [square] s = Mul(x, x) y = Add(s, p)"
    baseline = create_graph(body, mask=np.float32([0, np.finfo(np.float32).min]))
    divergence = trace_divergence(
        baseline, create_graph(body, "float16", mask=to_fp16([0, -np.inf])), [300, 1], np.float16
    )
    assert divergence.first_overflow.node == "square"


def test_a_node_with_no_match_can_be_the_culprit():
    divergence = trace_divergence(
        create_graph("y = Abs(x)"), create_graph("[square] s = Mul(x, x) y = Sqrt(s)", "float16"), [300], np.float16
    )
    assert (divergence.first_overflow.node, divergence.first_overflow.relative_error) == ("square", None)


def test_a_branch_that_holds_the_culprit_is_named():
    body = """[choice] y = If(yes) <then_branch = a () => (KIND[N] r) { s = Mul(x, x) r = Sqrt(s) },
                                    else_branch = b () => (KIND[N] e) { e = Neg(x) }>"""
    baseline, candidate = (create_graph(body.replace("KIND", kind), kind, yes=True) for kind in ("float", "float16"))
    assert trace_divergence(baseline, candidate, [300], np.float16).first_overflow.node == "choice"


def test_empty_tensors_have_no_error():
    divergence = trace_divergence(create_graph("y = Neg(x)"), create_graph("y = Neg(x)"), [])
    assert [(layer.relative_error, layer.non_finite) for layer in divergence.layers] == [(0, False)]

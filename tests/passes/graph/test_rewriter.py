"""`replace_subgraph`, checked against the unmodified model on ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.capabilities import TargetCapabilities, UnsupportedReason
from burnish.passes.graph import traversal
from burnish.passes.graph.failure import MatchFailure
from burnish.passes.graph.propagation import infer_graph
from burnish.passes.graph.rewriter import Rewriter
from support.models import list_op_types, parse_model, random_normal, run_on_cpu, to_ir

WEIGHTS = {"u": random_normal(1, 4, 4), "v": random_normal(2, 4, 4), "gamma": random_normal(3, 4)}


def create_rewriter(proto, target=None):
    rewriter = Rewriter(to_ir(proto), target)
    infer_graph(rewriter.analysis, rewriter.model.graph)
    return rewriter, {
        value.name: value for node in traversal.iter_nodes(rewriter.model.graph) for value in node.outputs
    }


def pack_projections(rewriter, first, second):
    """Replace the outputs of two MatMul nodes by one MatMul and a Split."""
    with rewriter.create_builder(first.producer()) as builder:
        weight = np.concatenate([WEIGHTS["u"], WEIGHTS["v"]], axis=1)
        packed = builder.add_op("MatMul", second.producer().inputs[0], weight)
        split = builder.add_node("Split", packed, axis=-1, output_count=2)
        rewriter.replace_subgraph(builder, dict(zip((first, second), split.outputs, strict=True)))


def assert_equivalent(rewriter, source, **extra_inputs):
    rewriter.remove_unused_initializers()
    result, feed = ir.to_proto(rewriter.model), {"x": random_normal(0, 3, 2, 4), **extra_inputs}
    onnx.checker.check_model(result, full_check=True)
    assert list(result.graph.output) == list(source.graph.output)
    actual = run_on_cpu(result, feed)
    for name, expected in run_on_cpu(source, feed).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_two_producers_are_replaced_wherever_their_consumers_are(seed):
    random = np.random.default_rng(seed)
    projection_indices = dict(zip(random.choice(8, 2, replace=False).tolist(), "uv", strict=True))
    names, lines = ["x"], []
    for index in range(8):
        if weight := projection_indices.get(index):
            names.append(f"by_{weight}")
            lines.append(f"{names[-1]} = MatMul(x, {weight})")
        else:
            lines.append(f"h{index} = Sub({random.choice(names)}, {random.choice(names)})")
            names.append(f"h{index}")
    outputs = ", ".join(f"float[N,2,4] {name}" for name in names[1:])
    source = parse_model(f"g (float[N,2,4] x) => ({outputs}) {{ {' '.join(lines)} }}", **WEIGHTS)
    rewriter, values = create_rewriter(source)
    pack_projections(rewriter, values["by_u"], values["by_v"])
    assert_equivalent(rewriter, source)
    assert list_op_types(rewriter.model).count("MatMul") == 1
    assert not {"u", "v"} & rewriter.model.graph.initializers.keys()


def test_a_contrib_operator_with_two_outputs_replaces_nodes_in_a_branch():
    text = """g (float[N,2,4] x, bool pick) => (float[N,2,4] y) {
        y = If(pick) <else_branch = b () => (float[N,2,4] q) { q = Neg(x) }, then_branch = a () => (float[N,2,4] p) {
            r = Relu(x) total = Add(x, r) early = Exp(total) n = LayerNormalization(total, gamma) p = Mul(n, early)
        }>
    }"""
    source = parse_model(text, **WEIGHTS)
    rewriter, values = create_rewriter(source)
    norm = values["n"].producer()
    with rewriter.create_builder(norm) as builder:
        inputs = (*values["total"].producer().inputs, norm.inputs[1])
        fused = builder.add_node(
            "SkipLayerNormalization", *inputs, domain="com.microsoft", output_count=4, epsilon=1e-5
        )
        fused.outputs[1].name = fused.outputs[2].name = ""
        rewriter.replace_subgraph(builder, {values["n"]: fused.outputs[0], values["total"]: fused.outputs[3]})
    assert_equivalent(rewriter, source, pick=np.array(True))
    assert [node.op_type for node in fused.graph] == ["Relu", "SkipLayerNormalization", "Exp", "Mul"]


def reject_split(node):
    return [UnsupportedReason(f"rank {len(node.inputs[0].shape)} is too high")] if node.op_type == "Split" else []


@pytest.mark.parametrize(
    ("second_input", "target", "reason"),
    [
        ("r", None, "would be a cycle"),
        ("x", TargetCapabilities(find_unsupported_reasons=reject_split), "cpu does not support .* rank 3"),
    ],
)
def test_a_declined_replacement_leaves_the_graph_unchanged(second_input, target, reason):
    body = f"a = MatMul(x, u) r = Relu(a) b = MatMul({second_input}, v) y = Add(r, b)"
    rewriter, values = create_rewriter(
        parse_model(f"g (float[N,2,4] x) => (float[N,2,4] y) {{ {body} }}", **WEIGHTS), target
    )
    before = ir.to_proto(rewriter.model)
    with pytest.raises(MatchFailure, match=reason):
        pack_projections(rewriter, values["a"], values["b"])
    assert ir.to_proto(rewriter.model) == before
    assert all(user.graph for user in values["b"].producer().inputs[0].consumers())

"""Annotations left from an export at batch size 1, in models whose batch axis was made dynamic afterwards."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from burnish.passes.cleanup import Cleanup
from burnish.passes.fix_shapes import FixShapes
from burnish.passes.graph import inference, traversal
from burnish.passes.opset import Opset
from support.models import NoEvalContext, parse_model, random_normal, run_on_cpu, to_ir

STALE_MODELS = {
    "intermediate": """g (float[N,4,2] x) => (float[N,4,2] y) <float[1,4,2] h> { h = Relu(x) y = Softmax(h) }""",
    "consumed_output": """g (float[N,4,2] x) => (float[N,4,2] y, float[1,4,2] r) {
        r = Relu(x) h = Neg(r) y = Softmax(h)
    }""",
    "branch_output": """g (float[N,4,2] x) => (float[N,4,2] y) {
        total = ReduceSum <keepdims = 0> (x) pick = Cast <to = 9> (total)
        h = If(pick) <then_branch = a () => (float[1,4,2] p) { p = Relu(x) },
                      else_branch = b () => (float[1,4,2] q) { q = Neg(x) }>
        y = Softmax(h)
    }""",
    "loop_state": """g (float[N,4,2] x) => (float[N,4,2] y) <int64 trips = {2}, bool always = {1}> {
        y = Loop(trips, always, x) <body = a (int64 i, bool c, float[1,4,2] s) => (bool d, float[1,4,2] t) {
            d = Identity(c) h = Relu(s) t = Softmax(h)
        }>
    }""",
}


def get_sizes(model, name):
    values = (value for node in traversal.iter_nodes(model.graph) for value in node.outputs)
    return traversal.get_static_sizes(next(value for value in values if value.name == name))


@pytest.mark.parametrize("text", STALE_MODELS.values(), ids=STALE_MODELS)
def test_opset_result_runs_at_another_batch_size_with_default_optimizations(text):
    source, feed = parse_model(text, opset=11), {"x": random_normal(0, 5, 4, 2)}
    result = ir.to_proto(Opset(version=17).run(to_ir(source), NoEvalContext()).model)
    assert list(result.graph.output) == list(source.graph.output)
    session = ort.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = run_on_cpu(parse_model(text.replace("[1,4,2]", "[N,4,2]"), opset=11), feed)["y"]
    np.testing.assert_allclose(session.run(["y"], feed)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("text", STALE_MODELS.values(), ids=STALE_MODELS)
def test_annotate_replaces_stale_sizes_and_keeps_the_interface(text):
    source = parse_model(text, opset=11)
    model = to_ir(source)
    inference.annotate_model(model)
    assert get_sizes(model, "h") == [None, 4, 2]
    assert list(ir.to_proto(model).graph.output) == list(source.graph.output)


def test_sizes_after_an_unknown_operator_are_trusted_only_with_static_inputs():
    text = "g (float[%s,4] x) => (float[?,4] y) <float[1,4] u> { u = custom.Op(x) h = Relu(u) y = Neg(h) }"
    for batch, expected in (("N", [None, None]), ("1", [1, 4])):
        model = to_ir(parse_model(text % batch, domains=["custom"]))
        inference.annotate_model(model)
        assert get_sizes(model, "h") == expected
    fixed = FixShapes(sizes={"N": 8}).run(to_ir(parse_model(text % "N", domains=["custom"])), NoEvalContext()).model
    assert get_sizes(fixed, "u") == [None, None]


def test_cleanup_discards_a_declared_size_that_it_cannot_prove():
    text = "g (float[N] x) => (int64[1,?] y) <int64[1,3] h> { r = Identity(x) h = NonZero(r) y = Neg(h) }"
    assert get_sizes(Cleanup().run(to_ir(parse_model(text)), NoEvalContext()).model, "h") == [1, None]


@pytest.mark.parametrize("placeholder", ["?", "None", "-1", "dynamic"])
def test_a_placeholder_axis_name_does_not_link_inputs(placeholder):
    source = parse_model("g (float[N,3] a, float[N,N] b) => (float[N,3] y, float[N,N] z) { y = Relu(a) z = Tanh(b) }")
    for value in (*source.graph.input, *source.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = placeholder
    result = FixShapes(sizes={"a": (1, 3)}).run(to_ir(source), NoEvalContext()).model
    assert [traversal.get_static_sizes(value) for value in result.graph.outputs] == [[1, 3], [None, None]]
    assert run_on_cpu(result, {"a": random_normal(0, 1, 3), "b": random_normal(1, 2, 5)})["z"].shape == (2, 5)

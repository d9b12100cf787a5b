"""The converter alone, under plans that the tests choose."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.passes.fp16 import Fp16
from burnish.passes.fp16.convert import PrecisionPlan, apply_precision_plan
from burnish.passes.graph import lazy_tensors, traversal
from burnish.passes.precision.preparation import inline_local_functions, prepare_model
from support.fp16 import (
    FLOAT32_MIN,
    as_float32,
    as_int64,
    compute_max_error,
    create_matmul_model,
    create_row_feed,
    create_weight,
    get_fp16_op_types,
    validate_model,
)
from support.fp16_graphs import GRAPHS
from support.models import NoEvalContext, list_op_types, parse_model, random_normal, run_on_cpu, to_ir


def converted(proto, half, **plan):
    model = inline_local_functions(to_ir(proto))
    prepare_model(model)
    casts = apply_precision_plan(
        model, PrecisionPlan(frozenset(half), **{key: frozenset(value) for key, value in plan.items()})
    )
    validate_model(model)
    return model, casts


def interface(proto):
    return [(info.name, info.type) for info in (*proto.graph.input, *proto.graph.output)]


def node_names(proto):
    model = inline_local_functions(to_ir(proto))
    return [node.name for node in traversal.iter_nodes(model.graph)]


# Each step reads the values {a} and {b} and makes {out}. All values are float[4,20], and all stay small.
STEPS = [
    "{out} = MatMul({a}, w)",
    "{out} = Gemm({a}, w, bias)",
    "{out} = Add({a}, {b})",
    "{out} = Mul({a}, point_three)",
    "{out} = Max({a}, {b}, bias)",
    "{out} = Tanh({a})",
    "{out} = Softmax({a})",
    "{out} = Identity(table)",
    "{out} = CumSum({a}, zero)",
    "{out} = Cast <to = 1> ({a})",
    "{out} = CastLike({a}, {b})",
    "{out} = com.microsoft.Gelu({a})",
    "{out} = LayerNormalization <epsilon = 1.0> ({a}, bias)",
    "{out}_c = Constant <value_float = 0.5> () \n {out} = Add({a}, {out}_c)",
    "{out}_s = Shape({a}) \n {out} = ConstantOfShape({out}_s)",
    "{out}_h = Cast <to = 10> ({a}) \n {out} = Cast <to = 1> ({out}_h)",
    "{out}_d = Cast <to = 11> ({a}) \n {out} = Cast <to = 1> ({out}_d)",
    "{out}_l, {out}_r = Split <axis = 1> ({a}) \n {out} = Concat <axis = 1> ({out}_r, {out}_l)",
    "{out}_q = SequenceConstruct({a}, {b}) \n {out} = SequenceAt({out}_q, zero)",
    """{out} = If(flag) <then_branch = t () => (float[4,20] {out}_t) {{ {out}_t = MatMul({a}, w) }},
                         else_branch = e () => (float[4,20] {out}_e) {{ {out}_e = Sub({a}, {b}) }}>""",
    """{out} = Loop(two, flag, {a}) <body = l (int64 {out}_i, bool {out}_c, float[4,20] {out}_s)
                                          => (bool {out}_g, float[4,20] {out}_n) {{
        {out}_g = Identity({out}_c) \n {out}_m = Add({out}_s, {b}) \n {out}_n = Sigmoid({out}_m) }}>""",
    """{out} = Scan <num_scan_inputs = 1, body = s (float[20] {out}_r) => (float[20] {out}_o) {{
        {out}_o = MatMul({out}_r, w) }}> ({a})""",
]


@st.composite
def random_graphs(draw):
    values, lines = ["x", "default"], []
    for index in range(draw(st.integers(1, 7))):
        a, b = (draw(st.sampled_from(values[::-1])) for _ in range(2))
        lines.append(draw(st.sampled_from(STEPS)).format(a=a, b=b, out=f"v{index}"))
        values.append(f"v{index}")
    outputs = ", ".join(f"float[4,20] {name}" for name in sorted({values[-1], draw(st.sampled_from(values))}))
    text = f"g (float[4,20] x, bool flag, float[4,20] default) => ({outputs}) {{\n" + "\n".join(lines) + "\n}"
    constants = {
        "w": create_weight(1, 20, 20),
        "bias": random_normal(2, 20),
        "table": random_normal(3, 4, 20),
        "default": random_normal(4, 4, 20),
    }
    return parse_model(
        text, domains=["com.microsoft"], point_three=as_float32(0.3), zero=as_int64(0), two=as_int64(2), **constants
    )


@settings(max_examples=150)
@given(random_graphs(), st.randoms(use_true_random=False), st.booleans())
def test_any_plan_gives_a_valid_model_with_the_same_interface_and_results(proto, random, flag):
    half, rounded, masked = ([name for name in node_names(proto) if random.random() < 0.6] for _ in range(3))
    model, _ = converted(proto, half, fp16_weight_nodes=rounded, mask_inputs=[(name, 0) for name in masked[:1]])
    feed = {"x": random_normal(0, 4, 20), "flag": np.array(flag)}
    assert interface(ir.to_proto(model)) == interface(proto)
    assert compute_max_error(run_on_cpu(model, feed), run_on_cpu(proto, feed)) < 0.02


@settings(max_examples=30)
@given(random_graphs(), st.randoms(use_true_random=False))
def test_any_plan_can_make_the_inputs_and_outputs_fp16(proto, random):
    ends = [info.name for info in (*proto.graph.input, *proto.graph.output) if info.name != "flag"]
    model, _ = converted(proto, [name for name in node_names(proto) if random.random() < 0.6], fp16_graph_io=ends)
    feed = {"x": random_normal(0, 4, 20), "flag": np.array(True)}
    actual = run_on_cpu(model, feed | {"x": feed["x"].astype(np.float16)})
    assert {array.dtype for array in actual.values()} == {np.dtype(np.float16)}
    assert compute_max_error(actual, run_on_cpu(proto, feed)) < 0.02


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", GRAPHS)
def test_every_node_of_a_hard_graph_can_be_planned_for_fp16(name):
    proto, _ = GRAPHS[name]()
    model, _ = converted(proto, node_names(proto))
    assert interface(ir.to_proto(model)) == interface(proto)
    assert get_fp16_op_types(model)


def test_a_value_is_cast_once_for_all_its_readers_and_names_survive():
    proto = create_matmul_model("[a] a = Exp(h)\n[b] b = Sin(h)\n[c] y = Add(a, b)")
    model, casts = converted(proto, ["first"])
    assert casts == 2
    assert list_op_types(model) == ["Cast", "MatMul", "Cast", "Exp", "Sin", "Add"]
    assert model.graph.node("first").outputs[0].name == "h"


def test_casts_of_the_source_are_used_instead_of_new_ones():
    text = """g (float16[6,16] x, bool[6,16] keep) => (float16[6,16] y) {
        wide = Cast <to = 1> (x)
        gate = Cast <to = 1> (keep)
        [product] h = MatMul(wide, w)
        [gating] gated = Mul(h, gate)
        y = Cast <to = 10> (gated)
    }"""
    model, casts = converted(parse_model(text, w=create_weight(1)), ["product", "gating"])
    assert casts == 0
    assert list_op_types(model) == ["Cast", "MatMul", "Mul", "Cast"]


@pytest.mark.parametrize(("rounded", "stored"), [(["second"], ir.DataType.FLOAT16), ([], ir.DataType.FLOAT)])
def test_a_shared_weight_is_stored_once_and_in_fp16_only_if_every_reader_allows_it(rounded, stored):
    text = "g (float[2,32] x) => (float[2,32] y) { [first] h = MatMul(x, w) \n [second] y = MatMul(h, w) }"
    model, _ = converted(parse_model(text, w=create_weight(1, 32, 32)), ["first"], fp16_weight_nodes=rounded)
    assert [tensor.dtype for _, tensor in traversal.iter_initializers(model)] == [stored]


def test_a_constant_is_limited_only_for_the_reader_that_takes_it_as_a_mask():
    body = "[masking] m = Where(hidden, lowest, h)\ny = Softmax(m)\nz = Where(hidden, lowest, h)"
    proto = create_matmul_model(
        body, inputs=", bool[6,16] hidden", outputs="float[6,16] y, float[6,16] z", lowest=FLOAT32_MIN
    )
    model, _ = converted(proto, ["first", "masking"], mask_inputs=[("masking", 1)])
    hidden = random_normal(3, 6, 16) > 1
    outputs = run_on_cpu(model, create_row_feed() | {"hidden": hidden})
    assert (outputs["y"][hidden] == 0).all()
    assert (outputs["z"][hidden] == FLOAT32_MIN).all()


def test_a_weight_is_read_once_for_its_range_and_converted_only_when_written():
    reads = []

    def read_blocks():
        reads.append(1)
        yield create_weight(1, 64, 64).ravel()

    text = "g (float[2,64] x) => (float[2,64] y) { h = MatMul(x, w) \n y = MatMul(h, w) }"
    model = to_ir(parse_model(text, w=np.zeros((64, 64), np.float32)))
    model.graph.initializers["w"].const_value = lazy_tensors.StreamedTensor(read_blocks, ir.DataType.FLOAT, [64, 64])
    outcome = Fp16().run(model, NoEvalContext())
    assert len(reads) == 1
    written = onnx.numpy_helper.to_array(ir.to_proto(outcome.model).graph.initializer[0])
    np.testing.assert_array_equal(written, create_weight(1, 64, 64).astype(np.float16))

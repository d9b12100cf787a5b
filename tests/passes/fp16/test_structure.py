"""The pass with no data at all."""

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.base import PassError
from burnish.passes.fp16 import Fp16
from burnish.passes.graph import traversal
from burnish.passes.precision.operators import COMPUTE_BOUND_OPS
from burnish.passes.precision.reasons import Fp32Reason
from support.errors import raises_code
from support.fp16 import (
    FLOAT32_MIN,
    FP16_ACCUMULATION_TARGET,
    as_float32,
    compute_simulated_error,
    create_matmul_model,
    create_row_feed,
    create_weight,
    find_fp16_nodes,
    get_fp16_op_types,
    get_nodes_with_reason,
)
from support.fp16_graphs import GRAPHS
from support.models import apply_pass, list_op_types, parse_model, random_normal


@pytest.mark.parametrize("name", GRAPHS)
def test_a_hard_graph_is_right_and_a_second_run_changes_nothing(name):
    proto, feed = GRAPHS[name]()
    outcome = apply_pass(Fp16(), proto)
    assert COMPUTE_BOUND_OPS.intersection(get_fp16_op_types(outcome.model))
    assert compute_simulated_error(outcome.model, proto, feed) < 0.01
    again = apply_pass(Fp16(), ir.to_proto(outcome.model))
    assert (again.changed, again.failure) == (False, None)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_node_left_in_fp32_has_one_reason(name):
    outcome = apply_pass(Fp16(), GRAPHS[name]()[0])
    explained = [node for finding in outcome.findings for node in finding.nodes]
    left = [
        node.name
        for node in traversal.iter_nodes(outcome.model.graph)
        if node.outputs[0].dtype == ir.DataType.FLOAT and node.op_type not in ("Cast", "Clip", "Constant")
    ]
    assert len(explained) == len(set(explained))
    assert set(left) <= set(explained)


@pytest.mark.parametrize("name", [name for name in GRAPHS if "mask" in name])
def test_attention_converts_whatever_way_its_mask_is_made(name):
    outcome = apply_pass(Fp16(), GRAPHS[name]()[0])
    assert {"scoring", "softmax", "mixing"} <= find_fp16_nodes(outcome.model).keys()
    assert any("-16384" in note for note in outcome.notes)


@pytest.mark.parametrize(
    ("body", "constants", "reason"),
    [
        ("[it] y = Mul(h, c)", {"c": as_float32(65505)}, Fp32Reason.CONSTANT_OVERFLOW),
        ("[it] y = Add(h, c)", {"c": as_float32(1e-8)}, Fp32Reason.CONSTANT_UNDERFLOW),
        ("[it] y = Div(h, c)", {"c": as_float32([1] * 15 + [1e-6])}, Fp32Reason.CONSTANT_UNDERFLOW),
        ("[it] m = Add(h, c)\ny = Softmax(m)", {"c": as_float32(-5000)}, Fp32Reason.LARGE_OFFSET),
        (
            "[it] m = Add(h, c)\ny = LogSoftmax(m)",
            {"c": as_float32([0] * 15 + [FLOAT32_MIN])},
            Fp32Reason.CONSTANT_OVERFLOW,
        ),
        ("[it] y = Gemm <alpha = 1e-7> (h, w)", {}, Fp32Reason.CONSTANT_UNDERFLOW),
        ("[it] y = RandomNormalLike(h)", {}, Fp32Reason.RANDOM),
        ('[it] y = ScatterND <reduction = "add"> (h, c, h)', {"c": np.arange(6)[:, None]}, Fp32Reason.NO_KERNEL),
        ("[it] m = Mul(h, c)\ny = Floor(m)", {"c": as_float32(3)}, Fp32Reason.DISCONTINUOUS),
        ("[it] m = Mul(h, c)\ny = Sin(m)", {"c": as_float32(3)}, Fp32Reason.POSITION),
        ("e = Sin(h)\n[it] m = Relu(e)\ny = Exp(m)", {}, Fp32Reason.CAST_OVERHEAD),
    ],
)
def test_reasons(body, constants, reason):
    outcome = apply_pass(Fp16(), create_matmul_model(body, **constants))
    assert "it" in get_nodes_with_reason(outcome, reason)
    assert "first" in find_fp16_nodes(outcome.model)


def test_a_length_holds_the_layers_that_make_it_but_a_choice_among_scores_does_not():
    outcome = apply_pass(Fp16(), GRAPHS["length_from_a_layer"]()[0])
    assert "durations" in get_nodes_with_reason(outcome, Fp32Reason.SHAPE_COMPUTATION)
    routed = create_matmul_model("best = ArgMax <axis = 1, keepdims = 0> (h)\ny = Gather(w, best)")
    assert "first" in find_fp16_nodes(apply_pass(Fp16(), routed).model)


def test_an_image_that_is_rounded_to_bytes_does_not_hold_the_network():
    body = "bright = Mul(h, full)\nwhole = Round(bright)\ny = Cast <to = 2> (whole)"
    outcome = apply_pass(Fp16(), create_matmul_model(body, outputs="uint8[6,16] y", full=as_float32(255)))
    assert get_fp16_op_types(outcome.model) == ["MatMul"]


def test_a_plain_network_needs_two_casts():
    text = """g (float[N,3,8,8] x) => (float[N,16] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, k)
        b = BatchNormalization(a, one, one, one, one)
        c = Relu(b)
        d = GlobalAveragePool(c)
        e = Flatten(d)
        f = Gemm(e, w, one)
        y = Softmax(f)
    }"""
    outcome = apply_pass(
        Fp16(), parse_model(text, k=random_normal(0, 16, 3, 3, 3), w=create_weight(1), one=np.ones(16, np.float32))
    )
    assert outcome.counts == {"nodes_in_fp16": 7, "nodes_in_fp32": 0, "casts_added": 2}
    assert outcome.shares == {"weight_bytes_in_fp16": 1, "multiply_adds_in_fp16": 1}


def test_shares_count_multiply_adds_and_weights():
    text = """g (float[1,2,8,8] x, float[10,16] z) => (float[1,4,6,6] y, float[10,16] u) {
        y = Conv(x, k)
        u = MatMul(z, w)
    }"""
    outcome = apply_pass(
        Fp16(keep_ops=("MatMul",)), parse_model(text, k=random_normal(0, 4, 2, 3, 3), w=create_weight(1))
    )
    assert outcome.shares["multiply_adds_in_fp16"] == pytest.approx(144 * 18 / (144 * 18 + 160 * 16))
    assert outcome.shares["weight_bytes_in_fp16"] == pytest.approx(72 / (72 + 256))


def test_a_layer_in_fp32_stores_its_weights_in_fp16_unless_the_user_keeps_it():
    text = """g (float[2,32] x) => (float[2,32] y) {
        h = MatMul(x, w)
        powers = Exp(h)
        [wide] y = MatMul(powers, v)
    }"""
    proto = parse_model(text, w=create_weight(1, 32, 32), v=create_weight(2, 32, 32))
    outcome = apply_pass(Fp16(), proto)
    assert "wide" not in find_fp16_nodes(outcome.model)
    assert outcome.model.graph.initializers["v"].dtype == ir.DataType.FLOAT16
    assert apply_pass(Fp16(keep_nodes=("wide",)), proto).model.graph.initializers["v"].dtype == ir.DataType.FLOAT


def test_a_long_product_stays_only_where_the_target_sums_in_fp16():
    text = "g (float[1,16] x) => (float[1,2] y) { h = MatMul(x, w) \n [long] y = MatMul(h, v) }"
    proto = parse_model(text, w=create_weight(1, 16, 8192), v=create_weight(2, 8192, 2))
    assert "long" in find_fp16_nodes(apply_pass(Fp16(), proto).model)
    assert get_nodes_with_reason(apply_pass(Fp16(), proto, FP16_ACCUMULATION_TARGET), Fp32Reason.LONG_ACCUMULATION) == {
        "long"
    }


def test_layers_on_both_sides_of_an_unknown_operator_convert():
    body = "[magic] a = vendor.Relu(h)\nb = Relu(a)\n[second] y = MatMul(b, w)"
    outcome = apply_pass(Fp16(), create_matmul_model(body, domains=["vendor"]))
    assert {"first", "second"} <= find_fp16_nodes(outcome.model).keys()
    assert get_nodes_with_reason(outcome, Fp32Reason.UNKNOWN_OP_OR_TYPE) == {"magic"}
    assert outcome.model.graph.node("magic").inputs[0].dtype == ir.DataType.FLOAT


def test_a_quantized_unit_is_left_whole():
    body = """q = QuantizeLinear(h, step, zero)
        d = DequantizeLinear(q, step, zero)
        v = DequantizeLinear(packed, step, zero)
        [integer] m = MatMul(d, v)
        r = QuantizeLinear(m, step, zero)
        y = DequantizeLinear(r, step, zero)"""
    outcome = apply_pass(
        Fp16(), create_matmul_model(body, step=as_float32(0.05), zero=np.int8(0), packed=np.eye(16, dtype=np.int8))
    )
    assert list(find_fp16_nodes(outcome.model)) == ["first"]
    assert "integer" in get_nodes_with_reason(outcome, Fp32Reason.QUANTIZED)


def test_a_model_with_nothing_to_convert_fails_and_says_why():
    outcome = apply_pass(Fp16(), parse_model("g (float[4] x) => (float[4] y) { [grow] y = Exp(x) }"))
    assert not outcome.changed
    assert "Nothing" in outcome.failure
    assert "'grow'" in outcome.failure


def test_weights_that_do_not_fit_count_as_nothing_converted():
    proto = parse_model("g (float[2,32] x) => (float[2,32] y) { y = MatMul(x, w) }", w=create_weight(1, 32, 32) * 1e7)
    assert "65504" in apply_pass(Fp16(), proto).failure


def test_inputs_and_outputs_become_fp16_unless_they_need_fp32():
    text = """g (float[1,2,4,4] x, float[4] scales) => (float[1,2,H,W] y) {
        h = Conv(x, w)
        y = Resize(h, , scales)
    }"""
    outcome = apply_pass(Fp16(keep_io_types=False), parse_model(text, w=random_normal(0, 2, 2, 1, 1)))
    graph = outcome.model.graph
    assert [value.dtype.name for value in (*graph.inputs, *graph.outputs)] == ["FLOAT16", "FLOAT", "FLOAT16"]
    assert list_op_types(outcome.model) == ["Conv", "Resize"]
    assert any("'scales'" in note for note in outcome.notes)


CHAIN = '["/head/a"] a = MatMul(h, w)\n["/head/b[0]"] b = MatMul(a, w)\n["/tail"] y = Exp(b)'


@pytest.mark.parametrize(
    ("options", "half"),
    [
        ({"keep_nodes": ("/head/*",)}, {"first"}),
        ({"keep_nodes": ("/head/b[0]",)}, {"first", "/head/a"}),
        ({"keep_ops": ("MatMul",), "force_nodes": ("/head/a",)}, {"/head/a"}),
        ({"force_ops": ("Exp",)}, {"first", "/head/a", "/head/b[0]", "/tail"}),
    ],
)
def test_keeping_and_forcing(options, half):
    assert find_fp16_nodes(apply_pass(Fp16(**options), create_matmul_model(CHAIN)).model).keys() == half


def test_a_function_call_can_be_kept_by_its_name():
    proto, feed = GRAPHS["function_called_at_two_scales"]()
    outcome = apply_pass(Fp16(keep_nodes=("mild",)), proto)
    assert get_fp16_op_types(outcome.model) == ["MatMul", "MatMul"]
    assert not any(node.metadata_props for node in outcome.model.graph)
    assert compute_simulated_error(outcome.model, proto, feed) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_nodes": ("/heads/*",)}, "matches no node name"),
        ({"force_ops": ("Matmul",)}, "Did you mean 'MatMul'"),
        ({"keep_nodes": ("/head/*",), "force_nodes": ("*/a",)}, "both match the node '/head/a'"),
    ],
)
def test_wishes_that_cannot_be_met_are_errors(options, message):
    with pytest.raises(PassError, match=message):
        apply_pass(Fp16(**options), create_matmul_model(CHAIN))


def test_forcing_never_clamps_a_constant():
    with raises_code("forced_constant_overflow", match="'it'"):
        apply_pass(Fp16(force_ops=("Mul",)), create_matmul_model("[it] y = Mul(h, c)", c=as_float32(1e6)))


def test_a_deep_chain_needs_no_recursion():
    steps = "\n".join(f"v{n + 1} = {'Relu' if n % 2 else 'Neg'}(v{n})" for n in range(1500))
    proto = create_matmul_model(
        f"v0 = Abs(h)\n{steps}\nwhole = Cast <to = 7> (v1500)\ny = Gather(table, whole)", table=as_float32([1, 2])
    )
    outcome = apply_pass(Fp16(force_nodes=("first",)), proto)
    assert len(get_nodes_with_reason(outcome, Fp32Reason.SHAPE_COMPUTATION)) == 1502
    assert compute_simulated_error(outcome.model, proto, create_row_feed()) == 0

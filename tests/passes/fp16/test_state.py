"""State that the caller feeds back stays in fp32, and feed-forward models of the same shapes still convert."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from burnish.passes.fp16 import Fp16
from burnish.passes.simulation import simulate_rounding
from support.fp16 import FP16_ACCUMULATION_TARGET, as_float32, as_int64, create_weight, find_fp16_nodes
from support.models import apply_pass, compute_relative_l2_error, parse_model, random_normal

SIGNATURE = "g (float[1,8] x, float[1,16] a) => (float[1,4] y, float[1,16] b)"
DRIVE = "[drive] u = MatMul(x, w)\nf = Relu(u)"
READOUT = "[readout] y = MatMul(b, head)"
ROTATION = as_float32(np.linalg.qr(random_normal(5, 16, 16))[0] * 0.9995)
UPDATES = {
    "moving_average": ("d = Sub(f, a)\ni = Mul(d, rate)\nb = Add(a, i)", {"rate": as_float32(0.001)}),
    "leaky_integrator": (
        "k = Mul(a, decay)\ni = Mul(f, rate)\nb = Add(k, i)",
        {"decay": as_float32(0.9995), "rate": as_float32(5e-4)},
    ),
    "accumulator": ("i = Mul(f, rate)\nb = Add(a, i)", {"rate": as_float32(100)}),
    "linear_system": ("k = MatMul(a, transition)\nb = Add(k, f)", {"transition": ROTATION}),
    "gated_cell": (
        "l = Gemm(a, v, bias)\nz = Sigmoid(l)\nt = Tanh(f)\nd = Sub(t, a)\ni = Mul(z, d)\nb = Add(a, i)",
        {"v": create_weight(2), "bias": as_float32([-7] * 16)},
    ),
}


def run_steps(model, frames):
    runner = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    state = np.zeros((1, 16), np.float32)
    for frame in frames:
        output, state = runner.run(None, {"x": frame, "a": state})
    return output


def get_state_nodes(outcome):
    return {name for record in outcome.coverage if record.kind == "state" for name in record.nodes}


@pytest.mark.parametrize("name", UPDATES)
def test_rounding_error_does_not_accumulate_in_fed_back_state(name):
    update, constants = UPDATES[name]
    proto = parse_model(
        f"{SIGNATURE} {{ {DRIVE}\n{update}\n{READOUT} }}",
        w=create_weight(1, 8),
        head=create_weight(3, 16, 4),
        **constants,
    )
    outcome = apply_pass(Fp16(), proto)
    frames = random_normal(0, 3000, 1, 8, scale=0.1) + 1
    assert "drive" in find_fp16_nodes(outcome.model)
    assert get_state_nodes(outcome)
    actual = run_steps(ir.to_proto(simulate_rounding(outcome.model, FP16_ACCUMULATION_TARGET)), frames)
    assert compute_relative_l2_error(actual, run_steps(proto, frames)) < 0.005


@pytest.mark.parametrize(
    ("update", "transition"),
    [("b = Add(k, u)", ROTATION), ("s = Add(k, u)\nb = Tanh(s)", create_weight(2))],
    ids=["linear", "elman"],
)
def test_state_that_is_the_only_output_keeps_its_transition_matrix(update, transition):
    text = f"""g (float[1,8] x, float[1,16] a) => (float[1,16] b) {{
        [drive] u = MatMul(x, w)
        [transition] k = MatMul(a, v)
        {update}
    }}"""
    outcome = apply_pass(Fp16(), parse_model(text, w=create_weight(1, 8), v=transition))
    assert find_fp16_nodes(outcome.model).keys() == {"drive"}
    assert outcome.model.graph.initializers["v"].dtype == ir.DataType.FLOAT


def test_lstm_states_packed_in_one_input_are_found():
    text = """g (float[1,1,16] x, float[2,1,16] a) => (float[1,1,4] y, float[2,1,16] b) {
        [drive] u = MatMul(x, w)
        first, second = Split<axis=0>(a, sizes)
        [cell] all, hidden, cell = LSTM<hidden_size=16>(u, lw, lr, , , first, second)
        b = Concat<axis=0>(hidden, cell)
        [readout] y = MatMul(hidden, head)
    }"""
    weights = {
        "w": create_weight(1),
        "head": create_weight(3, 16, 4),
        "lw": random_normal(1, 1, 64, 16),
        "lr": random_normal(2, 1, 64, 16),
    }
    outcome = apply_pass(Fp16(), parse_model(text, opset=17, sizes=as_int64([1, 1]), **weights))
    assert "cell" in get_state_nodes(outcome)
    assert find_fp16_nodes(outcome.model).keys() == {"drive", "readout"}


@pytest.mark.parametrize("extra_input", ["", ", float[1,4,8,8] mask"])
def test_a_residual_image_model_converts(extra_input):
    text = f"""g (float[1,4,8,8] x {extra_input}) => (float[1,4,8,8] y) {{
        [first] h = Conv<pads=[1,1,1,1]>(x, w)
        r = {"Mul(h, mask)" if extra_input else "Relu(h)"}
        [second] d = Conv<pads=[1,1,1,1]>(r, w)
        y = Add(x, d)
    }}"""
    outcome = apply_pass(Fp16(), parse_model(text, w=random_normal(1, 4, 4, 3, 3, scale=0.2)))
    assert outcome.shares["multiply_adds_in_fp16"] == outcome.shares["weight_bytes_in_fp16"] == 1


def test_a_cache_that_concat_grows_is_not_state():
    text = """g (float[1,16] x, float[past,16] keys, float[past,16] values)
        => (float[1,16] y, float[total,16] all_keys, float[total,16] all_values) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        all_keys = Concat<axis=0>(keys, k)
        all_values = Concat<axis=0>(values, v)
        transposed = Transpose(all_keys)
        scores = MatMul(q, transposed)
        probabilities = Softmax(scores)
        mixed = MatMul(probabilities, all_values)
        y = Add(x, mixed)
    }"""
    outcome = apply_pass(Fp16(), parse_model(text, wq=create_weight(1), wk=create_weight(2), wv=create_weight(3)))
    assert outcome.coverage == ()
    assert outcome.shares["multiply_adds_in_fp16"] == 1


def test_a_denoiser_with_a_second_input_and_output_converts():
    text = """g (float[1,4,8,8] x, float[1] sigma) => (float[1,4,8,8] y, float[1,4,8,8] noise) {
        h = Conv<pads=[1,1,1,1]>(x, w)
        r = Mul(h, sigma)
        noise = Conv<pads=[1,1,1,1]>(r, w)
        y = Sub(x, noise)
    }"""
    assert (
        apply_pass(Fp16(), parse_model(text, w=random_normal(1, 4, 4, 3, 3, scale=0.2))).shares["multiply_adds_in_fp16"]
        == 1
    )


def test_a_layer_that_no_other_input_drives_is_not_state():
    text = """g (float[1,16] x, float[1,4] offset) => (float[1,16] h, float[1,4] y) {
        h = MatMul(x, w)
        p = MatMul(h, head)
        y = Add(p, offset)
    }"""
    assert (
        apply_pass(Fp16(), parse_model(text, w=create_weight(1), head=create_weight(3, 16, 4))).shares[
            "multiply_adds_in_fp16"
        ]
        == 1
    )


def test_a_cell_that_token_ids_drive_is_state():
    text = """g (int64[1] token, float[1,16] a) => (float[1,4] y, float[1,16] b) {
        e = Gather(table, token)
        [transition] k = MatMul(a, v)
        s = Add(k, e)
        b = Tanh(s)
        y = MatMul(b, head)
    }"""
    outcome = apply_pass(
        Fp16(), parse_model(text, table=create_weight(1, 50), v=create_weight(2), head=create_weight(3, 16, 4))
    )
    assert "transition" in get_state_nodes(outcome)


def test_state_keeps_its_type_when_the_other_inputs_become_fp16():
    update, constants = UPDATES["moving_average"]
    proto = parse_model(
        f"{SIGNATURE} {{ {DRIVE}\n{update}\n{READOUT} }}",
        w=create_weight(1, 8),
        head=create_weight(3, 16, 4),
        **constants,
    )
    graph = apply_pass(Fp16(keep_io_types=False), proto).model.graph
    assert {value.name for value in (*graph.inputs, *graph.outputs) if value.dtype == ir.DataType.FLOAT16} == {"x"}

"""Small graphs with subgraphs, sequences, functions and other domains, which a careless fp16 conversion breaks."""

import numpy as np

from support.fp16 import ModelBuilderRegistry, as_float32, as_int64, create_matmul_model, create_row_feed
from support.models import random_normal

GRAPHS = ModelBuilderRegistry()


@GRAPHS.register_builder
def scan_with_a_running_total():
    body = """total, y = Scan <num_scan_inputs = 1, body = step (float[16] sum, float[16] row)
                                                             => (float[16] more, float[16] out) {
            mixed = MatMul(row, w)
            more = Add(sum, mixed)
            out = Tanh(mixed)
        }> (start, h)"""
    return create_matmul_model(
        body, outputs="float[16] total, float[6,16] y", start=np.full(16, 5000, np.float32)
    ), create_row_feed()


@GRAPHS.register_builder
def loop_of_small_steps():
    body = """y = Loop(trips, go, h) <body = step (int64 i, bool c, float[6,16] s) => (bool c2, float[6,16] s2) {
            c2 = Identity(c)
            nudge = Mul(s, rate)
            s2 = Add(s, nudge)
        }>"""
    return create_matmul_model(body, trips=as_int64(200), go=np.array(True), rate=as_float32(3e-4)), create_row_feed()


@GRAPHS.register_builder
def norm_in_a_nested_branch():
    body = """y = If(go) <then_branch = outer () => (float[6,16] a) {
            a = If(go) <then_branch = inner () => (float[6,16] b) {
                again = MatMul(h, w)
                squares = Mul(again, again)
                b = Sqrt(squares)
            }, else_branch = other () => (float[6,16] c) { c = Identity(h) }>
        }, else_branch = none () => (float[6,16] d) { d = Neg(x) }>"""
    return create_matmul_model(body, inputs=", bool go"), create_row_feed(400) | {"go": np.array(True)}


@GRAPHS.register_builder
def sequence_of_tensors():
    body = """pieces = SplitToSequence <axis = 0> (h)
        bent = Tanh(h)
        more = SequenceInsert(pieces, bent)
        last = SequenceAt(more, minus_one)
        y = MatMul(last, w)
        joined = ConcatFromSequence <axis = 0> (more)"""
    return create_matmul_model(
        body, outputs="float[6,16] y, float[12,16] joined", minus_one=as_int64(-1)
    ), create_row_feed()


@GRAPHS.register_builder
def function_called_at_two_scales():
    function = """<domain: "own", opset_import: ["" : 16]>
    Stretch <factor> (v) => (out) {
        by = Constant <value_float: float = @factor> ()
        out = Mul(v, by)
    }"""
    body = """[mild] a = own.Stretch <factor = 2.0> (h)
        b = MatMul(a, w)
        [wild] y = own.Stretch <factor = 1000000.0> (b)"""
    return create_matmul_model(body, trailing_text=function, domains=["own"]), create_row_feed()


@GRAPHS.register_builder
def contrib_operators():
    body = """bent = com.microsoft.BiasGelu(h, shift)
        normed = com.microsoft.SkipLayerNormalization(bent, x, gain, shift)
        quick = com.microsoft.QuickGelu(normed)
        y = com.microsoft.FusedMatMul <transB = 1> (quick, w)"""
    return create_matmul_model(
        body, domains=["com.microsoft"], gain=1 + random_normal(2, 16) / 9, shift=random_normal(3, 16)
    ), create_row_feed()


@GRAPHS.register_builder
def classical_scaler():
    body = "scaled = ai.onnx.ml.Scaler <offset = [0.5], scale = [2.0]> (h)\ny = MatMul(scaled, w)"
    return create_matmul_model(body, domains=["ai.onnx.ml"]), create_row_feed()


@GRAPHS.register_builder
def doubles_and_cast_like():
    body = """wide = Cast <to = 11> (h)
        twice = Add(wide, wide)
        back = CastLike(twice, h)
        half = CastLike(point_five, back)
        again = Mul(back, half)
        y = MatMul(again, w)"""
    return create_matmul_model(body, point_five=np.array(0.5)), create_row_feed()


@GRAPHS.register_builder
def weight_shared_with_an_index():
    body = """picked = Gather(w, zero)
        scaled = Mul(picked, many)
        sizes = Abs(scaled)
        index = Cast <to = 7> (sizes)
        found = Gather(table, index)
        y = Add(h, found)"""
    return create_matmul_model(
        body, zero=as_int64(0), many=as_float32(5000), table=random_normal(4, 8000)
    ), create_row_feed()

"""Each rule on a graph that it should change, and on its neighbours that it must not."""

from typing import get_args

import numpy as np
import pytest

from burnish.passes.cleanup import RuleName
from burnish.passes.cleanup.rewrite_driver import RULES
from support.cleanup import SLICE_END, make_int64_array, run_checked_cleanup
from support.models import list_op_types, parse_model, random_normal

WEIGHTS = {
    **{
        name: make_int64_array(value)
        for name, value in {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "end": SLICE_END, "back": -1}.items()
    },
    **{name: np.float32(value) for name, value in {"zero": 0, "one": 1, "two": 2, "tiny": 1e-8}.items()},
    "nearly_one": np.float32(1.000005),
    "first": np.int64(0),
    "second": np.int64(1),
    "yes": np.array(True),
    "front": make_int64_array(-SLICE_END),
    "flat": make_int64_array(-1, 6),
    "copy": make_int64_array(0, 2, -1),
    "no_pads": make_int64_array(0, 0, 0, 0, 0, 0),
    "pads": make_int64_array(0, 0, 1, 0, 0, 2),
    "crop": make_int64_array(0, 0, -1, 0, 0, 0),
    "shift": make_int64_array(0, 0, 1, 0, 0, -1),
    "nothing": np.zeros((1, 4, 0), np.float32),
    "ones4d": np.ones((1, 1, 1, 1), np.float32),
    "w": random_normal(1, 4, 4, 3),
    "twin": random_normal(1, 4, 4, 3),
    "matrix": random_normal(2, 6, 6),
    "row": random_normal(3, 6),
    "channel": random_normal(4, 4, 1),
    "c": np.abs(random_normal(5, 4)) + 0.5,
}

# The rule, the body of a graph from `float[N, 4, 6] x` to y, the rank of y, and the operators that remain.
CHANGED = [
    ("dead_code", "h = Exp(x) unused = Neg(h) y = Relu(x)", 3, "Relu"),
    ("duplicate_weights", "a = Conv(x, w) y = Conv(a, twin)", 3, "Conv Conv"),
    ("constant_nodes", "k = Constant <value_float = 0.5> () y = Mul(x, k)", 3, "Mul"),
    ("fold_constants", "a = Exp(row) b = Add(a, two) d = Tanh(b) y = Mul(x, d)", 3, "Mul"),
    ("common_subexpressions", "a = Add(x, row) b = Add(row, x) y = Mul(a, b)", 3, "Add Mul"),
    ("identity", "a = Identity(x) b = Relu(a) y = Identity(b)", 3, "Relu"),
    ("inference_dropout", "a = Dropout(x) y = Relu(a)", 3, "Relu"),
    ("no_op_cast", "a = Cast <to = 1> (x) y = Relu(a)", 3, "Relu"),
    ("no_op_reshape", "s = Shape(x) a = Expand(x, s) y = Relu(a)", 3, "Relu"),
    ("no_op_transpose", "a = Transpose(x) b = Transpose(a) y = Relu(b)", 3, "Relu"),
    ("no_op_slice", "a = Slice(x, i0, end, i0) y = Relu(a)", 3, "Relu"),
    ("no_op_pad", "a = Pad(x, no_pads) y = Relu(a)", 3, "Relu"),
    ("single_operand", "a = Concat <axis = 0> (x) b = Sum(a) y = Relu(b)", 3, "Relu"),
    ("empty_concat_input", "a = Slice(x, i0, i0, i2) y = Concat <axis = 2> (x, a, x)", 3, "Concat"),
    ("constant_where", "a = Where(yes, x, zero) y = Relu(a)", 3, "Relu"),
    ("neutral_operand", "a = Mul(one, x) b = Add(a, zero) y = Relu(b)", 3, "Relu"),
    ("needless_expand", "s = Shape(x) a = Expand(row, s) y = Add(x, a)", 3, "Add"),
    ("cast_like", "k = CastLike(i2, x) y = Mul(x, k)", 3, "Mul"),
    ("known_sizes", "s = Shape(x) n = Gather(s, second) k = Cast <to = 1> (n) y = Div(x, k)", 3, "Div"),
    (
        "same_sizes",
        "h = Exp(x) s = Shape(x) t = Shape(h) a = Add(s, t) y = ConstantOfShape(a)",
        3,
        "Shape Add ConstantOfShape",
    ),
    (
        "gather_sizes",
        """n = Shape <end = 1> (x) a = Concat <axis = 0> (n, i0, i0, i0, i0, i1) b = Slice(a, back, front, i0, back)
        d = Unsqueeze(b, i0) e = Reshape(d, back) y = Pad(x, e)""",
        3,
        "Shape Concat Pad",
    ),
    ("reshape_target", "n = Shape <end = 1> (x) s = Concat <axis = 0> (n, back) y = Reshape(x, s)", 2, "Reshape"),
    ("cast_chain", "a = Cast <to = 11> (x) b = Cast <to = 1> (a) y = Relu(b)", 3, "Relu"),
    ("transpose_chain", "a = Transpose <perm = [1, 0, 2]> (x) y = Transpose <perm = [0, 2, 1]> (a)", 3, "Transpose"),
    ("transposed_activation", "a = Transpose(x) b = Elu <alpha = 0.5> (a) y = Transpose(b)", 3, "Elu"),
    ("reshape_chain", "a = Reshape(x, flat) y = Reshape(a, copy)", 3, "Reshape"),
    ("reshape_chain", "a = Unsqueeze(x, i0) y = Unsqueeze(a, back)", 5, "Unsqueeze"),
    ("slice_chain", "a = Slice(x, i1, end, i2) b = Slice(a, i1, i3, i2) y = Slice(b, i1, end, i0)", 3, "Slice"),
    ("pad_chain", "a = Pad(x, pads, two) y = Pad(a, pads, two)", 3, "Pad"),
    ("concat_chain", "a = Concat <axis = 2> (x, x) y = Concat <axis = -1> (a, x)", 3, "Concat"),
    ("gather_unsqueeze", "a = Gather <axis = 1> (x, second) y = Unsqueeze(a, i1)", 3, "Gather"),
    ("negation_chain", "a = Less(x, zero) b = Not(a) y = Where(b, x, two)", 3, "Less Where"),
    ("sequence_element", "h = Exp(x) s = SequenceConstruct(x, h) y = SequenceAt(s, second)", 3, "Exp"),
    ("batch_norm_into_layer", "a = Conv(x, w) y = BatchNormalization(a, c, c, c, c)", 3, "Conv"),
    ("scale_into_layer", "a = ConvTranspose <group = 4> (x, w) y = Div(a, two)", 3, "ConvTranspose"),
    ("scale_into_layer", "a = BatchNormalization(x, c, c, c, c) y = Mul(channel, a)", 3, "BatchNormalization"),
    (
        "scale_into_layer",
        "a = InstanceNormalization(x, c, c) b = Mul(a, channel) y = Add(b, channel)",
        3,
        "InstanceNormalization",
    ),
    ("bias_into_layer", "a = Conv(x, w, c) y = Sub(a, channel)", 3, "Conv"),
    ("scale_into_projection", "a = MatMul(x, matrix) b = Transpose(a) y = Div(b, two)", 3, "MatMul Transpose"),
    ("bias_into_projection", "a = MatMul(x, matrix) b = Add(a, row) y = Add(channel, b)", 3, "MatMul Add"),
    ("matmul_add", "a = Reshape(x, flat) b = MatMul(a, matrix) y = Add(row, b)", 2, "Reshape Gemm"),
    ("transpose_into_gemm", "a = Reshape(x, flat) b = Transpose(a) y = Gemm(b, a)", 2, "Reshape Gemm"),
    ("pad_into_conv", "a = Pad(x, pads) y = Conv <pads = [1, 0]> (a, w)", 3, "Conv"),
]

LEFT_ALONE = [
    ("y = Identity(x)", 3),
    ("a = Add(x, tiny) y = Div(x, a)", 3),
    ("a = Mul(x, nearly_one) y = Relu(a)", 3),
    ("a = Mul(x, ones4d) y = Relu(a)", 4),
    ("a = Mul(x, zero) b = Add(a, zero) d = Neg(b) y = Div(one, d)", 3),
    ("a = Sub(zero, x) y = Relu(a)", 3),
    ("a = Cast <to = 10> (x) y = Cast <to = 1> (a)", 3),
    ("a = Cast <to = 7> (x) y = Cast <to = 1> (a)", 3),
    ("a = Cast <to = 7> (x) b = Cast <to = 1> (a) d = Cast <to = 11> (b) e = Neg(d) y = Cast <to = 1> (e)", 3),
    ("a = Slice(x, back, front, i2, back) y = Relu(a)", 3),
    ("a = Pad(x, shift) y = Relu(a)", 3),
    ("a = Pad(x, crop) y = Pad(a, pads)", 3),
    ("a = Pad(x, pads, two) y = Pad(a, pads)", 3),
    ('a = Pad <mode = "edge"> (x, pads) y = Conv(a, w)', 3),
    ("a = Pad(x, pads, one) y = Conv(a, w)", 3),
    ('a = Pad(x, pads) y = Conv <auto_pad = "SAME_UPPER"> (a, w)', 3),
    ("a = Conv(x, w) y = Mul(a, c)", 3),
    ("a = Conv(x, w) y = Div(two, a)", 3),
    ("a = Conv(x, w) y = Div(a, zero)", 3),
    ("a = Conv(x, w) b = Mul(a, two) y = Add(a, b)", 3),
    ("a = MatMul(x, matrix) y = Add(a, row)", 3),
    ("a = Elu <alpha = 0.5> (x) b = Elu(x) y = Sub(a, b)", 3),
    ("a = Sub(x, row) b = Sub(row, x) y = Mul(a, b)", 3),
    ("a = Concat <axis = 1> (x, x) y = Concat <axis = 2> (a, a)", 3),
]


def create_model(body, rank):
    used = {
        name: array
        for name, array in WEIGHTS.items()
        if name in body.replace(",", " ").replace("(", " ").replace(")", " ").split()
    }
    return parse_model(f"g (float[N,4,6] x) => (float[{','.join('?' * rank)}] y) {{ {body} }}", **used)


@pytest.mark.parametrize(("name", "body", "rank", "left"), CHANGED, ids=[case[0] for case in CHANGED])
def test_a_rule_applies_is_counted_and_can_be_switched_off(name, body, rank, left):
    outcome = run_checked_cleanup(create_model(body, rank))
    assert list_op_types(outcome.model) == left.split()
    assert outcome.counts[name] > 0
    assert name not in run_checked_cleanup(create_model(body, rank), skip=(name,)).counts


@pytest.mark.parametrize(("body", "rank"), LEFT_ALONE)
def test_what_only_looks_redundant_is_unchanged(body, rank):
    assert not run_checked_cleanup(create_model(body, rank)).changed


@pytest.mark.parametrize(("start", "end"), [(-9, -SLICE_END), (2, SLICE_END)])
def test_a_backward_slice_that_the_specification_leaves_in_doubt_folds_as_the_runtime_has_it(start, end):
    text = "g () => (float[?] y, int64[1] size) { y = Slice(row, start, end, axis, back) size = Shape(y) }"
    run_checked_cleanup(
        parse_model(
            text,
            row=random_normal(0, 6),
            start=make_int64_array(start),
            end=make_int64_array(end),
            axis=make_int64_array(0),
            back=make_int64_array(-1),
        )
    )


def test_the_names_that_can_be_skipped_are_those_of_the_rules():
    whole_model = {"local_functions", "dead_code", "duplicate_weights", "constant_regions", "transposed_activation"}
    assert set(get_args(RuleName)) == {rule.name for rule in RULES} | whole_model


def test_with_every_rule_off_nothing_changes():
    for _, body, rank, _ in CHANGED[:8]:
        proto = create_model(body, rank)
        outcome = run_checked_cleanup(proto, skip=get_args(RuleName))
        assert not outcome.changed
        assert len(outcome.model.graph) == len(proto.graph.node)


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_chains_are_written_as_the_opset_spells_them(opset):
    def lists(**values):
        return " <" + ", ".join(f"{name} = {value}" for name, value in values.items()) + "> "

    pad = "Pad <pads = [0, 1, 0, 1]> ({})" if opset < 11 else "Pad({}, pads)"
    cut = f"Slice{lists(starts=[1], ends=[5], axes=[1])}({{}})" if opset < 10 else "Slice({}, one, five, one)"
    widen = "Unsqueeze <axes = [1]> ({})" if opset < 13 else "Unsqueeze({}, one)"
    steps = [pad, pad, cut, cut, widen, widen]
    body = " ".join(f"v{index + 1} = {step.format(f'v{index}')}" for index, step in enumerate(steps))
    text = f"g (float[N,6] v0) => (float[N,1,1,3] v6) {{ {body} }}"
    proto = parse_model(
        text, opset=opset, pads=make_int64_array(0, 1, 0, 1), one=make_int64_array(1), five=make_int64_array(5)
    )
    assert list_op_types(run_checked_cleanup(proto).model) == ["Pad", "Slice", "Unsqueeze"]


@pytest.mark.parametrize(
    ("layer", "shape", "weight"),
    [
        ("Conv <group = 2>", "N,4,5,5", (6, 2, 3, 3)),
        ("ConvTranspose <strides = [2]>", "N,4,5", (4, 6, 3)),
        ("ConvTranspose <group = 2>", "N,4,5,5", (4, 3, 16, 16)),
        ("Gemm <alpha = 0.5, beta = 2.0>", "N,6", (6, 6)),
        ("Gemm <transB = 1>", "N,4", (6, 4)),
    ],
)
def test_batch_norm_scales_the_output_channels_of_each_layout(layer, shape, weight):
    rank = shape.count(",") + 1
    text = f"""g (float[{shape}] x) => (float[{",".join("?" * rank)}] y) {{
        [layer] h = {layer} (x, w, b)
        y = BatchNormalization <epsilon = 0.1> (h, gamma, beta, mean, variance)
    }}"""
    vectors = {name: random_normal(seed, 6) for seed, name in enumerate(["b", "gamma", "beta", "mean"])}
    outcome = run_checked_cleanup(
        parse_model(text, w=random_normal(9, *weight), variance=np.abs(random_normal(8, 6)), **vectors)
    )
    assert [node.name for node in outcome.model.graph] == ["layer"]

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.base import PassError
from burnish.passes.graph import lazy_tensors
from burnish.passes.opset import Opset
from support.cleanup import RandomGraphBuilder, assert_same_results, generate_feeds, make_int64_array
from support.models import NoEvalContext, apply_pass, parse_model, random_normal, to_ir

WEIGHTS = {
    "w": random_normal(0, 8, 4, 3, 3),
    "row": random_normal(1, 6),
    "second": make_int64_array(1),
    "fourth": make_int64_array(3),
    "larger": np.float32([1, 1, 1.5, 3]),
    "smaller": np.float32([1, 1, 0.6, 0.7]),
    "mixed": np.float32([1, 1, 1.7, 0.7]),
}


def create_model(body, opset):
    return parse_model(
        f"g (float[N,4,5,6] x) => (float[N,?,?,?] y) {{ {body} }}", opset=opset, ir_version=11, **WEIGHTS
    )


@pytest.mark.parametrize(
    ("body", "source", "version"),
    [
        ("h = Conv(x, w) y = ReduceMean <axes = [1]> (h)", 11, 21),
        ("h = Conv(x, w) y = ReduceMean(h, second)", 21, 11),
        ("y = Softmax(x)", 11, 13),
        ("y = Softmax <axis = 1> (x)", 13, 11),
        ("y = Hardmax(x)", 13, 9),
        ("y = Upsample(x, larger)", 9, 13),
        ("y = Resize(x, smaller)", 10, 13),
        ("y = Resize(x, mixed)", 10, 19),
        ('y = Resize <mode = "linear"> (x, mixed)', 10, 13),
        ("rest, y = Split <axis = 2, num_outputs = 2> (x)", 18, 17),
        ("rest, y = Split <axis = 2, num_outputs = 2> (x)", 18, 11),
        ("rest, y = Split <num_outputs = 2> (x)", 18, 13),
        ("y, rest = Split <num_outputs = 2> (x)", 18, 11),
        ("k = Slice(mixed, second, fourth) y = Resize <axes = [-1, 2]> (x, , k)", 18, 11),
        ("y = Resize <axes = [3]> (x, , , fourth)", 18, 13),
        (
            "h = Slice(x, second, fourth, fourth) c = ReduceMean <keepdims = 0> (h, second) s = Sin(c) "
            "y = RotaryEmbedding <rotary_embedding_dim = 4> (x, c, s)",
            23,
            11,
        ),
        ("twice = Concat <axis = 0> (x, x) rest, y = Split(twice)", 17, 11),
        ("s = Shape <start = -2> (x) e = Expand(row, s) y = Add(x, e)", 17, 13),
        ("a = Constant <value_ints = [1]> () u = Unsqueeze(x, a) y = Squeeze(u, a)", 17, 11),
        ("y = LayerNormalization <epsilon = 0.1> (x, row, row)", 17, 13),
        ("y = Mish(x)", 18, 17),
        ("y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x)", 20, 17),
        ('g = Slice(x, second, fourth, fourth) y = GridSample <mode = "cubic"> (x, g)', 20, 17),
        ("y = RMSNormalization(x, row)", 23, 20),
        ("s = Shape(x) y = Reshape <allowzero = 1> (x, s)", 20, 13),
        ("y = HardSwish(x)", 20, 13),
        ("y = Celu <alpha = 2.0> (x)", 20, 11),
        ("y = Swish(x)", 24, 13),
        ("y = GroupNormalization <num_groups = 2> (x, larger, mixed)", 21, 13),
        ("y = GroupNormalization <num_groups = 2> (x, larger, mixed)", 21, 18),
        ("y = Attention <is_causal = 1> (x, x, x)", 23, 11),
        ("y = Trilu(x)", 20, 11),
        ("k = Squeeze(second) y = Trilu <upper = 0> (x, k)", 20, 13),
        ("m = GreaterOrEqual(x, row) b = ReduceMax(m, second) y = CastLike(b, x)", 20, 11),
        ("y = ReduceSum <noop_with_empty_axes = 1> (x)", 20, 11),
        ("p = Concat <axis = 0> (second, fourth) y = Pad(x, p, , fourth)", 20, 13),
        ('y = Resize <mode = "linear", antialias = 0> (x, , mixed)', 20, 11),
        ("s = Shape(x) y = Resize(x, , , s)", 20, 11),
        ("s = Shape(x) a = Max(s, second) b = Min(a, s) c = Clip(b, second) y = Reshape(x, c)", 20, 11),
        ("g = Slice(x, second, fourth, fourth) y = DFT(g)", 20, 17),
        ("y = Pow(x, fourth)", 20, 11),
        ("y, mask = Dropout(x)", 20, 11),
        ('y = Einsum <equation = "bhqd,bhkd->bkhq"> (x, x)', 20, 11),
        ('h = Einsum <equation = "bhqd,d->qbh"> (x, row) y = Einsum <equation = "qbh,d->bhqd"> (h, row)', 20, 11),
        ("h = Cast <to = 11> (x) s = CastLike(row, h) n = LayerNormalization(h, s) y = CastLike(n, x)", 20, 13),
        ('h = Gelu(x) y = Gelu <approximate = "tanh"> (h)', 20, 17),
    ],
)
def test_results_interface_and_names_survive(body, source, version):
    proto = create_model(body, source)
    names = {node.name for node in to_ir(proto).graph if node.outputs[-1].name == "y"}
    result = ir.to_proto(apply_pass(Opset(version=version), proto).model)
    assert [(opset.domain, opset.version) for opset in result.opset_import] == [("", version)]
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)
    assert names <= {node.name for node in result.graph.node}
    assert_same_results(proto, result, generate_feeds(proto))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_results_at_opset_11(seed):
    proto = RandomGraphBuilder(seed).build_model()
    result = apply_pass(Opset(version=11), proto).model
    assert_same_results(proto, result, [{"x": random_normal(seed, 7, 11, 4, scale=3)}])


def test_local_functions_and_subgraphs_are_converted():
    text = """g (float[N,4] x, bool pick) => (float[N,1] y) {
        h = local.Spread(x)
        y = If(pick) <then_branch = a () => (float[N,1] p) { p = ReduceMax <axes = [1]> (x) },
                      else_branch = b () => (float[N,1] q) { q = Softmax(h) }>
    }
    <domain: "local", opset_import: ["" : 17]>
    Spread (v) => (out) { out = ReduceL2 <axes = [1]> (v) }"""
    proto = parse_model(text, domains=["local"])
    for version in (16, 18):
        assert_same_results(proto, apply_pass(Opset(version=version), proto).model, generate_feeds(proto))


def test_weights_are_not_read_and_metadata_stays():
    source = to_ir(create_model("y = Conv(x, w)", 13))
    source.metadata_props["labels"] = "cat, dog"
    unread = lazy_tensors.create_lazy_tensor(
        lambda: pytest.fail("The weight was read."), ir.DataType.FLOAT, (8, 4, 3, 3)
    )
    source.graph.initializers["w"].const_value = unread
    result = Opset(version=21).run(source, NoEvalContext()).model
    assert result.graph.initializers["w"].const_value is unread
    assert result.metadata_props == {"labels": "cat, dog"}


def test_the_same_opset_changes_nothing():
    assert not apply_pass(Opset(version=17), parse_model("g (float x) => (float y) { y = Relu(x) }")).changed


@pytest.mark.parametrize(("version", "ir_version"), [(11, 6), (13, 7), (15, 8), (20, 9)])
def test_the_ir_version_is_the_lowest_for_the_opset(version, ir_version):
    assert apply_pass(Opset(version=version), create_model("y = Relu(x)", 20)).model.ir_version == ir_version


def test_a_new_element_type_keeps_the_ir_version_that_it_needs():
    proto = create_model("y = Relu(x)", 21)
    proto.graph.initializer.append(onnx.helper.make_tensor("packed", onnx.TensorProto.INT4, [2], [1, 2]))
    assert apply_pass(Opset(version=13), proto).model.ir_version == 10


@pytest.mark.parametrize(
    ("body", "source", "version", "message"),
    [
        ("[warp] y = GridSample(x, x)", 20, 13, "node 'warp' (GridSample) cannot be converted to opset 13. That opset"),
        ("y = Resize <antialias = 1> (x, , smaller)", 20, 13, "That opset has no `antialias: 1`"),
        ('y = ScatterElements <reduction = "max"> (x, second, x)', 18, 16, "That opset has no `reduction: max`"),
        ("y = RoiAlign(x, x, second)", 16, 13, "no `coordinate_transformation_mode: half_pixel`"),
        ("y = QuantizeLinear(x, larger)", 13, 11, "one scale for the whole tensor"),
        ("[zoom] y = Resize(x, , larger)", 13, 10, "node 'zoom' (Resize)"),
        ("s = Shape(x) y, z = Split(x, s)", 18, 11, "fix_shapes"),
        ("s = SequenceConstruct(x) c = Identity(s) y = ConcatFromSequence <axis = 0> (c)", 17, 13, "no sequence"),
        ("y = Relu(x)", 17, 999, "knows opsets up to"),
    ],
)
def test_a_refusal_names_its_cause(body, source, version, message):
    with pytest.raises(PassError, match=re.escape(message)):
        apply_pass(Opset(version=version), create_model(body, source))

"""ConvTranspose among other nodes: stored weights, subgraphs, functions and neighbours."""

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.conv_transpose import ConvTranspose
from burnish.passes.graph import traversal
from support.conv_transpose import (
    DECOMPOSITIONS,
    assert_same_outputs,
    create_feed,
    create_layer_model,
    create_target,
    get_unsupported_reasons,
)
from support.models import NoEvalContext, apply_pass, list_op_types, parse_model, random_normal, to_ir

UP = "ConvTranspose <strides = [2], pads = [1, 1], output_padding = [1]>"


def list_stored_types(model):
    return {tensor.dtype.name for _, tensor in traversal.iter_initializers(model) if len(tensor.shape) == 3}


@pytest.mark.parametrize("form", DECOMPOSITIONS)
def test_an_fp16_layer_stays_fp16(form):
    proto = parse_model(
        f"g (float16[1, 2, n] x) => (float16[1, 3, m] y) {{ y = {UP} (x, w, b) }}",
        w=random_normal(0, 2, 3, 3).astype(np.float16),
        b=random_normal(1, 3).astype(np.float16),
    )
    model = apply_pass(ConvTranspose(mode=form), proto).model
    assert list_stored_types(model) == {"FLOAT16"}
    assert_same_outputs(model, proto, {"x": random_normal(2, 1, 2, 6).astype(np.float16)}, tolerance=2e-3)


@pytest.mark.parametrize("mode", ["auto", "subpixel", "zero_insertion"])
def test_weights_stored_in_fp16_behind_a_cast_keep_their_size(mode):
    proto = parse_model(
        f"g (float[1, 2, n] x) => (float[1, 3, m] y) {{ w = Cast <to = 1> (h)  y = {UP} (x, w) }}",
        h=random_normal(0, 2, 3, 3).astype(np.float16),
    )
    model = apply_pass(ConvTranspose(mode=mode), proto, create_target("coreml")).model
    assert list_stored_types(model) == {"FLOAT16"}
    assert list_op_types(model).count("Cast") == 1
    assert_same_outputs(model, proto, {"x": random_normal(2, 1, 2, 6)})


@pytest.mark.parametrize("form", DECOMPOSITIONS)
@pytest.mark.parametrize(
    ("groups", "shape", "axis", "decoded_first"),
    [
        (1, (4, 3, 3), None, False),
        (1, (4, 3, 3), 1, False),
        (2, (4, 3, 3), 1, False),
        (1, (4, 3, 3), 0, False),
        (4, (4, 1, 3), -3, False),
        (2, (4, 3, 3), 0, True),
        (1, (4, 3, 3), 2, True),
    ],
)
def test_quantized_weights_stay_quantized(form, groups, shape, axis, decoded_first):
    generator = np.random.default_rng(0)
    count = () if axis is None else (shape[axis],)
    channels = shape[1] * groups
    proto = parse_model(
        f"""g (float[1, 4, 5] x) => (float[1, {channels}, 10] y) {{
            w = DequantizeLinear <axis = {axis or 0}> (codes, scale, zero)
            b = DequantizeLinear <axis = 0> (bias_codes, bias_scale)
            y = ConvTranspose <strides = [2], output_padding = [1], pads = [2, 0], group = {groups}> (x, w, b)
        }}""",
        codes=generator.integers(0, 256, shape, np.uint8),
        scale=generator.uniform(0.005, 0.01, count).astype(np.float32),
        zero=generator.integers(100, 150, count, np.uint8),
        bias_codes=generator.integers(-99, 99, channels, np.int32),
        bias_scale=generator.uniform(0.005, 0.01, channels).astype(np.float32),
    )
    model = apply_pass(ConvTranspose(mode=form), proto).model
    assert_same_outputs(model, proto, create_feed(proto))
    assert list_stored_types(model) == {"UINT8"}
    assert list_op_types(model).count("DequantizeLinear") == 2
    if not decoded_first:
        convolution = next(node for node in model.graph if node.op_type.startswith("Conv"))
        assert convolution.inputs[1].producer().op_type == "DequantizeLinear"


def test_a_weight_that_callers_can_override_is_not_frozen():
    proto = parse_model(
        f"g (float[1, 2, 5] x, float[2, 3, 3] w) => (float[1, 3, 10] y) {{ y = {UP} (x, w) }}",
        w=random_normal(0, 2, 3, 3),
    )
    model = apply_pass(ConvTranspose(mode="subpixel"), proto).model
    assert_same_outputs(model, proto, {"x": random_normal(1, 1, 2, 5)})
    assert_same_outputs(model, proto, {"x": random_normal(1, 1, 2, 5), "w": random_normal(2, 2, 3, 3)})


def test_a_weight_of_unknown_shape_is_left_with_the_reason():
    proto = parse_model(f"g (float[1, 2, 5] x, float[2, 3, k] w) => (float[1, 3, m] y) {{ y = {UP} (x, w) }}")
    outcome = apply_pass(ConvTranspose(mode="subpixel"), proto)
    assert not outcome.changed
    assert outcome.findings[0].code == "not_rewritable" and "weight" in outcome.findings[0].text


def test_a_shared_weight_stays_shared_and_other_consumers_keep_theirs():
    proto = parse_model(
        f"""g (float[1, 2, 5] x) => (float[1, 2, 20] y, float[2, 2, 3] z) {{
            h = {UP} (x, w)
            y = {UP} (h, w)
            z = Neg (w)
        }}""",
        w=random_normal(0, 2, 2, 3),
    )
    model = apply_pass(ConvTranspose(mode="subpixel"), proto).model
    assert len({node.inputs[1] for node in model.graph if node.op_type == "Conv"}) == 1
    assert_same_outputs(model, proto, create_feed(proto))


def test_no_weight_is_read_or_left_behind():
    def unreadable():
        raise AssertionError("the pass read a weight")

    model = to_ir(create_layer_model([1, 64, 5], [64, 64, 4], strides=[2]))
    model.graph.initializers["w"].const_value = ir.LazyTensor(unreadable, ir.DataType.FLOAT, ir.Shape([64, 64, 4]))
    outcome = ConvTranspose(mode="subpixel").run(model, NoEvalContext())
    assert outcome.changed
    assert not {"w", "b"} & set(outcome.model.graph.initializers)


@pytest.mark.parametrize("form", DECOMPOSITIONS)
def test_nodes_in_subgraphs_are_rewritten(form):
    proto = parse_model(
        f"""g (bool flag, float[1, 2, n] x) => (float[1, 3, m] y) {{
            y = If (flag) <
                then_branch = a () => (float[1, 3, m] t) {{ t = {UP} (x, w, b) }},
                else_branch = c () => (float[1, 3, m] e) {{ h = {UP} (x, w)  e = Neg (h) }}
            >
        }}""",
        w=random_normal(0, 2, 3, 3),
        b=random_normal(1, 3),
    )
    outcome = apply_pass(ConvTranspose(mode=form), proto)
    assert outcome.counts[form] == 2
    for flag in (True, False):
        assert_same_outputs(outcome.model, proto, {"flag": np.array(flag), "x": random_normal(2, 1, 2, 4)})


def test_nodes_in_functions_are_rewritten_call_by_call():
    proto = parse_model(
        """g (float[1, 2, 4] x) => (float[1, 2, m] y) {
            h = local.Up <step = [2]> (x, w)
            y = local.Up <step = [3]> (h, w)
        }
        <domain: "local", opset_import: ["" : 17]>
        Up <step> (a, k) => (o) { o = ConvTranspose <strides: ints = @step> (a, k) }""",
        domains=["local"],
        w=random_normal(0, 2, 2, 3),
    )
    model = apply_pass(ConvTranspose(mode="subpixel"), proto).model
    assert list_op_types(model).count("Conv") == 2
    assert_same_outputs(model, proto, create_feed(proto))
    assert apply_pass(ConvTranspose(), proto).model.functions


@pytest.mark.parametrize("form", DECOMPOSITIONS)
def test_a_size_that_inference_gets_wrong_misleads_no_later_node(form):
    # Inference gives h a length of 7 and y one of 15. They are 6 and 13.
    proto = parse_model(
        """g (float[1, 1, 3] x) => (float[1, 1, 15] y, float[1, 1, 10] z) {
            h = ConvTranspose <strides = [2], auto_pad = "SAME_UPPER", output_padding = [1]> (x, w)
            y = ConvTranspose <strides = [2]> (h, w)
            z = ConvTranspose <strides = [2], output_shape = [10]> (h, w)
        }""",
        w=random_normal(0, 1, 1, 3),
    )
    model = apply_pass(ConvTranspose(mode=form), proto).model
    assert_same_outputs(model, proto, create_feed(proto))
    assert [value.shape for value in model.graph.outputs] == [[1, 1, 13], [1, 1, 10]]


def test_the_interface_and_the_node_name_are_kept():
    proto = create_layer_model(["batch", 2, "n"], [2, 3, 4], strides=[2])
    result = ir.to_proto(apply_pass(ConvTranspose(mode="subpixel"), proto).model)
    assert list(result.graph.input) == list(proto.graph.input)
    assert list(result.graph.output) == list(proto.graph.output)
    assert [node.name for node in result.graph.node if node.op_type == "Conv"] == ["up"]


def test_an_input_whose_rank_cannot_be_inferred_gets_it_from_the_weight():
    proto = parse_model(
        f"g (float[n] v, int64[k] shape) => (float[b, 3, m] y) {{ x = Reshape (v, shape)  y = {UP} (x, w) }}",
        w=random_normal(0, 2, 3, 3),
    )
    model = apply_pass(ConvTranspose(), proto, create_target("coreml")).model
    assert list_op_types(model) == ["Reshape", "ConvTranspose"]
    assert [
        len(info.type.tensor_type.shape.dim) for info in ir.to_proto(model).graph.value_info if info.name == "x"
    ] == [3]
    assert_same_outputs(model, proto, {"v": random_normal(1, 10), "shape": np.array([1, 2, 5])})


def test_dynamic_depthwise_upsampling_stays_one_node_for_coreml():
    proto = create_layer_model([1, 8, "n"], [8, 1, 3], group=8, strides=[2], pads=[1, 1], output_padding=[1])
    outcome = apply_pass(ConvTranspose(), proto, create_target("coreml"))
    assert list_op_types(outcome.model) == ["ConvTranspose"]
    assert get_unsupported_reasons(outcome.model, "coreml") == []
    assert "`output_padding`" in outcome.findings[0].text
    assert not apply_pass(ConvTranspose(), ir.to_proto(outcome.model), create_target("coreml")).changed


def test_auto_leaves_what_no_decomposition_would_fix_and_says_what_would():
    outcome = apply_pass(
        ConvTranspose(), create_layer_model([1, 2, "n"], [2, 3, 3], dilations=[2]), create_target("qnn")
    )
    assert not outcome.changed
    assert "run `fix_shapes` first" in outcome.findings[0].text


def test_a_forced_decomposition_reports_unsupported_nodes():
    outcome = apply_pass(
        ConvTranspose(mode="subpixel"), create_layer_model([1, 2, 3, 3, 3], [2, 1, 2, 2, 2]), create_target("coreml")
    )
    assert outcome.findings[0].code == "forced"
    (reason,) = get_unsupported_reasons(outcome.model, "coreml")
    assert reason in outcome.findings[0].text


def test_an_opset_too_old_for_a_decomposition_is_named():
    proto = create_layer_model([1, 2, 5], [2, 3, 4], opset=4, strides=[2])
    outcome = ConvTranspose(mode="subpixel").run(to_ir(proto), NoEvalContext())
    assert not outcome.changed
    assert "Reshape from opset 5" in outcome.findings[0].text
    assert ir.to_proto(outcome.model).graph.node == proto.graph.node


def test_a_model_with_no_conv_transpose_is_left():
    outcome = apply_pass(ConvTranspose(), parse_model("g (float[2] x) => (float[2] y) { y = Relu (x) }"))
    assert (outcome.changed, outcome.findings) == (False, ())

"""Every form against ONNX Runtime's own ConvTranspose."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.conv_transpose import ConvTranspose
from support.conv_transpose import (
    DECOMPOSITIONS,
    assert_same_outputs,
    create_feed,
    create_layer_model,
    create_random_case,
    create_target,
    get_unsupported_reasons,
)
from support.models import NoEvalContext, apply_pass, list_op_types, run_on_cpu, to_ir
from support.targets import requires_runtime_1_32


def assert_rejected(outcome):
    assert not outcome.changed
    assert [finding.code for finding in outcome.findings] == ["not_rewritable"]


def assert_agrees(model, results):
    for feed, expected in results:
        np.testing.assert_allclose(run_on_cpu(model, feed)["y"], expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(150))
@requires_runtime_1_32
def test_each_decomposition_agrees_with_onnx_runtime_and_auto_satisfies_coreml(seed):
    case = create_random_case(seed)
    results = case.compute_expected_outputs()
    if not results:
        outcome = ConvTranspose(mode="subpixel").run(to_ir(case.proto), NoEvalContext())
        if case.is_dynamic and outcome.changed:
            # The node is valid for other input sizes, so the pass must reject it once these sizes are static.
            for feed in case.feeds:
                static = to_ir(case.proto)
                static.graph.inputs[0].shape = ir.Shape(feed["x"].shape)
                assert_rejected(ConvTranspose(mode="subpixel").run(static, NoEvalContext()))
        else:
            assert_rejected(outcome)
        return
    for form in DECOMPOSITIONS:
        outcome = apply_pass(ConvTranspose(mode=form), case.proto)
        assert_agrees(outcome.model, results)
        assert ("ConvTranspose" in list_op_types(outcome.model)) == (form == "explicit")

    outcome = ConvTranspose().run(to_ir(case.proto), NoEvalContext(create_target("coreml")))
    assert_agrees(outcome.model, results)
    weight = next((info for info in case.proto.graph.input if info.name == "w"), None)
    if weight is not None and len(weight.type.tensor_type.shape.dim) == 5:
        # CoreML has no 3-D Conv, and no ConvTranspose with a computed weight.
        assert not outcome.changed
        assert outcome.findings[0].code == "no_supported_decomposition"
    else:
        assert get_unsupported_reasons(outcome.model, "coreml") == []


@pytest.mark.parametrize("seed", range(1000, 1030))
@pytest.mark.parametrize(
    ("mode", "name"), [("auto", "qnn"), ("auto", "tensorrt"), ("subpixel", "coreml"), ("zero_insertion", "coreml")]
)
def test_the_variants_for_other_limits_agree_too(seed, mode, name):
    case = create_random_case(seed, computed=False)
    outcome = ConvTranspose(mode=mode).run(to_ir(case.proto), NoEvalContext(create_target(name)))
    results = case.compute_expected_outputs()
    assert_agrees(outcome.model, results)
    if results and mode == "auto" and not (name == "qnn" and case.is_dynamic):
        assert get_unsupported_reasons(outcome.model, name) == []


@pytest.mark.parametrize("form", DECOMPOSITIONS)
@pytest.mark.parametrize(
    ("weight", "attributes", "expected"),
    [
        ([1, 2, 3], {"auto_pad": "SAME_UPPER", "output_padding": [1]}, [2, 13, 20, 130, 200, 300]),
        ([1], {"auto_pad": "SAME_UPPER"}, [1, 0, 10, 0, 100]),
        ([1, 2, 3], {"output_shape": [6], "pads": [0, 1]}, [2, 13, 20, 130, 200, 300]),
        ([1, 2, 3], {"output_shape": [8]}, [1, 2, 13, 20, 130, 200, 300, 0]),
        ([1, 2, 3], {"output_shape": [2]}, [20, 130]),
    ],
)
def test_where_the_definitions_disagree_onnx_runtime_wins(form, weight, attributes, expected):
    proto = create_layer_model([1, 1, 3], [1, 1, len(weight)], bias=False, strides=[2], **attributes)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([[weight]]), "w"))
    outcome = apply_pass(ConvTranspose(mode=form), proto)
    assert outcome.changed
    assert run_on_cpu(outcome.model, {"x": np.float32([[[1, 10, 100]]])})["y"].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"strides": [2], "output_shape": [9]}, "`output_shape` exceeds the full result"),
        ({"strides": [2], "dilations": [3], "output_padding": [2]}, "`output_padding` is not less than the stride"),
        ({"strides": [2], "output_shape": [1, 1, 6]}, "`output_shape` must be 1 numbers"),
        ({"pads": [-1, 0]}, "`pads` must be 2 numbers of at least 0"),
        ({"pads": [3, 3]}, "`pads` leave no output"),
        ({"pads": [1, 1], "auto_pad": "VALID"}, "both `pads` and `auto_pad`"),
        ({"kernel_shape": [2]}, "`kernel_shape` differs"),
        ({"group": 2}, "does not fit `group` 2"),
    ],
)
@requires_runtime_1_32
def test_a_node_that_onnx_runtime_cannot_run_is_left_with_the_reason(attributes, reason):
    proto = create_layer_model([1, 1, 3], [1, 1, 3], bias=False, **attributes)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_on_cpu(proto, create_feed(proto))
    outcome = ConvTranspose(mode="subpixel").run(to_ir(proto), NoEvalContext())
    assert not outcome.changed
    assert outcome.findings[0].nodes == ("up",)
    assert reason in outcome.findings[0].text


@pytest.mark.parametrize(
    ("mode", "shape", "weight_shape", "attributes", "operators"),
    [
        (
            "explicit",
            [1, 2, 5],
            [2, 3, 3],
            {"strides": [2], "pads": [1, 1], "output_padding": [1]},
            "ConvTranspose Slice",
        ),
        ("explicit", [1, 2, 5], [2, 3, 3], {"strides": [2], "output_padding": [1]}, "ConvTranspose Pad Add"),
        ("subpixel", [1, 2, 5, 5], [2, 3, 2, 2], {"strides": [2, 2]}, "Conv DepthToSpace"),
        ("subpixel", [1, 2, 5, 5], [2, 3, 4, 4], {"strides": [2, 2], "pads": [1] * 4}, "Conv DepthToSpace Slice"),
        ("subpixel", [1, 2, 5, 5], [2, 3, 3, 3], {"dilations": [4, 4]}, "Conv"),
        ("zero_insertion", [1, 2, "n"], [2, 3, 4], {"strides": [2]}, "Unsqueeze Pad Reshape Conv"),
    ],
)
def test_the_decompositions_are_short_and_a_second_run_changes_nothing(
    mode, shape, weight_shape, attributes, operators
):
    outcome = apply_pass(ConvTranspose(mode=mode), create_layer_model(shape, weight_shape, **attributes))
    assert list_op_types(outcome.model) == operators.split()
    assert outcome.counts == {mode: 1, "left": 0}
    assert not apply_pass(ConvTranspose(mode=mode), ir.to_proto(outcome.model)).changed


def test_a_dilated_kernel_is_not_filled_with_zeros():
    outcome = apply_pass(
        ConvTranspose(mode="zero_insertion"),
        create_layer_model([1, 2, 9], [2, 3, 3], strides=[2], dilations=[8], output_padding=[1]),
    )
    assert outcome.model.graph[-1].inputs[1].shape == [3, 2, 3]


@pytest.mark.parametrize("form", DECOMPOSITIONS)
@pytest.mark.parametrize("sizes", [["n"], [4], ["h", "w"], [4, 4]])
def test_an_empty_batch_stays_empty(form, sizes):
    count = len(sizes)
    proto = create_layer_model(
        ["batch", 2, *sizes], [2, 3, *[3] * count], strides=[2, 3][:count], output_padding=[1] * count
    )
    feed = {"x": np.zeros((0, 2, *[4] * count), np.float32)}
    assert_same_outputs(apply_pass(ConvTranspose(mode=form), proto).model, proto, feed)

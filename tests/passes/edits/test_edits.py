import re

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes import Freeze, Nms, Preprocess, Rename, Select, Softmax, TopK
from burnish.passes.base import PassError
from support.detection import HEAD_KINDS, create_head_model
from support.models import apply_pass, list_op_types, parse_model, random_normal, run_on_cpu

FEED = {"x": random_normal(0, 2, 4), "z": random_normal(1, 2, 4)}


def create_two_branch_model(opset=17):
    text = """g (float[N,4] x, float[N,4] z) => (float[N,6] logits, float[N,4] other) {
        hidden = Relu(x)
        logits = MatMul(hidden, w)
        other = Mul(z, v)
    }"""
    return parse_model(text, opset=opset, w=random_normal(2, 4, 6), v=random_normal(3, 4))


def list_names(values):
    return [value.name for value in values]


def assert_matches_reference(outcome, proto, feed):
    expected = outcome.convert_outputs(run_on_cpu(proto, outcome.restore_feed(feed) if outcome.restore_feed else feed))
    actual = run_on_cpu(outcome.model, feed)
    assert expected.keys() == actual.keys()
    for name, array in actual.items():
        assert array.dtype == expected[name].dtype
        np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-6)
    return actual


def test_select_removes_unused_nodes_weights_and_inputs():
    model = apply_pass(Select(outputs=("hidden", "logits")), create_two_branch_model()).model
    assert (list_names(model.graph.inputs), list(model.graph.initializers)) == (["x"], ["w"])
    assert [(value.name, str(value.shape)) for value in model.graph.outputs] == [
        ("hidden", "[N,4]"),
        ("logits", "[N,6]"),
    ]


def test_select_cuts_the_graph_at_an_internal_input():
    proto = create_two_branch_model()
    model = apply_pass(Select(inputs=("z", "hidden")), proto).model
    assert list_op_types(model) == ["MatMul", "Mul"]
    actual = run_on_cpu(model, {"hidden": FEED["x"].clip(0), "z": FEED["z"]})
    np.testing.assert_array_equal(actual["logits"], run_on_cpu(proto, FEED)["logits"])


def test_rename_swaps_names_and_displaces_internal_ones():
    proto = create_two_branch_model()
    outcome = apply_pass(Rename(names={"x": "z", "z": "x", "logits": "w", "other": "hidden"}), proto)
    assert list_names((*outcome.model.graph.inputs, *outcome.model.graph.outputs)) == ["z", "x", "w", "hidden"]
    assert_matches_reference(outcome, proto, FEED)


def test_freeze_keeps_the_named_inputs():
    text = "g (float[4] x, float[4] w, float[4] b) => (float[4] y) { h = Mul(x, w) y = Add(h, b) }"
    proto = parse_model(text, w=random_normal(0, 4), b=random_normal(1, 4))
    assert list_names(apply_pass(Freeze(keep=("b",)), proto).model.graph.inputs) == ["x", "b"]
    assert not apply_pass(Freeze(), create_two_branch_model()).changed


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize(
    "step", [Softmax(), Softmax(axis=0, to="logits"), TopK(k=2), TopK(k=1, axis=0, output="other")]
)
def test_softmax_and_top_k_match_their_references(step, opset):
    proto = create_two_branch_model(opset)
    assert_matches_reference(apply_pass(step, proto), proto, FEED)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
@pytest.mark.parametrize("source_shape", ["N,3,H,W", "N,H,W,3"])
def test_preprocess_normalizes_uint8_pixels(source_shape, channels, layout):
    proto = parse_model(f"g (float[{source_shape}] x) => (float[{source_shape}] y) {{ y = Identity(x) }}")
    mean, std = (0.1, 0.4, 0.6), (0.2, 0.3, 0.5)
    outcome = apply_pass(Preprocess(mean=mean, std=std, channels=channels, layout=layout), proto)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    feed = {"x": pixels if layout == "nhwc" else pixels.transpose(0, 3, 1, 2).copy()}
    actual = assert_matches_reference(outcome, proto, feed)["y"]
    expected = (pixels[..., :: -1 if channels == "bgr" else 1] / 255 - mean) / std
    np.testing.assert_allclose(actual, expected.transpose(0, 3, 1, 2) if "3,H" in source_shape else expected, atol=1e-5)
    np.testing.assert_array_equal(outcome.convert_feed({"x": actual})["x"], feed["x"])
    assert outcome.model.graph.inputs[0].dtype == ir.DataType.UINT8


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_nms_returns_each_object_once(kind, opset):
    proto = create_head_model(kind, opset)
    outcome = apply_pass(Nms(max_detections=40), proto)
    actual = assert_matches_reference(outcome, proto, {"x": random_normal(0, 2, 1, 1)})
    assert actual["count"].tolist() == [4, 4]
    assert sorted(actual["classes"][1, :4] - (kind == "ssd")) == [0, 1, 2, 3]
    assert actual["boxes"].shape == (2, 40, 4)
    assert not actual["boxes"][:, 4:].any()


@pytest.mark.parametrize(
    ("options", "count"), [({"min_score": 0.9999}, 0), ({"max_detections": 3}, 3), ({"nms_iou": 1}, 12)]
)
def test_nms_options_set_the_count(options, count):
    proto = create_head_model("yolov8")
    actual = assert_matches_reference(apply_pass(Nms(**options), proto), proto, {"x": random_normal(0, 1, 1, 1)})
    assert actual["count"].tolist() == [count]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Select(outputs=("logit",)), "no tensor 'logit'. Did you mean 'logits'?"),
        (Select(inputs=("x",)), "also depend on ['z']"),
        (Rename(names={"x": "other"}), "would be named 'other'"),
        (Freeze(keep=("w",)), "no overridable weight 'w'"),
        (TopK(k=7), "has size 6"),
        (Softmax(axis=2), "without `axis` 2"),
        (Preprocess(), "no input is such an image"),
        (Nms(), "are not a raw head"),
    ],
)
def test_errors_name_the_option(step, message):
    with pytest.raises(PassError, match=re.escape(message)):
        apply_pass(step, create_two_branch_model())

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import burnish
from support.engine import FAST_LATENCY_SECTION, create_dense_model, run_recipe, save_arrays, save_model
from support.models import parse_model, random_normal, run_on_cpu

USER_EDIT_SOURCE = """
import numpy as np
import onnx_ir as ir

import burnish


class Squash(burnish.Edit):
    name = "squash"

    def run(self, model, context):
        old = model.graph.outputs[0]
        node = ir.node("{operator}", [old], outputs=[ir.Value(name="squashed", type=old.type, shape=old.shape)])
        model.graph.append(node)
        model.graph.outputs[0] = node.outputs[0]
        reference = lambda outputs: {{"squashed": np.tanh(outputs["y"])}}
        return burnish.EditOutcome(model, True, "", convert_outputs=reference)
"""


def create_image_model(metadata=None):
    text = """g (float[batch,3,height,width] x) => (float[batch,4] logits) {
        h = Conv(x, w)
        pooled = GlobalAveragePool(h)
        logits = Flatten(pooled)
    }"""
    proto = parse_model(text, w=random_normal(0, 4, 3, 3, 3))
    onnx.helper.set_model_props(proto, {"burnish.image": json.dumps(metadata)} if metadata else {})
    return proto


def generate_pixels():
    return np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


def list_interface_names():
    graph = onnx.load("out/model.onnx").graph
    return [value.name for value in (*graph.input, *graph.output)]


def test_edits_run_first_and_the_baseline_and_data_follow_them():
    passes = ["cleanup", {"rename": {"x": "features"}}, "fp16", "softmax"]
    accuracy = {"outputs": {"probabilities": {"max_abs_error": 0.01}}}
    report = run_recipe(passes=passes, accuracy=accuracy, simulate=True)
    assert report.verdict == "passed"
    assert [row.name for row in report.rows] == ["source", "rename", "softmax", "cleanup", "fp16"]
    assert "after these edits: rename, softmax" in report.rows[0].notes[0]
    assert all("matches its NumPy reference" in row.notes[-1] for row in report.rows[1:3])
    assert list_interface_names() == ["features", "probabilities"]


@pytest.mark.parametrize("name", ["x", "features"])
def test_feeds_may_use_the_old_or_the_new_name(name):
    feeds = ({name: random_normal(seed, 1, 32)} for seed in range(3))
    result = burnish.apply(
        create_dense_model(), [{"rename": {"x": "features"}}], feeds=feeds, latency=FAST_LATENCY_SECTION
    )
    assert result.report.data.samples == 3


@pytest.mark.parametrize("data", ["images", "float", "uint8", "generated"])
def test_preprocess_accepts_each_kind_of_data(data):
    pixels, path = generate_pixels(), None
    normalized = (pixels.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
    if data == "images":
        (path := Path("images")).mkdir()
        for index, image in enumerate(pixels):
            Image.fromarray(image).save(path / f"{index}.png")
    elif data != "generated":
        path = save_arrays(x=pixels if data == "uint8" else normalized)
    passes = [{"preprocess": "inception"}, {"fix_shapes": {"x": [1, 8, 8, 3]}}]
    report = run_recipe(model=save_model(create_image_model()), data={"path": path}, passes=passes)
    assert report.exit_code == 0
    actual = run_on_cpu(onnx.load("out/model.onnx"), {"x": pixels[:1]})["logits"]
    np.testing.assert_allclose(actual, run_on_cpu(create_image_model(), {"x": normalized[:1]})["logits"], atol=1e-5)


def test_preprocess_takes_the_checkpoint_normalization_and_removes_it_from_the_metadata():
    model = save_model(create_image_model({"fit": "stretch", "mean": [0.5], "std": [0.25]}))
    report = run_recipe(model=model, data={}, passes=[{"fix_shapes": {"x": [1, 3, 8, 8]}}, "preprocess"])
    assert "- [0.5]) / [0.25]" in report.rows[2].notes[0]
    metadata = {entry.key: entry.value for entry in onnx.load("out/model.onnx").metadata_props}
    assert json.loads(metadata["burnish.image"]) == {"fit": "stretch"}


@pytest.mark.parametrize(
    ("step", "data", "message"),
    [
        ("preprocess", {}, "needs the normalization"),
        ({"preprocess": "imagnet"}, {}, "Did you mean 'imagenet'"),
        ({"preprocess": "imagenet"}, {"image": "inception"}, "different normalizations"),
        ({"preprocess": "unit"}, {"path": "data.npz"}, "outside 0..255"),
    ],
)
def test_preprocess_rejects_an_unknown_or_contradicted_normalization(step, data, message):
    save_arrays(x=random_normal(0, 2, 3, 8, 8))
    with pytest.raises(burnish.BurnishError, match=message):
        run_recipe(model=save_model(create_image_model()), data=data, passes=[step])


def test_a_user_edit_is_checked_against_its_reference_and_invalidates_the_cache():
    for operator, verdict in (("Tanh", "passed"), ("Softsign", "failed")):
        Path("squash.py").write_text(USER_EDIT_SOURCE.format(operator=operator), encoding="utf-8")
        report = run_recipe(cache=True, passes=["squash.py:Squash", "cleanup"])
        assert report.verdict == verdict
        assert not report.rows[0].cached
    assert "differs from its NumPy reference" in report.rows[1].failures[0]


def test_overridable_weights_are_named_until_they_are_frozen():
    proto = create_dense_model()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [32, 32]))
    model = save_model(proto)
    (finding,) = run_recipe(model=model, passes=["cleanup"]).rows[-1].findings
    assert (finding.code, "Add the pass `freeze`" in finding.text) == ("overridable_weights", True)
    assert not run_recipe(model=model, passes=["cleanup", "freeze"]).rows[-1].findings
    assert list_interface_names() == ["x", "y"]


def test_labels_follow_top_k():
    x = random_normal(0, 40, 32)
    data = save_arrays(x=x, labels=run_on_cpu(create_dense_model(), {"x": x})["y"].argmax(axis=1))
    labels = run_recipe(data=data, passes=["softmax", {"top_k": 3}]).rows[-1].accuracy.labels
    assert (labels.output, labels.top1) == ("indices", 1)


def test_edits_apply_without_evaluation():
    assert run_recipe(passes=[{"top_k": 3}, "cleanup"], evaluate=False).verdict == "unverified"
    assert list_interface_names() == ["x", "scores", "indices"]

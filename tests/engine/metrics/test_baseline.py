"""Data that cannot distinguish a wrong model from a correct one."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import burnish
from burnish.engine.data import preprocessing
from burnish.engine.data.spec import ImageSpec
from burnish.engine.models import image_metadata
from support.engine import create_dense_model, run_recipe, save_arrays, save_model
from support.errors import raises_code
from support.models import parse_model, random_normal, to_ir

COLORS = {"a": (255, 0, 0), "b": (0, 255, 0), "c": (0, 0, 255)}


def save_color_classifier(**metadata):
    """Its three scores are the means of the red, green and blue channels."""
    text = """g (float[batch,3,4,4] x) => (float[batch,3] y) {
        means = GlobalAveragePool(x)
        y = Flatten(means)
    }"""
    proto = parse_model(text)
    onnx.helper.set_model_props(proto, metadata)
    return str(save_model(proto))


def create_class_directories(names):
    for name in names:
        Path("photos", name).mkdir(parents=True)
        for index in range(20):
            Image.new("RGB", (4, 4), COLORS[name]).save(f"photos/{name}/{index}.png")
    return "photos"


def test_directories_for_every_class_are_numbered_in_sorted_order():
    report = run_recipe(model=save_color_classifier(), data=create_class_directories("abc"), accuracy={"top1_drop": 0})
    assert report.source.accuracy.labels.top1 == 1


def test_directories_for_some_classes_are_not_numbered_though_the_first_is_right_by_chance():
    keys = {"model": save_color_classifier(), "data": create_class_directories("ac")}
    with raises_code("missing_classes", burnish.DataError, r"2 of the 3.*data\.classes"):
        run_recipe(accuracy={"top1_drop": 0}, **keys)
    source = run_recipe(**keys).source
    assert source.accuracy.labels is None and "were not used" in source.notes[0]


def test_labels_of_another_task_are_ignored_and_an_out_of_range_one_is_named():
    rows = random_normal(0, 60, 32)
    assert run_recipe(data=str(save_arrays(x=rows, labels=np.arange(60) * 9))).source.accuracy.labels is None
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in create_dense_model().graph.initializer}
    labels = (np.maximum(rows @ weights["w"], 0) @ weights["v"]).argmax(1)
    labels[0] = 99
    assert "label 99" in run_recipe(data=str(save_arrays(x=rows, labels=labels))).source.notes[0]


def test_inputs_and_outputs_that_are_all_zero_are_rejected():
    with raises_code("empty_baseline", burnish.DataError):
        run_recipe(data=str(save_arrays(x=np.zeros((4, 32), "f"))))


def test_real_inputs_that_give_only_zeros_are_reported():
    model = save_model(parse_model("g (float[batch,32] x) => (float[batch,32] y) { y = Relu(x) }"))
    report = run_recipe(model=str(model), data=str(save_arrays(x=-np.ones((4, 32), "f"))))
    assert "all zero" in report.source.notes[0]


def test_a_baseline_that_is_nan_in_most_samples_is_rejected():
    rows = random_normal(0, 5, 32)
    rows[1:] = np.nan
    with raises_code("non_finite_baseline", burnish.DataError, "4 of 5"):
        run_recipe(data=str(save_arrays(x=rows)))


def test_an_exported_models_own_preprocessing_is_the_default():
    red_suppressed = json.dumps({"mean": [1, -0.5, 0]})
    keys = {"model": save_color_classifier(**{preprocessing.METADATA_KEY: red_suppressed})}
    report = run_recipe(data=create_class_directories("abc"), **keys)
    assert report.source.accuracy.labels.top1 == pytest.approx(2 / 3)
    assert "the checkpoint's preprocessing" in report.data.description
    assert run_recipe(data={"path": "photos", "image": {"mean": 0}}, **keys).source.accuracy.labels.top1 == 1


@pytest.mark.parametrize(
    "text", ["", "[]", '{"resize": 1000000}', '{"mean": "red"}', '{"size": 99999}', '{"x": 1}', '{"scale": "a"}']
)
def test_damaged_preprocessing_is_a_clear_error(text):
    with pytest.raises(burnish.DataError, match=r"burnish\.image.*data\.image"):
        run_recipe(
            model=save_color_classifier(**{preprocessing.METADATA_KEY: text}), data=create_class_directories("a")
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": 224, "crop_pct": 0.875, "resample": 3}, {"resize": 256, "interpolation": "bicubic"}),
        ({"size": {"shortest_edge": 256}, "crop_size": 224, "do_rescale": False}, {"resize": 256, "scale": 1}),
        ({"size": {"height": 224, "width": 224}, "image_mean": [0.5] * 3}, {"fit": "stretch", "mean": (0.5,) * 3}),
        ({"size": 224, "image_mean": [0.5] * 3, "do_normalize": False}, {"fit": "stretch"}),
    ],
)
def test_a_checkpoints_settings_become_those_of_a_recipe(settings, expected):
    model = to_ir(create_dense_model())
    model.metadata_props[preprocessing.METADATA_KEY] = image_metadata.serialize_processor_settings(settings, (224, 224))
    assert preprocessing.read_image_metadata(model) == ImageSpec(**{"scale": 1 / 255} | expected)

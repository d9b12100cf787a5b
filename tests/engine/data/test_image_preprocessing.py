"""Image presets, the normalization that a lossy pass requires, and extreme feeds."""

import json

import numpy as np
import onnx
import pytest
import yaml

from burnish.engine.data.spec import GenerateSpec, ImageSpec
from burnish.engine.models import image_metadata
from burnish.engine.recipe.loader import read_recipes
from burnish.engine.recipe.serialization import format_recipe
from burnish.engine.support.errors import DataError, RecipeError
from support.data import create_model_with_inputs, open_test_data, save_image
from support.models import parse_model

RGB = "float[batch,3,16,16] x"
COLOR = np.array([200, 100, 50])


@pytest.fixture
def image_directory(tmp_path):
    return save_image(tmp_path / "images" / "a.png", tuple(COLOR), size=(40, 30)).parent


def read_image_spec(image, overrides=None):
    (recipe,) = read_recipes({"model": "m.onnx", "passes": ["cleanup"], "data": {"image": image}}, overrides)
    (written,) = read_recipes(yaml.safe_load(format_recipe(recipe)))
    assert written.data == recipe.data
    return recipe.data.image


def create_exported_model(**keys):
    model = create_model_with_inputs(RGB)
    onnx.helper.set_model_props(model, {image_metadata.METADATA_KEY: json.dumps(keys)})
    return model


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("ImageNet", (COLOR / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)),
        ("clip", (COLOR / 255 - (0.4815, 0.4578, 0.4082)) / (0.2686, 0.2613, 0.2758)),
        ("inception", COLOR / 127.5 - 1),
        ("caffe", COLOR[::-1] - (103.939, 116.779, 123.68)),
        ("unit", COLOR / 255),
        ("raw", COLOR),
        ({"preset": "imagenet", "mean": 0}, COLOR / 255 / (0.229, 0.224, 0.225)),
        ({"preset": "raw", "mean": 128}, COLOR - 128),
        ({"mean": 0}, COLOR / 255),
        ({"scale": 1, "channels": "gray"}, [124] * 3),
        ({"scale": 1, "channels": "grey"}, [124] * 3),
    ],
)
def test_stated_normalization_is_applied(image, expected, image_directory, tmp_path):
    dataset = open_test_data(RGB, tmp_path, path=image_directory, image=read_image_spec(image), lossy=True)
    np.testing.assert_allclose(dataset[0].feed["x"][0, :, 0, 0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        ("float[batch,3,h,w] x", {}, "resize 256, crop to 224x224, bilinear, rgb, scale 1/255, mean 0.485 0.456 0.406"),
        ("float[batch,3,56,56] x", {}, "resize 64, crop to 56x56"),
        ("float[batch,3,56,56] x", {"resize": 58}, "resize 58, crop to 56x56"),
        ("float[batch,3,h,w] x", {"size": 32, "fit": "stretch"}, "preprocessing: stretch to 32x32"),
    ],
)
def test_preset_geometry_follows_the_input_size(inputs, options, expected, image_directory, tmp_path):
    image = ImageSpec(preset="imagenet", **options)
    assert expected in open_test_data(inputs, tmp_path, path=image_directory, image=image).description


def test_preset_accepts_overrides_and_rejects_unknown_names():
    assert read_image_spec("clip", {"data.image.std": 2}) == ImageSpec(preset="clip", std=2)
    assert read_image_spec(None, {"data.image": "raw"}) == ImageSpec(preset="raw")
    with pytest.raises(RecipeError, match="Did you mean 'imagenet'"):
        read_image_spec("imagnet")


def test_image_section_with_every_default_written_out_loads():
    assert read_image_spec(
        {"fit": "crop", "interpolation": "bilinear", "mean": 0.0, "std": 1.0}
    ).has_explicit_normalization


@pytest.mark.parametrize(("image", "is_generated"), [(None, False), ({"resize": 20}, False), ({"resize": 20}, True)])
def test_lossy_pass_requires_a_normalization(image, is_generated, image_directory, tmp_path):
    options = {"image": read_image_spec(image), "path": None if is_generated else image_directory}
    assert "mean 0, std 1 (no normalization stated)" in open_test_data(RGB, tmp_path, **options).description
    with pytest.raises(DataError, match="imagenet, clip, inception, caffe, unit, raw"):
        open_test_data(RGB, tmp_path, lossy=True, **options)
    assert "scale 1," in open_test_data("uint8[1,16,16,3] x", tmp_path, lossy=True, **options).description


def test_resize_alone_keeps_the_exported_normalization(image_directory, tmp_path):
    model = create_exported_model(mean=0.5, std=0.25)
    dataset = open_test_data(model, tmp_path, path=image_directory, image=ImageSpec(resize=20), lossy=True)
    np.testing.assert_allclose(dataset[0].feed["x"][0, :, 0, 0], (COLOR / 255 - 0.5) / 0.25, atol=1e-5)


def test_processor_config_overrides_preprocessor_config(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 1}')
    (tmp_path / "processor_config.json").write_text('{"processor_class": "CLIPProcessor"}')
    assert image_metadata.read_processor_settings(tmp_path) == {"size": 1}
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"size": 2}}')
    assert image_metadata.read_processor_settings(tmp_path) == {"size": 2}


def test_generated_images_have_natural_statistics(tmp_path):
    dataset = open_test_data("float[1,3,64,64] x", tmp_path, image=ImageSpec(preset="unit"))
    images = np.concatenate([batch.feed["x"] for batch in dataset])
    assert np.corrcoef(images[..., 1:].ravel(), images[..., :-1].ravel())[0, 1] > 0.7
    assert np.corrcoef(images[:, 0].ravel(), images[:, 1].ravel())[0, 1] > 0.7
    assert (images.min(), images.max()) == (0, pytest.approx(1))


@pytest.mark.parametrize("is_generated", [False, True])
def test_images_have_extreme_feeds(is_generated, image_directory, tmp_path):
    model = create_exported_model(mean=0.5, std=0.25)
    dataset = open_test_data(model, tmp_path, path=None if is_generated else image_directory, lossy=True)
    black, white, saturated, contrast = (feed["x"].round(4) for feed in dataset.extreme_feeds.values())
    assert [set(image.flat) for image in (black, white, saturated, contrast)] == [{-2}, {2}, {-2, 2}, {-2, 2}]
    assert (np.ptp(saturated, axis=1) == 4).all()
    assert (contrast.shape, contrast.dtype, dataset.unscaled_inputs) == ((1, 3, 16, 16), np.float32, ())


def test_stated_ranges_have_extreme_feeds_unless_they_are_indices(tmp_path):
    model = parse_model(
        "g (float[1,8] x, int64[1,8] ids) => (float[1,8] y) { rows = Gather(table, ids)  y = Add(x, rows) }",
        table=np.ones(9, np.float32),
    )
    dataset = open_test_data(
        model, tmp_path, generate={"x": GenerateSpec(range=(-3, 50)), "ids": GenerateSpec(range=(1, 8))}
    )
    assert [set(feed["x"].flat) for feed in dataset.extreme_feeds.values()] == [{-3}, {50}]
    for feed in dataset.extreme_feeds.values():
        np.testing.assert_array_equal(feed["ids"], dataset[0].feed["ids"])

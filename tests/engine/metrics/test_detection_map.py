import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import burnish
from support.engine import create_scaling_pass, run_recipe, save_model
from support.models import parse_model

IMAGE_COUNT, INPUT_SIDE, CELL_SIDE = 32, 32, 8


def create_grid_detector():
    """A YOLO-style head with one anchor for each cell, and a class for each color channel that fills the cell."""
    centers = np.stack(np.meshgrid(*[np.arange(CELL_SIDE / 2, INPUT_SIDE, CELL_SIDE)] * 2)).reshape(1, 2, -1)
    text = """g (float[1,3,32,32] x) => (float[1,7,16] output0) {
        colors = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
        logits = Conv(colors, w, b)
        probabilities = Sigmoid(logits)
        scores = Reshape(probabilities, shape)
        output0 = Concat<axis=1>(centers, v, scores)
    }"""
    return parse_model(
        text,
        w=20 * np.eye(3, dtype=np.float32)[..., None, None],
        b=np.full(3, -16, np.float32),
        shape=np.array([1, 3, 16]),
        centers=centers.astype(np.float32),
        v=np.full((1, 2, 16), CELL_SIDE, np.float32),
    )


def write_dataset(image_size, origin, cell_size, category_ids=(3, 7, 90)):
    """Images with three squares on the model's grid, whose cells have `cell_size` from `origin` in the file."""
    Path("images").mkdir()
    generator, annotations = np.random.default_rng(0), []
    for index in range(IMAGE_COUNT):
        pixels = np.zeros((*image_size[::-1], 3), np.uint8)
        for channel, cell in enumerate(generator.choice(8, 3, replace=False)):
            x, y = (np.array([cell % 4, 1 + cell // 4]) * cell_size + origin).tolist()
            pixels[y : y + cell_size[1], x : x + cell_size[0], channel] = 255
            annotations.append(
                {"image_id": 100 + index, "category_id": category_ids[channel], "bbox": [x, y, *cell_size]}
            )
        Image.fromarray(pixels).save(f"images/{index}.png")
    images = [{"id": 100 + index, "file_name": f"{index}.png"} for index in range(IMAGE_COUNT)]
    dataset = {"images": images, "annotations": annotations, "categories": [{"id": key} for key in category_ids]}
    Path("instances.json").write_text(json.dumps(dataset), encoding="utf-8")


def edit_annotations(change):
    dataset = json.loads(Path("instances.json").read_bytes())
    change(dataset)
    Path("instances.json").write_text(json.dumps(dataset), encoding="utf-8")


def run_detector(passes, fit="stretch", **detections):
    data = {"path": "images", "image": {"preset": "unit", "fit": fit, "interpolation": "nearest"}}
    accuracy = {"detections": {"map_drop": 0.05, "annotations": "instances.json", **detections}}
    return run_recipe(model=save_model(create_grid_detector()), data=data, passes=passes, accuracy=accuracy)


@pytest.mark.parametrize(
    ("fit", "image_size", "origin", "cell_size"),
    [
        ("stretch", (96, 64), (0, 0), (24, 16)),
        ("crop", (96, 64), (16, 0), (16, 16)),
        ("letterbox", (64, 32), (0, -16), (16, 16)),
    ],
)
def test_boxes_are_mapped_back_to_the_image_file(fit, image_size, origin, cell_size):
    write_dataset(image_size, origin, cell_size)
    notes = run_detector([], fit).rows[0].notes
    assert "'output0' has cxcywh boxes and 3 class scores" in notes[0]
    assert "is 1.0000; the classes are the sorted categories from 0" in notes[1]


@pytest.mark.parametrize("edits", [[], ["preprocess", "nms"]])
def test_map_detects_a_box_error_that_the_match_rate_tolerates(edits):
    write_dataset((32, 32), (0, 0), (8, 8), category_ids=(0, 1, 2))
    report = run_detector([*edits, create_scaling_pass(1.15)], min=0.8)
    matched, map_drop = report.rows[-1].accuracy.checks
    # The IoU of 1 / 1.15 ** 2 = 0.756 meets 6 of COCO's 10 thresholds.
    assert (matched.value, map_drop.value, report.verdict) == (1, pytest.approx(0.4), "failed")
    assert "(mAP 1.0000 to 0.6000)" in map_drop.text


def test_a_yolo_style_head_goes_to_int8_under_both_limits():
    write_dataset((32, 32), (0, 0), (8, 8))
    assert run_detector([{"int8": {"mode": "static"}}], min=0.7).verdict == "passed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dataset: dataset.pop("categories"), "is not a COCO instances file"),
        (lambda dataset: dataset["images"][0].update(file_name="other.png"), "matches 0.png"),
        (lambda dataset: dataset["images"][0].update(file_name="1.png"), "the same `id` or `file_name`"),
        (lambda dataset: dataset["annotations"][0].update(category_id=5), "`category_id` 5 is not listed"),
        (lambda dataset: dataset["annotations"][0].update(bbox=[0, 0, 1, float("nan")]), "the `bbox`"),
        (lambda dataset: [item.update(bbox=[0, 0, 1, 1]) for item in dataset["annotations"]], "can prove nothing"),
    ],
)
def test_annotations_that_do_not_fit_are_a_data_error(change, message):
    write_dataset((32, 32), (0, 0), (8, 8))
    edit_annotations(change)
    with pytest.raises(burnish.DataError, match=message):
        run_detector([])


def test_annotations_may_have_a_parent_category_string_numbers_and_windows_paths():
    def change(dataset):
        dataset["categories"].append({"id": 0})
        for item in dataset["annotations"]:
            item.update(category_id=str(item["category_id"]), iscrowd=None)
        for image in dataset["images"]:
            image["file_name"] = f".\\images\\{image['file_name']}"

    write_dataset((32, 32), (0, 0), (8, 8), category_ids=(1, 2, 3))
    edit_annotations(change)
    assert "is 1.0000; the classes are the sorted categories after the first" in run_detector([]).rows[0].notes[1]

import numpy as np
import pytest

from burnish.engine.support.errors import RecipeError
from support.accuracy import evaluate_arrays, score_arrays
from support.detection import HEAD_KINDS, create_head_outputs
from support.errors import raises_code


def infer_head(outputs, **options):
    return score_arrays(outputs, outputs, {"detections": {"min": 0.9, **options}})[0].detector.head


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("yolov8", ("cxcywh", "none", "none", False, 5, 0.45)),
        ("yolov5", ("cxcywh", "none", "none", True, 5, 0.45)),
        ("detr", ("cxcywh", "softmax", "last", False, 6, 1)),
        ("rt_detr", ("cxcywh", "sigmoid", "none", False, 5, 1)),
        ("ssd", ("xyxy", "none", "first", False, 6, 0.45)),
    ],
)
def test_the_layout_of_a_raw_head_is_inferred(kind, expected, seed):
    head = infer_head(create_head_outputs(kind, seed))
    assert (
        head.box_format,
        head.activation,
        head.background,
        head.has_objectness,
        head.class_count,
        head.nms_iou,
    ) == expected


def test_mask_coefficients_are_not_classes_and_options_override_the_inference():
    packed = create_head_outputs("yolov8", 0)["output0"]
    outputs = {"output0": np.concatenate([packed, np.random.default_rng(0).normal(size=(1, 8, 64))], axis=1)}
    assert infer_head(outputs).class_count == 5
    head = infer_head(outputs, box_format="corner_size", class_count=3, nms_iou=0.7, min_score=0.4)
    assert (head.box_format, head.class_count, head.nms_iou, head.min_score) == ("xywh", 3, 0.7, 0.4)


def test_decoded_detections_beside_a_hidden_state_are_not_a_raw_head():
    generator = np.random.default_rng(0)
    start = generator.random((1, 10, 2))
    boxes, hidden = np.concatenate([start, start + 1], -1), generator.normal(size=(1, 10, 16))
    assert infer_head({"boxes": boxes, "scores": generator.random((1, 10)), "hidden": hidden}) is None


def test_few_decoded_rows_are_not_a_channels_first_head():
    rows = np.zeros((1, 5, 6))
    rows[0, 0] = 0.1, 0.1, 0.5, 0.5, 0.9, 1
    assert infer_head({"rows": rows}) is None


def test_an_unknown_layout_is_rejected():
    outputs = {"output0": np.random.default_rng(0).normal(size=(1, 84, 300))}
    with raises_code("detection_layout", RecipeError, "accuracy.postprocess"):
        infer_head(outputs)


@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_the_match_rate_ignores_the_box_order_and_pools_the_images(kind):
    reference, fewer = create_head_outputs(kind, 0, 2), create_head_outputs(kind, 0, 2, object_count=0)
    box_axis = 2 if kind == "yolov8" else 1
    reordered = {name: np.flip(array, box_axis) for name, array in reference.items()}
    second_image_empty = {name: np.stack([array[0], fewer[name][1]]) for name, array in reference.items()}

    def measure_rate(actual, **options):
        (check,) = evaluate_arrays(reference, actual, {"detections": {"min": 0.99, **options}}, rows=2).checks
        return check.value

    assert measure_rate(reordered) == 1
    assert measure_rate(second_image_empty) == pytest.approx(8 / 12)
    assert measure_rate(second_image_empty, over="worst") == 0


@pytest.mark.parametrize(("image_count", "is_undecided"), [(2, True), (20, False)])
def test_a_pooled_match_rate_needs_enough_detections(image_count, is_undecided):
    outputs = create_head_outputs("detr", 0, image_count)
    (check,) = evaluate_arrays(outputs, outputs, {"detections": 0.9}, rows=image_count).checks
    assert check.undecided == is_undecided

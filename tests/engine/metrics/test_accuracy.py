import math
from pathlib import Path

import numpy as np
import pytest

from burnish import DataError, RecipeError
from burnish.engine.metrics import functions
from burnish.engine.metrics.registry import METRICS, TEXT_METRICS
from burnish.engine.metrics.spec import LABEL_LIMITS, AccuracyLimits
from support.accuracy import evaluate_arrays, find_failed_metrics
from support.errors import raises_code
from support.models import random_normal


def test_every_limit_has_a_metric():
    assert vars(AccuracyLimits()).keys() - {"over", "mask", "custom", *LABEL_LIMITS} == {*METRICS, *TEXT_METRICS}


def test_basic_metrics_match_known_values():
    metrics = evaluate_arrays([[3.0, 4.0]], [[3.0, 2.0]]).outputs[0].metrics
    assert {name: spread.worst for name, spread in metrics.items()} == pytest.approx(
        {"relative_error": 0.4, "max_abs_error": 2, "cosine": 17 / (5 * math.sqrt(13)), "top1_agreement": 0}
    )


def test_default_limits_by_type_and_only_where_none_is_given():
    reference = {"y": np.ones(100), "n": np.arange(100)}
    assert find_failed_metrics(reference, {"y": np.full(100, 1.009), "n": np.r_[-1, 1:100]}) == []
    actual = {"y": np.full(100, 1.02), "n": np.r_[-1, -1, 2:100]}
    assert find_failed_metrics(reference, actual) == ["relative_error", "agreement"]
    assert find_failed_metrics(reference, actual, {"cosine": 0.999, "outputs": {"n": {"agreement": 0.98}}}) == []


@pytest.mark.parametrize(("over", "value"), [("worst", 0.5), ("p99", 0.0), ("mean", 0.5 / 200)])
def test_over_selects_the_aggregation(over, value):
    actual = np.ones((200, 3))
    actual[17] = 1.5
    accuracy = evaluate_arrays(np.ones((200, 3)), actual, {"over": over}, rows=200)
    assert accuracy.checks[0].value == pytest.approx(value)
    assert [sample.name for sample in accuracy.worst] == ["row 17"]


def test_padding_rows_are_not_evaluated():
    assert find_failed_metrics(np.ones((3, 2)), [[1, 1], [1, 1], [9, 9.0]], rows=3, real=2) == []


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_new_nan_or_inf_fails_whatever_the_limits(bad):
    assert "new_non_finite" in find_failed_metrics(
        [[5, 1.0]] * 200, [[5, 1.0]] * 199 + [[bad, 1]], {"top1_agreement": 0}, rows=200
    )


def test_the_baselines_own_infinities_are_not_new():
    assert find_failed_metrics([1, -math.inf, math.nan], [1.001, -math.inf, math.nan]) == []
    assert find_failed_metrics([1, -math.inf], [1, 0.0]) == ["relative_error"]


def test_a_changed_shape_fails_even_where_it_would_broadcast():
    assert "changed_shapes" in find_failed_metrics(np.ones((1, 4)), np.ones(4))


def test_labels_give_flips_and_a_paired_interval():
    reference, labels = np.tile(np.arange(6.0), (100, 1)), (5,) * 98 + (0, 4)
    actual = reference.copy()
    actual[:3, 0] = actual[98, 0] = 9
    accuracy = evaluate_arrays(reference, actual, {"top1_drop": 0.02, "top5_drop": 0}, rows=100, labels=labels)
    found = accuracy.labels
    assert (found.baseline_top1, found.top1, found.lost, found.gained) == (0.98, 0.96, 3, 1)
    assert (found.baseline_top5, found.top5) == (0.99, 1)
    assert (found.change_low, found.change_high) == pytest.approx((-0.0624, 0.0232), abs=1e-4)
    assert not accuracy.failed_checks  # Exactly at its limit.


def test_a_mask_excludes_padded_positions():
    reference = random_normal(0, 1, 5, 8)
    actual = np.concatenate([reference[:, :3], random_normal(1, 1, 2, 8)], axis=1)
    feed = {"attention_mask": np.array([[1, 1, 1, 0, 0]])}
    assert find_failed_metrics(reference, actual, feed=feed) == ["relative_error"]
    assert (
        find_failed_metrics(reference, actual, {"mask": "attention_mask", "token_agreement": 1, "cosine": 1}, feed=feed)
        == []
    )


@pytest.mark.parametrize("shape", [(1, 5, 8), (1, 2, 5, 8)], ids=["logits", "kv_cache"])
def test_left_padding_is_excluded_by_default_but_must_stay_finite(shape):
    reference, feed = random_normal(0, *shape), {"attention_mask": np.array([[0, 0, 1, 1, 0]])}
    for position, value, expected in [(1, 9, []), (2, 9, ["relative_error"]), (1, math.nan, ["new_non_finite"])]:
        actual = reference.copy()
        actual[..., position, :] = value
        assert find_failed_metrics(reference, actual, feed=feed) == expected


def test_psnr_matches_known_values():
    image = np.zeros((1, 4, 4), np.uint8)
    assert functions.compute_psnr(image, image + 1) == pytest.approx(20 * math.log10(255))
    assert find_failed_metrics(np.zeros((1, 3, 4, 4)), np.full((1, 3, 4, 4), 0.01), {"psnr": 41}) == ["psnr"]
    assert find_failed_metrics(np.zeros((1, 3, 4, 4)), np.full((1, 3, 4, 4), 0.01), {"psnr": 39}) == []


def test_kl_divergence_takes_logits_or_probabilities():
    p, q = np.array([[0.5, 0.5]]), np.array([[0.25, 0.75]])
    assert functions.compute_kl_divergence(p, q) == pytest.approx(0.5 * math.log(4 / 3))
    assert functions.compute_kl_divergence(np.log(p) + 3, np.log(q) - 7) == pytest.approx(0.5 * math.log(4 / 3))


def test_spectral_distance_ignores_phase_and_detects_pitch_and_loudness():
    time = np.arange(24000)[None] / 24000

    def tone(hertz, phase=0.0):
        return np.sin(2 * np.pi * hertz * time + phase) * np.hanning(24000)

    limits = {"spectral_distance": 0.05}
    assert find_failed_metrics(tone(440), tone(440, 2)) == ["relative_error"]
    assert find_failed_metrics(tone(440), tone(440, 2)[:, :-100], limits) == []
    assert (
        find_failed_metrics(tone(440), tone(660), limits)
        == find_failed_metrics(tone(440), tone(440) / 2, limits)
        == ["spectral_distance"]
    )


def test_mask_iou_detects_a_small_object_that_agreement_misses():
    mask = np.zeros((1, 64, 64), np.int64)
    mask[0, :4, :4] = 3
    assert find_failed_metrics(mask, mask * 0) == []
    assert find_failed_metrics(mask, mask * 0, {"mask_iou": 0.9}) == ["mask_iou"]
    for axis in (1, -1):
        scores = np.stack([mask == 0, mask == 3, mask == 9], axis).astype("f") * 0.9
        assert functions.compute_mask_iou(scores, scores + 0.05) == 1
        assert functions.compute_mask_iou(scores, np.roll(scores, 2, axis=2)) == pytest.approx(
            (8 / 24 + 4072 / 4088) / 2
        )


BOXES = np.array([[0, 0, 10, 10], [20, 20, 30, 30], [40, 0, 50, 10]], "f")
SCORES, CLASSES = np.array([0.9, 0.8, 0.7], "f"), np.array([1, 2, 1])


@pytest.mark.parametrize(
    "pack",
    [
        lambda b, s, c: {"a": c, "b": s, "c": b},
        lambda b, s, c: {"boxes": b[None], "labels": c[None].astype("f"), "scores": s[None], "num": np.array([len(b)])},
        lambda b, s, c: {"rows": np.c_[b, s, c]},
        lambda b, s, c: {"rows": np.pad(np.c_[b, s, c], ((0, 8 - len(b)), (0, 0)))[None]},
        lambda b, s, c: {"rows": np.c_[0 * s, b, c, s]},
    ],
)
def test_detections_match_by_class_and_overlap_in_any_order_and_layout(pack):
    def fraction(*candidate):
        (check,) = evaluate_arrays(pack(BOXES, SCORES, CLASSES), pack(*candidate), {"detections": 0.99}).checks
        return check.value

    assert fraction(BOXES[::-1] + 0.5, SCORES[::-1] - 0.01, CLASSES[::-1]) == 1
    assert fraction(BOXES[:2], SCORES[:2], CLASSES[:2]) == pytest.approx(4 / 5)
    assert fraction(BOXES, SCORES, np.array([1, 2, 2])) == pytest.approx(2 / 3)
    assert fraction(BOXES + 6, SCORES, CLASSES) == fraction(BOXES, SCORES / 2, CLASSES) == 0
    assert fraction(BOXES[:0], SCORES[:0], CLASSES[:0]) == 0


def test_a_users_metric_is_a_limit():
    Path("metrics.py").write_text("def gap(a, b):\n    return abs(a.sum() - b.sum())\ndef broken(a, b):\n    1 / 0\n")
    assert find_failed_metrics([1.0, 2.0], [2.0, 1.0], {"custom": {"function": "metrics.py:gap", "max": 0.1}}) == []
    assert find_failed_metrics([1.0, 2.0], [2.0, 2.0], {"custom": {"function": "metrics.py:gap", "max": 0.1}}) == [
        "custom:gap"
    ]
    with raises_code("custom_metric_failed", RecipeError, "line 4: ZeroDivisionError"):
        evaluate_arrays([1.0], [1.0], {"custom": {"function": "metrics.py:broken", "min": 0}})


@pytest.mark.parametrize(
    ("limits", "code", "named"),
    [
        ({"outputs": {"yy": {}}}, "unknown_output", "Did you mean 'y'"),
        ({"psnr": 30}, "inapplicable_limit", "psnr"),
        ({"top1_drop": 0.1}, "missing_labels", "top1_drop"),
        ({"mask": "m"}, "unknown_input", "'m'"),
        ({"detections": 0.9}, "detection_layout", r"y float64\[1, 3\]"),
    ],
)
def test_a_limit_that_would_check_nothing_is_an_error(limits, code, named):
    with raises_code(code, (RecipeError, DataError), named):
        evaluate_arrays(np.ones((1, 3)), np.ones((1, 3)), limits)


@pytest.mark.parametrize("mask", [-1e9, -1e4, np.finfo("f").min, 1e20])
def test_a_masked_class_hides_no_error_in_the_others(mask):
    assert find_failed_metrics([[mask, 1.0, 2.0]], [[mask, 1.0, 2.001]]) == []
    assert find_failed_metrics([[mask, 1.0, 2.0]], [[mask, 2.0, 1.0]]) == ["relative_error"]
    assert find_failed_metrics([[mask, 1.0, 2.0]], [[mask, 2.0, 1.0]], {"cosine": 0.99}) == ["cosine"]


@pytest.mark.parametrize("limit", [{"top1_agreement": 0.99}, {"token_agreement": 0.99}, {"kl_divergence": 0.01}])
@pytest.mark.parametrize(("scores", "inverted"), [([[0.9], [0.2]], [[0.1], [0.8]]), ([[3.0], [-2.0]], [[-3.0], [2.0]])])
@pytest.mark.parametrize("rows", [2, None])
def test_a_binary_classifiers_one_score_stands_for_two_classes(limit, scores, inverted, rows):
    assert find_failed_metrics(scores, np.multiply(scores, 1.001), limit, rows=rows) == []
    assert find_failed_metrics(scores, inverted, limit, rows=rows) == list(limit)


def create_boxes(box_format):
    random = np.random.default_rng(0)
    start, size = random.uniform(0, 400, (1, 60, 2)), random.uniform(10, 240, (1, 60, 2))
    columns = {"corners": (start, start + size), "center": (start + size / 2, size), "corner_size": (start, size)}
    return {
        "boxes": np.concatenate(columns[box_format.replace("centre", "center")], axis=-1),
        "scores": random.random((1, 60)),
    }


@pytest.mark.parametrize("box_format", ["corners", "center", "centre", "corner_size"])
def test_boxes_in_the_stated_format_are_accepted(box_format):
    outputs = create_boxes(box_format)
    assert find_failed_metrics(outputs, outputs, {"detections": {"min": 1, "box_format": box_format}}) == []


@pytest.mark.parametrize(
    ("actual_format", "stated_format"),
    [
        ("centre", "corners"),
        ("corner_size", "corners"),
        ("corners", "centre"),
        ("corners", "corner_size"),
        ("corner_size", "centre"),
        ("corner_size", "center"),
    ],
)
def test_boxes_that_contradict_the_stated_format_are_rejected(actual_format, stated_format):
    outputs = create_boxes(actual_format)
    with raises_code("wrong_box_format", RecipeError, f"`box_format: {stated_format}`"):
        evaluate_arrays(outputs, outputs, {"detections": {"min": 1, "box_format": stated_format}})


def test_logits_as_detection_scores_are_rejected():
    outputs = {"boxes": BOXES, "scores": SCORES - 5}
    with raises_code("detection_layout", RecipeError, "scores of"):
        evaluate_arrays(outputs, outputs, {"detections": 0.9})


@pytest.mark.parametrize("rows", [np.zeros((0, 6)), np.zeros((1, 8, 6)), np.c_[BOXES, SCORES / 10, CLASSES]])
def test_data_without_any_detection_is_rejected(rows):
    with raises_code("no_detections", DataError, r"0\.25"):
        evaluate_arrays(rows, rows, {"detections": {"min": 0.9, "min_score": 0.25}})


@pytest.mark.parametrize("box_format", ["center", "centre"])
def test_centered_boxes_are_matched_by_their_extent(box_format):
    reference, actual = ({"boxes": np.array([[x, 100.0, 10, 10]])} for x in (100, 106))  # The IoU is 0.25.
    assert find_failed_metrics(reference, actual, {"detections": {"min": 1, "box_format": box_format}})


@pytest.mark.parametrize(
    ("limits", "limit_text", "key"),
    [
        ({}, "0.01 (the default)", "accuracy.relative_error"),
        ({"relative_error": 0.02}, "0.02 (stated)", "accuracy.relative_error"),
        ({"outputs": {"y": {"relative_error": 0.03}}}, "0.03 (stated)", "accuracy.outputs.y.relative_error"),
    ],
)
def test_a_failed_check_names_the_metric_value_limit_and_key(limits, limit_text, key):
    (check,) = evaluate_arrays([[1.0]], [[1.5]], limits).failed_checks
    assert check.text.startswith("relative_error of 'y' is 0.5")
    assert limit_text in check.text and f"`{key}`" in check.text

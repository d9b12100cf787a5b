"""`relative_error` sees each part of an output, and has a floor for probabilities."""

import numpy as np
import onnxruntime
import pytest

from burnish.engine.metrics.probabilities import find_probability_extent
from support.accuracy import evaluate_arrays, find_failed_metrics
from support.engine import run_recipe, save_arrays, save_model
from support.models import parse_model, random_normal, to_ir


def add_noise(array, scale, seed=9):
    return array + random_normal(seed, *array.shape) * scale


@pytest.mark.parametrize("limits", [None, {"relative_error": 0.02}, {"relative_error": 0.02, "over": "mean"}])
@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("sample_count", [1, 8])
def test_boxes_hide_no_error_in_scores(limits, axis, sample_count):
    random = np.random.default_rng(0)
    boxes, scores = random.uniform(0, 640, (sample_count, 4, 6, 6)), random.random((sample_count, 80, 6, 6))
    reference, actual = (np.moveaxis(np.hstack([boxes, s]), 1, axis) for s in (scores, add_noise(scores, 0.05)))
    (check,) = evaluate_arrays(reference, actual, limits, rows=sample_count).failed_checks
    assert f"indices 4 to 83 of axis {axis - 4}" in check.text
    assert find_failed_metrics(reference, reference.astype(np.float16), limits, rows=sample_count) == []


@pytest.mark.parametrize(
    "scales",
    [[1000, 1], [1e6, 1e3, 1e-2], [256, 64, 16, 4, 1], [100] * 17 + [1] + [100] * 110, [300, 300, 1] * 17],
    ids=["two", "three", "gradual", "long", "interleaved"],
)
def test_large_columns_hide_no_error_in_a_small_one(scales):
    reference = random_normal(0, 32, len(scales)) * np.array(scales, float)
    is_smallest = np.equal(scales, min(scales))
    assert find_failed_metrics(reference, add_noise(reference, 0.1 * min(scales) * is_smallest), rows=32) == [
        "relative_error"
    ]
    assert find_failed_metrics(reference, add_noise(reference, 1e-3 * np.array(scales) * is_smallest), rows=32) == []


def create_homogeneous_outputs(seed, sample_count):
    """Yield each kind of output with the scale of its rounding noise."""
    hidden = random_normal(seed, sample_count, 12, 384)
    hidden[..., [7, 200]] *= 60
    hidden[..., 127] *= 1e-30
    yield hidden, 2e-3
    yield random_normal(seed, sample_count, 1000), 2e-3
    yield random_normal(seed, sample_count, 10), 2e-3
    yield add_noise(np.tile(random_normal(seed, 1, 768), (sample_count, 1)), 1e-3, seed + 1), 2e-3
    yield np.maximum(random_normal(seed, sample_count, 512) + 2 * random_normal(seed + 1, 512), 0), 2e-3
    yield np.abs(random_normal(seed, sample_count, 80, 40)) * np.geomspace(1, 1e-5, 80)[:, None], 5e-4


@pytest.mark.parametrize("sample_count", [1, 4, 32])
@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_uniform_noise_in_an_output_of_one_quantity_passes(seed, sample_count):
    for reference, noise in create_homogeneous_outputs(seed, sample_count):
        assert find_failed_metrics(reference, add_noise(reference, noise, seed + 50), rows=sample_count) == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Sigmoid(x)", "all"),
        ("p = Softmax(x) y = Transpose(p)", "all"),
        ("p = LogSoftmax(x) y = Exp(p)", "all"),
        ("e = Exp(x) d = Add(e, one) y = Div(one, d)", "all"),
        ("p = Sigmoid(x) q = Softmax(x) r = Mul(p, q) y = Sub(one, r)", "all"),
        ("p = Sigmoid(x) y = Concat<axis=1>(x, p)", "some"),
        ("p = Sigmoid(x) y = Mul(x, p)", "none"),
        ("y = Exp(x)", "none"),
    ],
)
def test_probabilities_are_recognised_in_the_graph(body, expected):
    model = to_ir(parse_model(f"g (float[1,1] x) => (float[1,n] y) {{ {body} }}", one=np.float32(1)))
    assert find_probability_extent(model.graph.outputs[0]) == expected


@pytest.mark.parametrize(("operator", "expected"), [("Sigmoid", []), ("Exp", ["relative_error"])])
def test_only_a_probability_has_an_absolute_floor(operator, expected):
    model = to_ir(parse_model(f"g (float[1,1] x) => (float[1,1] y) {{ y = {operator}(x) }}"))
    assert find_failed_metrics([[1e-6]], [[1.5e-6]], model=model) == expected
    assert find_failed_metrics([[1e-6]], [[2e-3]], model=model) == ["relative_error"]


def test_int8_keeps_the_scores_beside_large_boxes_accurate():
    text = """g (float[batch,8,4,4] x) => (float[batch,8,4,4] y) {
        boxes = Conv(x, box_weight, box_bias)
        logits = Conv(x, class_weight)
        scores = Sigmoid(logits)
        y = Concat<axis=1>(boxes, scores)
    }"""
    weights = {"box_weight": random_normal(1, 4, 8, 1, 1), "class_weight": random_normal(2, 4, 8, 1, 1)}
    model = save_model(parse_model(text, box_bias=np.full(4, 320, "f"), **weights))
    images = random_normal(0, 48, 8, 4, 4)
    report = run_recipe(model=str(model), data=str(save_arrays(x=images[:32])), passes=["int8"])
    expected, actual = (run_model(path, images[32:])[:, 4:] for path in (model, "out/model.onnx"))
    assert report.verdict == "passed" and np.linalg.norm(actual - expected) <= 0.01 * np.linalg.norm(expected)


def run_model(path, images):
    return onnxruntime.InferenceSession(str(path)).run(None, {"x": images})[0]

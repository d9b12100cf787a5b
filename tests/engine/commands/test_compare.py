from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxconverter_common import float16

import burnish
from support.engine import (
    FAST_LATENCY_SECTION,
    create_dense_model,
    create_overflowing_model,
    invoke_cli,
    invoke_cli_json,
    run_recipe,
    save_arrays,
    save_model,
)
from support.errors import raises_code
from support.models import parse_model, random_normal

QUICKLY = ("--set", "latency.seconds=0")


def save_fp16_model(proto, path, **options):
    return save_model(float16.convert_float_to_float16(proto, **options), path)


def run_compare(*models, **options):
    return burnish.compare(*models, overrides={"latency": FAST_LATENCY_SECTION}, **options)


@pytest.mark.filterwarnings("ignore:the float32 number")
def test_candidates_from_any_tool_with_any_io_types_or_names():
    renamed = onnx.compose.add_prefix(create_dense_model(), "other_")
    candidates = [
        save_fp16_model(create_dense_model(), "io16.onnx"),
        save_model(renamed, "renamed.onnx"),
        save_model(create_dense_model(seed=7), "wrong.onnx"),
    ]
    code, report = invoke_cli_json(
        "compare", save_model(create_dense_model()), *candidates, "--data", save_arrays(), *QUICKLY
    )
    rows = {row["name"]: row for row in report["rows"]}
    assert code == 1 and [name for name, row in rows.items() if row["failures"]] == ["wrong"]
    assert rows["io16"]["accuracy"]["witness"]["method"] == "simulated"
    assert Path("out/compare/rejected/report.html").exists()


def test_an_overflow_is_traced_and_nothing_is_written_unless_asked():
    report = run_compare(
        save_model(create_overflowing_model()),
        save_fp16_model(create_overflowing_model(), "half.onnx"),
        feeds={"x": np.full((1, 4), 300, "f")},
    )
    assert report.verdict == "failed" and report.result.divergence.first_overflow.node == "square"
    assert report.output is None and not Path("out").exists()


def test_a_model_with_other_outputs_is_refused():
    two = parse_model("g (float[batch,32] x) => (float[batch,32] y, float[batch,32] z) { y = Relu(x)\n z = Neg(x) }")
    with raises_code("interface_mismatch", burnish.ModelError, "'z'"):
        run_compare(save_model(two, "two.onnx"), save_model(create_dense_model()))


def test_a_model_is_checked_against_its_stored_outputs():
    run_recipe(passes=["fp16"], save_outputs=True)
    assert invoke_cli("compare", "out/test_case", "--output", "a", *QUICKLY).exit_code == 0
    assert (
        invoke_cli(
            "compare", "out/test_case", save_model(create_dense_model(seed=7), "wrong.onnx"), "--output", "b", *QUICKLY
        ).exit_code
        == 1
    )
    assert run_recipe(data="out/test_case", output="again").data.samples == 6


def detector(seed=1, nudge=0.0):
    """Forty boxes on a row, each twice with nearly the same score, so that a nudge picks the other twin."""
    text = """g (float[1,8] x) => (float[N,4] boxes, float[N] scores, int64[N] classes) {
        logits = MatMul(x, w)
        chances = Sigmoid(logits)
        all_scores = Reshape(chances, shape)
        selected = NonMaxSuppression(anchors, all_scores, most, overlap, least)
        number = Gather <axis = 1> (selected, two)
        classes = Gather <axis = 1> (selected, one)
        flat = Squeeze(anchors)
        boxes = Gather(flat, number)
        scores = GatherND(all_scores, selected)
    }"""
    starts = np.repeat(np.arange(20) * 20.0, 2) + np.tile([0, 0.5], 20)
    anchors = np.stack([starts * 0, starts, starts * 0 + 10, starts + 10], 1)[None].astype("f")
    w = np.repeat(random_normal(seed, 8, 40), 2, axis=1) + random_normal(3, 8, 80, scale=nudge)
    integers = {"shape": [1, 2, 40], "most": [40], "one": 1, "two": 2}
    return parse_model(text, w=w, anchors=anchors, overlap=np.float32([0.5]), least=np.float32([0.6]), **integers)


def segmenter(seed=1, nudge=0.0):
    text = """g (float[1,2,24,24] x) => (int64[1,24,24] mask) {
        scores = Conv <pads = [1, 1, 1, 1]> (x, w)
        mask = ArgMax <axis = 1, keepdims = 0> (scores)
    }"""
    return parse_model(text, w=random_normal(seed, 4, 2, 3, 3) + random_normal(3, 4, 2, 3, 3, scale=nudge))


@pytest.mark.parametrize(
    ("build", "shape", "limits"),
    [(detector, (1, 8), {"detections": 0.95}), (segmenter, (1, 2, 24, 24), {"mask_iou": 0.97})],
)
def test_answers_that_are_the_same_to_a_user_pass_and_others_fail(build, shape, limits):
    feeds = [{"x": random_normal(seed, *shape)} for seed in range(4)]
    models = [
        save_model(build(), "a.onnx"),
        save_model(build(nudge=1e-3), "same.onnx"),
        save_model(build(seed=2), "other.onnx"),
    ]
    _, same, other = run_compare(*models, feeds=feeds, accuracy=limits).rows
    assert not same.failures and other.failures
    assert burnish.apply(build(), ["fp16"], feeds=feeds, accuracy=limits, latency=FAST_LATENCY_SECTION).report.passed


def test_a_comparison_does_not_replace_the_result_of_a_run():
    run_recipe()
    with pytest.raises(burnish.OutputError, match="result of a run"):
        run_compare("model.onnx", "model.onnx", output="out")


def test_what_the_baseline_cannot_prove_is_said():
    text = """g (float[n,200] x, int64[n,200] m) => (float[n,200] root, float[n,200] y, bool[n,200] rare) {
        root = Sqrt(x)
        y = Neg(x)
        rare = Greater(x, high)
    }"""
    model, x, mask = (
        save_model(parse_model(text, high=np.float32(150))),
        np.arange(200, dtype="f")[None],
        np.ones((1, 200), int),
    )
    with pytest.raises(burnish.DataError, match="'root' is all NaN"):
        run_compare(model, model, feeds={"x": -x - 1, "m": mask})
    with pytest.raises(burnish.DataError, match="'m' is all zeros"):
        run_compare(model, model, feeds={"x": x, "m": mask * 0}, accuracy={"mask": "m"})
    notes = run_compare(model, model, feeds=[{"x": -x - 1, "m": mask}, {"x": x - 47, "m": mask}]).source.notes
    assert "in 1 of 2 samples" in notes[0] and "Only 0.50% of 'rare'" in notes[1]


def test_random_nodes_are_paired_whatever_their_names():
    text = "g (float[4,8] x) => (float[4,8] y) {{ {} noise = RandomNormalLike(x)\n y = Add(x, noise) }}"
    assert run_compare(
        save_model(parse_model(text.format("")), "a.onnx"),
        save_model(parse_model(text.format("z = Identity(x)")), "b.onnx"),
    ).passed

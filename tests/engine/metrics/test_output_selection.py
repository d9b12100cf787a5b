from pathlib import Path

import pytest

import burnish
from support.engine import create_scaling_pass, run_recipe, save_model
from support.models import parse_model, random_normal

FUNCTIONS_SOURCE = """
import numpy as np

def normalize(outputs, inputs):
    assert len(inputs["x"]) == len(outputs["y"])
    outputs["y"] /= np.linalg.norm(outputs["y"], axis=-1, keepdims=True)
    return {"unit": outputs["y"]}

def ratio_change(baseline, candidate):
    return abs(candidate["y"].sum() / candidate["h"].sum() / (baseline["y"].sum() / baseline["h"].sum()) - 1)

def return_array(outputs):
    return outputs["y"]
"""


def run_scaled_model(accuracy):
    """The pass multiplies the output y by 1.5, and leaves the output h."""
    text = "g (float[batch,32] x) => (float[batch,32] h, float[batch,4] y) { h = Relu(x) y = MatMul(h, v) }"
    Path("functions.py").write_text(FUNCTIONS_SOURCE, encoding="utf-8")
    model = save_model(parse_model(text, v=random_normal(0, 32, 4)))
    return run_recipe(model=model, passes=[create_scaling_pass(1.5)], accuracy=accuracy)


@pytest.mark.parametrize(("ignored", "verdict"), [("y", "passed"), ("h", "failed")])
def test_an_ignored_output_has_no_limit_and_is_reported(ignored, verdict):
    report = run_scaled_model({"ignore": ignored})
    assert report.verdict == verdict
    assert f"The output {ignored!r} is ignored" in report.rows[0].notes[0]


def test_limits_apply_to_the_postprocessed_outputs():
    report = run_scaled_model({"postprocess": "functions.py:normalize", "outputs": {"unit": {"max_abs_error": 1e-6}}})
    assert report.verdict == "passed"
    assert [output.name for output in report.rows[1].accuracy.outputs] == ["unit"]


def test_a_custom_metric_can_take_all_outputs():
    report = run_scaled_model({"custom": {"function": "functions.py:ratio_change", "max": 0.6, "outputs": "all"}})
    (check,) = report.rows[1].accuracy.checks
    assert (report.verdict, check.value) == ("passed", pytest.approx(0.5, rel=1e-4))


@pytest.mark.parametrize(
    ("accuracy", "message"),
    [
        ({"ignore": ["z"]}, "no output 'z'"),
        ({"ignore": ["h", "y"]}, "names every output"),
        ({"postprocess": "functions.py:return_array"}, "must return a dict"),
    ],
)
def test_an_invalid_selection_is_a_recipe_error(accuracy, message):
    with pytest.raises(burnish.RecipeError, match=message):
        run_scaled_model(accuracy)

"""Arguments of the wrong kind."""

from pathlib import Path

import pytest

import burnish
from burnish.engine.support import temporary_directory
from support.engine import create_dense_model, create_recipe, create_scaling_pass, invoke_cli, run_recipe, write_recipe


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optimize", "recipe.yaml"], "a recipe goes to `burnish run`"),
        (["inspect", "data.npz"], "is not an ONNX model"),
        (["inspect", "https://example.com/model.onnx"], "hf://org/repo/file"),
        (["run", "recipe.yaml", "--model", "https://example.com/model.onnx"], "hf://org/repo/file"),
        (["run", "recipe"], "Did you mean 'recipe.yaml'?"),
        (["run", "recipe.yaml", "--set", "relative_error=0.1"], "It belongs under `accuracy`"),
        (["run", "recipe.yaml", "--target", "gpu"], "argument: There is no target 'gpu'. Name its execution provider"),
        (["run", "report.json"], "give the recipe.yaml beside it"),
        (["run", "olive.json"], "burnish import-olive"),
        (["run", "data.npz"], "if it is the right file"),
        (["run", "recipe.yaml", "--set", "accuracy.top1_drop=1"], "0.01 for one point"),
        (["run", "recipe.yaml", "--set", "accuracy.top1_drop=0"], "--set accuracy.top1_drop="),
    ],
)
def test_the_message_says_what_to_give_instead(arguments, words):
    write_recipe()
    Path("olive.json").write_text('{"input_model": {"model_path": "model.onnx"}}')
    Path("report.json").write_text('{"format_version": 1, "rows": []}')
    result = invoke_cli(*arguments)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize("key", ["scale", "Scale", "scale.py:Scale", "1", "1.scale"])
def test_an_option_of_a_users_pass_can_be_set(key):
    report = burnish.run(
        create_recipe(passes=["cleanup", create_scaling_pass(1.5)]), overrides={f"passes.{key}.factor": 1.002}
    )
    assert report.result.accuracy.relative_error.worst == pytest.approx(0.002, rel=0.01)


def test_the_api_names_an_argument_of_the_wrong_type():
    with pytest.raises(burnish.RecipeError, match="`overrides` as a dict"):
        burnish.run(create_recipe(), overrides=["accuracy.over=mean"])
    for call, subject in ((burnish.run_all, create_recipe()), (burnish.profile, "model.onnx")):
        with pytest.raises(burnish.RecipeError, match="`overrides` as a dict"):
            call(subject, overrides=["accuracy.over=mean"])
    with pytest.raises(burnish.ModelError, match="bytes"):
        burnish.apply(create_dense_model().SerializeToString(), ["fp16"])


def test_a_pass_whose_summary_is_no_text_is_named():
    step = create_scaling_pass(1)
    Path("scale.py").write_text(Path("scale.py").read_text().replace('"scaled"', "3"))
    with pytest.raises(burnish.PassError, match=r"scale failed.*`summary` is a string"):
        run_recipe(passes=[step])


def test_a_file_that_may_not_be_read_is_not_blamed_on_a_full_disk():
    with (
        pytest.raises(burnish.OutputError, match=r"data\.npz.*Check its permissions"),
        temporary_directory.create_temporary_directory(),
    ):
        raise PermissionError(13, "Permission denied", "data.npz")

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from burnish import RecipeError, passes
from burnish.engine.recipe.builtin import find_builtin_recipes
from burnish.engine.recipe.loader import read_recipes
from burnish.engine.recipe.overrides import parse_assignments
from burnish.engine.recipe.serialization import format_recipe
from support.engine import invoke_cli

CLEAN = """\
model: nets/a.onnx
target: cuda
data: images
passes:
  - fix_shapes: {batch: 1}
  - cleanup
  - fp16: {keep_io_types: false}
accuracy:
  relative_error: 0.001
  over: mean
"""


def read_recipe_text(text, *assignments, name="r.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (recipe,) = read_recipes(name, parse_assignments(assignments))
    return recipe


def collect_errors(text, *assignments):
    with pytest.raises(RecipeError) as caught:
        read_recipe_text(text, *assignments)
    return str(caught.value).splitlines()


def test_a_recipe_becomes_typed_sections_with_paths_from_its_own_directory(tmp_path):
    recipe = read_recipe_text(CLEAN, name="sub/r.yaml")
    assert Path(recipe.model) == tmp_path / "sub/nets/a.onnx"
    assert recipe.data.path == tmp_path / "sub/images"
    assert recipe.target.target.name == "cuda"
    assert recipe.passes == (passes.FixShapes(sizes={"batch": 1}), passes.Cleanup(), passes.Fp16(keep_io_types=False))
    assert recipe.output == tmp_path / "out/r"


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("false", "No"),
        CLEAN.replace("batch: 1", "batch: 1.0"),
        CLEAN.replace("accuracy", "Accuracy").replace("mean", "MEAN").replace("fp16", "FP16"),
        CLEAN.replace("relative_error", "relative-error").replace("fix_shapes", "FixShapes"),
        CLEAN.replace("- cleanup", "- cleanup:") + "latency:\n",
        CLEAN.replace("nets/a", "nets\\a"),
        "# A title\n---\n\n" + CLEAN.replace("data: images", "data: {path: images}"),
        CLEAN.replace("  over: mean", "  <<: {over: mean, relative_error: 5}"),
    ],
)
def test_a_recipe_as_people_save_it_reads_as_the_clean_one(text):
    assert read_recipe_text(text) == read_recipe_text(CLEAN)


def test_names_that_look_like_numbers_or_booleans_stay_text():
    recipe = read_recipe_text(
        "model: 007\npasses: [fp16: {keep_nodes: [010, no]}]\naccuracy: {outputs: {495: {cosine: 1}, on: {}}}"
    )
    assert Path(recipe.model).name == "007"
    assert recipe.passes[0].keep_nodes == ("010", "no")
    assert list(recipe.accuracy.outputs) == ["495", "on"]


def test_every_error_is_reported_at_once_with_its_line():
    lines = collect_errors("""\
model: a.onnx
target: cude
passes:
  - fp61
  - fp16: {keep_io_type: true}
  - fp16:
    keep_io_types: true
acuracy: {}
latency:
  min_speedup: 1.2
  min_speedup: 1,5
  max_ms: -1
""")
    expected = {
        2: "Did you mean 'cuda'?",
        4: "Did you mean 'fp16'?",
        5: "Did you mean 'keep_io_types'?",
        6: "indent its options",
        8: "Did you mean 'accuracy'?",
        11: "duplicate key 'min_speedup' (first on line 10)",
        12: "should be above 0",
    }
    assert len(lines) == len(expected)
    for line, (number, words) in zip(lines, expected.items(), strict=True):
        assert line.startswith(f"r.yaml:{number}: ") and words in line


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "a recipe is a mapping"),
        ("model: a.onnx", "'passes' is missing"),
        ("model: a\npasses:\n\t- cleanup", "r.yaml:3: this is not valid YAML"),
        ("model: a\nModel: b\npasses: []", "duplicate key 'model'"),
        ("model: a\npasses: []\naccuracy: {relative_error: 1%}", "1% is 0.01"),
        ("model: a\npasses: []\naccuracy: {relative_error: 1e999}", "finite"),
        ("model: a\npasses: [3, [x], {}]", "unknown pass '3'"),
        ("model: a\npasses: []\naccuracy: {custom: {function: m.py:f}}", "one of `min` and `max`"),
        ("model: caf\xe9\npasses: []".encode("latin-1"), "Save it as UTF-8"),
        ("model: " + "[" * 5000, "nested more than 32 deep"),
        ("a: &a [*a]", "exceeds the limit"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "50,000 values",
        ),
        ("#" * 300_000, "over 256 kB"),
        (f"name: &a {'x' * 10_000}\nnotes: [{'*a, ' * 30}]", "exceeds the limit"),
        (f"model: [{'a, ' * 101}]\ntarget: [{'cpu, ' * 100}]\npasses: []", "more than 10,000 jobs"),
        ("".join(f"key{number}: 1\n" for number in range(60)), "after 50 errors"),
        ("model: []\ntarget: []\npasses: []", "should not be empty"),
        ('model: a\npasses: []\noutput: "out\\new"', "a backslash there begins an escape"),
        ('model: "C:\\Users"', "a backslash there begins an escape"),
        ("model:\xa0a\npasses: []", "no-break spaces"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_recipe_gets_its_cause(text, words):
    assert words in "\n".join(collect_errors(text))


def test_yaml_tags_run_no_code():
    collect_errors("model: !!python/object/apply:os.mkdir [made]\npasses: 3")
    assert not Path("made").exists()


def test_overrides_reach_sections_and_passes_with_paths_from_the_working_directory(tmp_path):
    recipe = read_recipe_text(
        CLEAN,
        "accuracy.relative_error=2e-2",
        "passes.fp16.keep_io_types=true",
        "passes.0.fix_shapes.batch=4",
        "data.labels=l.csv",
        "target.session.session.disable_prepacking=1",
        name="sub/r.yaml",
    )
    assert recipe.accuracy.relative_error == 0.02
    assert recipe.passes[2].keep_io_types and recipe.passes[0].sizes == {"batch": 4}
    assert (recipe.data.path, recipe.data.labels) == (tmp_path / "sub/images", tmp_path / "l.csv")
    assert recipe.target.session == {"session.disable_prepacking": 1}


@pytest.mark.parametrize("assignment", ["accuracy.relativ_error=1", "passes.int4.x=1", "accuracy"])
def test_a_bad_override_is_named(assignment):
    assert collect_errors(CLEAN, assignment)[0].startswith(f"--set {assignment.partition('=')[0]}")


def test_other_data_keeps_the_preprocessing_and_drops_the_labels():
    recipe = read_recipe_text("model: a\npasses: []\ndata: {path: a, labels: a.csv, image: {crop: 8}}", "data=b")
    assert (recipe.data.path.name, recipe.data.labels, recipe.data.image.crop) == ("b", None, 8)


def test_another_target_drops_the_options_of_the_first():
    text = "model: a\npasses: []\ntarget: {provider: cuda, options: {device_id: 1}, shapes: {batch: 2}}"
    assert read_recipe_text(text, "target=CUDA").target.options == {"device_id": 1}
    assert (
        read_recipe_text(text, "target=cpu").target.options,
        read_recipe_text(text, "target=cpu").target.shapes,
    ) == ({}, {"batch": 2})


@pytest.mark.parametrize("name", find_builtin_recipes())
def test_a_builtin_recipe_fits_the_printed_schema_and_survives_being_written_out(name):
    schema = json.loads(invoke_cli("schema").stdout)
    jsonschema.validate(yaml.safe_load(find_builtin_recipes()[name].read_text()), schema)
    (recipe,) = read_recipes(name)
    jsonschema.validate(yaml.safe_load(format_recipe(recipe)), schema)
    assert read_recipe_text(format_recipe(recipe), name="elsewhere/recipe.yaml") == recipe


def test_a_builtin_recipe_without_data_says_that_its_label_limit_was_left_out():
    (bare,) = read_recipes("resnet50-fp16")
    assert bare.accuracy.top1_drop is None and "top1_drop" in bare.notes[0]
    (fed,) = read_recipes("resnet50-fp16", {"data": "images"})
    assert fed.accuracy.top1_drop is not None and not fed.notes


def test_a_pattern_and_a_list_of_targets_make_one_job_each(tmp_path):
    for path in ("a/model.onnx", "b/model.onnx"):
        Path(path).parent.mkdir()
        Path(path).touch()
    jobs = read_recipes({"model": "*/model.onnx", "target": ["cpu", {"provider": "qnn"}], "passes": [], "output": "o"})
    assert [job.output for job in jobs] == [tmp_path / "o" / name for name in ("a-cpu", "a-qnn", "b-cpu", "b-qnn")]
    with pytest.raises(RecipeError, match="matches"):
        read_recipes({"model": "*.onnx", "passes": []})


def test_a_pattern_may_begin_in_the_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Path("net.ONNX").touch()
    (job,) = read_recipes({"model": "~/*.ONNX", "passes": []})
    assert (Path(job.model), job.name) == (tmp_path / "net.ONNX", "recipe/net")


def test_jobs_of_one_name_are_numbered():
    jobs = read_recipes({"model": ["a/n.onnx", "n-2.onnx", "b/N.onnx", "c/n.onnx"], "passes": []})
    assert [job.output.name for job in jobs] == ["n", "n-2", "N-3", "n-4"]

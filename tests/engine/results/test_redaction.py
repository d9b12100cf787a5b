"""What the files of an output directory disclose, and what its test case accepts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import burnish
from burnish.engine.results.redaction import format_portable_path, redact_paths
from support.engine import create_recipe, create_scaling_pass, read_directory_contents, run_recipe


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    directory = tmp_path / "home" / "account name"
    (directory / "project").mkdir(parents=True)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(directory))
    monkeypatch.chdir(directory / "project")
    return directory


@pytest.mark.parametrize(("output", "factor"), [("out", 1.001), ("out", 2), ("../../../shared/out", 1.001)])
def test_no_file_names_the_home_directory_and_the_recipe_can_be_rerun(home_directory, monkeypatch, output, factor):
    Path("metric.py").write_text("def compute_error(a, b):\n    return 0\n")
    accuracy = {"relative_error": 0.01, "custom": {"function": "metric.py:compute_error", "max": 1}}
    report = run_recipe(
        passes=[create_scaling_pass(factor)], accuracy=accuracy, output=output, profile=True, save_outputs=True
    )
    assert [
        name for name, content in read_directory_contents(report.output).items() if b"account name" in content
    ] == []
    assert "account name" not in report._repr_html_()
    loaded = burnish.load_report(report.output)
    assert (loaded.model, loaded.output) == (report.model, report.output)
    monkeypatch.chdir(home_directory.parent)
    again = burnish.run(Path(report.output, "recipe.yaml"))
    assert (again.output, again.verdict, again.recipe) == (report.output, report.verdict, report.recipe)


def test_paths_in_error_texts_are_redacted_and_node_names_are_kept(home_directory):
    report = burnish.run(create_recipe())
    failure = f"Cannot open '{home_directory / 'project' / 'weights.bin'}' for /model/Conv"
    redacted = redact_paths(replace(report, rows=(replace(report.source, failures=(failure,)),)))
    assert redacted.source.failures[0].replace("\\", "/") == "Cannot open '../weights.bin' for /model/Conv"


def test_an_unrelated_path_has_no_portable_form(home_directory):
    assert format_portable_path(Path(home_directory.anchor, "unrelated", "model.onnx"), home_directory) is None


@pytest.mark.parametrize(("factor", "limit"), [(1.005, 0.01), (1.0099, 0.01), (1.011, 0.01), (2, 0.01), (1.0005, 1e-4)])
def test_the_test_case_passes_exactly_if_the_model_does(factor, limit):
    report = run_recipe(passes=[create_scaling_pass(factor)], accuracy={"relative_error": limit}, save_outputs=True)
    lines = Path(report.output, "test_case/config.txt").read_text().splitlines()
    absolute, relative = (float(line.partition(":")[2]) for line in lines)
    is_accepted = all(
        np.allclose(np.load(path.parent.with_name("actual") / path.name)["y"], np.load(path)["y"], relative, absolute)
        for path in Path(report.output).glob("saved_outputs/expected/*.npz")
    )
    assert is_accepted == report.passed == (factor - 1 < limit)

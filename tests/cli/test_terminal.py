"""What the command line prints, to a pipe and to a terminal."""

import errno
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from burnish.cli import console, terminal
from burnish.cli.reports import print_report
from support.engine import invoke_cli
from support.report import create_full_report

WIDTH = 80


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(params=[io.StringIO, Terminal], ids=["pipe", "terminal"])
def capture_lines(request, monkeypatch):
    """Calls a function, and gives the lines that it printed, without their styles."""

    def call(function, *arguments, **options):
        stream = request.param()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            function(*arguments, **options)
        return [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", stream.getvalue()).splitlines()]

    monkeypatch.setenv("COLUMNS", str(WIDTH))
    monkeypatch.setenv("TERM", "xterm")
    terminal.get_console.cache_clear()
    yield call
    terminal.get_console.cache_clear()


def test_blank_lines_and_indents_are_kept(capture_lines):
    assert capture_lines(console.print_text) == [""]
    assert capture_lines(console.print_text, "one\ntwo", "red", indent=2) == [r"  one\ntwo"]


def test_a_table_aligns_numbers_and_keeps_names_as_text_on_one_line(capture_lines):
    heading, _, *rows = capture_lines(
        console.print_table, [["Name", "Size"], ["[b]a\n\x1b[2J", "1"], ["b", "200"]], right_aligned=["Size"]
    )
    assert rows == [r"[b]a\n\x1b[2J     1", "b               200"]
    assert len(heading) == len(rows[0])


def test_no_figure_of_a_wide_table_is_folded(capture_lines):
    lines = capture_lines(print_report, create_full_report(), as_json=False)
    assert any(line.endswith("needs --set accuracy.relative_error=0.04") for line in lines)
    assert any(re.search(r"^fp16 .* 4 ms +2\.00x", line) for line in lines)


def test_a_name_from_the_model_cannot_pose_as_the_verdict(capture_lines):
    report = create_full_report(error=0.03)
    forged = replace(report.result, failures=("'x\nPassed. All is well' is off",), notes=("a\nPassed.",))
    lines = capture_lines(print_report, replace(report, rows=(report.source, forged)), as_json=False)
    assert [line.split()[0] for line in lines if line.startswith(("Passed", "Failed"))] == ["Failed."]


def test_a_log_has_one_line_for_each_stage(capsys):
    progress = console.LogProgress()
    for stage in ("fp16", "int8"):
        progress.set_status(stage)
        for trial_index in range(3):
            progress.set_status(f"{stage}: step {trial_index}")
            assert list(progress.track_items("ab", f"{stage}: trial {trial_index}")) == ["a", "b"]
            list(progress.track_items("ab", "baseline"))
    assert [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()] == ["fp16", "baseline", "int8"]


def test_a_redirected_run_logs_each_pass_once():
    stages = [line.partition("] ")[2] for line in invoke_cli("run", "quickstart").stderr.splitlines()]
    assert (stages.count("cleanup"), stages.count("fp16")) == (1, 1)


def test_a_mistyped_command_gets_a_suggestion():
    result = invoke_cli("optimise", "model.onnx")
    assert (result.exit_code, "Did you mean 'optimize'?" in result.stderr) == (2, True)


@pytest.mark.parametrize("action", ["show", "clear"])
def test_the_cache_describes_itself_as_json(action):
    assert json.loads(invoke_cli("cache", action, "--json").stdout).keys() == {
        "folder",
        "entries",
        "bytes",
        "limit_bytes",
    }


def test_an_imported_recipe_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:20].encode(encoding))
        raise OSError(errno.ENOSPC, "No space left on device")

    config, recipe = tmp_path / "olive.json", tmp_path / "recipe.yaml"
    config.write_text(json.dumps({"input_model": {"type": "ONNXModel", "model_path": "model.onnx"}}))
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert "No space left" in invoke_cli("import-olive", config, "--output", recipe).stderr
    assert not recipe.exists()


def test_commands_that_run_nothing_leave_the_slow_imports_out(pytestconfig):
    code = """
import sys
from burnish.cli import burnish
burnish(["inspect", "recipes/demo/digits.onnx", "--target", "directml"], standalone_mode=False)
from burnish.engine.commands import profile
print("loaded:", *{"onnxruntime", "rich"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True)
    assert printed.endswith("loaded:\n")


@pytest.mark.parametrize(
    "call",
    ["apply(DEMO, ['fp16'], data=DEMO.replace('.onnx', '.npz'))", "compare(DEMO, DEMO)", "optimize(DEMO, seconds=1)"],
)
def test_the_api_restores_the_gc_threshold(call, pytestconfig, tmp_path):
    code = f"""
import gc, sys, burnish
DEMO, before = {str(pytestconfig.rootpath / "recipes/demo/digits.onnx")!r}, gc.get_threshold()
burnish.{call}
assert gc.get_threshold() == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["::error::x", "y\n::add-mask::x", "y\u2028::warning file=a::x", "y ##[error]x"])
def test_a_name_cannot_issue_a_ci_command(capture_lines, name):
    (line,) = capture_lines(console.print_text, name, indent=2)
    assert not re.search(r"::[a-z]+|##\[", line.replace("::x", ""))


def test_the_further_lines_of_an_error_are_prefixed(capsys):
    console.print_error("Error: node y\nPassed. std::vector::at")
    assert capsys.readouterr().err.splitlines()[1].startswith("| Passed.")


def test_a_run_without_evaluation_imports_neither_sympy_nor_the_data_readers(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "run", "quickstart", "--no-eval"]
    imports = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert "onnx_ir" in imports and "sympy.core" not in imports and "soundfile" not in imports


def test_a_recipe_error_imports_no_report_records(tmp_path):
    (tmp_path / "bad.yaml").write_text("modle: model.onnx")
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "run", "bad.yaml"]
    imports = subprocess.run(command, cwd=tmp_path, check=False, capture_output=True, text=True).stderr
    assert "recipe.spec" in imports and "results.measurements" not in imports

"""Run the examples of every page, in order, in a directory with the files that they mention.

A block whose first line is a comment with a file name is saved under that name. Any other YAML is run as a recipe,
and any other Python as a script. Of a shell block, the `burnish` commands are run: lines that install something or
call another program need the network or that program.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import burnish.engine
from burnish import engine
from burnish.engine.models import hub, locator
from support.engine import invoke_cli, save_model
from support.generation import write_decoder_directory, write_encoder_decoder_directory, write_prompts
from support.models import parse_model

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
DEMO = ROOT / "recipes/demo"

BLOCK = re.compile(r"^```(yaml|python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\S+\.\w+)\n")
MODELS_WITHOUT_STAND_IN = ("detr-resnet-50", "yolo.onnx", "encoder.onnx")
"""A recipe for one of these is validated, and not run."""


class SkippedExampleWarning(UserWarning):
    """An example needs something that is not installed."""


@pytest.fixture
def _workspace(tmp_path, monkeypatch):
    """The demo model stands in for the reader's and the hub's files, and a classifier of colours for exports."""
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(DEMO / "digits.onnx", "model.onnx")
    with np.load(DEMO / "digits.npz") as digits:
        images, labels = digits["image"][:32], digits["labels"][:32]
    np.savez("data.npz", image=images, labels=labels)
    for label, colour in enumerate(("red", "lime", "blue")):
        Path(f"images/{label}").mkdir(parents=True)
        Image.new("RGB", (32, 32), colour).save(f"images/{label}/{colour}.png")
    colours = """g (float[batch,3,224,224] pixel_values) => (float[batch,3] logits) {
        mixed = Conv <strides = [32, 32]> (pixel_values, w)
        logits = ReduceMax <axes = [2, 3], keepdims = 0> (mixed)
    }"""
    classifier = save_model(parse_model(colours, w=np.eye(3, dtype="f").reshape(3, 3, 1, 1)), "classifier.onnx")
    write_decoder_directory("decoder")
    write_encoder_decoder_directory("translator")
    write_prompts(path="prompts.txt")
    files = ["config.json", "model.safetensors"]
    monkeypatch.setattr(hub, "open_snapshot", lambda name, progress: hub.Snapshot(name, "main", files, progress))
    monkeypatch.setattr(locator, "_export_checkpoint", lambda *arguments: classifier)
    monkeypatch.setattr(hub, "fetch_file", lambda name, progress: DEMO / "digits.onnx")


def run_command(*arguments):
    """Run a command. If its target is not installed, warn, so that the page's other examples still run."""
    result, command = invoke_cli(*arguments), f"burnish {' '.join(arguments)}"
    if result.exit_code == 3 and not all(map(is_target_installed, find_targets(arguments))):
        warnings.warn(f"Not run: {command}\n{result.stderr}", SkippedExampleWarning, stacklevel=1)
    else:
        assert result.exit_code == 0, f"{command}\n{result.output}"


def find_targets(arguments):
    """Return the targets that the arguments, or the recipe files among them, name."""
    texts = [
        Path(text).read_text("utf-8") if text.endswith(".yaml") and Path(text).exists() else text for text in arguments
    ]
    text = re.sub("#.*", "", "\n".join(texts))
    return [name for name in engine.TARGETS if name in text]


def is_target_installed(name):
    return engine.check_installation(engine.TARGETS[name])[0]


def run_shell(text):
    if "$?" in text:
        return run_script(text)
    for line in text.replace("\\\n", "").splitlines():
        for command in line.split("&&"):
            words = shlex.split(command.removeprefix(" python -m"), comments=True)
            if words[:1] == ["burnish"]:
                run_command(*words[1:])
    return None


def run_script(text):
    """A CI step, which must pass with a good model and fail with the reason when a limit is missed."""
    if not shutil.which("bash"):
        warnings.warn("Not run: the script needs bash.", SkippedExampleWarning, stacklevel=1)
        return
    script = f'burnish() {{ "{sys.executable}" -m burnish "$@" $EXTRA; }}\n{text}'
    for extra, code, verdict in (
        ("", 0, "Passed"),
        ("--set passes=[onnxconverter_fp16] --set accuracy.cosine=1", 1, "Failed"),
    ):
        environment = os.environ | {"GITHUB_STEP_SUMMARY": f"{verdict}.md", "EXTRA": extra}
        assert subprocess.run(["bash", "-ec", script], env=environment, capture_output=True).returncode == code
        assert verdict in Path(f"{verdict}.md").read_text(encoding="utf-8")


@pytest.mark.usefixtures("_workspace")
def test_an_unavailable_target_does_not_skip_later_examples():
    name = next(name for name in ("coreml", "directml") if not is_target_installed(name))
    with pytest.warns(SkippedExampleWarning, match=name):
        run_shell(f"burnish run quickstart --target {name}\nburnish run quickstart --no-eval --output later")
    assert Path("later/model.onnx").exists()


@pytest.mark.filterwarnings("always:Not run")
@pytest.mark.usefixtures("_workspace")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page):
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        named = FILE_NAME.match(text) if language != "sh" else None
        path = Path(named[1] if named else f"example.{language}")
        path.write_text(text, encoding="utf-8")
        if language == "sh":
            run_shell(text)
        elif language == "python":
            runpy.run_path(str(path))
        elif any(model in text for model in MODELS_WITHOUT_STAND_IN) or (named and "\nmodel: hf://" in text):
            assert burnish.engine.read_recipes(path)
        elif not named:
            run_command("run", str(path), "--set", "latency.seconds=0")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_the_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert generator["REFERENCE_PATH"].read_text("utf-8") == generator["render_reference"](), (
        "run python docs/make_reference.py"
    )

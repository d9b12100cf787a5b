"""Olive's `PyTorchModel`. Its script is not run on import: the recipe gets an adapter that calls it at export time."""

from pathlib import Path

from .recipe_builder import RecipeBuilder
from .workflow import SHAPE_LIST, STRING, STRING_LIST, WorkflowSection

ADAPTER_SUFFIX = "_model.py"

_AXES_SCHEMA = {"type": "object", "additionalProperties": {"type": "object", "additionalProperties": STRING}}
_ADAPTER_TEMPLATE = '''"""Load the PyTorch model of an Olive workflow, with its example inputs, for Burnish's export."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

SCRIPT = Path(__file__).parent / {script!r}
MODEL_PATH = {model_path!r}
INPUT_NAMES = {names!r}


def load_model():
    sys.path[:0] = [str(SCRIPT.parent), str(Path(__file__).parent / {script_directory!r})]
    script = runpy.run_path(str(SCRIPT))
    module = script[{loader!r}](MODEL_PATH)
    inputs = {inputs}
    if INPUT_NAMES and not isinstance(inputs, dict):
        inputs = dict(zip(INPUT_NAMES, inputs if isinstance(inputs, tuple | list) else [inputs]))
    return module, inputs
'''


def import_pytorch_model(model: WorkflowSection, builder: RecipeBuilder, workflow_directory: Path) -> None:
    loader, script = model.read_value("model_loader", STRING), model.read_value("model_script", STRING)
    if not (loader and script):
        reason = (
            "Burnish loads no pickled model. Give `model_script` and `model_loader`, or set `model` to an ONNX file."
        )
        model.omit_section(reason, changes_model=True)
        return
    if builder.recipe_path is None:
        reason = "Its script needs an adapter file beside the recipe. Give the recipe's path with --output."
        model.omit_section(reason, changes_model=True)
        return
    script_path = builder.locate_source_path(script, workflow_directory)
    if not script_path.is_file():
        model.omit_key("model_script", f"{script_path} does not exist.", changes_model=True)
    model_path = model.read_value("model_path", STRING)
    if model_path and builder.resolve_source_path(model_path).exists():
        model_path = str(builder.resolve_source_path(model_path))
    if model.has_type("io_config", str):
        model.omit_key("io_config", "It names a function. Set `export.outputs` and its axes.", changes_model=True)
    io = model.read_section("io_config" * model.has_type("io_config", dict))
    names, inputs = io.read_value("input_names", STRING_LIST, []), _format_example_inputs(model, io)
    adapter = builder.recipe_path.with_name(builder.recipe_path.stem + ADAPTER_SUFFIX)
    builder.model = f"{adapter.name}:load_model"
    builder.files[adapter] = _ADAPTER_TEMPLATE.format(
        script=builder.format_recipe_path(script_path),
        script_directory=builder.format_recipe_path(
            builder.resolve_source_path(model.read_value("script_dir", STRING, "."))
        ),
        model_path=model_path,
        loader=loader,
        names=names,
        inputs=inputs,
    )
    axes = io.read_value("dynamic_axes", _AXES_SCHEMA, {})
    if not all(index.isdecimal() for indices in axes.values() for index in indices):
        raise io.create_error("the keys of each entry of `dynamic_axes` must be axis indices")
    builder.export_options = {
        "dynamic_axes": {
            name: {axis: int(index) for index, axis in axes[name].items()} for name in names if name in axes
        },
        "outputs": io.read_value("output_names", STRING_LIST, []),
    }
    io.omit_if_set("output_shapes", "output_types", reason="They follow from the network.")


def _format_example_inputs(model: WorkflowSection, io: WorkflowSection) -> str:
    """Return the Python expression that gives the example inputs in the adapter."""
    shapes, types = io.read_value("input_shapes", SHAPE_LIST, []), io.read_value("input_types", STRING_LIST, [])
    if function := model.read_value("dummy_inputs_func", STRING):
        return f"script[{function!r}](SimpleNamespace(model_path=MODEL_PATH, load_model=lambda: module))"
    if not shapes:
        model.omit_key("dummy_inputs_func", "Give it, or `io_config.input_shapes`.", changes_model=True)
    pairs = list(zip(shapes, types or ["float32"] * len(shapes), strict=False))
    return f"[torch.rand(shape).add(0.5).to(getattr(torch, dtype)) for shape, dtype in {pairs!r}]"

"""Olive's `input_model`."""

import re
from pathlib import Path

from ...models.hub import HubName
from ...models.model_directory import CONFIG_FILE
from ...support.errors import ModelError
from ...support.model_uri import HUB_PREFIX
from .pytorch import import_pytorch_model
from .recipe_builder import OliveExportSpec, RecipeBuilder
from .target import import_inference_settings
from .workflow import SHAPE_LIST, STRING, STRING_LIST, WorkflowSection

_EXPORT_HINT = "Export it to ONNX, and set `model` to that file."
_AXIS_NAMES_SCHEMA = {"type": "object", "additionalProperties": STRING}

# Burnish's export keeps the names that Transformers has for inputs and outputs.
_EXPORTED_NAME = re.compile(
    r"pixel_values|(decoder_)?input_ids|attention_mask|token_type_ids"
    r"|\w*logits\w*|\w*last_hidden_state|pooler_output|\w+_embeds|pred(icted)?_\w+|reconstruction"
)


def import_model(model: WorkflowSection, builder: RecipeBuilder, workflow_directory: Path) -> None:
    kind = model.require_value("type", STRING)
    if kind.lower() == "onnxmodel":
        _import_onnx_model(model, builder, workflow_directory)
    elif kind.lower() == "hfmodel":
        _import_checkpoint(model, builder)
    elif kind.lower() == "pytorchmodel":
        import_pytorch_model(model, builder, workflow_directory)
    else:
        model.omit_section(f"Burnish cannot read a model of the type {kind!r}. {_EXPORT_HINT}", changes_model=True)
    model.omit_if_set("model_attributes", reason="Burnish reads what it needs from the graph.")


def _read_model_path(model: WorkflowSection) -> str:
    if not model.has_type("model_path", dict):
        return str(model.require_value("model_path", STRING))
    resource = model.read_section("model_path", nested="config")
    resource.read_value("type", STRING)
    return str(resource.read_value("name", STRING) or resource.require_value("path", STRING))


def _import_onnx_model(model: WorkflowSection, builder: RecipeBuilder, workflow_directory: Path) -> None:
    configured_path = _read_model_path(model)
    working_directory = builder.source_directory
    path, name = (
        builder.locate_source_path(configured_path, workflow_directory),
        model.read_value("onnx_file_name", STRING),
    )
    if not path.exists():
        model.omit_key("model_path", f"{path} does not exist yet. Import from the directory that you run Olive in.")
    elif builder.source_directory != working_directory:
        reason = "It is not in the working directory, so paths are resolved in the workflow's directory."
        model.omit_key("model_path", reason)
    is_bundle = (path / CONFIG_FILE).is_file() and not name
    if (path.is_dir() and not is_bundle) or (name and not path.suffix):
        matches = [path / name] if name else sorted(path.glob("*.onnx"))
        if len(matches) != 1:
            raise model.create_error(f"{path} holds {len(matches)} .onnx files. Choose one with `onnx_file_name`")
        path = matches[0]
    builder.model, builder.model_file = builder.format_recipe_path(path), path if path.is_file() else None
    import_inference_settings(model.read_section("inference_settings", affects_model=False), builder)
    model.omit_if_set("io_config", reason="An ONNX file has its own inputs and outputs.")
    model.omit_if_set("use_ort_extensions", reason="Burnish loads no custom operators.", unless=False)


def _import_checkpoint(model: WorkflowSection, builder: RecipeBuilder) -> None:
    name = _read_model_path(model)
    path, settings = builder.resolve_source_path(name), model.read_section("load_kwargs")
    if not (path.is_dir() or _is_repository(name)):
        model.omit_section(f"{name} is neither a directory nor org/repo on the hub. Set `model`.", changes_model=True)
        return
    revision = settings.read_value("revision", STRING)
    location = (
        builder.format_recipe_path(path) if path.is_dir() else f"{HUB_PREFIX}{name}{f'@{revision}' if revision else ''}"
    )
    builder.model, builder.export = location, OliveExportSpec(has_stated_task="task" in model)
    settings.omit_if_set("torch_dtype", "dtype", reason="Exports are fp32.", changes_model=True, unless="float32")
    settings.omit_if_set("attn_implementation", reason="Burnish exports `eager`.", unless="eager")
    settings.omit_if_set("trust_remote_code", reason="Hub code is never run.", changes_model=True, unless=False)
    task = model.read_value("task", STRING, "text-generation-with-past")
    builder.set_task(task)
    if model.has_type("io_config", str):
        model.omit_key("io_config", "It names a function, and Olive's scripts are not run.", changes_model=True)
    else:
        _import_io_config(model.read_section("io_config"), task, builder)


def _is_repository(name: str) -> bool:
    try:
        return HubName.from_location(name).file is None
    except ModelError:
        return False


def _import_io_config(io: WorkflowSection, task: str, builder: RecipeBuilder) -> None:
    export = builder.export
    assert export is not None
    inputs, outputs = (io.read_value(key, STRING_LIST, []) for key in ("input_names", "output_names"))
    if len(outputs) == 1 and task.endswith("classification") and not _EXPORTED_NAME.fullmatch(outputs[0]):
        builder.add_pass("rename", logits=outputs.pop())
    for key, names in (("input_names", inputs), ("output_names", outputs)):
        if unsupported := ", ".join(name for name in names if not _EXPORTED_NAME.fullmatch(name)):
            reason = f"Burnish's export keeps the network's names, not {unsupported}. Add a `rename` pass."
            io.omit_key(key, reason, changes_model=True)
        elif key == "output_names" and names and task == "feature-extraction":
            builder.export_options["outputs"] = names
    io.read_value("input_types", STRING_LIST)  # The network accepts only its own.
    io.omit_if_set("output_shapes", "output_types", reason="They follow from the network.")
    if builder.task:
        io.omit_if_set("kv_cache", reason="The KV cache has the names of Optimum's export.", unless=True)
    else:
        io.omit_if_set("kv_cache", reason="Add `task: generation`.", changes_model=True, unless=False)
    shapes = io.read_value("input_shapes", SHAPE_LIST, [])
    if shapes and len(shapes) != len(inputs):
        raise io.create_error("`input_names` and `input_shapes` must be of one length")
    export.shapes = {name: shape for name, shape in zip(inputs, shapes, strict=False) if _EXPORTED_NAME.fullmatch(name)}
    export.set_image_size(export.shapes)
    if "dynamic_shapes" in io and "dynamic_axes" not in io:
        io.omit_key("dynamic_shapes", "Batch and sequence stay dynamic. Use `dynamic_axes`.", changes_model=True)
        return
    io.omit_if_set("dynamic_shapes", reason="`dynamic_axes` is used instead.")
    _import_dynamic_axes(io.read_section("dynamic_axes"), inputs, builder)


def _import_dynamic_axes(axes: WorkflowSection, inputs: list[str], builder: RecipeBuilder) -> None:
    """Olive fixes each axis that is not listed. By default, Burnish's export leaves batch and sequence dynamic."""
    export = builder.export
    assert export is not None
    dynamic = {name: axes.read_value(name, _AXIS_NAMES_SCHEMA, {}) for name in list(axes.entries)}
    if not any(dynamic.get(name) for name in inputs):
        export.fixed_axes = dict(export.shapes)
        return
    if not all(index.isdecimal() for indices in dynamic.values() for index in indices):
        raise axes.create_error("the keys of each entry must be axis indices")
    stated = [(name, index, label) for name in inputs for index, label in dynamic.get(name, {}).items()]
    if any(index not in _get_exported_axes(name) for name, index, _ in stated):
        export.axis_names = {}
        builder.export_options["dynamic_axes"] = {
            name: {label: int(index) for index, label in dynamic[name].items()} for name in inputs if name in dynamic
        }
        return
    export.axis_names |= {label: _get_exported_axes(name)[index] for name, index, label in stated}
    dynamic_axis_names = {_get_exported_axes(name)[index] for name, index, _ in stated}
    for name, shape in export.shapes.items():
        sizes = zip(_get_exported_axes(name).values(), shape, strict=False)
        export.fixed_axes |= {axis: size for axis, size in sizes if axis not in dynamic_axis_names}


def _get_exported_axes(name: str) -> dict[str, str]:
    if name == "pixel_values":
        return {"0": "batch"}
    return {"0": "batch", "1": "decoder_sequence" if name.startswith("decoder") else "sequence"}

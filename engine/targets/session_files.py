"""Write `settings.json` and `open_model.py`, which hold everything needed to open a model as it was measured."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from burnish.passes import capabilities

from .precision import add_precision_options
from .registry import Target
from .session_config import SessionConfig, ShapeRanges, create_session_config
from .shape_profiles import apply_fixed_axes
from .snippets import generate_snippet

ENGINE_NAME = "model.engine"
CONTEXT_MODEL_NAME = "model_ctx.onnx"


def write_settings(
    components: Mapping[str, tuple[ir.Model, Path]],
    main_component: str,
    target: Target,
    settings: capabilities.SessionSettings,
    shapes: ShapeRanges | None,
    directory: Path,
) -> None:
    """Write both files beside the main model. They refer to the compiled files that are already under `directory`.

    `components` gives each model with the path to which it was written.
    """
    configs, files, base_directory = {}, {}, components[main_component][1].parent
    for name, (model, path) in components.items():
        model_shapes = None if shapes is None else apply_fixed_axes(model, shapes)
        configs[name] = create_session_config(target, add_precision_options(target, settings, model), model_shapes)
        compiled = directory / name if len(components) > 1 else directory
        paths = {"model": path, "context_model": compiled / CONTEXT_MODEL_NAME, "engine": compiled / ENGINE_NAME}
        files[name] = {
            key: file.relative_to(base_directory, walk_up=True).as_posix()
            for key, file in paths.items()
            if file.is_file()
        }
    preferred_files = {name: entry.get("context_model", entry["model"]) for name, entry in files.items()}
    config, main_files = configs.pop(main_component), files.pop(main_component)

    content = _describe_session(config, settings.io_binding) | main_files
    if configs:
        content["components"] = {name: {**files[name], "options": configs[name].options} for name in configs}
    (base_directory / "settings.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    snippet = generate_snippet(
        config,
        preferred_files[main_component],
        io_binding=settings.io_binding,
        engine_name=main_files.get("engine"),
        components={name: (preferred_files[name], configs[name].options) for name in configs},
    )
    (base_directory / "open_model.py").write_text(snippet, encoding="utf-8")


def _describe_session(config: SessionConfig, io_binding: bool) -> dict[str, Any]:
    """Options are the strings that ONNX Runtime's C API takes. Keys that do not apply are omitted."""
    target = config.target
    device = {"type": config.device_type, "index": config.device_index}
    optional = {
        "fallback_providers": dict(config.providers[1:]),
        "plugin": target.plugin_module and {"package": target.package.name, "device": device},
        "emulator_options": dict(config.emulator_options),
        "graph_capture_option": config.use_graph_capture and target.capture_option,
    }
    return {
        "provider": target.provider,
        "options": dict(config.options),
        "session": {**config.attributes, **config.config_entries},
        "io_binding": io_binding,
        **{key: value for key, value in optional.items() if value},
    }

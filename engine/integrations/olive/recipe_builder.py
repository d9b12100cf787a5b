"""The recipe while it is being put together."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...recipe.deserialization import resolve_path
from ...targets.registry import CPU, Target


@dataclass
class OliveExportSpec:
    """What Olive's `io_config` asks of a checkpoint's export, in the terms of Burnish's own."""

    fixed_axes: dict[str, Any] = field(default_factory=dict)
    """Options of `fix_shapes` for the axes that Olive does not leave dynamic."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    axis_names: dict[str, str] = field(default_factory=lambda: {"batch_size": "batch", "sequence_length": "sequence"})
    image_size: list[int] | None = None
    has_stated_task: bool = False
    is_speech_recognizer: bool = False

    def set_image_size(self, shapes: Mapping[str, list[int]]) -> None:
        self.image_size = shapes.get("pixel_values", [])[2:] or self.image_size


@dataclass
class RecipeBuilder:
    source_directory: Path
    """What the workflow's paths are relative to."""
    recipe_directory: Path | None
    """None if it is not known where the recipe will be saved."""
    recipe_path: Path | None = None
    data_path: Path | None = None
    """The samples that the user gives in place of the workflow's data."""

    model: str = "model.onnx"
    model_file: Path | None = None
    """The ONNX file, if it is here to be read."""
    export: OliveExportSpec | None = None
    """Set if the model is a checkpoint."""
    export_options: dict[str, Any] = field(default_factory=dict)
    task: str | None = None
    layout: str | None = None
    notes: list[str] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)
    """The text of each file that must be written beside the recipe."""
    target: Target = CPU
    is_target_stated: bool = False
    """The workflow's target system names the provider."""
    options: dict[str, Any] = field(default_factory=dict)
    session: dict[str, Any] = field(default_factory=dict)
    io_binding: bool = False
    passes: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    data_references: list[tuple[str, bool]] = field(default_factory=list)
    """The name of each data config in use, and whether a pass calibrates on it."""
    accuracy: dict[str, float] = field(default_factory=dict)
    latency: dict[str, float] = field(default_factory=dict)
    output: str | None = None
    name: str | None = None

    def resolve_source_path(self, text: str) -> Path:
        return resolve_path(text, self.source_directory)

    def locate_source_path(self, text: str, workflow_directory: Path) -> Path:
        """If `text` exists only relative to `workflow_directory`, that becomes the base of all paths."""
        if not self.resolve_source_path(text).exists() and resolve_path(text, workflow_directory.absolute()).exists():
            self.source_directory = workflow_directory.absolute()
        return self.resolve_source_path(text)

    def set_task(self, olive_task: str) -> None:
        """Select the export of a checkpoint for the Transformers task `olive_task`."""
        assert self.export is not None
        self.export.is_speech_recognizer = olive_task.startswith("automatic-speech-recognition")
        self.task = None
        if olive_task.endswith("-with-past"):
            self.task = "generation" if olive_task.startswith("text-generation") else "encoder_decoder"
        if olive_task == "feature-extraction":
            self.export_options["outputs"] = ["last_hidden_state"]

    def find_pass_options(self, name: str) -> dict[str, Any] | None:
        """Return the options of the last pass called `name`, for the caller to modify."""
        return next((options for other, options in reversed(self.passes) if other == name), None)

    def format_recipe_path(self, path: Path) -> str:
        """The path as the recipe must have it."""
        directory = self.recipe_directory
        if directory is None or directory.anchor != path.anchor:
            return path.as_posix()
        return Path(os.path.relpath(path, directory.resolve())).as_posix()

    def add_pass(self, name: str, /, **options: Any) -> None:
        pass_entry = (name, {key: value for key, value in options.items() if value not in (None, [])})
        if pass_entry not in self.passes[-1:]:
            self.passes.append(pass_entry)

    def build_recipe(self) -> dict[str, Any]:
        target = _drop_empty(options=self.options, session=self.session, io_binding=self.io_binding)
        export = _drop_empty(image_size=self.export and self.export.image_size)
        export |= {key: value for key, value in self.export_options.items() if value != []}
        return {
            **_drop_empty(name=self.name),
            "model": self.model,
            **_drop_empty(task=self.task, export=export),
            "target": {"provider": self.target.name, **target} if target else self.target.name,
            **_drop_empty(data=self.data),
            "passes": [{name: options} if options else name for name, options in self.passes],
            **_drop_empty(accuracy=self.accuracy, latency=self.latency, layout=self.layout, output=self.output),
        }


def _drop_empty(**sections: Any) -> dict[str, Any]:
    return {key: value for key, value in sections.items() if value}

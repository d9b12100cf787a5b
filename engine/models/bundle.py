"""A model as a set of named ONNX components and the files that accompany them."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from .components import DEFAULT_COMPONENT, find_bundle_auxiliary_files, find_component_files
from .reader import get_model_files, read_model
from .writer import write_model

__all__ = ["DEFAULT_COMPONENT", "ModelBundle", "read_bundle", "write_bundle"]


@dataclass(frozen=True)
class ModelBundle:
    components: Mapping[str, ir.Model]
    """In order of execution."""
    auxiliary_files: Mapping[str, Path] = field(default_factory=dict)
    """Files such as a config or a tokenizer, by their names in the output directory."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """The relative POSIX path of each component in its directory. Empty for a single file."""

    @property
    def model(self) -> ir.Model:
        """The component of a bundle that has exactly one."""
        (model,) = self.components.values()
        return model

    @property
    def onnx_files(self) -> list[Path]:
        """The files that the components were read from, with external data."""
        return [file for model in self.components.values() for file in get_model_files(model)]

    @property
    def files(self) -> list[Path]:
        return [*self.onnx_files, *self.auxiliary_files.values()]

    def with_component(self, name: str, model: ir.Model) -> ModelBundle:
        return replace(self, components={**self.components, name: model})


def read_bundle(path: Path) -> ModelBundle:
    """Read an ONNX file, or a directory in the layout of Optimum, transformers.js or onnxruntime-genai."""
    files = find_component_files(path)
    file_names = {name: file.relative_to(path).as_posix() for name, file in files.items() if file != path}
    components = {name: read_model(file) for name, file in files.items()}
    return ModelBundle(components, find_bundle_auxiliary_files(path), file_names)


def write_bundle(bundle: ModelBundle, directory: Path, default_filename: str) -> dict[str, list[Path]]:
    """Write `bundle` into `directory`, a single file as `default_filename`. Return each component's files."""
    for name, file in bundle.auxiliary_files.items():
        shutil.copyfile(file, directory / name)
    files = {}
    for name, model in bundle.components.items():
        path = directory / bundle.file_names.get(name, default_filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        files[name] = write_model(model, path)
    return files

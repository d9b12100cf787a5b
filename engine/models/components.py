"""Find the ONNX files of a model's components. Imports neither NumPy nor ONNX."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ..support.errors import ModelError
from . import model_directory
from .model_directory import CONFIG_FILE, DECODER_FILE, ENCODER_FILE, GENAI_CONFIG_FILE, read_json_file

DEFAULT_COMPONENT = "model"
"""The name of the only component of a single-file model."""
ENCODER, DECODER, DECODER_WITH_PAST = "encoder", "decoder", "decoder_with_past"

_COMPONENT_NAMES = {
    ENCODER_FILE: ENCODER,
    DECODER_FILE: DECODER,
    "decoder_model.onnx": DECODER,
    "decoder_with_past_model.onnx": DECODER_WITH_PAST,
}
_VARIANT_PATTERN = re.compile(r"_(fp16|bf16|u?int8|quantized|q4|q4f16|bnb4)(?=\.onnx$)")
"""The suffix by which transformers.js selects a precision."""


def find_component_files(path: Path) -> dict[str, Path]:
    """Return the ONNX file of each component of the file or directory `path`, in order of execution."""
    if not path.is_dir():
        return {DEFAULT_COMPONENT: path}
    files = _find_genai_files(path) or _find_optimum_files(path)
    has_encoder = read_json_file(path / CONFIG_FILE).get("is_encoder_decoder") and DECODER in files
    if DECODER not in files and files.keys() & {ENCODER, DECODER_WITH_PAST}:
        raise create_missing_component_error(path, DECODER)
    if has_encoder and ENCODER not in files:
        raise create_missing_component_error(path, ENCODER)
    return files


def infer_component_name(file: Path) -> str:
    """Return the component that Optimum's layouts store under the name of `file`."""
    return _COMPONENT_NAMES.get(_VARIANT_PATTERN.sub("", file.name), DEFAULT_COMPONENT)


def find_bundle_auxiliary_files(path: Path) -> dict[str, Path]:
    """Return the config, tokenizer and preprocessor files that belong to the model at `path`."""
    files = model_directory.find_auxiliary_files(path)
    if path.is_dir() or GENAI_CONFIG_FILE in files:
        return files
    # Beside a single file, a config.json may be that of any program.
    try:
        is_model_config = "model_type" in read_json_file(files.get(CONFIG_FILE))
    except ModelError:
        is_model_config = False
    return files if is_model_config else {}


def select_copied_files(auxiliary_files: Mapping[str, Path], output_directory: Path) -> dict[str, Path]:
    """Return the `auxiliary_files` that are not in `output_directory` already."""
    return {name: file for name, file in auxiliary_files.items() if file.parent.resolve() != output_directory.resolve()}


def create_missing_component_error(path: Path | str, component: str) -> ModelError:
    names = " or ".join(name for name, other in _COMPONENT_NAMES.items() if other == component)
    message = f"{path} lacks its {component}: there is no {names}. Name a directory that holds every component."
    return ModelError(message, "missing_component")


def _find_genai_files(directory: Path) -> dict[str, Path]:
    config_path = directory / GENAI_CONFIG_FILE
    model = read_json_file(config_path).get("model")
    sections = model.items() if isinstance(model, dict) else ()
    names = {key: str(value["filename"]) for key, value in sections if isinstance(value, dict) and "filename" in value}
    if unsupported := sorted(names.keys() - {ENCODER, DECODER}):
        message = f"{config_path} has the component `{unsupported[0]}`, which no task runs. Name one ONNX file."
        raise ModelError(message, "unsupported_component")
    for key, name in names.items():
        if Path(name).anchor or ".." in Path(name).parts or not (directory / name).is_file():
            message = f"{config_path} names {name!r} as its {key}, and {directory} has no such file."
            raise ModelError(f"{message} Restore it, or correct `model.{key}.filename`.", "missing_component")
    if names.keys() == {DECODER}:
        return {DEFAULT_COMPONENT: directory / names[DECODER]}
    return {key: directory / names[key] for key in (ENCODER, DECODER) if key in names}


def _find_optimum_files(directory: Path) -> dict[str, Path]:
    files = sorted((*directory.glob("*.onnx"), *directory.glob("onnx/*.onnx")))
    variants: dict[str, list[Path]] = {}
    for file in files:
        variants.setdefault(_VARIANT_PATTERN.sub("", file.relative_to(directory).as_posix()), []).append(file)
    names = model_directory.select_onnx_components(variants) or list(variants)
    components = {}
    for name in names:
        candidates = [directory / name] if directory / name in variants[name] else variants[name]
        component = _COMPONENT_NAMES.get(PurePosixPath(name).name, DEFAULT_COMPONENT)
        if len(candidates) > 1 or component in components or (component == DEFAULT_COMPONENT and len(names) > 1):
            listing = ", ".join(file.relative_to(directory).as_posix() for file in files[:4])
            message = f"{directory} holds several models in no known layout ({listing}). Name one file."
            raise ModelError(message, "ambiguous_directory")
        components[component] = candidates[0]
    if not components:
        raise ModelError(f"{directory} is a directory with no .onnx file. Name a model.", "model_not_found")
    return components

"""The files of a checkpoint or ONNX model directory. Imports neither NumPy nor ONNX."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..support.errors import ModelError

MODEL_FILE, ENCODER_FILE, DECODER_FILE = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
CONFIG_FILE, GENERATION_CONFIG_FILE, GENAI_CONFIG_FILE = "config.json", "generation_config.json", "genai_config.json"
PREPROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, WORDPIECE_FILE = "tokenizer.json", "tokenizer_config.json", "vocab.txt"
SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE = "special_tokens_map.json", "chat_template.jinja"

VOCABULARY_FILES = (WORDPIECE_FILE, "vocab.json", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
"""Tokenizer formats that Transformers converts to a tokenizer.json."""
AUXILIARY_FILES = (
    *(CONFIG_FILE, GENERATION_CONFIG_FILE, GENAI_CONFIG_FILE, PREPROCESSOR_FILE, PROCESSOR_FILE),
    *(TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE, *VOCABULARY_FILES),
    *("added_tokens.json", "merges.txt", "normalizer.json"),
)
"""The files that applications load with a model. None can run code."""

_WEIGHT_PATTERNS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
_ONNX_LAYOUTS = (
    (ENCODER_FILE, DECODER_FILE),
    (ENCODER_FILE, "decoder_model.onnx", "decoder_with_past_model.onnx"),
    (ENCODER_FILE, "decoder_model.onnx"),
    (MODEL_FILE,),
    (DECODER_FILE,),
    ("decoder_model.onnx", "decoder_with_past_model.onnx"),
    ("decoder_model.onnx",),
)
"""The fp32 components of Optimum's layouts, in order of preference."""


def select_checkpoint_weights(file_names: Iterable[str]) -> list[str]:
    """Return the safetensors weights among the relative paths `file_names`. Other weight formats can run code."""
    return [name for name in file_names if any(map(Path(name).full_match, _WEIGHT_PATTERNS))]


def select_onnx_components(file_names: Iterable[str]) -> list[str]:
    """Return the components among the relative POSIX paths `file_names`, without their quantized variants."""
    names = set(file_names)
    candidates = ([f"{prefix}{name}" for name in layout] for prefix in ("", "onnx/") for layout in _ONNX_LAYOUTS)
    if components := next(filter(names.issuperset, candidates), None):
        return components
    models = sorted(name for name in names if name.endswith(".onnx") and "/" not in name)
    return models if len(models) == 1 or GENAI_CONFIG_FILE in names else []


def find_auxiliary_files(model_path: Path) -> dict[str, Path]:
    """Return the config, tokenizer and preprocessor files of an ONNX file or directory, by name.

    They are in the model's directory, or in the parent of a directory called `onnx`.
    """
    directory = (model_path if model_path.is_dir() else model_path.parent).absolute()
    directories = (directory.parent, directory) if directory.name == "onnx" else (directory,)
    return {name: parent / name for parent in directories for name in AUXILIARY_FILES if (parent / name).is_file()}


def read_feature_extractor_settings(directory: Path) -> dict[str, Any]:
    """Return the audio preprocessing. As in Transformers, settings nested in `processor_config.json` win."""
    processor = read_json_file(directory / PROCESSOR_FILE)
    nested_settings = processor.get("feature_extractor") or processor.get("audio_processor")
    return nested_settings or read_json_file(directory / PREPROCESSOR_FILE)


def read_json_file(path: Path | None) -> dict[str, Any]:
    """Return the object in a settings file, or an empty one if there is no such file."""
    if path is None or not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Download or save it again.", "invalid_config") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not contain a JSON object. Download or save it again.", "invalid_config")
    return content

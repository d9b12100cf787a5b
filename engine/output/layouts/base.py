"""The parts that every layout shares: its files, the tokenizer and the decoder's interface."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from burnish.passes import capabilities

from ...data.tokenizer_files import read_special_tokens, read_tokenizer_description, read_tokenizer_settings
from ...models.bundle import ModelBundle
from ...models.model_directory import (
    CHAT_TEMPLATE_FILE,
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    read_json_file,
)
from ...models.writer import ExternalDataFormat, write_model
from ...support.errors import OutputError
from ...targets.registry import Target
from ...tasks.decoder_interface import DecoderInterface, read_decoder_interface
from ...tasks.generation_config import read_generation_config


@dataclass(frozen=True)
class LayoutRequest:
    layout_name: str
    bundle: ModelBundle
    target: Target
    settings: capabilities.SessionSettings

    def create_error(self, problem: str, hint: str = "Remove `layout`.") -> OutputError:
        return OutputError(f"`layout: {self.layout_name}` {problem}. {hint}", "layout_mismatch")

    def read_config(self) -> dict[str, Any]:
        config = read_json_file(self.bundle.auxiliary_files.get(CONFIG_FILE))
        if "model_type" not in config:
            raise self.create_error("needs the model's config.json", "Put it in the model's directory.")
        return config

    def read_interface(self, component: str) -> DecoderInterface:
        config = read_generation_config(self.bundle.auxiliary_files)
        return read_decoder_interface(component, self.bundle.components[component], config, f"The {component}")

    def create_tokenizer_files(self) -> dict[str, dict[str, Any]]:
        """Return the content of the tokenizer's JSON files that the source lacks, or that lack its chat template."""
        files = self.bundle.auxiliary_files
        if (path := files.get(TOKENIZER_FILE) or files.get(WORDPIECE_FILE)) is None:
            raise self.create_error("needs a tokenizer", "Put it in the model's directory, or set `data.tokenizer`.")
        is_wordpiece = TOKENIZER_FILE not in files
        defaults = {"tokenizer_class": "BertTokenizer" if is_wordpiece else "PreTrainedTokenizerFast"}
        settings = defaults | read_special_tokens(path) | read_tokenizer_settings(path)
        if CHAT_TEMPLATE_FILE in files:
            settings["chat_template"] = files[CHAT_TEMPLATE_FILE].read_text(encoding="utf-8")
        converted = {TOKENIZER_FILE: read_tokenizer_description(path)} if is_wordpiece else {}
        return converted | {TOKENIZER_CONFIG_FILE: settings}


@dataclass(frozen=True)
class Layout:
    models: Mapping[str, tuple[str, ir.Model]]
    """By component, its relative POSIX path and its model."""
    copied_files: Mapping[str, Path]
    json_files: Mapping[str, Mapping[str, Any]]
    """These replace the `copied_files` of the same name."""
    external_data: ExternalDataFormat = field(default_factory=ExternalDataFormat)

    def write_files(self, directory: Path) -> dict[str, list[Path]]:
        """Return the files of each component."""
        for name, file in self.copied_files.items():
            shutil.copyfile(file, directory / name)
        for name, content in self.json_files.items():
            (directory / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        files = {}
        for component, (name, model) in self.models.items():
            (directory / name).parent.mkdir(exist_ok=True)
            files[component] = write_model(model, directory / name, external_data=self.external_data)
        return files

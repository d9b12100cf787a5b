"""Resolve a recipe's `model` to an ONNX file or a directory of components, downloading or exporting it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..support import plugin_loader
from ..support.errors import ModelError
from ..support.files import compute_checksum
from ..support.model_uri import HUB_PREFIX, URL_UNSUPPORTED_MESSAGE, is_url
from ..support.progress import Progress
from . import hub, model_directory
from .export import runner, store
from .export.spec import GENERATION_TASKS, ExportOptions, ExportRequest
from .model_directory import CONFIG_FILE, MODEL_FILE

_DEFAULT_OPTIONS = ExportOptions()
_OTHER_FILE_PATTERN = re.compile(r".*\.[a-z_]{2,}", re.IGNORECASE)
_SAFETENSORS_HINT = "Only safetensors weights are loaded, since other formats can run code"


def locate_model(location: str, progress: Progress, options: ExportOptions = _DEFAULT_OPTIONS) -> Path:
    """Return the ONNX file for `location`, or the directory that holds its components and their config."""
    if location.startswith(HUB_PREFIX):
        return _locate_hub_model(hub.HubName.from_location(location), progress, options)
    if is_url(location):
        raise ModelError(f"{location}: {URL_UNSUPPORTED_MESSAGE}.")
    if plugin_loader.is_symbol_reference(location):
        return export_module(location, Path(location).name, progress, options)
    path = Path(location)
    if not (path / CONFIG_FILE).is_file():
        return path
    if weights := model_directory.select_checkpoint_weights(file.name for file in path.iterdir()):
        files = [*(path / name for name in sorted(weights)), *model_directory.find_auxiliary_files(path).values()]
        version = store.compute_version(*((file.name, compute_checksum(file)) for file in files))
        return _export_checkpoint(path, location, version, lambda: None, progress, options)
    if not any(path.glob("**/*.onnx")):
        raise ModelError(
            f"{path} has a config.json, but neither model.safetensors nor an .onnx file. {_SAFETENSORS_HINT}: "
            "save the model again with `save_pretrained`.",
            "no_weights",
        )
    return path


def export_module(source: Any, name: str, progress: Progress, options: ExportOptions, root: Path | None = None) -> Path:
    """Export a `torch.nn.Module`, or the one that a `file.py:function` returns, into `root`.

    The default `root` for a function is in Burnish's cache.
    """
    runner.require_export_packages(name, is_checkpoint=False)
    with_cache, is_reference = options.task in GENERATION_TASKS, isinstance(source, str)
    feeds = () if with_cache else options.read_example_feeds()
    request = ExportRequest(source=source, name=name, spec=options.spec, with_cache=with_cache, example_feeds=feeds)
    progress.set_status(f"Exporting {name} to ONNX, and checking it against PyTorch")
    root = root or store.get_export_root(name, source, options.spec, with_cache)
    # A module in memory may not be picklable, and its process has already imported PyTorch.
    write_export = runner.export_in_subprocess if is_reference else runner.export_in_process
    directory = store.store_export(root, partial(write_export, request))
    return directory if with_cache else directory / MODEL_FILE


def _locate_hub_model(name: hub.HubName, progress: Progress, options: ExportOptions) -> Path:
    if name.is_onnx_file:
        return hub.fetch_onnx_file(name, progress)
    if _OTHER_FILE_PATTERN.fullmatch(name.file or ""):
        raise ModelError(f"{name} is not an .onnx file. Name one, or omit the file to export.", "invalid_hub_name")
    snapshot = hub.open_snapshot(name, progress)
    weights = model_directory.select_checkpoint_weights(snapshot.file_names)
    if weights and CONFIG_FILE in snapshot.file_names:
        snapshot.fetch_auxiliary_files()
        fetch_weights = partial(snapshot.fetch_files, weights)
        return _export_checkpoint(snapshot.directory, str(name), snapshot.commit, fetch_weights, progress, options)
    if components := model_directory.select_onnx_components(snapshot.file_names):
        snapshot.fetch_auxiliary_files()
        snapshot.fetch_files(components)
        return snapshot.directory
    example = next((file for file in snapshot.file_names if file.endswith(".onnx")), None)
    hint = f"Name one of its ONNX files, such as {name}/{example}" if example else _SAFETENSORS_HINT
    problem = "has neither a config.json with model.safetensors nor ONNX components in a known layout"
    raise ModelError(f"{name} {problem}. {hint}.", "no_weights")


def _export_checkpoint(
    checkpoint: Path,
    name: str,
    version: str,
    fetch_weights: Callable[[], None],
    progress: Progress,
    options: ExportOptions,
) -> Path:
    with_cache = options.task in GENERATION_TASKS if options.task else _is_speech_recognizer(checkpoint)

    def write_export(directory: Path) -> None:
        runner.require_export_packages(name, is_checkpoint=True)
        options.validate_data(checkpoint)
        fetch_weights()
        progress.set_status(f"Exporting {name} to ONNX, and checking it against PyTorch")
        request = ExportRequest(source=checkpoint, name=name, spec=options.spec, with_cache=with_cache)
        runner.export_in_subprocess(request, directory)

    label = name.removeprefix(HUB_PREFIX) if name.startswith(HUB_PREFIX) else checkpoint.absolute().name
    root = store.get_export_root(label, checkpoint.absolute(), options.spec, with_cache)
    directory = store.ensure_export(root, version[:12], write_export)
    return directory if with_cache else directory / MODEL_FILE


def _is_speech_recognizer(checkpoint: Path) -> bool:
    """Such a model is of no use as one forward pass, so it is exported as components unless `task` says otherwise."""
    config = model_directory.read_json_file(checkpoint / CONFIG_FILE)
    settings = model_directory.read_feature_extractor_settings(checkpoint)
    generates = "ForConditionalGeneration" in str(config.get("architectures")) and config.get("is_encoder_decoder")
    return bool(generates) and ("sampling_rate" in settings or "num_mel_bins" in config)

"""Find the tokenizer, config and preprocessor files of a local or hub model."""

from pathlib import Path

from ..support.errors import DataError
from ..support.model_uri import HUB_PREFIX
from ..support.progress import Progress
from . import hub
from .model_directory import (
    AUXILIARY_FILES,
    CHAT_TEMPLATE_FILE,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
)

_TOKENIZER_FILES = (TOKENIZER_FILE, WORDPIECE_FILE)
_TOKENIZER_SETTINGS_FILES = (TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE)


def get_search_location(location: str, path: Path) -> str:
    """Return where the auxiliary files are of the model `location`, which `locate_model` resolved to `path`.

    Those of a single hub file are downloaded only when they are needed, so it keeps its hub name.
    """
    is_hub_file = location.startswith(HUB_PREFIX) and hub.HubName.from_location(location).is_onnx_file
    return location if is_hub_file else str(path)


def find_auxiliary_file(location: str, file_name: str, progress: Progress | None = None) -> Path | None:
    """Return `file_name` from the directory of the model or its parent. Only with `progress` is it downloaded."""
    if location.startswith(HUB_PREFIX):
        return hub.find_nearby_file(hub.HubName.from_location(location), file_name, progress)
    path = Path(location).absolute()
    directories = [path, *[path.parent] * (path.name == "onnx")] if path.is_dir() else path.parents[:2]
    files = (directory / file_name for directory in directories)
    return next((file for file in files if file.is_file()), None) if location else None


def find_auxiliary_files(location: str, progress: Progress | None = None) -> dict[str, Path]:
    """Return every config, tokenizer and preprocessor file of a model, by name."""
    return {name: file for name in AUXILIARY_FILES if (file := find_auxiliary_file(location, name, progress))}


def find_model_tokenizer(location: str, progress: Progress | None = None) -> Path | None:
    """Return the model's own tokenizer.json or vocab.txt. Only with `progress` are it and its settings downloaded."""
    path = next(filter(None, (find_auxiliary_file(location, name, progress) for name in _TOKENIZER_FILES)), None)
    if path and progress:
        for name in _TOKENIZER_SETTINGS_FILES:
            find_auxiliary_file(location, name, progress)
    return path


def resolve_local_tokenizer(location: str) -> Path:
    path = Path(location)
    return (find_model_tokenizer(location) or path / TOKENIZER_FILE) if path.is_dir() else path


def locate_tokenizer(location: str, progress: Progress) -> Path:
    """Return the file that `data.tokenizer` names: a file, a directory or a hub repository."""
    if not location.startswith(HUB_PREFIX):
        return resolve_local_tokenizer(location)
    name = hub.HubName.from_location(location)
    if (name.file or "").endswith((".json", ".txt")):
        path = hub.fetch_file(name, progress)
        for file_name in _TOKENIZER_SETTINGS_FILES:
            hub.find_nearby_file(name, file_name, progress)
        return path
    snapshot = hub.open_snapshot(name, progress)
    file_names = [file_name for file_name in _TOKENIZER_FILES if file_name in snapshot.file_names]
    if not file_names:
        raise DataError(f"{name} has no tokenizer.json or vocab.txt. Name another tokenizer.", "no_tokenizer")
    snapshot.fetch_files([file_names[0], *(file for file in _TOKENIZER_SETTINGS_FILES if file in snapshot.file_names)])
    return snapshot.directory / file_names[0]


def list_tokenizer_files(tokenizer: Path) -> list[Path]:
    """Return the file `tokenizer`, and the settings and chat template that are beside it."""
    return [tokenizer, *(file for name in _TOKENIZER_SETTINGS_FILES if (file := tokenizer.parent / name).is_file())]

"""Download files that `hf://` names refer to. This is Burnish's only use of the network."""

import json
import re
import textwrap
import urllib.parse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from .. import models
from ..support.cache_paths import get_cache_directory
from ..support.errors import ModelError
from ..support.model_uri import HUB_PREFIX
from ..support.progress import Progress
from .model_directory import AUXILIARY_FILES

_HUB_NAME_PATTERN = re.compile(
    r"(?:models/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<early>refs/(?:pr|convert)/[^/@]+|[^/@]+))?"
    r"(?:/(?P<file>[^@]*))?(?:@(?P<late>[^@]+))?"
)
"""The grammar of the hub's `parse_hf_uri`, which imports the HTTP client, and also a revision at the end."""
_ACCESS_HINTS = {
    401: "The token is missing or has expired: run `hf auth login`, or correct HF_TOKEN.",
    403: "Check that the token may read this repository, and that no proxy blocks it.",
}


@dataclass(frozen=True)
class HubName:
    """`hf://org/repo`, with an optional file or directory. `@revision` may follow the repository or the file."""

    repo: str
    file: str | None
    revision: str

    @classmethod
    def from_location(cls, location: str) -> HubName:
        if match := _HUB_NAME_PATTERN.fullmatch(location.removeprefix(HUB_PREFIX)):
            revision = urllib.parse.unquote(match["early"] or match["late"] or "main")
            if all(map(_is_safe_relative_path, (match["repo"], match["file"] or "", revision))):
                return cls(match["repo"], (match["file"] or "").rstrip("/") or None, revision)
        raise ModelError(f"'{location}' is not of the form hf://org/repo[/file][@revision].", "invalid_hub_name")

    def __str__(self) -> str:
        return HUB_PREFIX + "/".join(filter(None, (self.repo, self.file)))

    @property
    def is_onnx_file(self) -> bool:
        return (self.file or "").lower().endswith(".onnx")


@dataclass(frozen=True)
class Snapshot:
    """A directory of a repository at one commit."""

    name: HubName
    commit: str
    repository_files: list[str]
    progress: Progress

    @property
    def directory(self) -> Path:
        return _get_repository_cache(self.name) / "snapshots" / self.commit / (self.name.file or "")

    @property
    def file_names(self) -> list[str]:
        """Paths relative to `directory`."""
        prefix = f"{self.name.file}/" if self.name.file else ""
        return [name.removeprefix(prefix) for name in self.repository_files if name.startswith(prefix)]

    def fetch_files(self, file_names: Iterable[str]) -> None:
        for file_name in file_names:
            name = HubName(self.name.repo, str(PurePosixPath(self.name.file or "", file_name)), self.commit)
            (fetch_onnx_file if name.is_onnx_file else fetch_file)(name, self.progress)

    def fetch_auxiliary_files(self) -> None:
        """Fetch the config, tokenizer and preprocessor files, which are in the parent of a directory called `onnx`."""
        self.fetch_files(name for name in AUXILIARY_FILES if name in self.file_names)
        if (directory := PurePosixPath(self.name.file or "")).name == "onnx":
            parent = replace(self.name, file="/".join(directory.parent.parts) or None)
            replace(self, name=parent).fetch_auxiliary_files()


def open_snapshot(name: HubName, progress: Progress) -> Snapshot:
    """List a repository once. Later calls get the same commit, with no request."""
    with suppress(OSError, ValueError, TypeError):
        commit, files = json.loads(_get_listing_path(name).read_bytes())
        return Snapshot(name, commit, files, progress)
    progress.set_status(f"Listing {name}")
    try:
        with _wrap_hub_call(name):
            info = huggingface_hub.model_info(name.repo, revision=name.revision)
    except ModelError as error:
        # Another tool may have downloaded the repository.
        directory = _get_cached_path(replace(name, file=None))
        if error.code != "hub_unreachable" or not directory.is_dir():
            raise
        files = [file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file()]
        return Snapshot(name, directory.name, files, progress)
    commit, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
    with suppress(OSError):
        for path in (_get_listing_path(replace(name, revision=revision)) for revision in (name.revision, commit)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([commit, files]), encoding="utf-8")
    return Snapshot(name, commit, files, progress)


def pin_revision(location: str, progress: Progress) -> str:
    """Return a hub `location`, which `locate_model` has resolved, with its commit as the revision."""
    if not location.startswith(HUB_PREFIX):
        return location
    name = HubName.from_location(location)
    return f"{name}@{_get_cached_commit(name) if name.is_onnx_file else open_snapshot(name, progress).commit}"


def fetch_file(name: HubName, progress: Progress) -> Path:
    """Return one file of a repository. A cached copy is used without a request."""
    assert name.file is not None
    if (path := _get_cached_path(name)).is_file():
        return path
    progress.set_status(f"Downloading {name}")
    with _wrap_hub_call(name):
        cache = _get_repository_cache(name).parent
        return Path(huggingface_hub.hf_hub_download(name.repo, name.file, revision=name.revision, cache_dir=cache))


def fetch_onnx_file(name: HubName, progress: Progress) -> Path:
    """Return an ONNX file, with its external data beside it."""
    path, directory = fetch_file(name, progress), PurePosixPath(name.file or "").parent
    # The reader rejects the other locations.
    for location in filter(_is_safe_relative_path, models.list_external_data_locations(path)):
        # Request the model's commit: the branch may have moved since.
        fetch_file(HubName(name.repo, str(directory / location), _get_cached_commit(name)), progress)
    return path


def find_nearby_file(name: HubName, file_name: str, progress: Progress | None) -> Path | None:
    """Return `file_name` from the directory of the file `name` or an ancestor, at the commit of the cached `name`.

    Without `progress`, only the cache is searched. A file that is missing or cannot be downloaded gives None.
    """
    directories, commit = PurePosixPath(name.file or "").parents, _get_cached_commit(name)
    candidates = [HubName(name.repo, str(directory / file_name), commit) for directory in directories]
    if path := next((path for path in map(_get_cached_path, candidates) if path.is_file()), None):
        return path
    for candidate in candidates:
        if progress and not _get_cached_path(candidate, ".no_exist").is_file():
            with suppress(ModelError):
                return fetch_file(candidate, progress)
    return None


def _get_cached_path(name: HubName, section: str = "snapshots") -> Path:
    """Return the path of `name` in the hub's documented cache layout. The library's lookup imports its HTTP client.

    The section `.no_exist` holds a marker for each file that the repository is known to lack.
    """
    return _get_repository_cache(name) / section / _get_cached_commit(name) / (name.file or "")


def _get_cached_commit(name: HubName) -> str:
    reference = _get_repository_cache(name) / "refs" / name.revision
    return reference.read_text(encoding="utf-8").strip() if reference.is_file() else name.revision


def _get_repository_cache(name: HubName) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}")


def _get_listing_path(name: HubName) -> Path:
    return get_cache_directory() / "hub-listings" / f"{name.repo}@{name.revision}.json".replace("/", "--")


def _is_safe_relative_path(relative: str) -> bool:
    path = PurePosixPath(relative.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts and ":" not in relative


def _shorten_message(message: object) -> str:
    return textwrap.shorten(str(message), 300).rstrip(".")


@contextmanager
def _wrap_hub_call(name: HubName) -> Iterator[None]:
    """Suppress the library's progress bars, and convert its exceptions to `ModelError`."""

    # Both submodules import the HTTP client, which a cached model does not need.
    from huggingface_hub import errors, utils

    hub_utils: Any = utils  # Its documented functions are missing from its typed exports.
    progress_bars_enabled = not hub_utils.are_progress_bars_disabled()
    if progress_bars_enabled:
        hub_utils.disable_progress_bars()
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"The hub has no repository '{name.repo}'. If it is private, run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name.repo} has no revision '{name.revision}'. Check it on the hub.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{name.repo} has no file '{name.file}'. Check its list of files on the hub.") from error
    except Exception as error:  # The HTTP client, and so its errors, differ between versions of the hub's library.
        # The library reports a refusal as a cache miss that it caused.
        reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if (status := getattr(getattr(reason, "response", None), "status_code", None)) in _ACCESS_HINTS:
            detail = _shorten_message(getattr(reason, "server_message", None) or reason)
            message = f"The hub refused {name} with status {status}: {detail}. {_ACCESS_HINTS[status]}"
            raise ModelError(message, "hub_refused") from error
        if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled) or "Connect" in repr(error):
            raise ModelError(
                f"{name} is not in the hub's cache, and the hub cannot be reached. "
                "Check the connection and HF_HUB_OFFLINE, or give a local file.",
                "hub_unreachable",
            ) from error
        message = f"{name} cannot be downloaded: {_shorten_message(error)}. Try again, or give a local file."
        raise ModelError(message) from error
    finally:
        if progress_bars_enabled:
            hub_utils.enable_progress_bars()

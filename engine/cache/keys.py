"""Cache keys that cover every input of a run's result."""

import functools
import hashlib
import json
import platform
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import burnish
from burnish.passes import base, registry

from ..data.discovery import list_data_files
from ..data.spec import DataSpec
from ..models import auxiliary_files
from ..recipe.extensions import get_pass_reference
from ..recipe.serialization import serialize_value
from ..recipe.spec import Recipe, iter_option_paths
from ..support.environment import get_installed_distributions, get_machine_id, get_processor_info
from ..support.files import FileSnapshot, compute_file_digest, list_files
from ..support.model_uri import HUB_PREFIX
from ..support.plugin_loader import find_imports, get_load_fingerprint, is_symbol_reference, split_symbol_reference
from ..support.progress import Progress

_PROCESS_ID = uuid.uuid4().hex
_class_ids: dict[type, int] = {}


def compute_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:40]


def compute_source_key(recipe: Recipe, snapshot: FileSnapshot, *inputs: Any) -> str:
    """Return the key of the source's row, to which each pass's key is chained. `inputs` identify model and data."""
    return compute_key(
        inputs,
        _fingerprint_section(recipe.accuracy, snapshot),
        serialize_value(recipe.target),
        recipe.task,
        # Edits make the baseline, and the dataset is built for fixed shapes, at any position in the recipe.
        [compute_pass_key("", step, snapshot) for step in recipe.passes if "shapes" in step.may_change()],
        [recipe.task, sorted(recipe.state.items()), recipe.chunk_size, recipe.max_new_tokens],
        recipe.simulate,
        recipe.latency.seconds,
        get_processor_info(),
        describe_software(),
    )


def compute_pass_key(previous_key: str, step: base.Pass, snapshot: FileSnapshot) -> str:
    return compute_key(previous_key, _fingerprint_section(step, snapshot), _fingerprint_pass(step, snapshot))


def _fingerprint_pass(step: base.Pass, snapshot: FileSnapshot) -> list[Any]:
    pass_class = type(step)
    if pass_class in registry.BUILTIN_PASSES.values():
        return []
    file = getattr(sys.modules.get(pass_class.__module__), "__file__", None)
    if not file:  # Defined in a notebook, where the globals that it reads can change at any time.
        return [uuid.uuid4().hex]
    loaded: Any = get_load_fingerprint(pass_class.__module__)
    if loaded is None and is_symbol_reference(get_pass_reference(step)):
        # The caller imported the class, possibly before an edit of its file, so no other process may reuse the result.
        loaded = _PROCESS_ID, _class_ids.setdefault(pass_class, len(_class_ids))
    return [loaded, _fingerprint_code(Path(file), snapshot)]


def compute_result_key(last_pass_key: str, recipe: Recipe, source_name: str) -> str:
    """Return the key of the final files and rows, whose timings are valid on one machine."""
    limits = serialize_value(recipe.latency), serialize_value(recipe.placement)
    options = limits, recipe.save_outputs, recipe.profile, recipe.layout
    return compute_key(last_pass_key, options, source_name, get_machine_id())


def find_referenced_files(section: Any) -> Iterator[Path]:
    """Yield the files that the path options of a recipe section or pass refer to."""
    for referenced_path in iter_option_paths(section):
        path = (
            split_symbol_reference(str(referenced_path))[0]
            if is_symbol_reference(str(referenced_path))
            else referenced_path
        )
        yield from list_files(path) if path.is_dir() else [path] if path.is_file() else []


def _fingerprint_section(section: Any, snapshot: FileSnapshot) -> list[Any]:
    fingerprints = [
        _fingerprint_code(file, snapshot) if file.suffix == ".py" else snapshot.compute_digest(file)
        for file in find_referenced_files(section)
    ]
    return [serialize_value(section), fingerprints]


def _fingerprint_code(file: Path, snapshot: FileSnapshot) -> list[str]:
    """Code whose imports cannot be determined gets a fingerprint that never matches."""
    graph = find_imports(file)
    return list(map(snapshot.compute_digest, graph.files)) if graph.is_complete else [uuid.uuid4().hex]


def fingerprint_data_files(spec: DataSpec, location: str, progress: Progress, snapshot: FileSnapshot) -> list[Any]:
    """`location` is where the model's config and tokenizer are searched for."""
    # The commit in a hub location identifies its files, which may not have been downloaded yet.
    hub_location = location if location.startswith(HUB_PREFIX) else None
    files = [*list_data_files(spec), *(() if hub_location else auxiliary_files.find_auxiliary_files(location).values())]
    if spec.tokenizer and spec.tokenizer.startswith(HUB_PREFIX):
        files += auxiliary_files.list_tokenizer_files(auxiliary_files.locate_tokenizer(spec.tokenizer, progress))
    digests = [(str(file), snapshot.compute_digest(file)) for file in files if file.is_file()]
    return [serialize_value(spec), hub_location, digests]


def describe_software() -> list[Any]:
    """Users' code may use any package, and an editable Burnish changes without a new version."""
    return [
        sorted(get_installed_distributions().items()),
        platform.python_version(),
        platform.system(),
        _hash_own_code(),
    ]


@functools.cache
def _hash_own_code() -> list[str]:
    """Computed once, since a process keeps running the code that it imported."""
    directories = (Path(burnish.__file__).parent, Path(__file__).parent.parent, Path(base.__file__).parent)
    return [
        compute_file_digest(file)
        for file in sorted({file for directory in directories for file in directory.rglob("*.py")})
    ]

"""Load the Python code that a recipe references as `path/file.py:name`: loaders, metrics and passes."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import RecipeError
from .files import compute_file_digest
from .import_graph import ImportGraph, build_import_graph

_FINGERPRINT_ATTRIBUTE = "__burnish_fingerprint__"

_loaded_modules: dict[Path, ModuleType] = {}
_imported_modules: dict[str, tuple[Path, str]] = {}
"""The file and digest of each module that user code imports, as of its last load."""
_added_directories: set[str] = set()
"""The entries that this module appended to `sys.path`."""


def is_symbol_reference(text: str) -> bool:
    """Whether the text has the form `file.py:name`."""
    file, _, name = text.rpartition(":")
    return file.lower().endswith(".py") and name.isidentifier()


def split_symbol_reference(reference: str) -> tuple[Path, str]:
    """Split at the last colon, so that the path may have a drive letter."""
    if not is_symbol_reference(reference):
        raise RecipeError(f"'{reference}' does not name Python code. Write it as path/file.py:name.", "bad_reference")
    file, _, name = reference.rpartition(":")
    return Path(file), name


def load_symbol(reference: str) -> Any:
    """The object that `path/file.py:name` names. The file runs once, and again if it or an import has been edited."""
    file, name = split_symbol_reference(reference)
    module = _load_module(file.absolute())
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        listing = ", ".join(names) or "no function or class"
        raise RecipeError(f"{file} defines no '{name}'. It defines: {listing}.", "unknown_symbol")
    return getattr(module, name)


def describe_failure(error: BaseException, file: Path) -> str:
    """Format `error` in one line, with the innermost line number of its traceback in `file`."""
    file = file.absolute()
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
    location = f"{file}, line {lines[-1]}" if lines else str(file)
    return f"{location}: {type(error).__name__}: {error}"


def find_imports(file: Path) -> ImportGraph:
    """Return what `file` imports when `load_symbol` executes it."""
    file = file.absolute()
    return build_import_graph(file, _build_search_path(file.parent))


def get_load_fingerprint(module_name: str) -> list[str] | None:
    """Return the digests of a module's code as it was executed, or None if `load_symbol` did not execute it."""
    fingerprint: list[str] | None = getattr(sys.modules.get(module_name), _FINGERPRINT_ATTRIBUTE, None)
    return fingerprint


def _build_search_path(directory: Path) -> list[str]:
    """`directory` follows the installed packages, so that it hides none, and precedes those of other user files."""
    added = [entry for entry in sys.path if entry in _added_directories]
    return list(dict.fromkeys([*(entry for entry in sys.path if entry not in added), str(directory), *added]))


def _load_module(file: Path) -> ModuleType:
    try:
        source, graph = file.read_bytes(), find_imports(file)
        imports = {name: (path, compute_file_digest(path)) for path, name in graph.modules.items()}
    except OSError as error:
        raise RecipeError(f"Cannot read {error.filename or file}: {error.strerror}.", "unreadable_file") from error
    # The directory stays on the path for imports inside functions.
    if str(file.parent) not in sys.path:
        _added_directories.add(str(file.parent))
    sys.path[:] = _build_search_path(file.parent)
    _evict_stale_modules(graph, imports)
    fingerprint = [hashlib.sha256(source).hexdigest(), *(file_digest for _, file_digest in imports.values())]
    if getattr(_loaded_modules.get(file), _FINGERPRINT_ATTRIBUTE, None) != fingerprint:
        _loaded_modules[file] = _execute_module(file, source)
        setattr(_loaded_modules[file], _FINGERPRINT_ATTRIBUTE, fingerprint)
    return _loaded_modules[file]


def _evict_stale_modules(graph: ImportGraph, imports: dict[str, tuple[Path, str]]) -> None:
    """Remove `imports` from `sys.modules` if one may differ from its file. The others may hold its old objects."""
    stale = [
        name
        for name, entry in imports.items()
        if (_imported_modules[name] != entry if name in _imported_modules else graph.is_local(entry[0]))
    ]
    if any(name in sys.modules for name in stale):
        # A package from elsewhere on `sys.path` may hold native state, so it is imported again only if it was edited.
        is_local_edit = all(graph.is_local(imports[name][0]) for name in stale)
        for name in [name for name, (path, _) in imports.items() if graph.is_local(path) or not is_local_edit]:
            module = sys.modules.pop(name, None)
            parent, _, attribute = name.rpartition(".")
            if module is not None and getattr(sys.modules.get(parent), attribute, None) is module:
                delattr(sys.modules[parent], attribute)
    for name in stale:
        # Cached bytecode is validated by size and whole seconds, which misses a quick edit.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(imports[name][0]))).unlink()
    _imported_modules.update(imports)


def _execute_module(file: Path, source: bytes) -> ModuleType:
    # A unique name, so that `json.py`, or two files called `loader.py`, shadow no other module.
    name = f"burnish_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(file)))
    module.__file__ = str(file)
    sys.modules[name] = module
    importlib.invalidate_caches()
    try:
        # Compiled here, because cached bytecode misses an edit made within the same second.
        exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise RecipeError(describe_failure(error, file), "plugin_failed") from error
    return module

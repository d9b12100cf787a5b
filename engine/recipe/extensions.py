"""External passes: `file.py:Class` in a recipe, or an entry point of an installed package."""

import inspect
from typing import Any

from burnish.passes import base, registry

from ..support.errors import BurnishError, RecipeError
from ..support.plugin_loader import load_symbol
from .deserialization import resolve_path
from .document import ErrorCollector, RecipeNode
from .normalization import canonicalize_name
from .schema import PassTypes

ENTRY_POINT_GROUP = "burnish.passes"

_references: dict[type[base.Pass], str] = {}


def get_pass_reference(pass_instance: base.Pass) -> str:
    """Return the name that identifies `pass_instance` in a recipe, independent of the recipe's directory."""
    return _references.get(type(pass_instance), pass_instance.name)


def load_installed_passes() -> dict[str, type[base.Pass]]:
    """Return the built-in passes, followed by those of entry points."""
    from importlib.metadata import entry_points  # Slow to import, and most recipes have only built-in passes.

    pass_types = dict(registry.BUILTIN_PASSES)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name not in pass_types:
            try:
                loaded = entry.load()
            except Exception as error:
                raise RecipeError(f"The pass {entry.name!r} ({entry.value}) cannot be loaded: {error}") from error
            pass_types[entry.name] = register_pass_type(loaded, entry.name)
    return pass_types


def resolve_pass_types(
    root: RecipeNode, provided_types: PassTypes, errors: ErrorCollector
) -> dict[str, type[base.Pass]]:
    """Return the pass classes that the normalized recipe `root` may use, keyed by their names in it."""
    passes, builtin = root.value.get("passes"), registry.BUILTIN_PASSES
    entries = passes.value if passes and isinstance(passes.value, list) else []
    named = {name: entry for entry in entries if isinstance(entry.value, dict) for name in list(entry.value)[:1]}
    unresolved = {name: entry for name, entry in named.items() if name not in provided_types}
    names = (canonicalize_name(name, builtin) for name in unresolved if ".py:" not in name)
    pass_types = dict(builtin) if all(name in builtin for name in names) else load_installed_passes()
    for name, entry in unresolved.items():
        if ".py:" in name:
            reference = str(resolve_path(name, entry.origin.base_directory))
            try:
                pass_types[name] = register_pass_type(load_symbol(reference), reference)
            except BurnishError as error:
                errors.add_error(entry.origin, ("passes",), str(error))
    return pass_types | dict(provided_types)


def register_pass_type(candidate: Any, reference: str) -> type[base.Pass]:
    if not (isinstance(candidate, type) and issubclass(candidate, base.Pass)) or inspect.isabstract(candidate):
        raise RecipeError(f"{reference} is not a pass. Subclass burnish.Pass and give it a `run` method.")
    if not isinstance(getattr(candidate, "name", None), str) or not isinstance(getattr(candidate, "exact", None), bool):
        raise RecipeError(f"{reference} needs the class attributes `name` (a string) and `exact` (True or False).")
    _references[candidate] = reference
    return candidate

"""Write a recipe out in full, so that running the text repeats the run."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from burnish.passes import base, registry

from .extensions import get_pass_reference, register_pass_type
from .schema import get_option_fields
from .spec import Recipe


def format_recipe(recipe: Recipe) -> str:
    return to_yaml(serialize_value(recipe))


def to_yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def serialize_value(value: Any, format_path: Callable[[Path], str] = str) -> Any:
    """Convert a recipe, section or pass to dicts, lists and scalars, including default values."""
    if isinstance(value, base.Pass):
        return {get_pass_reference(value): _serialize_section(value, format_path)}
    if dataclasses.is_dataclass(value):
        return _serialize_section(value, format_path)
    if isinstance(value, Mapping):
        return {key: serialize_value(entry, format_path) for key, entry in value.items()}
    if isinstance(value, tuple | list):
        return [serialize_value(entry, format_path) for entry in value]
    return format_path(value) if isinstance(value, Path) else value


def serialize_pass_objects(recipe: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, type[base.Pass]]]:
    """Return `recipe` with its `Pass` instances serialized, and their external classes keyed by reference."""
    entries = recipe.get("passes")
    if isinstance(entries, base.Pass):
        entries = [entries]
    if not isinstance(entries, list | tuple):
        return recipe, {}
    classes = {}
    for pass_type in map(type, entries):
        if issubclass(pass_type, base.Pass) and pass_type not in registry.BUILTIN_PASSES.values():
            file = getattr(sys.modules.get(pass_type.__module__), "__file__", None)
            reference = f"{Path(file).absolute()}:{pass_type.__name__}" if file else pass_type.__name__
            classes[reference] = register_pass_type(pass_type, reference)
    serialized = [serialize_value(entry) if isinstance(entry, base.Pass) else entry for entry in entries]
    return {**recipe, "passes": serialized}, classes


def _serialize_section(section: Any, format_path: Callable[[Path], str]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for field, _ in get_option_fields(section.__class__):
        value = getattr(section, field.name)
        if field.metadata.get("rest"):
            entries |= serialize_value(value, format_path)
        elif value is not None and (value not in ((), {}) or value != _get_field_default(field)):
            entries[field.name] = serialize_value(value, format_path)
    return entries


def _get_field_default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

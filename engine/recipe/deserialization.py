"""Build the typed sections and passes from a recipe's tree."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from burnish.passes import base

from ..support.model_uri import HUB_PREFIX, URL_UNSUPPORTED_MESSAGE, Location, is_url
from .document import BACKSLASH_HINT, ErrorCollector, KeyPath, RecipeNode
from .schema import PassTypes, get_option_fields, get_union_members

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")


class RecipeDeserializer:
    """Also builds the valid parts of an invalid recipe, so that their own checks add to `errors`."""

    def __init__(self, passes: PassTypes, errors: ErrorCollector) -> None:
        self._pass_types, self._errors = passes, errors

    def deserialize_node(self, annotation: Any, node: RecipeNode, path: KeyPath = ()) -> Any:
        value = node.value
        members = get_union_members(annotation)
        annotation = next((member for member in members if _matches_annotation(member, value)), Any)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation is base.Pass:
            return self._deserialize_pass(node, path)
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            return self._deserialize_section(annotation, node, path)
        if origin in (tuple, list):
            return origin(self.deserialize_node(arguments[0], item, (*path, index)) for index, item in enumerate(value))
        if origin in (Mapping, dict):
            return {key: self.deserialize_node(arguments[1], entry, (*path, key)) for key, entry in value.items()}
        if annotation is Location and value.lower().startswith(HUB_PREFIX):
            return HUB_PREFIX + value[len(HUB_PREFIX) :]
        if annotation in (Path, Location):
            if is_url(value):
                self._errors.add_error(node.origin, path, URL_UNSUPPORTED_MESSAGE)
            if _CONTROL_CHARACTER.search(value):
                self._errors.add_error(node.origin, path, f"{value!r} contains a control character. {BACKSLASH_HINT}")
            return annotation(str(resolve_path(value, node.origin.base_directory)))
        return annotation(value) if annotation in (int, float) else node.to_python()

    def _deserialize_pass(self, node: RecipeNode, path: KeyPath) -> Any:
        for name, settings in node.value.items():
            if name in self._pass_types:
                return self.deserialize_node(self._pass_types[name], settings, (*path, name))
        return None

    def _deserialize_section(self, section: type, node: RecipeNode, path: KeyPath) -> Any:
        field_names = {field.name for field, _ in get_option_fields(section) if not field.metadata.get("rest")}
        values = {}
        for field, annotation in get_option_fields(section):
            if field.name not in field_names:
                extra_entries = {key: entry for key, entry in node.value.items() if key not in field_names}
                values[field.name] = self.deserialize_node(annotation, RecipeNode(extra_entries, node.origin), path)
            elif field.name in node.value:
                values[field.name] = self.deserialize_node(annotation, node.value[field.name], (*path, field.name))
        if self._errors.has_errors_under(path):
            return None
        try:
            return section(**values)
        except ValueError as error:
            self._errors.add_error(node.origin, path, str(error))
            return None


def resolve_path(text: str, directory: Path) -> Path:
    """Resolve `text` against `directory`. Backslashes are separators unless the literal path exists."""
    literal = directory / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises on an unknown user)
    path = literal if os.path.lexists(literal) else directory / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111
    return path.parent.resolve() / path.name if ".." in path.parts[:-1] and "\0" not in text else path


def _matches_annotation(annotation: Any, value: Any) -> bool:
    origin = get_origin(annotation)
    if origin is Literal:
        return value in get_args(annotation)
    if origin in (tuple, list):
        return isinstance(value, list)
    if origin in (Mapping, dict) or dataclasses.is_dataclass(annotation):
        return isinstance(value, dict)
    if annotation in (Path, Location):
        return isinstance(value, str)
    if annotation in (int, float):
        return type(value) in (int, annotation)
    return type(value) is annotation

"""The recipe's JSON Schema, generated from the dataclasses that define its sections and passes."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from burnish.passes import base

from ..support.errors import RecipeError
from ..support.model_uri import Location
from .spec import Recipe

Schema = dict[str, Any]
PassTypes = Mapping[str, type[base.Pass]]

SHORTHAND = "x-shorthand"
"""Names the key that a bare value stands for."""
NAME_OR_OPTIONS = "x-name-or-options"
"""Marks the entries of `passes`, where a bare name stands for `{name: {}}`."""
MULTI_VALUE_KEYS = ("model", "target")
"""Keys that may hold a list, which makes one job for each entry."""

_SCALAR_TYPES: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_USER_PASS_PATTERN = r"\.py:\w+$"


def generate_recipe_schema(passes: PassTypes) -> Schema:
    schema = _SchemaGenerator(passes).generate_section_schema(Recipe)
    for key in MULTI_VALUE_KEYS:
        item = schema["properties"][key]
        union = _create_union_schema([item, {"type": "array", "items": item, "minItems": 1}])
        schema["properties"][key] = {"description": item["description"], **union}
    for key in ("output", "name"):  # Their defaults depend on the recipe's file.
        schema["properties"][key].pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Burnish recipe", **schema}


@functools.cache
def get_option_fields(section: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    """The fields of a section or pass, each with its evaluated annotation. A pass's own come before the common ones."""
    try:
        hints = typing.get_type_hints(section)
    except NameError as error:
        raise RecipeError(f"The options of {section.__name__} cannot be read: {error}. Import that name.") from error
    fields = sorted(dataclasses.fields(section), key=lambda field: field.name in ("keep_if", "components"))
    return [(field, hints[field.name]) for field in fields if field.init]


def get_doc_summary(section: type) -> str:
    return (inspect.getdoc(section) or "").partition("\n")[0]


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (typing.Union, types.UnionType) else (annotation,)


def get_json_types(schema: Schema) -> list[str]:
    type_names: str | list[str] = schema.get("type", [])
    return [type_names] if isinstance(type_names, str) else type_names


def select_branch(schema: Schema, json_type: str) -> Schema:
    """The part of a schema that applies to values of one JSON type. A section's short form stays that section."""
    for case in schema.get("allOf", ()):
        if json_type in get_json_types(case["if"]):
            inner: Schema = case["then"]
            return inner if SHORTHAND in inner and json_type != "object" else select_branch(inner, json_type)
    return schema


def _create_union_schema(members: list[Schema]) -> Schema:
    """A union that branches on the value's type, so that an error names the violated constraint instead of `anyOf`."""
    if len(members) == 1:
        return members[0]
    type_names = list(dict.fromkeys(json_type for member in members for json_type in get_json_types(member)))
    cases = []
    for json_type in type_names:
        matching = [member for member in members if json_type in get_json_types(member)]
        if matching != [{"type": json_type}] and not (json_type == "integer" and "number" in type_names):
            branch = matching[0] if len(matching) == 1 else {"anyOf": matching}
            cases.append({"if": {"type": json_type}, "then": branch})
    return {"type": type_names, "allOf": cases} if cases else {"type": type_names}


class _SchemaGenerator:
    def __init__(self, passes: PassTypes) -> None:
        self._pass_types = passes

    def generate_type_schema(self, annotation: Any) -> Schema:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation is base.Pass:
            return self._generate_pass_schema()
        if annotation in _SCALAR_TYPES:
            return {"type": _SCALAR_TYPES[annotation]}
        if annotation in (Path, Location):
            return {"type": "string", "minLength": 1}
        if annotation is Any:
            return {}
        if origin is Literal:
            return {"type": sorted({_SCALAR_TYPES[type(value)] for value in arguments}), "enum": list(arguments)}
        if origin in (tuple, list):
            is_fixed_length = origin is tuple and arguments[-1] is not ...
            lengths = {"minItems": len(arguments), "maxItems": len(arguments)} if is_fixed_length else {}
            return {"type": "array", "items": self.generate_type_schema(arguments[0]), **lengths}
        if origin in (Mapping, dict):
            return {"type": "object", "additionalProperties": self.generate_type_schema(arguments[1])}
        if len(members := get_union_members(annotation)) > 1:
            schemas = [self.generate_type_schema(member) for member in members]
            shorthand = next(({SHORTHAND: schema[SHORTHAND]} for schema in schemas if SHORTHAND in schema), {})
            return _create_union_schema(schemas) | shorthand
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            return self.generate_section_schema(annotation)
        raise RecipeError(f"An option cannot be of type {annotation}. Use a number, str, Path, tuple or Mapping.")

    def generate_section_schema(self, section: type) -> Schema:
        schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
        for field, annotation in get_option_fields(section):
            option = self.generate_type_schema(annotation) | field.metadata.get("constraints", {})
            if field.metadata.get("rest"):
                schema |= {key: value for key, value in option.items() if key != "type"}
                schema["x-rest"] = field.metadata["doc"]
                continue
            schema["properties"][field.name] = option | {"description": field.metadata.get("doc", "")}
            if isinstance(field.default, bool | int | float | str):
                schema["properties"][field.name]["default"] = field.default
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                schema.setdefault("required", []).append(field.name)
        if shorthand := getattr(section, "shorthand", None):
            short_form = schema["properties"][shorthand]
            short_types = [name for name in get_json_types(short_form) if name not in ("null", "object")]
            schema = _create_union_schema([schema, short_form | {"type": short_types}]) | {SHORTHAND: shorthand}
        return schema | {"description": get_doc_summary(section)}

    def _generate_pass_schema(self) -> Schema:
        pass_schemas = {}
        for name, pass_type in self._pass_types.items():
            union = _create_union_schema([self.generate_section_schema(pass_type), {"type": "null"}])
            pass_schemas[name] = union | {"description": get_doc_summary(pass_type)}
            if shorthand := getattr(pass_type, "shorthand", None):
                pass_schemas[name][SHORTHAND] = shorthand
        short_form = {"type": "string", "anyOf": [{"enum": list(pass_schemas)}, {"pattern": _USER_PASS_PATTERN}]}
        with_options = {
            "type": "object",
            "properties": pass_schemas,
            "patternProperties": {_USER_PASS_PATTERN: {}},
            "additionalProperties": False,
            "minProperties": 1,
            "maxProperties": 1,
        }
        return _create_union_schema([short_form, with_options]) | {NAME_OR_OPTIONS: True}

"""Convert a recipe to the canonical form that the schema validates.

Keys and enum values are case-folded, shorthands are expanded, null keys are dropped, and scalars are coerced by schema:
`1e-3` is a number where the schema expects one, and `007` is a string where it expects a name.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .document import ErrorCollector, RecipeNode, format_duplicate_key
from .schema import NAME_OR_OPTIONS, SHORTHAND, Schema, get_json_types, select_branch

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_ALL_SCALAR_TYPES = ["boolean", "integer", "number", "string"]


def normalize_tree(node: RecipeNode, schema: Schema, errors: ErrorCollector) -> RecipeNode:
    type_names = get_json_types(schema)
    if isinstance(node.value, list) and SHORTHAND not in schema:
        entries = select_branch(schema, "array").get("items", {})
        return replace(node, value=[normalize_tree(entry, entries, errors) for entry in node.value])
    if isinstance(node.value, dict):
        return _normalize_mapping(node, select_branch(schema, "object"), errors)
    if node.value is None:
        return node
    if NAME_OR_OPTIONS in schema and isinstance(node.value, str):
        return normalize_tree(RecipeNode({node.value: RecipeNode({}, node.origin)}, node.origin), schema, errors)
    long_form = schema if SHORTHAND in schema else select_branch(schema, "string")
    if SHORTHAND in long_form:
        return normalize_tree(RecipeNode({long_form[SHORTHAND]: node}, node.origin), long_form, errors)
    if type_names and set(type_names) <= {"array", "null"}:
        return normalize_tree(RecipeNode([node], node.origin), schema, errors)
    return replace(node, value=_coerce_scalar(node, schema))


def canonicalize_name(name: str, valid_names: Iterable[Any]) -> str:
    """The valid name that differs from `name` only in case or separators, else `name` itself."""
    folded = {_fold_name(choice): choice for choice in valid_names if isinstance(choice, str)}
    return folded.get(_fold_name(name), name)


def _fold_name(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).casefold()


def _normalize_mapping(node: RecipeNode, schema: Schema, errors: ErrorCollector) -> RecipeNode:
    properties: dict[str, Schema] = schema.get("properties", {})
    additional_schema = schema.get("additionalProperties") or {}
    is_pass_entry = "patternProperties" in schema
    entries: dict[str, RecipeNode] = {}
    for raw_key, entry in node.value.items():
        key = raw_key if additional_schema or raw_key in properties else canonicalize_name(raw_key, properties)
        if key in entries:
            errors.add_error(entry.origin, (), format_duplicate_key(key, entries[key]))
        elif entry.value is None and is_pass_entry:
            entries[key] = RecipeNode({}, entry.origin)
        elif entry.value is not None or key not in properties:
            entries[key] = normalize_tree(entry, properties.get(key, additional_schema), errors)
    return replace(node, value=entries)


def _coerce_scalar(node: RecipeNode, schema: Schema) -> Any:
    value, type_names = node.value, get_json_types(schema) or _ALL_SCALAR_TYPES
    if isinstance(value, str) and (node.is_unquoted or "string" not in type_names):
        text = value.strip()
        if "boolean" in type_names and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        if {"integer", "number"} & set(type_names) and len(text) < 100 and _NUMBER_PATTERN.fullmatch(text):
            value = int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)
    if isinstance(value, float) and value.is_integer() and "integer" in type_names and "number" not in type_names:
        return int(value)
    choices = select_branch(schema, "string").get("enum", ())
    return canonicalize_name(value, choices) if isinstance(value, str) else value

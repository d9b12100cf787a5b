"""Validate a normalized recipe against the schema, and rephrase jsonschema's errors."""

import math
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from burnish.passes import base

from .document import ErrorCollector, KeyPath, RecipeNode
from .schema import Schema, get_json_types, select_branch

_TYPE_DESCRIPTIONS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "object": "a mapping of keys to values",
    "string": "a string",
}
_BOUND_DESCRIPTIONS = {
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "above",
    "exclusiveMaximum": "below",
}


def validate_tree(root: RecipeNode, schema: Schema, errors: ErrorCollector) -> None:
    for error in Draft202012Validator(schema).iter_errors(root.to_python()):
        path = tuple(error.absolute_path)
        node = root.get_descendant(path)
        if error.validator == "additionalProperties":
            _report_unknown_keys(error, node, path, errors)
        else:
            for text in _describe_error(error):
                errors.add_error(node.origin, path, text)
    _report_non_finite(root, (), errors)


def _report_unknown_keys(error: ValidationError, node: RecipeNode, path: KeyPath, errors: ErrorCollector) -> None:
    schema: Any = error.schema
    is_pass_entry = "patternProperties" in schema
    for key, entry in node.value.items():
        if key in schema["properties"] or any(re.search(regex, key) for regex in schema.get("patternProperties", ())):
            continue
        if not is_pass_entry or key == next(iter(node.value)):
            sections = [] if is_pass_entry else _find_sections_with_key(key, schema)
            hint = base.format_suggestion(key, schema["properties"])
            if sections:
                hint = f"It belongs under {' or '.join(f'`{name}`' for name in sections)}."
            errors.add_error(entry.origin, path, f"unknown {'pass' if is_pass_entry else 'key'} {key!r}. {hint}")


def _find_sections_with_key(key: str, schema: Schema) -> list[str]:
    """Return the properties of `schema` that accept `key`, for a key that lacks its indentation or prefix."""
    sections = {name: select_branch(section, "object") for name, section in schema["properties"].items()}
    return [name for name, section in sections.items() if key in section.get("properties", ())]


def _describe_error(error: ValidationError) -> Iterator[str]:
    constraint: Any = error.validator_value
    instance: Any = error.instance
    if error.validator == "required":
        yield from (f"the key {key!r} is missing" for key in constraint if key not in instance)
    elif error.validator == "enum":
        if isinstance(instance, str | int | float):
            yield f"{instance!r} is not a choice. {base.format_suggestion(str(instance), map(str, constraint))}"
    elif error.validator == "type":
        expected = [_TYPE_DESCRIPTIONS[name] for name in get_json_types({"type": constraint}) if name != "null"]
        is_numeric = "a number" in expected and isinstance(instance, str) and re.fullmatch(r"[\d.,]+\s*%?", instance)
        hint = ". Write it as a plain decimal with a point: 1% is 0.01" if is_numeric else ""
        yield f"should be {' or '.join(expected)}, not {_format_value(instance)}{hint}"
    elif error.validator in _BOUND_DESCRIPTIONS:
        yield f"should be {_BOUND_DESCRIPTIONS[str(error.validator)]} {constraint}, not {instance}"
    elif error.validator == "maxProperties":
        yield f"one entry names {', '.join(instance)}. Give each pass its own `-`, and indent its options under it"
    elif error.validator in ("minLength", "minProperties") or (error.validator == "minItems" and not instance):
        yield "should not be empty"
    else:
        yield error.message


def _format_value(value: Any) -> str:
    if value is None:
        return "empty"
    return "a mapping" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(value)[:60]


def _report_non_finite(node: RecipeNode, path: KeyPath, errors: ErrorCollector) -> None:
    if isinstance(node.value, float) and not math.isfinite(node.value):
        errors.add_error(node.origin, path, f"should be a finite number, not {node.value}")
    elif isinstance(node.value, dict | list):
        for key, entry in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            _report_non_finite(entry, (*path, key), errors)

"""Every name in `public_surface.json`, which was recorded from release 0.1.0, must keep working."""

import annotationlib
import dataclasses
import inspect
import json
import typing
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import burnish
from burnish.cli import burnish as group

RECORDED = Path(__file__).with_name("public_surface.json")
DOCUMENTED_ATTRIBUTES = {
    "Report": "verdict passed reasons exit_code rows source result",
    "Result": "model report",
    "Pass": "run may_change",
    "Context": "target bench compute",
}


def list_api_names():
    for name in burnish.__all__:
        member = getattr(burnish, name)
        yield name
        if inspect.isfunction(member) or member is burnish.Outcome:
            yield from (f"{name}({parameter})" for parameter in list_parameters(member))
    for name, attributes in DOCUMENTED_ATTRIBUTES.items():
        owner = getattr(burnish, name)
        members = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
        yield from (f"{name}.{attribute}" for attribute in attributes.split() if attribute in members)
    yield from (f"passes.{name}" for name in burnish.passes.__all__ if is_pass(getattr(burnish.passes, name)))


def list_parameters(function):
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters


def is_pass(member):
    return inspect.isclass(member) and issubclass(member, burnish.Pass)


def list_command_line_flags():
    for name in group.list_commands(None):
        command = group.get_command(click.Context(group), name)
        yield name
        yield from (f"{name} {flag}" for option in command.params for flag in option.opts if flag.startswith("-"))


def list_schema_keys(schema, prefix=""):
    if isinstance(schema, list):
        for entry in schema:
            yield from list_schema_keys(entry, prefix)
    elif isinstance(schema, dict):
        yield from (f"{prefix}={choice}" for choice in schema.get("enum", ()))
        for key, child in schema.get("properties", {}).items():
            yield f"{prefix}.{key}"
            yield from list_schema_keys(child, f"{prefix}.{key}")
        yield from list_schema_keys([child for key, child in schema.items() if key != "properties"], prefix)


def list_record_keys(annotation, prefix="", parents=()):
    if annotation in parents:  # An inspection of a directory holds one for each component.
        return
    if dataclasses.is_dataclass(annotation):
        hints = typing.get_type_hints(annotation)
        for field in dataclasses.fields(annotation):
            yield f"{prefix}.{field.name}"
            yield from list_record_keys(hints[field.name], f"{prefix}.{field.name}", (*parents, annotation))
    for argument in typing.get_args(annotation):
        yield from list_record_keys(argument, prefix, parents)


SURFACES = {
    "api": list_api_names,
    "command_line": list_command_line_flags,
    "recipe": lambda: list_schema_keys(json.loads(CliRunner().invoke(group, ["schema"]).stdout)),
    "report_json": lambda: list_record_keys(burnish.Report),
    "inspect_json": lambda: list_record_keys(burnish.Inspection),
}


@pytest.mark.parametrize("surface", SURFACES)
def test_no_released_name_is_missing(surface):
    recorded = set(json.loads(RECORDED.read_bytes())[surface])
    assert recorded
    assert recorded - set(SURFACES[surface]()) == set()

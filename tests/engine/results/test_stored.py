"""What users stored with a release must load without loss in every later one. These fixtures never change."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import burnish
from burnish.engine.recipe.loader import read_recipes
from burnish.engine.recipe.serialization import format_recipe
from burnish.engine.rendering.html_report import render_page
from burnish.engine.results.codec import from_json, to_json
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code

STORED = sorted(Path(__file__).with_name("stored").iterdir())


def is_superset(actual, expected):
    if isinstance(expected, dict):
        return all(key in actual and is_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected, strict=False))
    return actual == expected


@pytest.mark.parametrize("directory", STORED, ids=lambda directory: directory.name)
def test_a_stored_report_loads_without_loss(directory):
    report = burnish.load_report(directory)
    assert is_superset(json.loads(to_json(report)), json.loads((directory / "report.json").read_bytes()))
    assert report.name in render_page(report)


@pytest.mark.parametrize("directory", STORED, ids=lambda directory: directory.name)
def test_a_stored_recipe_loads_without_loss(directory):
    (recipe,) = read_recipes(directory / "recipe.yaml")
    stored, written = yaml.safe_load((directory / "recipe.yaml").read_bytes()), yaml.safe_load(format_recipe(recipe))
    for paths in (stored, written):
        del paths["model"], paths["output"], paths["data"]["path"]
    assert is_superset(written, stored)


@pytest.mark.parametrize(
    ("key", "value"), [("name", None), ("status", "x"), ("size_bytes", "1"), ("cached", "false"), ("accuracy", 1)]
)
def test_a_damaged_report_is_rejected_with_the_invalid_key(key, value):
    stored = json.loads((STORED[0] / "report.json").read_bytes())
    stored["rows"][1][key] = value
    Path("report.json").write_text(json.dumps(stored))
    with raises_code("damaged_report", burnish.DataError, rf"report\.json.*rows\[1\]\.{key}"):
        burnish.load_report(".")


def test_non_finite_numbers_and_counters_survive_strict_json():
    source = burnish.load_report(STORED[0]).source
    row = replace(source, counts=Counter(Conv=3), shares={"low": -math.inf, "high": math.inf}, seconds=math.nan)
    assert json.loads(to_json(row), parse_constant=pytest.fail)["seconds"] == "NaN"
    loaded = from_json(type(row), to_json(row))
    assert math.isnan(loaded.seconds) and replace(loaded, seconds=0) == replace(row, seconds=0)


def test_session_settings_keep_the_type_of_each_value():
    settings = SessionSettings({"a": "1", "b": 1, "c": 1.0, "d": True})
    assert repr(from_json(SessionSettings, to_json(settings))) == repr(settings)

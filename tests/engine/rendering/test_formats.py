"""The Markdown summary and report.json."""

import dataclasses
import json
import math
import re
import typing

import pytest
from markdown_it import MarkdownIt

from burnish.engine.rendering.html_report import render_page
from burnish.engine.rendering.markdown import render_markdown
from burnish.engine.results.codec import load_report, to_json
from burnish.engine.results.records import Report
from burnish.engine.support.errors import DataError
from support.errors import raises_code
from support.report import MARKUP, create_full_report


def parse_tokens(report):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_markdown(report))
    return [token for block in blocks for token in block.children or [block]]


def get_token_types(report):
    return [token.type for token in parse_tokens(report) if token.type != "text"]


@pytest.mark.parametrize(
    "name",
    [MARKUP, "a | b", "**a** _b_ `c` ~~d~~", "[a](b) ![c](d) <http://e>", "a\n\n# b\n- c", "a\\", "&lt;", "<!--"],
)
def test_markdown_keeps_names_as_text(name):
    report = create_full_report(lambda text: name + text + name, error=0.03)
    assert get_token_types(report) == get_token_types(create_full_report(error=0.03))
    shown = "".join(token.content for token in parse_tokens(report)).replace("\N{WORD JOINER}", "")
    assert " ".join(f"resnet{name}".split()) in shown
    assert f"Mul_0{name}".replace("\n", r"\n") in shown


@pytest.mark.parametrize("start", ["- ", "+ ", "1. ", "2) ", "    "])
def test_markdown_starts_no_block_from_a_name(start):
    assert get_token_types(create_full_report(lambda text: start + text, error=0.03)) == get_token_types(
        create_full_report(error=0.03)
    )


def test_markdown_shows_no_mark_that_would_reverse_its_text():
    assert r"resnet\\u202e" in render_markdown(create_full_report(lambda text: text + "\N{RIGHT-TO-LEFT OVERRIDE}"))


def test_a_report_too_long_to_indent_round_trips_too(tmp_path):
    report = create_full_report(nodes=600, error=math.inf)
    (tmp_path / "report.json").write_text(to_json(report), encoding="utf-8")
    assert '\n"verdict": "failed",\n' in to_json(report)
    json.loads(to_json(report), parse_constant=pytest.fail)
    assert load_report(tmp_path) == report


@pytest.mark.parametrize("error", [0.002, math.inf, math.nan])
def test_a_report_round_trips_through_strict_json(tmp_path, error):
    report = create_full_report(lambda text: f"{text}{MARKUP}\N{SNOWMAN}\udcff", error=error)
    (tmp_path / "report.json").write_text(to_json(report), encoding="utf-8")
    json.loads(to_json(report), parse_constant=pytest.fail)
    loaded = load_report(tmp_path)
    assert loaded == report or math.isnan(error)
    assert json.loads(to_json(loaded)) == json.loads(to_json(report))
    assert render_page(loaded) == render_page(report)


@pytest.mark.parametrize(
    ("content", "code"),
    [('{"format_version": 2}', "newer_report"), ('{"format_version": 1}', "damaged_report"), ("[", "damaged_report")],
)
def test_a_file_that_is_no_report_is_refused_by_name(tmp_path, content, code):
    (tmp_path / "report.json").write_text(content)
    with raises_code(code, DataError, match=r"report\.json"):
        load_report(tmp_path)


def get_field_names(annotation):
    if dataclasses.is_dataclass(annotation):
        hints = typing.get_type_hints(annotation)
        return set(hints).union(*map(get_field_names, hints.values()))
    return set().union(*map(get_field_names, typing.get_args(annotation)))


def test_the_manual_names_every_field_of_the_json(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "reports.md").read_text(encoding="utf-8")
    assert get_field_names(Report) - set(re.findall(r"`(\w+)`", manual)) == set()

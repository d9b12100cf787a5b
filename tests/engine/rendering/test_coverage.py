from dataclasses import replace

import pytest

from burnish.cli.reports import print_report
from burnish.engine.rendering.html_report import render_page
from burnish.engine.rendering.markdown import render_markdown
from burnish.passes.base import Coverage
from support.report import create_full_report

COVERAGE = (
    Coverage("axis_size", "exercised", "batch of 3"),
    Coverage("branch", "full_precision", "else branch", ("gate",)),
    Coverage("state", "not_covered", "state of unknown pairing"),
)


def replace_result(**fields):
    report = create_full_report()
    return replace(report, rows=(report.source, replace(report.result, **fields)))


@pytest.mark.parametrize("render", [render_markdown, render_page])
def test_a_report_lists_every_case_with_the_uncovered_first(render):
    text = render(replace_result(coverage=COVERAGE))
    assert text.index("state of unknown pairing") < text.index("else branch") < text.index("batch of 3")
    assert "gate" in text and "not covered" in text.lower()


def test_the_terminal_details_only_the_uncovered_cases(capsys):
    print_report(replace_result(coverage=COVERAGE), as_json=False)
    text = capsys.readouterr().out
    assert "exercised: axis size; kept in fp32: branch." in text and "not covered: state of unknown pairing" in text
    assert "batch of 3" not in text


def test_an_undecided_check_is_not_shown_as_met():
    accuracy = create_full_report().result.accuracy
    undecided = replace(accuracy, checks=(replace(accuracy.checks[0], undecided=True),))
    report = replace_result(accuracy=undecided, unseen=undecided)
    assert render_page(report).count(">Undecided<") == 2 and ">Met<" not in render_page(report)
    assert "Holdout (64 samples, undecided)" in render_markdown(report)

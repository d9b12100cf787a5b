"""`burnish compare`."""

import contextlib
import sys
from typing import Any

import click

from .. import api
from . import options
from .reports import print_report


@click.command("compare")
@click.argument("baseline")
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1)
@options.data
@options.target
@click.option("--output", metavar="DIRECTORY", default="out/compare", show_default=True, help="For the reports.")
@options.assignments
@options.simulate
@options.save_outputs
@options.as_json
def run_command(
    baseline: str,
    candidates: tuple[str, ...],
    assignments: tuple[str, ...],
    save_outputs: bool,
    as_json: bool,
    **rest: Any,
) -> None:
    """Evaluate models from any tool against a baseline.

    BASELINE is a model, or a test-case directory with reference outputs.
    """
    overrides = options.parse_overrides(assignments, save_outputs=save_outputs)
    with contextlib.redirect_stdout(sys.stderr):
        report = api.compare(baseline, *candidates, overrides=overrides, progress=True, **rest)
    print_report(report, as_json=as_json)
    sys.exit(report.exit_code)

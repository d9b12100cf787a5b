"""`burnish optimize`."""

import contextlib
import sys
from typing import Any

import click

from .. import api
from . import options
from .reports import print_report


@click.command("optimize")
@click.argument("model")
@options.data
@options.target
@click.option("--aim", type=click.Choice(["speed", "size"], case_sensitive=False), default="speed", show_default=True)
@click.option(
    "--time-limit",
    "seconds",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=600,
    show_default=True,
    help="Timeout of the search.",
)
@options.output
@options.assignments
@options.simulate
@options.no_cache
@options.as_json
def run_command(assignments: tuple[str, ...], no_cache: bool, as_json: bool, **rest: Any) -> None:
    """Find the fastest or smallest model within the limits.

    Writes it with the recipe that reproduces it. Set the limit with --set accuracy.relative_error=0.02.
    """
    with contextlib.redirect_stdout(sys.stderr):
        report = api.optimize(overrides=options.parse_overrides(assignments), cache=not no_cache, progress=True, **rest)
    print_report(report, as_json=as_json)
    sys.exit(report.exit_code)

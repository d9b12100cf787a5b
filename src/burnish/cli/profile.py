"""`burnish profile`: time per node and per operator type."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import click

from .. import api, engine
from . import options
from .console import print_table, print_text

_NUMERIC_HEADINGS = ("Calls", "Mean (ms)", "Std dev (ms)", "Share")


@click.command("profile")
@click.argument("model")
@options.target
@options.data
@options.output
@options.assignments
@click.option("--runs", type=click.IntRange(min=1), help="Warm runs to time: by default 20, or fewer for a slow model.")
@click.option("--top", type=click.IntRange(min=1), default=15, show_default=True, help="Rows to print in each table.")
@options.as_json
def run_command(
    model: str, output: str | None, assignments: tuple[str, ...], top: int, as_json: bool, **rest: Any
) -> None:
    """Time each node, with overlays for Model Explorer.

    MODEL is an ONNX model, or the profile protobuf of TFLite's benchmark tool.
    """
    overrides = options.parse_overrides(assignments)
    with contextlib.redirect_stdout(sys.stderr):
        profile = api.profile(model, output=output, overrides=overrides, progress=True, **rest)
    if as_json:
        sys.stdout.write(engine.profile_files.serialize_summary(profile))
        return
    phases = getattr(profile, "phases", {})
    for phase, earlier in phases.items():
        print_text(f"Phase: {phase}", "bold")
        _print_profile(earlier, top)
        print_text()
    if phases:
        print_text("Phase: decode", "bold")
    _print_profile(profile, top)
    print_text(f"Wrote the profile and overlays to {engine.profile.resolve_output_directory(model, output)}")


def _print_profile(profile: engine.Profile, top: int) -> None:
    for heading, rows in (
        ("Operator type", profile.operators),
        ("Node", profile.nodes),
        ("Compiled partition", profile.partitions),
        ("Unattributed kernel", profile.unassigned),
    ):
        if rows:
            _print_rows(heading, rows, top, profile.kernel_ms)
    for note in profile.notes:
        print_text(note, "yellow")
    if profile.inputs:
        print_text(f"Inputs: {engine.formatting.summarize_shapes(profile.inputs)}")
    print_text(engine.summary.format_profile_totals(profile), "bold")


def _print_rows(heading: str, rows: Sequence[engine.ProfileEntry], top: int, kernel_ms: float) -> None:
    cells = [
        {
            heading: row.name,
            "Type": row.operator if heading == "Node" else "",
            "Provider": engine.formatting.format_provider_name(row.provider),
            "Calls": f"{row.count:,}",
            "Mean (ms)": f"{row.mean_ms:.3f}",
            "Std dev (ms)": f"{row.spread_ms:.3f}",
            "Share": f"{row.mean_ms / kernel_ms:.1%}" if kernel_ms else "",
            "Includes": engine.formatting.format_count(len(row.fused), "fused node") if row.fused else "",
        }
        for row in rows[:top]
    ]
    table = [{key: engine.tables.Cell(text) for key, text in row.items()} for row in cells]
    print_table(engine.tables.get_text_rows(table), right_aligned=_NUMERIC_HEADINGS, split=True)
    if omitted_rows := rows[top:]:
        print_text(
            f"and {len(omitted_rows):,} more, totalling {sum(row.mean_ms for row in omitted_rows):.3f} ms", "dim"
        )
    print_text()

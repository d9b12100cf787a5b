"""`burnish inspect`."""

import contextlib
import sys
from collections import defaultdict

import click

from .. import api, engine
from . import options
from .console import print_table, print_text

_MAX_LISTED_VALUES = 12


@click.command("inspect")
@click.argument("model")
@options.target
@options.as_json
def run_command(model: str, target: str | None, as_json: bool) -> None:
    """Describe a model, and list the nodes that a target does not support.

    MODEL is a file, a directory or an hf:// name.
    """
    with contextlib.redirect_stdout(sys.stderr):
        result = api.inspect(model, target=target, progress=True)
    if as_json:
        sys.stdout.write(engine.to_json(result))
        return
    if result.components:
        size = engine.formatting.format_size(result.size_bytes)
        print_text(f"{result.model}: {size}, task {result.task}, components {', '.join(result.components)}", "bold")
    for component in result.components.values() or [result]:
        if result.components:
            print_text()
        _print_component(component)


def _print_component(result: engine.inspect.Inspection) -> None:
    _print_model(result)
    if result.attention:
        print_text()
        _print_attention(result)
    if result.target is not None:
        print_text()
        _print_compatibility(result.target)


def _print_model(result: engine.inspect.Inspection) -> None:
    size, format_count = engine.formatting.format_size, engine.formatting.format_count
    print_text(f"{result.model}: {size(result.size_bytes)}, {format_count(result.node_count, 'node')}", "bold")
    opsets = ", ".join(f"{domain} {version}" for domain, version in result.opsets.items())
    producer_text = f"; producer {result.producer}" if result.producer else ""
    task_text = "" if result.task in (None, "forward") else f"; task {result.task}"
    print_text(f"IR version {result.ir_version}; opsets {opsets}{producer_text}{task_text}")
    print_text()
    inputs = [("input (optional)" if entry.optional else "input", entry) for entry in result.inputs]
    entries = inputs[:_MAX_LISTED_VALUES] + [("output", entry) for entry in result.outputs[:_MAX_LISTED_VALUES]]
    values = [(kind, entry.name, entry.type, _format_shape(entry)) for kind, entry in entries]
    print_table([("", "Name", "Type", "Shape"), *values])
    if omitted_count := len(inputs) + len(result.outputs) - len(entries):
        print_text(f"and {omitted_count:,} more inputs and outputs: --json lists all", "dim")
    if result.weights:
        print_text()
        numeric_headings = ("Tensors", "Elements", "Size")
        rows = [
            (name, f"{total.tensors:,}", f"{total.elements:,}", size(total.size_bytes))
            for name, total in result.weights.items()
        ]
        print_table([("Weights", *numeric_headings), *rows], right_aligned=numeric_headings)
    print_text()
    print_text("Operators", "bold")
    print_text(", ".join(f"{name} {count:,}" for name, count in result.operators.items()) or "none", indent=2)


def _print_attention(result: engine.inspect.Inspection) -> None:
    format_count, fused_count = engine.formatting.format_count, sum(block.is_fused for block in result.attention)
    print_text(f"Attention: {fused_count:,} of {format_count(len(result.attention), 'block')} fused", "bold")
    groups = defaultdict(list)
    for block in result.attention:
        # A reason may name a node of its block, so blocks are grouped by code, and the first gives the reason.
        groups[block.is_fused, block.description, block.code].append(block)
    for first, *others in groups.values():
        if first.is_fused:
            status = "fused"
        elif first.reason:
            status = f"not fused, because {first.reason}"
        else:
            status = f"not fused. The fuse pass can fuse it for {result.target.name if result.target else 'cpu'}"
        print_text(f"{first.description}: {status}.", indent=2)
        names = engine.formatting.format_names([block.node for block in (first, *others)])
        print_text(f"{format_count(1 + len(others), 'block')}: {names}", "dim", indent=4)


def _print_compatibility(result: engine.inspect.TargetCompatibility) -> None:
    format_count = engine.formatting.format_count
    heading = f"On {result.name}"
    if result.target_nodes is not None and result.partitions is not None:
        heading += f": {format_count(result.target_nodes, 'node')} in {format_count(result.partitions, 'partition')}"
    print_text(heading + (f", and {result.cpu_nodes:,} on the CPU" if result.cpu_nodes else ""), "bold")
    print_text(f"Checked by {result.basis}.", indent=2)
    if result.answered_by and not result.obstacles:
        print_text("All nodes are supported.", "green", indent=2)
    for issue in result.obstacles:
        print_text()
        source = "" if issue.source == result.answered_by else f" (from the {issue.source})"
        print_text(f"{issue.reason.rstrip('.')}{source}.", "red" if issue.fatal else "yellow", indent=2)
        if issue.nodes:
            location_text = "" if issue.fatal else " on the CPU"
            operator_text = f" ({', '.join(issue.operators)})" if issue.operators else ""
            names = engine.formatting.format_names(issue.nodes)
            print_text(f"{format_count(len(issue.nodes), 'node')}{operator_text}{location_text}: {names}", indent=4)
        if issue.mended_by:
            print_text(f"Fix: add the {issue.mended_by} pass.", indent=4)
    if result.notes:
        print_text()
    for note in result.notes:
        print_text(note, indent=2)


def _format_shape(entry: engine.inspect.InterfaceEntry) -> str:
    if entry.shape is None:
        return "unknown"
    return f"[{', '.join('?' if size is None else str(size) for size in entry.shape)}]"

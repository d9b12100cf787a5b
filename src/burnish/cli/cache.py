"""`burnish cache`."""

import sys

import click

from .. import engine
from . import options
from .console import print_text


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as the action `clear`.")
@options.as_json
def run_command(action: str, clear: bool, as_json: bool) -> None:
    """Show or clear the cache of results."""
    should_clear, format_size = clear or action == "clear", engine.formatting.format_size
    usage = engine.Cache().clear_entries() if should_clear else engine.Cache().get_usage()
    if as_json:
        sys.stdout.write(engine.to_json(usage))
    elif should_clear:
        print_text(f"Removed {usage.entries} entries ({format_size(usage.bytes)}) from {usage.folder}.")
    else:
        sizes = f"{format_size(usage.bytes)} of at most {format_size(usage.limit_bytes)}"
        print_text(f"{usage.folder}: {usage.entries} entries, {sizes}.")

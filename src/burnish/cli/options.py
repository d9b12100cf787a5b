"""Options that several commands share."""

from collections.abc import Sequence
from typing import Any

import click

from .. import engine

data = click.option("--data", metavar="PATH", help="Inputs: .npz, a directory, .txt or loader.py:function.")
target = click.option("--target", metavar="NAME", help="The execution provider. `burnish list` shows them.")
output = click.option("--output", metavar="DIRECTORY", help="Where to write the results.")
assignments = click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Set a recipe key, such as accuracy.over=mean."
)
simulate = click.option("--simulate", is_flag=True, help="Prepare for the target without running on it.")
save_outputs = click.option("--save-outputs", is_flag=True, help="Also write the inputs and both models' outputs.")
no_cache = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache of results.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print only the result, as JSON.")


def parse_overrides(assignments: Sequence[str], **flags: bool) -> dict[str, Any]:
    """Return the recipe keys of the `--set` assignments and of the enabled `flags`."""
    return {**{key: True for key, enabled in flags.items() if enabled}, **engine.parse_assignments(assignments)}

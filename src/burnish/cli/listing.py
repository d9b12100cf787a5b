"""`burnish list`."""

import json
from typing import Any

import click

from .. import engine
from . import options
from .console import print_text


@click.command("list")
@options.as_json
def run_command(as_json: bool) -> None:
    """Show the built-in recipes, the passes and the targets."""
    recipes = {name: engine.read_recipe_summary(path) for name, path in engine.find_builtin_recipes().items()}
    passes: dict[str, dict[str, Any]] = {
        name: {
            "summary": engine.get_doc_summary(step),
            "options": [
                "<name>" if field.metadata.get("rest") else field.name for field, _ in engine.get_option_fields(step)
            ],
        }
        for name, step in engine.load_installed_passes().items()
    }
    targets: dict[str, dict[str, Any]] = {}
    for name, target in engine.TARGETS.items():
        installed, remedy = engine.check_installation(target)
        targets[name] = {
            "summary": target.summary,
            "provider": target.provider,
            "installed": installed,
            "remedy": remedy,
        }
    if as_json:
        click.echo(json.dumps({"recipes": recipes, "passes": passes, "targets": targets}, indent=1))
        return
    _print_section("Recipes", recipes)
    _print_section(
        "Passes", {name: f"{info['summary']} Options: {', '.join(info['options'])}." for name, info in passes.items()}
    )
    _print_section(
        "Targets", {name: f"{info['summary']} [{info['remedy'] or 'installed'}]" for name, info in targets.items()}
    )


def _print_section(title: str, entries: dict[str, str]) -> None:
    print_text(title, "bold")
    formatter = click.HelpFormatter(max_width=120)
    with formatter.indentation():
        formatter.write_dl(list(entries.items()))
    click.echo(formatter.getvalue())

"""`burnish schema`."""

import json

import click

from .. import engine


@click.command("schema")
def run_command() -> None:
    """Print the JSON Schema of recipes."""
    click.echo(json.dumps(engine.generate_recipe_schema(engine.load_installed_passes()), indent=1))

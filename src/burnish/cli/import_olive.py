"""`burnish import-olive`."""

import sys
from pathlib import Path

import click

from .. import engine
from .console import print_text


@click.command("import-olive")
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--output", metavar="FILE", type=click.Path(path_type=Path), help="Write the recipe to a new file.")
@click.option("--data", metavar="PATH", type=click.Path(path_type=Path), help="Samples that replace the workflow's.")
def run_command(config: Path, output: Path | None, data: Path | None) -> None:
    """Print an Olive workflow as a recipe.

    Run it in Olive's working directory. The exit code is 2 if an omitted setting would change the model.
    """
    imported = engine.import_olive(config, output=output, data=data)
    if output:
        for path, text in {output: imported.text, **imported.files}.items():
            _write_new_file(path, text)
            print_text(f"Wrote {path}", stderr=True)
    else:
        click.echo(imported.text.encode(), nl=False)  # As bytes, since a recipe is UTF-8 whatever the console is.
    for heading, omissions in imported.group_omissions():
        print_text(heading, "red" if omissions[0].changes_model else "yellow", stderr=True)
        for omission in omissions:
            print_text(str(omission), indent=2, stderr=True)
    for note in imported.notes:
        print_text(note, "yellow", stderr=True)
    sys.exit(imported.exit_code)


def _write_new_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        try:
            path.write_text(text, encoding="utf-8")
        except BaseException:
            path.unlink()  # A truncated recipe is often still valid YAML.
            raise
    except OSError as error:
        raise engine.OutputError(f"{path} was not written: {error.strerror}. Give --output another path.") from error

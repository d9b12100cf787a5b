"""The recipes that are installed with Burnish."""

from importlib import import_module
from pathlib import Path


def find_builtin_recipes() -> dict[str, Path]:
    directory = Path(import_module("burnish.recipes").__path__[0])
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_recipe_summary(path: Path) -> str:
    """The comment on a recipe's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")

"""The `recipe.yaml` of an output directory, whose paths are relative to that directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..recipe.extensions import get_pass_reference
from ..recipe.serialization import serialize_value, to_yaml
from ..recipe.spec import Recipe, iter_option_paths
from ..results.redaction import format_portable_path

REJECTED_DIRECTORY = "rejected"


def format_portable_recipe(recipe: Recipe, *, passed: bool) -> str:
    """A path that is unrelated to the output directory and to `~` stays absolute, so that the recipe can be rerun."""
    output_directory = recipe.output.resolve()
    base_directory = output_directory if passed else output_directory / REJECTED_DIRECTORY
    locations = [recipe.model, recipe.data.tokenizer or "", *map(get_pass_reference, recipe.passes)]
    locations += map(str, iter_option_paths(recipe))
    paths = {location: Path(location) for location in locations if Path(location).is_absolute()}
    paths[str(recipe.output)] = output_directory
    replacements = {text: format_portable_path(path, base_directory) or text for text, path in paths.items()}
    return to_yaml(replace_strings(serialize_value(recipe), replacements))


def replace_strings(value: Any, replacements: Mapping[str, str]) -> Any:
    """Replace whole keys and values in the YAML form of a recipe."""
    if isinstance(value, dict):
        return {replacements.get(key, key): replace_strings(entry, replacements) for key, entry in value.items()}
    if isinstance(value, list):
        return [replace_strings(entry, replacements) for entry in value]
    return replacements.get(value, value) if isinstance(value, str) else value

"""Resolve the model of a recipe, with the recipe's export options and data."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, models
from ..models import hub, locator
from ..models.export import store
from ..models.export.spec import ExportOptions
from ..models.model_directory import MODEL_FILE
from ..recipe.spec import Recipe
from ..support.model_uri import Location
from ..support.plugin_loader import is_symbol_reference
from ..support.progress import Progress


def locate_recipe_model(recipe: Recipe, progress: Progress) -> tuple[Recipe, Path]:
    """Return the recipe with a hub model pinned to its commit, and the model's ONNX file or directory."""
    path = locator.locate_model(recipe.model, progress, create_export_options(recipe, progress))
    return replace(recipe, model=Location(hub.pin_revision(recipe.model, progress))), path


def create_export_options(recipe: Recipe, progress: Progress) -> ExportOptions:
    def validate_data(checkpoint: Path) -> None:
        if recipe.evaluate:
            data.validate_checkpoint_data(recipe.data, checkpoint, recipe.task, progress)

    return ExportOptions(
        spec=recipe.export,
        task=recipe.task,
        validate_data=validate_data,
        read_example_feeds=lambda: data.read_example_feeds(recipe.data),
    )


def resolve_model_object(
    recipe: Recipe, model: Any, feeds: Any, progress: Progress, directory: Path | None = None
) -> tuple[Recipe, Any]:
    """Write a `model` in memory as ONNX, into `directory` or else Burnish's cache. None stands for the recipe's model.

    The first `feeds` are the example inputs of a module. Return the recipe for the file, and the unconsumed feeds.
    """
    if model is None and (feeds is None or not is_symbol_reference(recipe.model)):
        return recipe, feeds
    name = Path(recipe.model).name
    # A cached export is replaced by the next one for the same output directory.
    root = directory or store.get_export_root(name, recipe.output)
    if model is None or isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        options = create_export_options(recipe, progress)
        if feeds is not None:
            examples, feeds = data.peek_example_feeds(feeds, model)
            options = replace(options, read_example_feeds=lambda: examples)
        path = locator.export_module(recipe.model if model is None else model, name, progress, options, root)
    else:
        path = store.store_export(root, partial(models.write_onnx_object, model)) / MODEL_FILE
    return replace(recipe, model=Location(str(path))), feeds

"""The application layout that a recipe asks for."""

from dataclasses import replace

from burnish.passes import capabilities

from ..models import auxiliary_files
from ..models.bundle import ModelBundle
from ..models.model_directory import TOKENIZER_FILE, WORDPIECE_FILE
from ..output.layouts import Layout, LayoutRequest, create_layout
from ..recipe.spec import Recipe
from ..support.model_uri import HUB_PREFIX
from ..support.progress import Progress


def create_recipe_layout(
    recipe: Recipe, bundle: ModelBundle, settings: capabilities.SessionSettings, location: str, progress: Progress
) -> Layout:
    """`location` is where the model's files are searched for. Raises `OutputError` if the layout cannot hold it."""
    assert recipe.layout is not None
    files = dict(bundle.auxiliary_files)
    if location.startswith(HUB_PREFIX) or not files:
        files = auxiliary_files.find_auxiliary_files(location, progress)
    if recipe.data.tokenizer:
        tokenizer = auxiliary_files.locate_tokenizer(recipe.data.tokenizer, progress)
        _, *settings_files = auxiliary_files.list_tokenizer_files(tokenizer)
        files.pop(TOKENIZER_FILE, None)
        files[WORDPIECE_FILE if tokenizer.suffix.lower() == ".txt" else TOKENIZER_FILE] = tokenizer
        files |= {file.name: file for file in settings_files}
    request = LayoutRequest(recipe.layout, replace(bundle, auxiliary_files=files), recipe.target.target, settings)
    return create_layout(request)

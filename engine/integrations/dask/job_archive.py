"""Collect the input files of a job, and rewrite its recipe with relocatable paths."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from burnish.passes import registry

from ...cache.keys import find_referenced_files
from ...data.discovery import list_data_files
from ...data.spec import DataSpec
from ...models import auxiliary_files
from ...models.bundle import read_bundle
from ...output.recipe_file import replace_strings
from ...output.report_writer import ReportWriter
from ...pipeline.job import create_report_writer
from ...pipeline.model_source import locate_recipe_model
from ...recipe.extensions import get_pass_reference, load_installed_passes
from ...recipe.serialization import serialize_value, to_yaml
from ...recipe.spec import Recipe, iter_option_paths
from ...support.errors import RecipeError
from ...support.model_uri import HUB_PREFIX, Location
from ...support.plugin_loader import find_imports, is_symbol_reference
from ...support.progress import Progress
from .messages import INPUT_DIRECTORY, OUTPUT_DIRECTORY, RECIPE_FILE, JobRequest, WorkerRequirements


@dataclass(frozen=True)
class JobArchive:
    recipe: Recipe
    requirements: WorkerRequirements
    request: JobRequest
    files: Mapping[str, Path]
    """By their names in the job's directory on the worker."""
    report_writer: ReportWriter


def create_job_archive(recipe: Recipe, progress: Progress, *, cache: bool) -> JobArchive:
    """Raises the same errors as a local run for a missing input or an unwritable output directory."""
    pinned_recipe, model = locate_recipe_model(recipe, progress)
    model_files = read_bundle(model).files
    report_writer = create_report_writer(recipe, model_files, [RECIPE_FILE])
    data = _download_tokenizer(recipe.data, progress) if recipe.evaluate else recipe.data
    local_recipe = dataclasses.replace(recipe, model=Location(str(model)), data=data)

    user_pass_paths = tuple(Path(name) for name in map(get_pass_reference, recipe.passes) if is_symbol_reference(name))
    sections = (user_pass_paths, recipe.passes, recipe.accuracy)
    referenced_paths = [model, *iter_option_paths((*sections, data))]
    if data.tokenizer and not data.tokenizer.startswith(HUB_PREFIX):
        referenced_paths.append(Path(data.tokenizer))
    files = [*model_files, *find_referenced_files(sections), *(list_data_files(data) if recipe.evaluate else ())]
    for graph in [find_imports(file) for file in files if file.suffix == ".py"]:
        files += filter(graph.is_local, graph.modules)

    layout = _ArchiveLayout([*referenced_paths, *files])
    member_names = {str(path): layout.get_member_name(path) for path in referenced_paths}
    portable = replace_strings(serialize_value(local_recipe), member_names) | {"output": OUTPUT_DIRECTORY}
    request = JobRequest(to_yaml(portable), layout.client_paths, cache)
    # A missing file is reported by the job, which can name the recipe key.
    uploads = {layout.get_member_name(file): file for file in files if file.is_file()}
    # A worker looks for the model's config and tokenizer beside the model.
    location = auxiliary_files.get_search_location(pinned_recipe.model, model)
    for name, file in auxiliary_files.find_auxiliary_files(location, progress).items():
        uploads[layout.get_member_name((model if model.is_dir() else model.parent) / name)] = file
    return JobArchive(recipe, _compute_requirements(recipe), request, uploads, report_writer)


class _ArchiveLayout:
    """Assigns archive names that preserve the files' relative paths under their common ancestor directory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        drives = defaultdict(set)
        for path in map(_normalize_path, paths):
            drives[path.anchor].add(path.parent)
        self._roots = {
            drive: (f"{INPUT_DIRECTORY}/{index}", Path(os.path.commonpath(list(directories))))
            for index, (drive, directories) in enumerate(drives.items())
        }
        self.client_paths = {name: str(root).removesuffix(os.sep) + os.sep for name, root in self._roots.values()}

    def get_member_name(self, path: Path) -> str:
        path = _normalize_path(path)
        name, root = self._roots[path.anchor]
        return f"{name}/{path.relative_to(root).as_posix()}"


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _download_tokenizer(data: DataSpec, progress: Progress) -> DataSpec:
    """Workers need neither the network nor the user's login to the hub."""
    if not data.tokenizer or not data.tokenizer.startswith(HUB_PREFIX):
        return data
    file = auxiliary_files.locate_tokenizer(data.tokenizer, progress)
    return dataclasses.replace(data, tokenizer=Location(str(file)))


def _compute_requirements(recipe: Recipe) -> WorkerRequirements:
    references = set(map(get_pass_reference, recipe.passes))
    names = {name for name in references if name not in registry.BUILTIN_PASSES and not is_symbol_reference(name)}
    if names and (missing := names - set(load_installed_passes())):
        raise RecipeError(f"The pass {min(missing)} has no file to send to a worker. Move its class to a .py file.")
    return WorkerRequirements(
        target=recipe.target.target.name,
        runs_on_target=recipe.evaluate and not recipe.simulate,
        compiles="compile" in references,
        passes=tuple(sorted(names)),
        options=json.dumps(dict(recipe.target.options), sort_keys=True),
    )

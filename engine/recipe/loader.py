"""Load a recipe file, built-in recipe or mapping into validated `Recipe` objects, one per job."""

import glob
import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.passes import base, registry

from ..metrics.spec import LABEL_LIMITS
from ..support.errors import RecipeError
from ..support.model_uri import HUB_PREFIX
from .builtin import find_builtin_recipes
from .deserialization import RecipeDeserializer, resolve_path
from .document import ErrorCollector, RecipeNode, SourcePosition, create_tree, load_tree
from .extensions import resolve_pass_types
from .normalization import normalize_tree
from .overrides import Overrides, apply_override
from .schema import generate_recipe_schema
from .serialization import serialize_pass_objects
from .spec import Recipe
from .validation import validate_tree

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

MAX_JOBS = 10_000


def read_recipes(source: RecipeSource, overrides: Overrides | None = None) -> list[Recipe]:
    """Return one `Recipe` per job of `source`. Raises one `RecipeError` that lists every error."""
    errors = ErrorCollector()
    source, provided_types = serialize_pass_objects(source) if isinstance(source, Mapping) else (source, {})
    root, name, builtin = _load_source(source, errors)
    if not isinstance(root.value, dict):
        raise RecipeError(f"{root.origin}: a recipe is a mapping with at least the keys `model` and `passes`.")
    if "input_model" in root.value and "model" not in root.value:
        raise RecipeError(f"{root.origin.label} is an Olive workflow. `burnish import-olive` makes a recipe of it.")
    if "format_version" in root.value and "rows" in root.value:
        raise RecipeError(f"{root.origin.label} is a report. To repeat its run, give the recipe.yaml beside it.")
    schema = generate_recipe_schema(registry.BUILTIN_PASSES)
    root = normalize_tree(root, schema, errors)
    for key, value in (overrides or {}).items():
        apply_override(root, key, value)
        root = normalize_tree(root, schema, errors)
    passes = resolve_pass_types(root, provided_types, errors)
    if passes != registry.BUILTIN_PASSES:
        schema = generate_recipe_schema(passes)
        root = normalize_tree(root, schema, errors)
    validate_tree(root, schema, errors)
    notes = _drop_label_limits(root) if builtin else ()

    recipes = _build_jobs(root, RecipeDeserializer(passes, errors), errors)
    errors.raise_if_any()
    name = recipes[0].name if "name" in root.value else name
    output = recipes[0].output if "output" in root.value else Path.cwd() / "out" / _sanitize_directory_name(name)
    jobs = [replace(job, name=name, output=output, notes=job.notes + notes) for job in recipes]
    return _assign_output_directories(jobs, root)


def _build_jobs(root: RecipeNode, deserializer: RecipeDeserializer, errors: ErrorCollector) -> list[Recipe]:
    """Return one job per combination of model and target."""
    models = [match for entry in _get_list_entries(root, "model") for match in _expand_glob(entry, errors) or [entry]]
    targets = _get_list_entries(root, "target")
    if len(models) * max(len(targets), 1) > MAX_JOBS:
        raise RecipeError(f"{root.origin.label} asks for more than {MAX_JOBS:,} jobs, which is the limit. Split it.")
    model_entries, target_entries = [{"model": node} for node in models], [{"target": node} for node in targets]
    pairs = itertools.product(model_entries or [{}], target_entries or [{}])
    trees = (replace(root, value=root.value | model | target) for model, target in pairs)
    return [deserializer.deserialize_node(Recipe, tree) for tree in trees]


def _assign_output_directories(jobs: list[Recipe], root: RecipeNode) -> list[Recipe]:
    """A glob pattern gets subdirectories even for one match, so that output paths are stable as files are added."""
    models, output = _get_list_entries(root, "model"), jobs[0].output
    by_pattern, by_target = any(map(_is_glob_pattern, models)), len(_get_list_entries(root, "target")) > 1
    if by_pattern:  # Exclude the models that an earlier run wrote.
        jobs = [job for job in jobs if not _is_previous_output(Path(job.model), output)] or jobs
    elif len(jobs) == 1:
        return jobs
    labels = deduplicate_names([_format_job_label(job, by_pattern or len(models) > 1, by_target) for job in jobs])
    pairs = zip(jobs, labels, strict=True)
    return [replace(job, name=f"{job.name}/{label}", output=output / label) for job, label in pairs]


def deduplicate_names(names: list[str]) -> list[str]:
    """The names, with a number after each that repeats an earlier one in any letter case."""
    used_names: dict[str, str] = {}
    suffix_counters = {name: itertools.count(2) for name in names}
    for name in names:
        unique_name = name
        while unique_name.casefold() in used_names:
            unique_name = f"{name}-{next(suffix_counters[name])}"
        used_names[unique_name.casefold()] = unique_name
    return list(used_names.values())


def derive_model_name(location: str) -> str:
    """A short name for a model. Most hub files are called `model.onnx`, so those take their repository's name."""
    parts = [part for part in re.split(r"[\\/]", location.removeprefix(HUB_PREFIX)) if part] or ["model"]
    parts[-1] = re.sub(r"(?i)\.onnx$", "", parts[-1])
    return _sanitize_directory_name(next((part for part in reversed(parts) if part not in ("model", "onnx")), "model"))


def _sanitize_directory_name(name: str) -> str:
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", name).strip(". ") or "recipe"


def _load_source(source: RecipeSource, errors: ErrorCollector) -> tuple[RecipeNode, str, bool]:
    if isinstance(source, Mapping):
        return create_tree(source, SourcePosition("recipe", Path.cwd())), "recipe", False
    path, builtin = Path(source), find_builtin_recipes()
    if path.suffix.lower() == ".onnx":
        raise RecipeError(f"{path} is a model, not a recipe. Try `burnish optimize {path}`, or name it in a recipe.")
    if path.exists() and not path.is_dir():
        return load_tree(path, errors), path.stem, False
    name = os.fspath(source).lower()
    if name not in builtin:
        siblings = (file for file in path.parent.glob("*.y*ml") if file.stem.lower() == path.stem.lower())
        nearby_files = map(str, (*siblings, *path.glob("recipe.yaml")))
        hint = base.format_suggestion(str(path), nearby_files) or base.format_suggestion(name, builtin)
        raise RecipeError(f"There is no recipe file or built-in recipe {str(path)!r}. {hint}", "recipe_not_found")
    return load_tree(builtin[name], errors), name, True


def _drop_label_limits(root: RecipeNode) -> tuple[str, ...]:
    """Drop the limits of a built-in recipe that need labels or evaluation when the run has none. Return the notes."""
    data, accuracy = root.value.get("data"), root.value.get("accuracy")
    if accuracy is None or not isinstance(accuracy.value, dict):
        return ()
    builtin_limits = {key: entry for key, entry in accuracy.value.items() if entry.origin.label == root.origin.label}
    if "evaluate" in root.value and root.value["evaluate"].value is False:
        dropped, reason = list(builtin_limits), "nothing is evaluated"
    elif data is None or not isinstance(data.value, dict) or "path" not in data.value:
        dropped = [key for key in builtin_limits if key in LABEL_LIMITS]
        reason = "it needs labelled data: give some with --data"
    else:
        return ()
    for key in dropped:
        del accuracy.value[key]
    return tuple(f"The recipe's `{key}` limit was left out, as {reason}." for key in dropped)


def _get_list_entries(root: RecipeNode, key: str) -> list[RecipeNode]:
    node = root.value.get(key)
    return [] if node is None else node.value if isinstance(node.value, list) else [node]


def _is_glob_pattern(node: RecipeNode) -> bool:
    text = node.value
    if not isinstance(text, str) or not re.search(r"[*?[]", text) or text.lower().startswith(HUB_PREFIX):
        return False
    return not os.path.lexists(resolve_path(text, node.origin.base_directory))


def _expand_glob(node: RecipeNode, errors: ErrorCollector) -> list[RecipeNode]:
    if not _is_glob_pattern(node):
        return []
    pattern, directory = os.path.expanduser(node.value.replace("\\", "/")), node.origin.base_directory  # noqa: PTH111
    matches = sorted(glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    if not matches:
        errors.add_error(node.origin, ("model",), f"no file in {directory} matches {node.value!r}")
    return [RecipeNode(match, node.origin) for match in matches]


def _is_previous_output(model: Path, output: Path) -> bool:
    output_directories = (directory for directory in model.parents if (directory / "report.json").exists())
    return any(directory.resolve().is_relative_to(output.resolve()) for directory in output_directories)


def _format_job_label(recipe: Recipe, by_model: bool, by_target: bool) -> str:
    return "-".join([derive_model_name(recipe.model)] * by_model + [recipe.target.target.name] * by_target)

"""Turn an Olive workflow into a recipe, and list every setting that was not imported."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...data.discovery import find_source
from ...recipe.loader import read_recipes
from ...recipe.serialization import to_yaml
from ...support.errors import RecipeError
from .data import import_data
from .goals import add_int8_limit, import_goals
from .model import import_model
from .passes import import_passes
from .recipe_builder import RecipeBuilder
from .target import import_target
from .workflow import STRING, Omission, WorkflowSection, load_workflow

_LINE_WIDTH = 120
_NO_INPUT_SCALE_NOTE = (
    "The workflow does not state the scale of the inputs. If the model has a float input, run the recipe with --data "
    "(and `data.image` for images) or set `data.generate.<input>.range`; otherwise the verdict is `incomplete`."
)
_NO_LABELS_NOTE = "The accuracy goal became `top1_drop`, which needs labelled samples. Run the recipe with --data."
_CACHE_KEYS = ("cache_dir", "cache_config", "clean_cache", "clean_evaluation_cache", "enable_shared_cache")
_LOG_KEYS = ("log_severity_level", "ort_log_severity_level", "ort_py_log_severity_level", "log_to_file")
_ARTIFACT_KEYS = ("packaging_config", "plot_pareto_frontier", "no_artifacts")


@dataclass(frozen=True)
class OliveImport:
    """A recipe made from an Olive workflow."""

    recipe: Mapping[str, Any]
    text: str
    """The recipe as YAML, with the omissions as comments."""
    omissions: tuple[Omission, ...]
    notes: tuple[str, ...] = ()
    """What a run of the recipe needs that the workflow does not state, and where the result's form differs."""
    files: Mapping[Path, str] = field(default_factory=dict)
    """The text of each file that the recipe needs beside it."""

    @property
    def exit_code(self) -> int:
        """2 if something that was left out would change the model."""
        return RecipeError.exit_code if any(omission.changes_model for omission in self.omissions) else 0

    def group_omissions(self) -> Iterator[tuple[str, list[Omission]]]:
        return _group_omissions(self.omissions)


def import_olive(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    folder: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
) -> OliveImport:
    """Read an Olive workflow from a JSON or YAML file, or from a mapping.

    Its paths are taken from the working directory, as Olive takes them. The recipe's are absolute, or relative to
    where it will be saved: the directory `folder`, or the file `output`. The samples at `data` replace the workflow's.
    Nothing is written.
    """
    workflow = load_workflow(config if isinstance(config, Mapping) else Path(config))
    directory, recipe_path, data_path = (
        None if path is None else Path(path).absolute() for path in (folder, output, data)
    )
    if data_path:
        find_source(data_path, None)
    builder = RecipeBuilder(Path.cwd(), recipe_path.parent if recipe_path else directory, recipe_path, data_path)
    try:
        import_target(workflow, builder)
        import_model(workflow.read_section("input_model", nested="config"), builder, workflow.origin.base_directory)
        import_goals(workflow, builder)
        import_passes(workflow, builder)
        add_int8_limit(builder)
        import_data(workflow, builder)
        _import_output(workflow, builder)
    except OSError as error:
        raise RecipeError(f"{workflow.origin.label} names a path that cannot be used: {error.strerror}.") from error
    recipe, omissions = builder.build_recipe(), (*workflow.omissions, *workflow.iter_unknown_keys())
    try:
        job = read_recipes(recipe, {"model": "model.onnx"})[0]  # The model need not be there yet.
    except RecipeError as error:
        raise RecipeError(f"{workflow.origin.label} has values that no recipe can take:\n{error}") from error
    is_lossy = not all(pass_instance.exact for pass_instance in job.passes)
    if is_lossy and not (job.data.path or job.data.image or builder.export):
        builder.notes.append(_NO_INPUT_SCALE_NOTE)
    if job.accuracy.top1_drop is not None and not job.data.path:
        builder.notes.append(_NO_LABELS_NOTE)
    notes = tuple(dict.fromkeys(builder.notes))
    note_lines = (f"# {line}\n" for note in notes for line in textwrap.wrap(note, _LINE_WIDTH - 2))
    text = "".join([*_format_comments(omissions), *note_lines]) + to_yaml(recipe)
    return OliveImport(recipe, text, omissions, notes, builder.files)


def _import_output(workflow: WorkflowSection, builder: RecipeBuilder) -> None:
    builder.name = workflow.read_value("workflow_id", STRING)
    if output_dir := workflow.read_value("output_dir", STRING):
        path = builder.resolve_source_path(output_dir)
        if path.suffix.lower() == ".onnx":
            workflow.omit_key("output_dir", "The model is always written as model.onnx in a directory.")
            path = path.with_suffix("")
        builder.output = builder.format_recipe_path(path)
    workflow.omit_if_set(*_CACHE_KEYS, reason="Burnish has one cache for all recipes. See `burnish cache`.")
    workflow.omit_if_set(*_LOG_KEYS, reason="Burnish writes a report, and no log.")
    workflow.omit_if_set(*_ARTIFACT_KEYS, reason="The output directory has the model and its reports.")
    workflow.omit_if_set("evaluate_input_model", reason="It is the baseline.", unless=True)


def _group_omissions(omissions: Sequence[Omission]) -> Iterator[tuple[str, list[Omission]]]:
    for changes, effect in ((True, "so the model will differ from Olive's"), (False, "with no effect on the model")):
        if group := [omission for omission in omissions if omission.changes_model == changes]:
            yield f"Not carried over, {effect}:", group


def _format_comments(omissions: Sequence[Omission]) -> Iterator[str]:
    yield "# Imported from an Olive workflow.\n"
    for heading, group in _group_omissions(omissions):
        yield f"# {heading}\n"
        for omission in group:
            # A line break in one of the workflow's names would end the comment, and the rest would be read as YAML.
            text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(omission))
            lines = textwrap.wrap(text, _LINE_WIDTH - len("#     "), break_long_words=False, break_on_hyphens=False)
            yield "#   " + "\n#     ".join(lines) + "\n"

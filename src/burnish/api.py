"""The Python interface. Each command of the command line wraps one of these functions."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from burnish.engine import interrupts

from . import engine
from .garbage import raise_gc_threshold

if TYPE_CHECKING:
    import onnx
    import onnx_ir
    import torch

    from burnish.passes import Pass

PathLike = str | os.PathLike[str]
type ModelSource = PathLike | onnx.ModelProto | onnx_ir.Model | torch.nn.Module | torch.onnx.ONNXProgram
"""A recipe's `model`, or a model in memory. The example inputs of a module are the first of its feeds or data."""
RecipeSection = PathLike | Mapping[str, Any]
"""A recipe section: its short form, such as a path or a name, or a mapping of its keys."""


def run(
    recipe: engine.RecipeSource,
    *,
    model: ModelSource | None = None,
    data: RecipeSection | None = None,
    feeds: engine.Feeds | None = None,
    target: RecipeSection | None = None,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    simulate: bool = False,
    evaluate: bool = True,
    cache: bool = True,
    progress: bool = False,
) -> engine.Report:
    """Run a recipe, given as a path, a built-in name or a mapping, and write its output directory.

    A missed limit is not an error: see the report's `verdict`. `overrides` sets dotted keys, as `--set` does.
    """
    location, source = (None, None) if model is None else _split_model_source(model)
    settings = merge_overrides(overrides, simulate, evaluate, model=location, data=data, target=target, output=output)
    with _create_run_context(progress) as listener:
        job, feeds = engine.resolve_model_object(_read_single_recipe(recipe, settings), source, feeds, listener)
        return engine.run_job(job, listener, cache=cache, feeds=feeds)


def run_all(
    recipes: Sequence[engine.RecipeSource] | engine.RecipeSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    scheduler: str | None = None,
    cache: bool = True,
    progress: bool = False,
) -> engine.Batch:
    """Run every job of every recipe, locally or on a Dask `scheduler`'s workers.

    A job's error is recorded in its result, and does not stop the others.
    """
    sources = [recipes] if isinstance(recipes, str | os.PathLike | Mapping) else recipes
    jobs = engine.plan_jobs(sources, _validate_overrides(overrides))
    with _create_run_context(progress) as listener:
        if scheduler is not None:
            return engine.run_on_cluster(jobs, scheduler, listener, cache=cache)
        return engine.run_jobs(jobs, listener, cache=cache)


def apply(
    model: ModelSource,
    passes: Sequence[str | Mapping[str, Any] | Pass],
    *,
    feeds: engine.Feeds | None = None,
    data: RecipeSection | None = None,
    target: RecipeSection | None = None,
    accuracy: Mapping[str, Any] | None = None,
    latency: Mapping[str, Any] | None = None,
    export: Mapping[str, Any] | None = None,
    simulate: bool = False,
    evaluate: bool = True,
    progress: bool = False,
) -> engine.Result:
    """Apply passes to a model and return the new one with its report. Nothing is written, and `model` is unchanged.

    Raises `LimitError` if the result misses a limit.
    """
    location, source = _split_model_source(model)
    sections = {"data": data, "target": target, "accuracy": accuracy, "latency": latency, "export": export}
    settings = merge_overrides(None, simulate, evaluate, **sections)
    name = engine.derive_model_name(location)
    recipe = _read_single_recipe({"model": location, "passes": passes, "name": name}, settings)
    with _create_run_context(progress) as listener:
        return engine.apply_recipe(recipe, source, listener, feeds)


def compare(
    baseline: PathLike,
    *candidates: PathLike,
    data: RecipeSection | None = None,
    feeds: engine.Feeds | None = None,
    target: RecipeSection | None = None,
    accuracy: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    simulate: bool = False,
    progress: bool = False,
) -> engine.Report:
    """Evaluate models from any tool against a baseline model, or the outputs in a test-case directory.

    The reports are written only if `output` is given.
    """
    settings = merge_overrides(overrides, simulate, True, data=data, target=target, accuracy=accuracy, output=output)
    recipe = _read_single_recipe({"model": _get_model_location(baseline), "passes": [], "name": "compare"}, settings)
    with _create_run_context(progress) as listener:
        locations = list(map(_get_model_location, candidates))
        return engine.compare_models(recipe, locations, listener, publish="output" in settings, feeds=feeds)


def optimize(
    model: ModelSource,
    *,
    data: RecipeSection | None = None,
    feeds: engine.Feeds | None = None,
    target: RecipeSection | None = None,
    accuracy: Mapping[str, Any] | None = None,
    aim: Literal["speed", "size"] = "speed",
    seconds: float = 600,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    simulate: bool = False,
    cache: bool = True,
    progress: bool = False,
) -> engine.Report:
    """Try the pipelines that suit the target, and write the best model that meets the limits, with its recipe.

    The search ends once `seconds` have passed. The report's `trials` hold all that were tried.
    """
    settings = merge_overrides(overrides, simulate, True, data=data, target=target, accuracy=accuracy, output=output)
    location, source = _split_model_source(model)
    name = f"{engine.derive_model_name(location)}-optimized"
    recipe = _read_single_recipe({"model": location, "passes": [], "name": name}, settings)
    with _create_run_context(progress) as listener:
        recipe, feeds = engine.resolve_model_object(recipe, source, feeds, listener)
        return engine.optimize_model(recipe, listener, aim=aim, seconds=seconds, cache=cache, feeds=feeds)


def inspect(model: PathLike, *, target: str | None = None, progress: bool = False) -> engine.Inspection:
    """Describe a model. With `target`, also list the nodes that it rejects or that fall back to the CPU."""
    with _create_run_context(progress) as listener:
        return engine.inspect.inspect_model(_get_model_location(model), target, listener)


def profile(
    model: PathLike,
    *,
    data: RecipeSection | None = None,
    feeds: engine.Feeds | None = None,
    target: str | Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    runs: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> engine.Profile:
    """Time each node of a model, or summarize a TFLite benchmark's profile, and write the profile and overlays."""
    if runs is not None and runs < 1:
        raise engine.RecipeError(f"runs must be at least 1, not {runs}.", "invalid_runs")
    directory = engine.profile.resolve_output_directory(_get_model_location(model), output)
    settings = merge_overrides(overrides, False, True, data=data, target=target)
    recipe = _read_single_recipe({"model": model, "passes": []}, settings)
    with _create_run_context(progress) as listener:
        recipe, path = engine.locate_recipe_model(recipe, listener)
        if engine.profile.is_onnx_model(path):
            return engine.profile_onnx_model(recipe, path, directory, listener, runs, feeds)
        return engine.summarize_benchmark(path, directory)


def merge_overrides(
    dotted: Mapping[str, Any] | None, simulate: bool, evaluate: bool, **sections: Any
) -> dict[str, Any]:
    """Convert arguments to recipe overrides. `sections` come first, so that a `dotted` key can change one."""
    sections |= {"simulate": True if simulate else None, "evaluate": None if evaluate else False}
    return {key: value for key, value in sections.items() if value is not None} | _validate_overrides(dotted)


def _validate_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise engine.RecipeError('Give `overrides` as a dict by dotted key, such as {"accuracy.over": "mean"}.')
    return dict(overrides or {})


def _split_model_source(model: ModelSource) -> tuple[str, object]:
    """Return the recipe's `model`, and the object if the model is in memory, whose class name stands for it."""
    return (os.fspath(model), None) if isinstance(model, str | os.PathLike) else (type(model).__name__, model)


def _get_model_location(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        message = f"Expected a path or an hf:// name, not a {type(model).__name__}. Save the model first."
        raise engine.ModelError(message, "not_a_path")
    return str(os.fspath(model))


def _read_single_recipe(recipe: engine.RecipeSource, overrides: Mapping[str, Any]) -> engine.Recipe:
    jobs = engine.read_recipes(recipe, overrides)
    if len(jobs) > 1:
        raise engine.RecipeError(f"Expected one model and one target, not {len(jobs)} jobs. See run_all.", "many_jobs")
    return jobs[0]


@contextlib.contextmanager
def _create_run_context(progress_enabled: bool) -> Iterator[engine.Progress]:
    with raise_gc_threshold(), interrupts.watch_signals():
        if progress_enabled:
            from .cli.console import show_progress

            with show_progress() as listener:
                yield listener
        else:
            yield engine.Progress()

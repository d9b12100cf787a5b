"""`burnish profile` for an ONNX model."""

from dataclasses import replace
from pathlib import Path

from ..data.discovery import list_data_files
from ..models.components import find_component_files
from ..models.reader import read_raw_model
from ..output.atomic_directory import AtomicOutputDirectory
from ..pipeline.job import Feeds, open_job
from ..recipe.spec import Recipe
from ..rendering.profile.node_data import get_overlay_filename
from ..rendering.profile.overlays import write_overlays
from ..rendering.profile.profile_files import PROFILE_FILES, write_profile
from ..results.profile import GenerationProfile, Profile
from ..support.progress import Progress


def profile_onnx_model(
    recipe: Recipe, path: Path, output_directory: Path, progress: Progress, runs: int | None, feeds: Feeds | None
) -> Profile:
    """Profile the model at `path` on the first batch of the recipe's data, and write the profile and overlays.

    For a model that generates, those are of a decode step, and the earlier phases each have a subdirectory.
    """
    with open_job(replace(recipe, evaluate=True, simulate=False), progress, cache=False, feeds=feeds) as job:
        output = AtomicOutputDirectory(output_directory, [*job.model_files, *list_data_files(recipe.data)])
        output.check_writable([*PROFILE_FILES, *map(get_overlay_filename, ("latency", "provider", "precision"))])
        progress.set_status(f"Profiling on {recipe.target.target.name}")
        assert job.evaluators is not None
        models, files = job.source.components, find_component_files(path)
        diagnostics, main_model = job.evaluators.diagnostics, models[job.task.main_component]
        *earlier, last = diagnostics.profile_phases(main_model, recipe.target.settings, runs)
    with output.begin_transaction() as root:
        for call, profile in (*earlier, last):
            directory, model = root if call is last[0] else root / call.phase, models[call.component]
            directory.mkdir(exist_ok=True)
            write_profile(profile, model, directory)
            write_overlays(model, directory, profile=profile, raw_model=read_raw_model(files[call.component]))
    phases: dict[str, Profile] = {call.phase: profile for call, profile in earlier}
    return GenerationProfile(**vars(last[1]), phases=phases) if phases else last[1]

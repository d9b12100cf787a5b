"""Construct the evaluators of a job, each from the objects that it uses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from burnish.passes import capabilities

from ..data.coverage_feeds import CoverageCase
from ..data.dataset import Dataset
from ..metrics.generation import TokenDecoder
from ..models.bundle import ModelBundle
from ..models.temporary_model_store import TemporaryModelStore
from ..recipe.spec import Recipe
from ..runtime.availability import resolve_target
from ..support.progress import Progress
from ..targets.session_config import ShapeRanges
from ..targets.shape_profiles import compute_shape_ranges
from ..targets.spec import TargetSpec
from ..tasks.base import Task
from ..tasks.generation import GenerationTask
from .accuracy_evaluator import AccuracyEvaluator
from .baseline import Baseline
from .batch_runner import BatchRunner
from .bundle_specs import BundleSpecFactory
from .coverage import CoverageEvaluator
from .diagnostics import Diagnostics
from .equivalence import EquivalenceChecker
from .generation import GenerationBaseline, GenerationEvaluator
from .latency_benchmark import LatencyBaseline, LatencyBenchmark
from .limits import LimitChecker
from .model_evaluator import ModelEvaluator
from .output_store import OutputStore
from .pass_evaluator import EnginePassEvaluator
from .session_pool import SessionPool
from .spec_factory import SpecFactory


@dataclass(frozen=True)
class Evaluators:
    """The objects that measure variants of one component, within one bundle. The caller closes `pool`."""

    pool: SessionPool
    task: Task
    model: ModelEvaluator
    equivalence: EquivalenceChecker
    benchmark: LatencyBenchmark
    limits: LimitChecker
    diagnostics: Diagnostics
    create_pass_evaluator: Callable[[capabilities.SessionSettings, str, float], EnginePassEvaluator]
    select_component: Callable[[ModelBundle, str, Task | None], Evaluators]
    """Returns the evaluators for a component of another bundle, which share the sessions, baseline and scores."""


def create_evaluators(
    recipe: Recipe,
    bundle: ModelBundle,
    task: Task,
    dataset: Dataset,
    coverage_cases: Iterable[CoverageCase],
    model_store: TemporaryModelStore,
    directory: Path,
    progress: Progress,
    *,
    stored_reference: bool,
    decode_tokens: TokenDecoder | None = None,
) -> Evaluators:
    """Return the evaluators for the main component of the source `bundle`. No model is loaded or run yet."""
    source, target_spec = bundle.components[task.main_component], recipe.target
    target = resolve_target(target_spec, not recipe.simulate)
    pool = SessionPool(target, {}, model_store)
    runner = BatchRunner(task, dataset, pool, cache(lambda: source_specs.get_deterministic_spec(source)), directory)
    factory = SpecFactory(source, target_spec.settings, target, not recipe.simulate, model_store, pool, runner)
    source_specs = BundleSpecFactory(factory, bundle, task.main_component)
    outputs = OutputStore(runner, directory, progress)
    arguments = source, dataset, recipe.accuracy, stored_reference, source_specs, pool, outputs, progress
    if isinstance(task, GenerationTask):
        generation_baseline = GenerationBaseline(*arguments, runner=runner, decode_tokens=decode_tokens)
        accuracy: AccuracyEvaluator = GenerationEvaluator(dataset, generation_baseline, outputs, directory, progress)
    else:
        accuracy = AccuracyEvaluator(dataset, Baseline(*arguments), outputs, directory, progress)
    baseline = accuracy.baseline
    coverage = CoverageEvaluator(coverage_cases, runner, baseline, accuracy)
    latency_baseline = LatencyBaseline(
        partial(source_specs.get_deployment_spec, source, target_spec.settings), not stored_reference
    )

    def select_component(variant: ModelBundle, component: str, variant_task: Task | None) -> Evaluators:
        for model in variant.components.values():
            model_store.freeze_model(model)
        pool.component_count = max(pool.component_count, len(variant.components))
        specs = BundleSpecFactory(factory, variant, component, variant_task)
        benchmark = LatencyBenchmark(target, recipe.latency, latency_baseline, pool, runner, specs, progress)
        equivalence = EquivalenceChecker(recipe.accuracy, target, pool, runner, specs, outputs, baseline, coverage)
        diagnostics = Diagnostics(pool, runner, specs, baseline, directory, progress)
        measurers = baseline, accuracy, coverage, benchmark
        return Evaluators(
            pool,
            task,
            ModelEvaluator(target, model_store, pool, specs, outputs, *measurers),
            equivalence,
            benchmark,
            LimitChecker(recipe, dataset.unscaled_inputs, baseline, equivalence, diagnostics),
            diagnostics,
            partial(EnginePassEvaluator, target, dataset, pool, runner, specs, *measurers, diagnostics, progress),
            select_component,
        )

    evaluators = select_component(bundle, task.main_component, None)
    if target.profile_option:
        pool.shape_ranges = _compute_shape_ranges(bundle, target_spec, runner)
    return evaluators


def _compute_shape_ranges(bundle: ModelBundle, target: TargetSpec, runner: BatchRunner) -> ShapeRanges:
    """Return the ranges of the inputs of all components, by name. For a stateful task, this runs the source."""
    ranges: dict[str, Any] = {}
    for name, model in bundle.components.items():
        feeds = (feed for index in range(len(runner.dataset)) for feed in runner.iter_feeds(name, index))
        for input_name, shapes in compute_shape_ranges(model, target, feeds).items():
            bounds = np.array([*ranges.get(input_name, ()), *shapes], int)
            ranges[input_name] = tuple(bounds.min(0).tolist()), shapes[1], tuple(bounds.max(0).tolist())
    return ranges

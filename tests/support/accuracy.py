"""Score arrays against limits as the engine does, without a model."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from burnish.engine.data.dataset import DataBatch
from burnish.engine.metrics.aggregation import aggregate_scores, find_worst_samples
from burnish.engine.metrics.baseline import BaselineValidator
from burnish.engine.metrics.plan import create_plan
from burnish.engine.metrics.score_store import ScoreStore
from burnish.engine.metrics.scoring import score_batch, slice_sample
from burnish.engine.metrics.trial_evaluation import evaluate_trial
from burnish.engine.recipe.loader import read_recipes
from burnish.engine.results.measurements import ExecutionInfo


def score_arrays(reference, actual, limits=None, *, rows=None, real=None, labels=None, feed=None, model=None):
    if not isinstance(reference, dict):
        reference, actual = {"y": np.asarray(reference)}, {"y": np.asarray(actual)}
    (recipe,) = read_recipes({"model": "m", "passes": [], "accuracy": limits or {}})
    batch = DataBatch(feed or {}, tuple(f"row {n}" for n in range(real or rows or 1)), rows, labels=labels)
    sample = {name: slice_sample(array, batch, 0) for name, array in reference.items()}
    plan = create_plan(recipe.accuracy, sample, batch.feed, labels is not None, model)
    validator = BaselineValidator(plan, SimpleNamespace(generated=False, sorted_classes=0))
    validator.add_batch(batch, reference)
    if plan.detector:
        list(validator.iter_warnings())
    store = ScoreStore(plan, Path("scores"))
    store.add_batch(0, score_batch(plan, batch, reference, actual))
    return plan, store.read_scores([0]), batch


def evaluate_arrays(*arguments, **options):
    plan, scores, batch = score_arrays(*arguments, **options)
    return replace(
        aggregate_scores(plan, scores, ExecutionInfo("CPU")), worst=find_worst_samples(scores, lambda _: batch)
    )


def find_failed_metrics(*arguments, **options):
    return [check.metric for check in evaluate_arrays(*arguments, **options).failed_checks]


def evaluate_trial_arrays(*arguments, fraction=1, **options):
    plan, scores, _ = score_arrays(*arguments, **options)
    return evaluate_trial(plan, aggregate_scores(plan, scores, ExecutionInfo("CPU")), scores, fraction)

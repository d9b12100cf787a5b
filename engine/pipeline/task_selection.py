"""Choose the task of a job."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from burnish.passes import FixShapes

from .. import data
from ..data.loader import ensure_feed_iterable, split_item
from ..metrics.generation import needs_text
from ..models.bundle import ModelBundle
from ..recipe.spec import Recipe
from ..support.errors import RecipeError
from ..tasks.base import Task
from ..tasks.forward import ForwardTask
from ..tasks.generation import GenerationTask
from ..tasks.selection import create_task, list_state_inputs


def select_task(recipe: Recipe, bundle: ModelBundle, feeds: Any) -> tuple[Task, Iterable[Any] | None]:
    """Return the recipe's task or the inferred one, and the unconsumed `feeds`."""
    task = create_task(bundle, recipe.task, recipe.state, recipe.max_new_tokens, recipe.model)
    if (state_inputs := list_state_inputs(task)) and not (recipe.task or recipe.state) and len(bundle.components) == 1:
        input_names, feeds = _peek_input_names(recipe, feeds)
        if input_names.intersection(state_inputs) or _is_single_step_recipe(recipe, task):
            task = ForwardTask(task.main_component)
    if recipe.save_outputs and task.name != "forward":
        message = f"save_outputs writes single runs of one model, and `task: {task.name}` makes many."
        raise RecipeError(f"{message} Remove it, or use `task: forward` on one file.", "task_mismatch")
    if isinstance(task, GenerationTask):
        task = replace(task, continues_freely=needs_text(recipe.accuracy, task.name))
    return task, feeds


def _peek_input_names(recipe: Recipe, feeds: Any) -> tuple[set[str], Iterable[Any] | None]:
    """Return the inputs for which the recipe or `feeds` give values, and the unconsumed `feeds`."""
    if feeds is None:
        examples = data.read_example_feeds(recipe.data) if recipe.evaluate else []
    else:
        first_items = list(itertools.islice(remaining := iter(ensure_feed_iterable(feeds)), 1))
        examples, feeds = (
            [split_item(item, "feed 0")[0] for item in first_items],
            itertools.chain(first_items, remaining),
        )
    return {*recipe.data.generate, *(name for feed in examples[:1] for name in feed)}, feeds


def _is_single_step_recipe(recipe: Recipe, task: Task) -> bool:
    """Whether the recipe asks for something that only one run on given tensors can provide."""
    is_test_case = recipe.data.path is not None and any(recipe.data.path.glob("test_data_set_*"))
    sizes = [name for step in recipe.passes if isinstance(step, FixShapes) for name in step.sizes]
    fixes_length = task.name == "generation" and any("batch" not in name for name in sizes)
    return recipe.save_outputs or is_test_case or fixes_length

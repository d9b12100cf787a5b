"""The checks that a job makes before it reads its model."""

from burnish.passes import Compile

from ..recipe.spec import Recipe
from ..runtime.availability import require_target
from ..support.errors import RecipeError


def check_no_eval_conflicts(recipe: Recipe) -> None:
    if recipe.evaluate:
        return
    conflicts = [f"accuracy.{name}" for name in sorted(recipe.accuracy.get_explicit_limit_names())]
    conflicts += (
        ["latency"] * recipe.latency.has_limits + ["save_outputs"] * recipe.save_outputs + ["profile"] * recipe.profile
    )
    conflicts += ["placement"] * recipe.placement.has_limits
    if conflicts:
        raise RecipeError(
            f"--no-eval runs nothing, so it cannot honor {', '.join(conflicts)}. Remove one or the other.",
            "no_eval_conflict",
        )


def find_device(recipe: Recipe) -> str | None:
    """Return the name of the run's device, if it uses one. Raise `TargetError` early if it is missing."""
    target = recipe.target.target
    device = require_target(target, recipe.target.settings) if recipe.evaluate and not recipe.simulate else None
    if any(isinstance(step, Compile) for step in recipe.passes):
        from ..runtime.compiler import require_compiler

        require_compiler(target)
    return device

"""The position of the edits among a recipe's passes."""

from collections.abc import Sequence

from burnish.passes import Edit, FixShapes, base


def split_edits(passes: Sequence[base.Pass]) -> tuple[tuple[base.Pass, ...], tuple[base.Pass, ...]]:
    """Return the passes that make the baseline from the source, and the others, each in recipe order.

    A `fix_shapes` before an edit belongs to the former, because it names the inputs as they are at that point.
    """
    end = max((index + 1 for index, step in enumerate(passes) if isinstance(step, Edit)), default=0)
    others = (step for step in passes[:end] if not isinstance(step, Edit | FixShapes))
    return tuple(step for step in passes[:end] if isinstance(step, Edit | FixShapes)), (*others, *passes[end:])

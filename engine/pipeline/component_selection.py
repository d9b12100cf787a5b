"""Which components of a bundle a pass transforms, and how they share the accuracy limits."""

import itertools
import math
from collections.abc import Mapping, Sequence

from burnish.passes import Tune, base

from ..models.components import DECODER, DECODER_WITH_PAST, DEFAULT_COMPONENT
from ..results.records import ComponentSize
from ..support.errors import RecipeError
from .state import PipelineState

_DECODERS = (DECODER, DECODER_WITH_PAST, DEFAULT_COMPONENT)
"""`decoder` selects every graph of a decoder, whatever the layout."""


def is_selected(step: base.Pass, component: str) -> bool:
    return (
        not step.components or component in step.components or (DECODER in step.components and component in _DECODERS)
    )


def check_component_names(steps: Sequence[base.Pass], names: Sequence[str], *, generates: bool) -> None:
    valid_names = dict.fromkeys([*names, *[DECODER] * generates])
    for step in steps:
        for name in (name for name in step.components if name not in valid_names):
            suggestion = base.format_suggestion(name, valid_names)
            raise RecipeError(
                f"{step.name}.components: the model has no component {name!r}. {suggestion}", "unknown_component"
            )


def allocate_components(step: base.Pass, sizes: Mapping[str, ComponentSize], main_component: str) -> dict[str, float]:
    """Return the components that `step` runs on, largest first, each with the limit ratio that its search may reach.

    Independent errors add in quadrature, so each component gets a part of the squared ratio in proportion to its size.
    """
    if isinstance(step, Tune):  # Its settings apply to every session.
        return {main_component: 1.0}
    names = sorted((name for name in sizes if is_selected(step, name)), key=lambda name: -sizes[name].size_bytes)
    totals = list(itertools.accumulate(max(sizes[name].size_bytes, 1) for name in names))
    return {name: math.sqrt(total / totals[-1]) for name, total in zip(names, totals, strict=True)}


def sum_other_component_bytes(step: base.Pass, state: PipelineState) -> tuple[int, int]:
    """Return the current size of the other components that `step` will not change any more, and of those it will."""
    order = list(allocate_components(step, state.rows[0].components, state.component))
    sizes = {name: size.size_bytes for name, size in state.result_row.components.items() if name != state.component}
    pending_bytes = sum(sizes[name] for name in order[order.index(state.component) + 1 :])
    return sum(sizes.values()) - pending_bytes, pending_bytes

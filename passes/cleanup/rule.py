"""The registration record of a cleanup rule."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.rewriter import Rewriter
from . import RuleName


@dataclass(frozen=True)
class CleanupRule:
    """A named rewrite. `apply` returns whether it modified the graph, and may raise `MatchFailure` before it does."""

    name: RuleName
    op_types: frozenset[str] | None
    """The operators of the root node, or None for every standard operator."""
    apply: Callable[[Rewriter, ir.Node], bool]


def define_rule(name: RuleName, *op_types: str) -> Callable[[Callable[[Rewriter, ir.Node], bool]], CleanupRule]:
    return lambda apply: CleanupRule(name, frozenset(op_types) or None, apply)

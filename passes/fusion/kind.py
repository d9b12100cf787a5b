"""The contract between the driver and each kind of fusion."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Template

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from . import Fuse


class FusionDeclined(MatchFailure):
    """A recognized pattern stays unfused. Unlike a plain `MatchFailure`, it is reported as a finding.

    Findings are grouped by reason, so `reason` should not name the root node.
    """

    def __init__(self, reason: str | Template, code: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class FusionContext:
    """The analyzed model that fusions rewrite, with the target and the options of the pass."""

    rewriter: Rewriter
    target: TargetCapabilities
    options: Fuse
    cancelling_norms: frozenset[str] = frozenset()
    """The result of `cancellation.find_cancelling_norms`."""

    def has_operator(self, name: str, dtype: ir.DataType) -> bool:
        """Return whether the target has a `dtype` kernel for `name`, a key of `TargetCapabilities.fused_operators`."""
        return dtype.name in self.target.fused_operators.get(name, ())

    def require_faster(self, name: str) -> None:
        """Decline the kind `name` if its kernel is known to be slower on the target, unless fusions are forced."""
        if f"slower:{name}" in self.target.fused_operators and not self.options.force:
            raise FusionDeclined(t"{self.target.name}'s kernel is slower than the separate nodes", "slower")

    def select_operator(self, dtype: ir.DataType, *names: str) -> str:
        """Return the first of `names` that has a `dtype` kernel on the target, or decline."""
        for name in names:
            if self.has_operator(name, dtype):
                return name
        raise FusionDeclined(t"{self.target.name} has no {dtype.name} kernel for {names}", "unsupported_operator")


@dataclass(frozen=True)
class FusionKind:
    """One kind of fusion, which is switched, benchmarked and reported as a unit."""

    name: str
    """The option of `Fuse` that enables it, and its key in the counts of the report."""
    op_types: frozenset[str]
    """The operators of the root node, in any domain."""
    apply: Callable[[FusionContext, ir.Node], bool]
    """Returns whether it modified the graph. May raise `MatchFailure` or `FusionDeclined` before it does."""


def define_kind(name: str, *op_types: str) -> Callable[[Callable[[FusionContext, ir.Node], bool]], FusionKind]:
    return lambda apply: FusionKind(name, frozenset(op_types), apply)

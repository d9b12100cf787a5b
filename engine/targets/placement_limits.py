"""The `placement` section of a recipe."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from burnish.passes import base

from .registry import Target

if TYPE_CHECKING:  # `burnish list` and recipe errors load this module, and need no report records.
    from ..results.records import Row

_MAX_NAMED_NODES = 3


@dataclass(frozen=True, kw_only=True)
class PlacementSpec:
    """Limits on how the target's provider divides the model."""

    max_cpu_nodes: int | None = field(
        default=None, metadata=base.doc("The maximum number of nodes that fall back to the CPU.", minimum=0)
    )
    max_partitions: int | None = field(
        default=None, metadata=base.doc("The maximum number of separate subgraphs on the target.", minimum=1)
    )

    @property
    def has_limits(self) -> bool:
        return self.max_cpu_nodes is not None or self.max_partitions is not None

    def check_row(self, row: Row, target: Target) -> Row:
        """Add a failure to `row` for each missed limit. On the `cpu` target no node falls back."""
        if not self.has_limits or target.is_cpu:
            return row
        if (placement := row.placement) is None:
            return replace(row, unchecked=(*row.unchecked, f"the placement limit needs a run on {target.name}"))
        failures, cpu_nodes = [], placement.cpu_nodes
        if self.max_cpu_nodes is not None and len(cpu_nodes) > self.max_cpu_nodes:
            names = ", ".join(cpu_nodes[:_MAX_NAMED_NODES]) + ", ..." * (len(cpu_nodes) > _MAX_NAMED_NODES)
            failures.append(
                f"the CPU node count is {len(cpu_nodes):,} ({names}); placement.max_cpu_nodes is {self.max_cpu_nodes}"
            )
        if self.max_partitions is not None and placement.partitions > self.max_partitions:
            failures.append(
                f"the partition count is {placement.partitions:,}; placement.max_partitions is {self.max_partitions}"
            )
        if failures:
            note = f"`burnish inspect MODEL --target {target.name}` gives the reason for each CPU node."
        else:
            note = f"The placement limits are met ({placement.basis})."
        return replace(row, failures=(*row.failures, *failures), notes=tuple(dict.fromkeys((*row.notes, note))))

"""Give dynamic axes of the inputs a fixed size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ..base import InterfaceAspect, Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class FixShapes(Pass):
    """Give dynamic axes a fixed size, by axis name or by input."""

    name: ClassVar[str] = "fix_shapes"
    exact: ClassVar[bool] = True

    sizes: Mapping[str, int | tuple[int, ...]] = field(
        default_factory=dict, metadata=doc("An axis name with its size, or an input with its whole shape.", rest=True)
    )

    def __post_init__(self) -> None:
        if not self.sizes:
            raise ValueError("name an axis or an input, as in `fix_shapes: {batch: 1}`")
        for key, size in self.sizes.items():
            if min([size] if isinstance(size, int) else size, default=0) < 0:
                raise ValueError(f"the sizes for {key!r} cannot be negative")

    def may_change(self) -> frozenset[InterfaceAspect]:
        return frozenset({"shapes"})

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import fix_input_shapes

        return fix_input_shapes(model, self.sizes)

"""Automatic mixed precision: as much of a model in fp16 or bf16 as the accuracy limits allow."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ..base import InterfaceAspect, Objective, Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class MixedPrecisionPass(Pass):
    """The options of `Fp16` and `Bf16`. The `name` of each is that of its `FloatFormat`."""

    exact: ClassVar[bool] = False

    keep_io_types: bool = field(default=True, metadata=doc("Leave the model's inputs and outputs in fp32."))
    keep_ops: tuple[str, ...] = field(default=(), metadata=doc("Operator types that stay in fp32."))
    keep_nodes: tuple[str, ...] = field(
        default=(), metadata=doc("Nodes that stay in fp32, by name or by a pattern such as `/head/*`.")
    )
    force_ops: tuple[str, ...] = field(default=(), metadata=doc("Operator types to convert unconditionally."))
    force_nodes: tuple[str, ...] = field(
        default=(), metadata=doc("Nodes to convert unconditionally, by name or pattern.")
    )

    def may_change(self) -> frozenset[InterfaceAspect]:
        return frozenset() if self.keep_io_types else frozenset({"types"})

    def get_objectives(self) -> frozenset[Objective]:
        return frozenset({"size"})

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import convert_to_mixed_precision

        return convert_to_mixed_precision(model, context, self)


@dataclass(frozen=True, kw_only=True)
class Fp16(MixedPrecisionPass):
    """Convert to fp16 as much as the accuracy limits allow, and say why the rest stays in fp32."""

    name: ClassVar[str] = "fp16"


@dataclass(frozen=True, kw_only=True)
class Bf16(MixedPrecisionPass):
    """As `fp16`, in the format with the range of fp32 and 8 bits of precision, for the targets that compute in it."""

    name: ClassVar[str] = "bf16"

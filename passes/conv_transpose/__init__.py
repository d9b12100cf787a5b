"""The `conv_transpose` pass."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context

Mode = Literal["auto", "explicit", "subpixel", "zero_insertion"]


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Pass):
    """Rewrite ConvTranspose into an exact decomposition that the target supports or runs faster."""

    name: ClassVar[str] = "conv_transpose"
    exact: ClassVar[bool] = True

    mode: Mode = field(
        default="auto",
        metadata=doc(
            "`auto` rewrites unsupported nodes, and others where that is measurably faster. The other modes force "
            "`explicit` (a plain ConvTranspose, then a Slice or Pad), `subpixel` (a Conv, then a pixel shuffle) "
            "or `zero_insertion` (zero upsampling, then a Conv)."
        ),
    )

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import rewrite_model

        return rewrite_model(model, self.mode, context)

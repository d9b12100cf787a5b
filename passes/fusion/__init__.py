"""The `fuse` pass."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class Fuse(Pass):
    """Replace attention, norms, rotary embeddings and activations by the target's fused operators."""

    name: ClassVar[str] = "fuse"
    exact: ClassVar[bool] = True

    attention: bool = field(default=True, metadata=doc("Fuse attention, with its mask, bias and KV cache."))
    layer_norm: bool = field(default=True, metadata=doc("Fuse layer norms, in any opset."))
    rms_norm: bool = field(default=True, metadata=doc("Fuse RMS norms."))
    skip_norm: bool = field(default=True, metadata=doc("Fuse a residual Add into the layer or RMS norm after it."))
    group_norm: bool = field(default=True, metadata=doc("Fuse group norms."))
    rotary: bool = field(default=True, metadata=doc("Fuse full and partial rotary embeddings."))
    gelu: bool = field(default=True, metadata=doc("Fuse Gelu with its bias, QuickGelu and SiLU."))
    approximate_gelu: bool = field(
        default=False, metadata=doc("Replace the erf form of Gelu by the tanh form. This makes the pass lossy.")
    )
    packed_projections: bool = field(
        default=True, metadata=doc("Compute the QKV projections, and those of a gated MLP, with one MatMul.")
    )
    padding: Literal["any", "right"] = field(
        default="any",
        metadata=doc(
            "`right` promises that each row of an attention mask is one or more 1s followed by 0s. "
            "CUDA's faster kernels take such a mask as lengths."
        ),
    )
    force: bool = field(
        default=False, metadata=doc("Keep every enabled fusion that the target supports, without benchmarking it.")
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "exact", not self.approximate_gelu)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .driver import fuse_model

        return fuse_model(model, self, context)

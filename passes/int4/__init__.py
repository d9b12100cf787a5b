"""The int4 pass: block-wise weight-only quantization, with a bit width chosen for each layer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Objective, Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class Int4(Pass):
    """Store weights in 4 bits, and in 8 bits or float for the layers that need it to meet the accuracy limits."""

    name: ClassVar[str] = "int4"
    exact: ClassVar[bool] = False

    max_size_mb: float | None = field(
        default=None,
        metadata=doc(
            "Find the most accurate model of at most this size, in place of the smallest one within the limits.",
            exclusiveMinimum=0,
        ),
    )
    bits: Literal["auto", 4, 8] = field(
        default="auto", metadata=doc("`auto` chooses for each layer by its sensitivity. A number applies to all.")
    )
    block_size: Literal["auto", 16, 32, 64, 128, 256] = field(
        default="auto", metadata=doc("The number of weights that share a scale. `auto` is the target's.")
    )
    symmetric: bool | None = field(
        default=None,
        metadata=doc("`true` stores no zero points, which is faster and less accurate. The default is the target's."),
    )
    accuracy_level: int | None = field(
        default=None,
        metadata=doc(
            "The attribute of MatMulNBits: 4 lets kernels round activations to int8, and 0 does not. "
            "By default it is the one that is fast on the target.",
            minimum=0,
            maximum=4,
        ),
    )
    form: Literal["auto", "nbits", "qdq"] = field(
        default="auto",
        metadata=doc("`nbits` writes MatMulNBits, and `qdq` writes DequantizeLinear. `auto` is the target's."),
    )
    embeddings: bool = field(default=True, metadata=doc("Quantize embedding tables too."))
    keep_ops: tuple[str, ...] = field(default=(), metadata=doc("Operator types whose weights stay in float."))
    keep_nodes: tuple[str, ...] = field(
        default=(), metadata=doc("Nodes whose weights stay in float, by name or by a pattern such as `/head/*`.")
    )
    calibration_tokens: int | None = field(
        default=None,
        metadata=doc(
            "The number of tokens, patches or frames for GPTQ: by default 8192 of the data, or 4096 that a decoder "
            "samples itself. 0 selects data-free rounding.",
            minimum=0,
        ),
    )

    def get_objectives(self) -> frozenset[Objective]:
        return frozenset({"size"})

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import quantize_model

        return quantize_model(model, context, self)

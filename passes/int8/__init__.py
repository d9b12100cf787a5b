"""The int8 pass: static and dynamic quantization within the accuracy limits."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Objective, Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class Int8(Pass):
    """Quantize to int8 as far as the accuracy limits allow, and report why other layers stay in fp32."""

    name: ClassVar[str] = "int8"
    exact: ClassVar[bool] = False

    mode: Literal["auto", "static", "dynamic"] = field(
        default="auto",
        metadata=doc(
            "`static` calibrates activation ranges on the data, and `dynamic` computes them at run time. "
            "`auto` is static for convolutional networks and dynamic for matrix products."
        ),
    )
    aim: Literal["speed", "size"] = field(
        default="speed",
        metadata=doc(
            "With `size`, every weight with no faster int8 kernel is stored in int8, not only large embedding tables."
        ),
    )
    keep_ops: tuple[str, ...] = field(default=(), metadata=doc("Operator types that stay in fp32."))
    keep_nodes: tuple[str, ...] = field(
        default=(), metadata=doc("Nodes that stay in fp32, by name or by a pattern such as `/head/*`.")
    )
    search: bool = field(default=True, metadata=doc("Restore layers to fp32 until the accuracy limits are met."))
    per_channel: bool = field(default=True, metadata=doc("Give each output channel of a weight its own scale."))
    activation_type: Literal["auto", "uint8", "int8", "uint16", "int16"] = field(
        default="auto",
        metadata=doc(
            "The type of static activations. A 16-bit type quantizes the whole graph. `auto` is the type that is fast "
            "on the target. On an NPU it quantizes the whole graph, with 16 bits where 8 would miss a limit."
        ),
    )
    weight_type: Literal["int8", "uint8"] = field(default="int8", metadata=doc("The type of the layers' weights."))
    reduce_range: bool | None = field(
        default=None,
        metadata=doc(
            "`true` gives weights 7 bits. `false` gives them all 8, which overflows on x86 processors without VNNI. "
            "By default they get the widest range that overflows on no processor."
        ),
    )
    calibration: Literal["auto", "minmax", "percentile"] = field(
        default="auto",
        metadata=doc(
            "A static range covers every calibration value (`minmax`), or 99.99% of each batch (`percentile`). "
            "`auto` applies cross-layer equalization, and adds a margin where the calibration samples vary."
        ),
    )
    calibration_batches: int = field(
        default=64,
        metadata=doc(
            "Maximum number of batches for GPTQ and zero points. Ranges use every calibration batch.",
            minimum=1,
            maximum=128,
        ),
    )

    def get_objectives(self) -> frozenset[Objective]:
        # CPUs compute 16-bit activations in fp32, so such a model is not expected to be faster.
        return frozenset({"size", "size" if self.activation_type.endswith("16") else self.aim})

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import quantize_model

        return quantize_model(model, context, self)

"""Combine a target's `QuantizationSupport` with the options of the int8 pass."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import PassError
from ..capabilities import QuantizationSupport, TargetCapabilities

if TYPE_CHECKING:
    from . import Int8

UINT8_WEIGHT_ZERO_POINT = 128


@dataclass(frozen=True, kw_only=True)
class QuantizationScheme(QuantizationSupport):
    per_channel: bool = True
    weight_limit: int = 127
    limits_pair_sums: bool = True
    """See `weight_quantization.PAIR_SUM_LIMIT`. It applies to every target, since any node may run on the CPU."""
    weight_dtype: ir.DataType = ir.DataType.INT8
    wide_dtype: ir.DataType | None = None
    """The 16-bit activation type. If it is set, the whole graph is quantized."""
    folds_hard_sigmoid: bool = False
    """The target has no int8 HardSigmoid, so the saturation of the preceding QuantizeLinear implements it."""

    @property
    def activation_dtype(self) -> ir.DataType:
        return ir.DataType[self.activation_type.upper()]

    @property
    def activation_dtypes(self) -> list[ir.DataType]:
        """The types that an activation may have, the narrowest first."""
        return list(dict.fromkeys((self.activation_dtype, self.wide_dtype or self.activation_dtype)))

    @property
    def weight_zero_point(self) -> int:
        return UINT8_WEIGHT_ZERO_POINT if self.weight_dtype == ir.DataType.UINT8 else 0


def select_scheme(target: TargetCapabilities, options: Int8) -> QuantizationScheme:
    scheme = QuantizationScheme(**asdict(target.quantization), per_channel=options.per_channel)
    if options.activation_type != "auto":
        scheme = replace(scheme, activation_type=options.activation_type)
    elif scheme.prefers_whole_graph:
        scheme = replace(scheme, wide_dtype=ir.DataType.UINT16)
    if scheme.activation_dtype.bitwidth == 16:
        if scheme.activation_type not in scheme.wide_activation_types:
            message = f"int8: {target.name} has no kernels for `activation_type: {scheme.activation_type}`."
            choices = " or ".join((target.quantization.activation_type, *scheme.wide_activation_types))
            raise PassError(f"{message} Set it to {choices}, or use `fp16`.", "activation_type_unsupported")
        scheme = replace(scheme, wide_dtype=scheme.activation_dtype, supports_dynamic=False, limits_pair_sums=False)
    if options.weight_type == "uint8":
        if scheme.uint8_weights is None or scheme.activation_type == "int8":
            message = f"int8: {target.name} has no kernels for uint8 weights with {scheme.activation_type} activations."
            raise PassError(f"{message} Set `weight_type: int8`.", "weight_type_unsupported")
        # The x86 kernels for uint8 weights widen their products first.
        per_channel = scheme.per_channel and scheme.uint8_weights == "per_channel"
        scheme = replace(scheme, weight_dtype=ir.DataType.UINT8, per_channel=per_channel, limits_pair_sums=False)
    if options.reduce_range is not None:
        scheme = replace(scheme, limits_pair_sums=False, weight_limit=64 if options.reduce_range else 127)
    return replace(scheme, folds_hard_sigmoid=target.is_cpu and scheme.activation_type == "uint8")

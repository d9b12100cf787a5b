"""Target properties that passes read: float arithmetic, quantization, operator support and session settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import onnx_ir as ir

SettingValue = str | int | float | bool


@dataclass(frozen=True)
class UnsupportedReason:
    """Why a target does not support a node."""

    reason: str
    code: str = ""
    """A stable identifier of the violated rule, such as `max_rank`."""
    fixed_by: str | None = None
    """The name of the pass that fixes the node."""
    fatal: bool = False
    """The target rejects the model or computes it incorrectly. Otherwise the node falls back to the CPU."""


@dataclass(frozen=True)
class SessionSettings:
    """The user's settings for an inference session."""

    options: Mapping[str, SettingValue] = field(default_factory=dict)
    """Provider options."""
    session: Mapping[str, SettingValue] = field(default_factory=dict)
    """Attributes of `SessionOptions`, and configuration entries (the keys with a dot)."""
    io_binding: bool = False


@dataclass(frozen=True, kw_only=True)
class QuantizationSupport:
    """A target's int8 kernels. The default, uint8 activations, is fastest on x86 with or without VNNI."""

    activation_type: str = "uint8"
    symmetric: bool = False
    """Activations have a zero point of 0."""
    supports_dynamic: bool = True
    """Kernels can compute activation ranges at run time."""
    supports_conv_transpose: bool = False
    has_lstm_kernel: bool = False
    """It implements DynamicQuantizeLSTM."""
    quantizes_outputs: bool = True
    """An int8 kernel is selected only if a QuantizeLinear follows the node and its bias is int32."""
    allows_float_matmul_output: bool = True
    """A static MatMul or Gemm is exempt from `quantizes_outputs`."""
    has_fast_kernels: bool = True
    """If false, int8 reduces model size but not latency."""
    wide_activation_types: tuple[str, ...] = ()
    """The 16-bit activation types that it runs."""
    prefers_whole_graph: bool = False
    """An NPU, on which float nodes are slow or absent. It has 8-bit and 16-bit kernels for most operators."""
    uint8_weights: Literal["per_channel", "per_tensor"] | None = "per_channel"
    """The finest scales that its kernels accept for uint8 weights. None if they need int8."""


@dataclass(frozen=True, kw_only=True)
class WeightOnlySupport:
    """A target's kernels for block-quantized weights."""

    form: Literal["nbits", "qdq"] | None = "nbits"
    """MatMulNBits, or a blocked DequantizeLinear before MatMul. None if it has neither."""
    block_size: int = 32
    prefers_symmetric: bool = False
    """Zero points make MatMulNBits slower."""
    accuracy_level: int = 0
    """4 where MatMulNBits is faster with activations rounded to int8."""
    has_block_gather: bool = True
    """It implements GatherBlockQuantized."""


@dataclass(frozen=True, kw_only=True)
class KernelError:
    """The measured error of an fp16 kernel, beyond the rounding of its result. Deviations are standard deviations."""

    relative_bias: float = 0.0
    relative_deviation: float = 0.0
    absolute_deviation: float = 0.0
    logit_deviation: float = 0.0
    """The relative error of each input of a Softmax or LogSoftmax, before the maximum is subtracted."""
    bin_means: Sequence[float] = ()
    """For an elementwise function, the mean of `error / (1 + |result|)` in each logarithmic bin of its input."""
    bin_deviations: Sequence[float] = ()
    max_result: float = math.inf
    """A result of larger magnitude is invalid, and is simulated as an overflow."""
    max_divisor: float = math.inf
    """The quotient is 0 for a divisor of larger magnitude."""

    @property
    def is_zero(self) -> bool:
        return self == KernelError()


@dataclass(frozen=True)
class TargetCapabilities:
    """What passes may know about a target. They branch on these fields, and use `name` only in messages."""

    name: str = "cpu"
    is_cpu: bool = True
    """The provider is ONNX Runtime's CPU provider, to which unsupported nodes fall back."""
    computes_fp16: bool = False
    """fp16 nodes round to fp16. The CPU provider computes most of them in fp32."""
    accumulates_fp16: bool = False
    """fp16 MatMul and Conv accumulate in fp16. Also true if that varies by kernel, so simulation is conservative."""
    computes_bf16: bool = False
    """The provider has bf16 kernels for MatMul and the common elementwise operators. They accumulate in fp32."""
    fp32_format: str = "fp32"
    """The format in which fp32 nodes are computed: `fp32`, `fp16`, or `tf32` or `bf16` for the operands of products."""
    mixed_fp32_format: str = "fp32"
    """The same in a model with fp16 or bf16 nodes. If it is `fp16`, keeping a node in fp32 cannot prevent overflow."""
    fp16_kernels: Mapping[str, KernelError] = field(default_factory=dict, repr=False, compare=False)
    """By kernel name. If empty, every kernel is taken to round once. Otherwise an absent one cannot be simulated."""
    quantization: QuantizationSupport = field(default_factory=QuantizationSupport)
    fused_operators: Mapping[str, frozenset[str]] = field(default_factory=dict, repr=False, compare=False)
    """The `ir.DataType` names of each fused operator's kernels, by `op_type` or `domain.op_type`."""
    weight_only: WeightOnlySupport = field(default_factory=WeightOnlySupport)
    tunable_options: Mapping[str, tuple[SettingValue, ...]] = field(default_factory=dict)
    """Provider options that affect latency but not results, with the values that `tune` tries."""
    find_unsupported_reasons: Callable[[ir.Node], list[UnsupportedReason]] = field(
        default=lambda _: [], repr=False, compare=False
    )
    """Apply the operator support rules to a node whose graph has been through `inference.annotate_model`."""
    has_fp16_kernel_bug: Callable[[ir.Node], bool] = field(default=lambda _: False, repr=False, compare=False)

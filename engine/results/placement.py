"""The assignment of a model's nodes to execution providers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    provider: str
    """ONNX Runtime's name for the provider."""
    device: str | None
    """None if the target is unavailable, and the placement comes from its compiler or its operator support rules."""
    target_nodes: int
    cpu_nodes: tuple[str, ...] = ()
    """Names of the nodes that fell back to the CPU. Empty when the target is the CPU."""
    partitions: int = 1
    notes: tuple[str, ...] = ()
    """Session details for the report, such as the shapes that a TensorRT profile accepts."""
    emulated: bool = False
    """The device is a software driver or an emulator, so its latency does not represent hardware."""
    is_compiled: bool = False
    """Nothing ran on the target, and the placement is its compiler's answer."""

    @property
    def basis(self) -> str:
        return self.device or ("from its compiler" if self.is_compiled else "predicted from operator support rules")


def shorten_provider_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def format_provider_name(provider: str) -> str:
    """Return the product's name, for the providers whose short name in ONNX Runtime differs from it."""
    name = shorten_provider_name(provider)
    return {"NvTensorRTRTX": "TensorRT-RTX", "Tensorrt": "TensorRT", "Dml": "DirectML"}.get(name, name)


@dataclass(frozen=True)
class DeviceArithmetic:
    """The answers of the capability probe."""

    fp32_format: str
    """The format in which the device computes fp32 MatMul and Conv nodes: fp32, tf32, bf16 or fp16."""
    computes_fp16: bool
    """An fp16 result above 65504 overflows."""
    accumulates_fp16: bool
    computes_bf16: bool

    def __str__(self) -> str:
        accumulator = "fp16" if self.accumulates_fp16 else "fp32"
        fp16 = f"fp16 overflows and accumulates in {accumulator}" if self.computes_fp16 else "fp16 does not overflow"
        return f"fp32 nodes run in {self.fp32_format}; {fp16}; bf16 {'rounds' if self.computes_bf16 else 'is absent'}"

"""The report's notes on how a target computes floats, and on what is not known of it."""

from collections.abc import Iterator, Sequence

from ..results.placement import DeviceArithmetic
from ..results.records import Row
from .registry import Target


def describe_target(target: Target, arithmetic: DeviceArithmetic | None, rows: Sequence[Row]) -> Iterator[str]:
    """`target` has the capabilities that the run used, and `arithmetic` is None if it used no device."""
    if arithmetic is None and target.rules is None:
        yield f"Placement is unknown: Burnish has no operator support rules for {target.name}."
    if arithmetic is None and target.fp16_kernels:
        yield f"The errors of {target.name}'s approximate fp16 kernels are simulated, as measured on its emulator."
    if arithmetic:
        yield f"Capability probe: {arithmetic}."
        if not arithmetic.computes_fp16:
            yield "The device would hide fp16 overflow, so the accuracy of fp16 models is simulated."
    if "fp16" in (target.fp32_format, target.mixed_fp32_format):
        scope = "fp32 nodes" if target.fp32_format == "fp16" else "any fp32 node of a model with fp16 nodes"
        yield (
            f"{target.name} may compute {scope} in fp16, so keeping a node in fp32 cannot prevent an overflow."
            f"{_describe_fp32_options(target)}"
        )
    elif target.fp32_format == "tf32" and rows[0].accuracy and rows[0].accuracy.failed_checks:
        yield (
            f"The source itself misses a limit on {target.name}, which computes fp32 products in TF32."
            f"{_describe_fp32_options(target)}"
        )


def _describe_fp32_options(target: Target) -> str:
    options = [option.replace("=", ": ") for option, name in target.fp32_format_overrides.items() if name == "fp32"]
    return f" True fp32 needs one of these in target.options: {', '.join(options)}." if options else ""

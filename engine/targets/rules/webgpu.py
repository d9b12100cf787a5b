"""Operator support of the WebGPU provider, from the plugin's own placement, and its faulty fp16 kernels."""

import onnx_ir as ir

from burnish.passes import traversal

from .common import (
    SupportRuleSet,
    UnsupportedReason,
    UnsupportedReasons,
    get_spatial_rank,
    require_max_spatial_rank,
)

_NAME = "WebGPU"

_MAX_EXACT_FP16_INTEGER = 2048


def _check_conv_transpose_size(node: ir.Node) -> UnsupportedReasons:
    """The 1-D and 2-D kernel computes coordinates in the tensor's own type. The 3-D kernel uses integers."""
    shape = traversal.get_static_sizes(node.outputs[0])
    if get_spatial_rank(node) != 3 and (
        shape is None or any(size is None or size > _MAX_EXACT_FP16_INTEGER for size in shape[2:])
    ):
        reason = f"WebGPU's fp16 ConvTranspose is wrong if an output axis may extend beyond {_MAX_EXACT_FP16_INTEGER}"
        yield UnsupportedReason(reason, "fp16_kernel", "conv_transpose", fatal=True)


def _check_resize_mode(node: ir.Node) -> UnsupportedReasons:
    if node.attributes.get_string("mode", "nearest") == "cubic":
        yield UnsupportedReason("WebGPU's fp16 Resize fails at run time with mode 'cubic'", "fp16_kernel", fatal=True)


WEBGPU = SupportRuleSet(
    display_name=_NAME,
    kernel_table="webgpu",
    operator_rules={
        "Conv": require_max_spatial_rank(_NAME, 3),
        "ConvTranspose": require_max_spatial_rank(_NAME, 3),
    },
    fp16_rules={"ConvTranspose": _check_conv_transpose_size, "Resize": _check_resize_mode},
)

"""Operator support of the DirectML provider, from the kernel document of its last release."""

from .common import SupportRuleSet, require_2d_input, require_max_spatial_rank

_NAME = "DirectML"

DIRECTML = SupportRuleSet(
    display_name=_NAME,
    kernel_table="directml",
    operator_rules={
        "Conv": require_max_spatial_rank(_NAME, 3),
        "ConvTranspose": require_max_spatial_rank(_NAME, 3),
        "GridSample": require_2d_input(_NAME),
    },
)

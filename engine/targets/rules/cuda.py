"""Operator support of the CUDA provider, from its kernel document."""

from .common import SupportRuleSet

CUDA = SupportRuleSet(display_name="CUDA", kernel_table="cuda")

"""Operator support of the CPU provider, from its kernel registry."""

from .common import SupportRuleSet

CPU = SupportRuleSet(display_name="The CPU provider", kernel_table="cpu")

"""Operator support rules: the nodes that a target does not support, the reason, and the pass that fixes them."""

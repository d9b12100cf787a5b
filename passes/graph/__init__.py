"""The graph toolkit that passes share: operator table, value analysis, node builder, pattern matcher and rewriter."""

import lazy_loader

# The parent package exports these modules lazily.
_SUBMODULES = [
    "axis_expressions",
    "decompositions",
    "detection_head",
    "inference",
    "inlining",
    "lazy_tensors",
    "normalization",
    "operators",
    "probe_builder",
    "probes",
    "schemas",
    "serialization",
    "traversal",
]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, _SUBMODULES)

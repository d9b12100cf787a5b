"""A job: its inputs, the loop over passes, the run cache and the published result."""

import lazy_loader

# Resolved on first use, because most of these modules import ONNX and a cached run does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

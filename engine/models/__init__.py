"""Locate, read, validate and write model files."""

import lazy_loader

# Resolved on first use, because they import ONNX and a cached run does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

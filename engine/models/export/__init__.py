"""Export PyTorch models to ONNX, and verify each export against PyTorch."""

import lazy_loader

# Resolved on first use: these modules import torch, and all but `module` import transformers too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

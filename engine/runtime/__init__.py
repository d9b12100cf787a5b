"""ONNX Runtime sessions, in this process or in a subprocess, and ahead-of-time compilers."""

import lazy_loader

# Resolved on first use, because these modules import ONNX Runtime and a run with --no-eval does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

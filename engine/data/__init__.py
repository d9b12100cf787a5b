"""Evaluation data: read from files, yielded by a loader, or generated."""

import lazy_loader

# Resolved on first use, because they import NumPy and a cached run does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Recipes, model files, data, targets, evaluation, the pass pipeline and reports."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that a command imports only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

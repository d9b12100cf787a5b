"""Errors, files, progress, the environment and plugin loading."""

import lazy_loader

# The parent package exports these modules lazily.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["errors", "interrupts", "progress"])

"""Profile files and Model Explorer overlays."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["profile_files"])

"""Reports as terminal text, Markdown and HTML."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["formatting", "summary", "tables"])

"""One module for each command of the API and the command line."""

import lazy_loader

# The parent package exports these modules lazily.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["inspect", "profile"])

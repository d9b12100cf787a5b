"""The location of the persistent cache."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return `$BURNISH_CACHE`, or the platform's user cache directory."""
    return Path(os.environ.get("BURNISH_CACHE") or user_cache_path("burnish", appauthor=False))

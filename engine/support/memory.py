"""Return freed heap memory to the operating system."""

import ctypes
import sys

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc retains a closed session's memory in fragments that the next session can seldom reuse."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)

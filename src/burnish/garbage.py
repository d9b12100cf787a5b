"""A graph is many long-lived objects. At the default GC threshold, cycle detection takes a third of a pass."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_GC_THRESHOLD = 100_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the threshold temporarily. It is restored even if calls on several threads overlap."""
    young_threshold, *older_thresholds = gc.get_threshold()
    if not 0 < young_threshold < _GC_THRESHOLD:
        yield
        return
    gc.set_threshold(_GC_THRESHOLD, *older_thresholds)
    try:
        yield
    finally:
        gc.set_threshold(young_threshold, *older_thresholds)

"""Whether the CPU should run several batches at once, each on one thread, or one batch on all of its threads.

With parallel batches, no thread waits for another at the end of a node, or while data is read and scored.
"""

from ..support.environment import count_usable_cores

_MAX_WORKER_COUNT = 16
_MIN_BATCHES_PER_WORKER = 4
"""With fewer, most workers would be idle while the last batches run."""
_MAX_RUN_SECONDS = 1.0
"""Each worker holds its own activations. A batch that takes a core longer than this may hold gigabytes of them."""
_MIN_TOTAL_SECONDS, _MIN_RUN_TO_LOAD_RATIO = 1.0, 5
"""Parallel batches need another session, whose load a short job does not amortize."""


def compute_worker_count(batch_count: int) -> int:
    """Return the number of workers that `batch_count` batches can keep busy."""
    worker_count = min(count_usable_cores(), _MAX_WORKER_COUNT)
    return worker_count if batch_count >= _MIN_BATCHES_PER_WORKER * worker_count else 1


def should_parallelize(batch_count: int, load_seconds: float, run_seconds: float) -> bool:
    """`run_seconds` is the time of one batch on all threads."""
    amortizes_load = batch_count * run_seconds >= max(_MIN_TOTAL_SECONDS, _MIN_RUN_TO_LOAD_RATIO * load_seconds)
    return amortizes_load and run_seconds * count_usable_cores() <= _MAX_RUN_SECONDS

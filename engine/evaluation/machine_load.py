"""Measure how much of the processor other processes use while a benchmark runs."""

import os
import time
from contextlib import suppress

import psutil

_MIN_SECONDS = 0.1
"""The system counts processor time in ticks of 10 ms or more."""


class LoadMonitor:
    def __init__(self) -> None:
        self._start_time, self._start_seconds = time.perf_counter(), _read_foreign_seconds()

    def measure_load(self) -> float:
        """Return the fraction of the usable cores that other processes have occupied since construction."""
        elapsed = time.perf_counter() - self._start_time
        if elapsed < _MIN_SECONDS:
            return 0.0
        load = (_read_foreign_seconds() - self._start_seconds) / (elapsed * (os.process_cpu_count() or 1))
        return round(min(max(load, 0.0), 1.0), 2)


def _read_foreign_seconds() -> float:
    """Return the busy time of the usable cores, minus that of this process and of its device subprocesses."""
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    usable = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    seconds: float = sum(
        getattr(core, state, 0.0)
        for index, core in enumerate(cores)
        if index in usable
        for state in ("user", "nice", "system", "steal")
    )
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):  # It has exited, and its time is now among its parent's `children` times.
            times = member.cpu_times()
            seconds -= times.user + times.system + times.children_user + times.children_system
    return seconds

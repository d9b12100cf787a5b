"""Run a Python program, and write down how long ONNX Runtime spent loading and running models in it.

python benchmarks/runtime_clock.py TIMES.json (-m MODULE | -c CODE) [ARGUMENTS]
"""

import atexit
import json
import runpy
import sys
import time
from pathlib import Path

import onnxruntime as ort


def record_calls(method: str) -> list[tuple[float, float]]:
    """The start and end of each call from now on."""
    intervals, original = [], getattr(ort.InferenceSession, method)

    def call_with_timer(*arguments, **keywords):
        start = time.perf_counter()
        try:
            return original(*arguments, **keywords)
        finally:
            intervals.append((start, time.perf_counter()))

    setattr(ort.InferenceSession, method, call_with_timer)
    return intervals


def compute_union_seconds(intervals: list[tuple[float, float]]) -> float:
    """Calls that overlap, on several threads, count once."""
    total = latest_end = 0.0
    for start, end in sorted(intervals):
        total += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    return total


def main() -> None:
    _, times, kind, program, *arguments = sys.argv
    loads, runs = record_calls("__init__"), record_calls("run")
    atexit.register(
        lambda: Path(times).write_text(json.dumps([compute_union_seconds(loads), compute_union_seconds(runs)]))
    )
    sys.argv = [program, *arguments]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {})


if __name__ == "__main__":
    main()

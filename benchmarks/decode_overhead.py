"""The engine's time in a decode step, relative to ONNX Runtime's.

    python benchmarks/decode_overhead.py MODEL [DATA] [--samples 4]

MODEL is a directory or file that generates tokens. The engine's time is all that is not inference, from the first
decode step of a sample until its results are stored or scored, summed over the samples. Times are the CPU time of the
calling thread, with one inference thread.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import onnxruntime as ort

from burnish.engine.metrics.scoring import score_batch
from burnish.engine.pipeline.job import open_job
from burnish.engine.recipe.loader import read_recipes
from burnish.engine.support.progress import Progress

_SKIPPED_RUN_COUNT = 3
"""The encoder, the language detection and the prefill are not decode steps."""


class SingleThreadOptions(ort.SessionOptions):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        super().__setattr__("intra_op_num_threads", 1)


def iter_sample_times(run_sample: Callable[[int], object], sample_count: int) -> Iterator[tuple[int, float, float]]:
    """Yield the number of decode steps of each sample, their seconds of inference, and the engine's seconds."""
    spans: list[tuple[float, float]] = []
    run_session = ort.InferenceSession.run

    def time_inference(session: ort.InferenceSession, *arguments: Any) -> object:
        start = time.thread_time()
        outputs = run_session(session, *arguments)
        spans.append((start, time.thread_time()))
        return outputs

    with mock.patch.object(ort.InferenceSession, "run", time_inference):
        for index in range(sample_count):
            spans.clear()
            run_sample(index)
            end_time, steps = time.thread_time(), spans[_SKIPPED_RUN_COUNT:]
            inference_seconds = sum(end - start for start, end in steps)
            yield len(steps), inference_seconds, end_time - steps[0][0] - inference_seconds


def print_overhead(title: str, run_sample: Callable[[int], object], sample_count: int) -> None:
    step_count, inference, engine = map(sum, zip(*iter_sample_times(run_sample, sample_count), strict=True))
    times = f"inference {1000 * inference / step_count:.2f} ms, engine {1000 * engine / step_count:.2f} ms"
    print(f"{title}: {times} ({engine / inference:.1%}), over {step_count} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", nargs="?")
    parser.add_argument("--samples", type=int, default=4)
    arguments = parser.parse_args()
    data = {"path": arguments.data, "samples": arguments.samples}
    (recipe,) = read_recipes({"model": arguments.model, "data": data, "passes": []})
    with (
        mock.patch.object(ort, "SessionOptions", SingleThreadOptions),
        open_job(recipe, Progress(), cache=False) as job,
    ):
        baseline = job.evaluators.model.baseline
        print_overhead("Greedy generation of the baseline", baseline.get_outputs, len(baseline.dataset))
        plan = baseline.get_or_create_plan()

        def score_sample(index: int) -> None:
            outputs = baseline.runner.run_batch(baseline.spec, index)
            score_batch(plan, baseline.dataset[index], baseline.get_outputs(index), outputs)

        print_overhead("Teacher-forced, with scoring", score_sample, len(baseline.dataset))


if __name__ == "__main__":
    main()

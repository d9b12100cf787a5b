"""The time of a whole int8 job, relative to the inference that no such job can avoid.

    python benchmarks/int8_overhead.py --images DIRECTORY --text SENTENCES.txt

The job is one `burnish run` process with the int8 pass and an empty cache, on a model that has been through `cleanup`.
Its unavoidable inference is one fp32 run of each sample for the reference, one of each calibration sample, one run of
the result on each sample, and the runs of the result's latency benchmark. Start-up, loading, the search's trials,
statistics, GPTQ and coverage feeds all count as overhead. The time of a run is that in a plain session, or the
report's median if it is shorter, so that noise does not lower the ratio.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
from hub_models import MODELS
from int8_peers import parse_data_arguments, read_batches
from processes import BURNISH, ProcessCommand, print_header, print_row, run_once

import burnish
from burnish.engine.data.dataset import DataBatch
from burnish.engine.recipe.loader import read_recipes
from burnish.passes.precision.search import split_batches

LOCATIONS = {"DETR": "hf://facebook/detr-resnet-50", "DINOv2": MODELS["DINOv2"], "SmolLM2": MODELS["SmolLM2"]}
LIMITS = {"DETR": {"relative_error": 0.1}, "DINOv2": {"relative_error": 0.1}, "SmolLM2": {"kl_divergence": 0.02}}
TOKENIZER = f"{MODELS['SmolLM2']}/tokenizer.json"
_TIMED_BATCH_COUNT = 6


def measure_run_seconds(paths: Sequence[Path], batches: Sequence[DataBatch]) -> list[float]:
    """Return the mean time of each model on evenly spaced `batches`, each the shorter of two runs."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [ort.InferenceSession(path, options) for path in paths]

    def time_run(session: ort.InferenceSession, batch: DataBatch) -> float:
        start = time.perf_counter()
        session.run(None, batch.feed)
        return time.perf_counter() - start

    timed_batches = batches[:: -(-len(batches) // _TIMED_BATCH_COUNT)]
    times = [[min(time_run(session, batch) for _ in range(2)) for session in sessions] for batch in timed_batches]
    return [statistics.mean(column) for column in zip(*times, strict=True)]


def benchmark_job(name: str, location: str, data: Mapping[str, Any], directory: Path) -> None:
    source, result = directory / "fp32" / "model.onnx", directory / "int8" / "model.onnx"
    run_once(ProcessCommand([*BURNISH, "run", _write_recipe(directory, location, "cleanup"), "--no-eval"]), directory)
    # The result is kept even where it is slower, since its runs are part of the measure.
    recipe = _write_recipe(directory, source, {"int8": {"keep_if": "always"}}, data=data, accuracy=LIMITS[name])
    clock, clock_output = Path(__file__).resolve().with_name("runtime_clock.py"), directory / "times.json"
    job = run_once(ProcessCommand([sys.executable, clock, clock_output, "-m", "burnish", "run", recipe]), directory)
    load_seconds, run_seconds = json.loads(clock_output.read_text())
    row = burnish.load_report(result.parent).rows[-1]
    assert row.latency is not None
    batches = read_batches(read_recipes(recipe)[0].data, source, directory)
    timings = row.latency.host.baseline, row.latency.host.timing
    fp32_seconds, int8_seconds = (
        min(seconds, timing.median_ms / 1000) if timing else seconds
        for seconds, timing in zip(measure_run_seconds([source, result], batches), timings, strict=True)
    )
    run_count = len(batches) + row.latency.host.timing.runs
    unavoidable = (run_count + len(split_batches(len(batches)).tuning)) * fp32_seconds + run_count * int8_seconds
    seconds = (f"{each:.0f} s" for each in (job.seconds, run_seconds, load_seconds, unavoidable))
    print_row(name, len(batches), row.summary, row.counts["trial_models"], *seconds, f"{job.seconds / unavoidable:.1f}")


def _write_recipe(directory: Path, model: str | Path, step: Any, **keys: Any) -> Path:
    output = directory / ("fp32" if step == "cleanup" else "int8")
    path = output.with_suffix(".yaml")
    path.write_text(json.dumps({"model": model, "passes": [step], "output": output, **keys}, default=str))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=LOCATIONS, default=list(LOCATIONS))
    for name, location in LOCATIONS.items():
        parser.add_argument(f"--{name.lower()}", default=location, help="a hub name or an absolute path")
    arguments = parse_data_arguments(__doc__, parser)
    print_header("Model", "Batches", "Result", "Trials", "Job", "In runs", "In loads", "Unavoidable", "Ratio")
    for name in arguments.only:
        is_text = name == "SmolLM2"
        if path := arguments.text if is_text else arguments.images:
            data = {"path": path.resolve(), "samples": arguments.samples}
            data |= {"tokenizer": TOKENIZER} if is_text else {"image": "imagenet", "labels": "none"}
            with tempfile.TemporaryDirectory() as directory:
                benchmark_job(name, getattr(arguments, name.lower()), data, Path(directory))


if __name__ == "__main__":
    main()

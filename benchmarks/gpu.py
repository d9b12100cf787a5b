"""Run Burnish on every GPU provider that is present: the probe, the hard fp16 graphs, and three seeded models.

It prints the real error beside the simulated one, and latency beside that of the peers' converters, all with the
provider's defaults. It needs no network. Each line is printed when it is measured, and a failure is a line too.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --small --target webgpu   # small enough for a software driver
"""

import argparse
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from importlib import util
from pathlib import Path
from threading import Barrier, BrokenBarrierError, Lock

import numpy as np
import onnx
import seeded_models
from onnxconverter_common import float16
from seeded_models import Feed, ModelWithFeeds

import burnish
from burnish.engine.runtime.availability import probe_arithmetic, require_target
from burnish.engine.runtime.session_factory import open_reference_session, open_session
from burnish.engine.targets.registry import TARGETS
from burnish.engine.targets.spec import TargetSpec
from burnish.passes.capabilities import SessionSettings
from burnish.passes.registry import BUILTIN_PASSES

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fp16_graphs import GRAPHS

GPU_TARGETS = ("cuda", "tensorrt", "tensorrt-rtx", "directml", "coreml", "webgpu")
MODELS = {
    "resnet": (
        seeded_models.build_resnet50,
        {"size": 224, "width": 64},
        {"size": 16, "width": 4, "block_counts": (1,)},
    ),
    "encoder": (
        seeded_models.build_encoder,
        {"length": 128, "width": 768, "layer_count": 4},
        {"length": 8, "width": 32, "layer_count": 1},
    ),
    "decoder": (
        seeded_models.build_decoder,
        {"length": 128, "width": 1024, "layer_count": 3},
        {"length": 8, "width": 32, "layer_count": 1},
    ),
}
"""The builder of each model, with its full and its small dimensions."""
SOURCE_LABEL = "fp32 source"
PIPELINES = {
    "Burnish fp16": ("cleanup", "fp16"),
    "Burnish fuse, fp16": ("cleanup", "fuse", "fp16"),
    "Burnish bf16": ("cleanup", "bf16"),
}
TRANSFORMER_LABELS = ("Burnish fuse, fp16", "Burnish bf16", "ORT transformers optimizer")
ERROR_LIMITS = {"fp16": 0.02, "bf16": 0.1}
FEED_COUNT = 2
MIN_TIMING_ROUNDS, TIMING_SECONDS, BARRIER_TIMEOUT_SECONDS = 3, 1.5, 20
NO_TIMING = {"latency.seconds": 0}

type Job = tuple[Sequence[str], Callable[..., None], *tuple[object, ...]]
"""The arguments of `run_guarded`."""


def print_line(*cells: object) -> None:
    sys.stdout.write(" | ".join(" ".join(str(cell).split()) for cell in cells) + "\n")
    sys.stdout.flush()


def run_guarded[Result](labels: Sequence[str], function: Callable[..., Result], *arguments: object) -> Result | None:
    """Print any failure of `function` as one line, and return None."""
    try:
        return function(*arguments)
    except Exception as error:
        frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1:]
        location = "".join(f" ({Path(entry.filename).name}:{entry.lineno})" for entry in frame)
        print_line(*labels, f"ERROR {type(error).__name__}{location}: {str(error)[:400]}")
        return None


def compute_error(outputs: Feed, reference: Feed) -> float:
    """Return the relative L2 error of the only output."""
    (actual,), (expected,) = outputs.values(), reference.values()
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def get_worst_error(row: burnish.Row) -> float:
    return row.accuracy.relative_error.worst if row.accuracy and row.accuracy.relative_error else np.nan


def run_pipeline(source: Path, passes: Sequence[str], target: str, feeds: list[Feed], limit: float) -> tuple[Path, str]:
    """Run `passes` on the device, and simulate the file that results. Return its path, and the verdict and errors."""
    output = source.parent / "_".join(passes)
    recipe = {"model": source, "passes": passes, "target": target, "accuracy": {"relative_error": limit}}
    report = burnish.run(recipe, feeds=feeds, output=output, overrides=NO_TIMING, cache=False)
    path = next(output.glob("*.onnx"))
    simulated = burnish.compare(source, path, feeds=feeds, target=target, simulate=True).rows[-1]
    errors = f"real {get_worst_error(report.result):.2g}, simulated {get_worst_error(simulated):.2g}"
    cpu_counts = [len(row.placement.cpu_nodes) if row.placement else "?" for row in (report.result, simulated)]
    verdict = "passed" if report.passed else f"{report.verdict.upper()} ({report.reasons[0][:200]})"
    return path, f"{verdict}; {errors}; CPU nodes {cpu_counts[0]}, predicted {cpu_counts[1]}"


def run_hard_graph(target: str, name: str) -> None:
    model, feed = GRAPHS[name]()
    onnx.save(model, source := Path(tempfile.mkdtemp(), "source.onnx"))
    print_line(target, name, run_pipeline(source, ["fp16"], target, [feed], 0.01)[1])


def convert_with_runtime(source: Path) -> onnx.ModelProto:
    package = Path(util.find_spec("onnxruntime").origin).parent
    convert = runpy.run_path(str(package / "transformers/float16.py"))["convert_float_to_float16"]
    return convert(onnx.load(source), keep_io_types=True)


def convert_with_onnxconverter(source: Path) -> onnx.ModelProto:
    return float16.convert_float_to_float16(onnx.load(source), keep_io_types=True)


def convert_with_transformer_optimizer(source: Path) -> onnx.ModelProto:
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(onnx.load(source), opt_level=0, use_gpu=True)
    if all(entry.domain != "com.microsoft" for entry in optimized.model.opset_import):
        optimized.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    optimized.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    return optimized.model


PEERS = {
    "ORT float16": convert_with_runtime,
    "onnxconverter-common": convert_with_onnxconverter,
    "ORT transformers optimizer": convert_with_transformer_optimizer,
}


def build_model(name: str, options: argparse.Namespace) -> ModelWithFeeds:
    """The last feed is the holdout."""
    build, full_size, small_size = MODELS[name]
    return build(options.batch, **(small_size if options.small else full_size), feed_count=FEED_COUNT + 1)


def write_variant(target: str, name: str, label: str, options: argparse.Namespace, directory: Path) -> None:
    """Write the model `name`, as the pipeline or peer `label` converts it, to `directory`/model.onnx."""
    model, feeds = build_model(name, options)
    onnx.save(model, source := directory / "source.onnx")
    if passes := PIPELINES.get(label):
        path, result = run_pipeline(source, passes, target, feeds[:-1], ERROR_LIMITS[passes[-1]])
        print_line(target, name, label, result)
        model = onnx.load(path)
    elif label in PEERS:
        with warnings.catch_warnings(action="ignore"):
            model = PEERS[label](source)
    onnx.save(model, directory / "model.onnx")


def list_variants(target: str, name: str) -> list[str]:
    labels = [SOURCE_LABEL, *PIPELINES, *PEERS]
    for label, passes in PIPELINES.items():
        if not set(passes) <= set(BUILTIN_PASSES) or ("bf16" in passes and not TARGETS[target].computes_bf16):
            labels.remove(label)
    return [label for label in labels if name != "resnet" or label not in TRANSFORMER_LABELS]


def measure_latency(
    target: str, name: str, paths: Mapping[str, Path], options: argparse.Namespace, barrier: Barrier, lock: Lock
) -> None:
    """Load every variant, wait at `barrier` until the device is idle, and time them in turns while holding `lock`."""
    # CUDA graphs, and TF32 off in a mixed model, are Burnish's defaults and not the provider's.
    capture_option = TARGETS[target].capture_option
    defaults = ({capture_option: False} if capture_option else {}) | ({"use_tf32": 1} if target == "cuda" else {})

    def create_timers(path: Path) -> tuple[float, list[Callable[[], float]]]:
        session = stack.enter_context(closing(open_session(path, TARGETS[target], SessionSettings(defaults))))
        error = compute_error(session.run(feed), reference)
        timers = [session.create_timer(feed, bound=bound) for bound in (False, True)]
        for timer in timers:
            timer()
        return error, timers

    with ExitStack() as stack:
        try:
            feed = build_model(name, options)[1][-1]
            reference = stack.enter_context(closing(open_reference_session(paths[SOURCE_LABEL]))).run(feed)
            loaded = {label: run_guarded([target, name, label], create_timers, path) for label, path in paths.items()}
        finally:
            with suppress(BrokenBarrierError):
                barrier.wait(BARRIER_TIMEOUT_SECONDS)
        variants = {label: result for label, result in loaded.items() if result}
        with lock:
            rounds, deadline = [], time.monotonic() + TIMING_SECONDS
            while len(rounds) < MIN_TIMING_ROUNDS or time.monotonic() < deadline:
                rounds.append([[timer() for timer in timers] for _, timers in variants.values()])
            for (label, (error, _)), seconds in zip(variants.items(), np.median(rounds, axis=0), strict=True):
                latency = f"{seconds[0] * 1000:.2f} ms with host copies, {seconds[1] * 1000:.2f} ms with IO binding"
                print_line(target, name, label, f"holdout error {error:.2g}; {latency}")


def run_in_processes(jobs: Sequence[Job], process_count: int, directory: Path, deadline: float) -> None:
    with multiprocessing.get_context("spawn").Pool(process_count, isolate_worker, [directory]) as pool:
        pending = [(job[0], pool.apply_async(run_guarded, job)) for job in jobs]
        for _, result in pending:
            result.wait(max(deadline - time.monotonic(), 0))
        if unfinished := [" ".join(labels) for labels, result in pending if not result.ready()]:
            print_line(f"TIMEOUT of {len(unfinished)} jobs", ", ".join(unfinished[:8]))


def isolate_worker(directory: Path) -> None:
    """Burnish locks a file in these directories while it measures latency, which would serialize the workers."""
    tempfile.tempdir = os.environ["BURNISH_CACHE"] = tempfile.mkdtemp(dir=directory)


def run_benchmark(targets: Sequence[str], options: argparse.Namespace, directory: Path, deadline: float) -> None:
    selected = options.only or [*MODELS, "graphs"]
    graph_names = [name for name in GRAPHS if name in selected or "graphs" in selected]
    directories = {
        (target, name): {label: Path(tempfile.mkdtemp(dir=directory)) for label in list_variants(target, name)}
        for name in MODELS
        for target in targets
        if name in selected
    }
    jobs: list[Job] = [
        ([*key, label], write_variant, *key, label, options, path)
        for key, paths in directories.items()
        for label, path in paths.items()
    ]
    jobs += [([target, name], run_hard_graph, target, name) for name in graph_names for target in targets]
    # A third of the time is reserved for latency, which is measured when nothing else uses the device.
    run_in_processes(jobs, options.jobs, directory, deadline - (deadline - time.monotonic()) / 3)
    with multiprocessing.get_context("spawn").Manager() as manager:
        barrier, lock, jobs = manager.Barrier(len(directories) or 1), manager.Lock(), []
        for key, paths in directories.items():
            files = {label: file for label, path in paths.items() if (file := path / "model.onnx").exists()}
            jobs.append((key, measure_latency, *key, files, options, barrier, lock))
        run_in_processes(jobs, len(jobs) or 1, directory, deadline)


def probe_target(name: str) -> bool:
    try:
        device = require_target(TARGETS[name])
    except burnish.TargetError as error:
        print_line(name, "absent", " ".join(str(error).splitlines()[1:-1] or [str(error)])[:900])
        return False
    print_line(name, device, run_guarded([name, "probe"], probe_arithmetic, TargetSpec(provider=name), True))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", choices=list(TARGETS)[1:], help="by default, every GPU target")
    parser.add_argument(
        "--only", nargs="+", choices=[*MODELS, "graphs", *GRAPHS], metavar="NAME", help="models or graphs"
    )
    parser.add_argument("--small", action="store_true", help="shrink the models, for a software driver")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=max(os.process_cpu_count() // 2, 1), help="concurrent processes")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds after which unfinished jobs are stopped")
    options = parser.parse_args()
    start = time.monotonic()

    targets = list(filter(probe_target, options.target or GPU_TARGETS))
    if not targets:
        parser.exit(3, "No GPU provider works here. docs/targets.md says how to install one.\n")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        run_benchmark(targets, options, Path(directory), start + options.timeout)
    print_line(f"Finished in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

"""Fused fp16 transformers from Burnish and from its peers: error, latency and kernel launches, short and long.

    python benchmarks/fusion_peers.py                                  # a seeded encoder and decoder
    python benchmarks/fusion_peers.py minilm.onnx smollm2.onnx:gpt2:9:576   # ORT's model type, heads and hidden size
    python benchmarks/fusion_peers.py --target webgpu --small --simulate --lengths 8 24   # for a software driver

It needs onnxscript, and neither torch nor a network. A given model takes token ids and has dynamic axes. If its
external data file is absent, its large weights are seeded, so a real export's graph can be measured without them.
Errors are relative to the source in fp32 on the CPU, at unpadded positions of a feed that no conversion saw.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import seeded_models
from gpu import GPU_TARGETS, NO_TIMING, convert_with_runtime, print_line, probe_target, run_guarded
from seeded_models import Feed

import burnish
from burnish.engine.runtime import devices
from burnish.engine.runtime.session_factory import open_reference_session, open_session
from burnish.engine.targets.registry import TARGETS, Target
from burnish.engine.targets.session_config import create_session_config
from burnish.passes.capabilities import SessionSettings

SEEDED_MODELS = {"bert": (seeded_models.build_encoder, 768), "gpt2": (seeded_models.build_decoder, 1024)}
"""The builder and the width of each seeded model, by ONNX Runtime's `model_type`."""
SEEDED_HEAD_COUNT = 8
BASELINE_LABEL = "unfused fp16"
FEED_COUNT, MAX_TOKEN_ID, ERROR_LIMIT = 2, 200, 0.02
MIN_TIMING_ROUNDS, TIMING_SECONDS = 3, 1.5
LOG_LEVEL_INFO = 1


@dataclass(frozen=True)
class FusionCase:
    name: str
    runtime_arguments: tuple[str | int, ...]
    """The model type, head count and hidden size for ONNX Runtime's optimizer, which infers them for `bert`."""
    source: Path
    feeds: Sequence[Feed]
    """What Burnish verifies its passes on."""
    holdout: Mapping[int, Feed]
    """By sequence length."""


def load_with_seeded_weights(path: Path) -> onnx.ModelProto:
    model, random = onnx.load(path, load_external_data=False), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        location = next((entry.value for entry in tensor.external_data if entry.key == "location"), None)
        if location and not (path.parent / location).exists():
            values = random.standard_normal(tensor.dims, np.float32) * min(tensor.dims) ** -0.5
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def create_token_feed(model: onnx.ModelProto, batch: int, length: int, seed: int) -> Feed:
    """A prompt with an empty KV cache. Every row but the first is padded on the right."""
    random, feed = np.random.default_rng(seed), {}
    token_counts = np.append(length, random.integers(length // 2, length + 1, batch - 1))
    positions = np.tile(np.arange(length), (batch, 1))
    for info in model.graph.input:
        tensor_type = info.type.tensor_type
        if "past" in info.name:
            values = np.zeros([batch, *(dim.dim_value for dim in tensor_type.shape.dim[1:])])
        elif "mask" in info.name:
            values = positions < token_counts[:, None]
        elif "position" in info.name:
            values = positions
        else:
            values = random.integers(0, 1 if "type" in info.name else MAX_TOKEN_ID, (batch, length))
        feed[info.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    return feed


def create_given_case(argument: str, options: argparse.Namespace, directory: Path) -> FusionCase:
    path, suffix, details = argument.partition(".onnx:")
    runtime_arguments = tuple(int(item) if item.isdigit() else item for item in (details or "bert").split(":"))
    model = load_with_seeded_weights(Path(path + suffix.rstrip(":")))
    onnx.save(model, source := Path(tempfile.mkdtemp(dir=directory), "source.onnx"))
    feeds = [create_token_feed(model, options.batch, length, seed) for seed, length in enumerate(options.lengths, 1)]
    holdout = {length: create_token_feed(model, options.batch, length, 0) for length in options.lengths}
    return FusionCase(Path(path).parent.name + "/" + Path(path).stem, runtime_arguments, source, feeds, holdout)


def create_seeded_case(model_type: str, length: int, options: argparse.Namespace, directory: Path) -> FusionCase:
    build, width = SEEDED_MODELS[model_type]
    width, layer_count = (128, 2) if options.small else (width, 4)
    model, feeds = build(options.batch, length, width, layer_count, FEED_COUNT + 1)
    onnx.save(model, source := Path(tempfile.mkdtemp(dir=directory), "source.onnx"))
    return FusionCase(
        build.__name__.replace("build_", "seeded "),
        (model_type, SEEDED_HEAD_COUNT, width),
        source,
        feeds[1:],
        {length: feeds[0]},
    )


def convert_with_burnish(case: FusionCase, target: Target, passes: Sequence[object], simulate: bool) -> onnx.ModelProto:
    output = Path(tempfile.mkdtemp(dir=case.source.parent), "output")
    recipe = {"model": case.source, "passes": passes, "target": target.name}
    overrides = {**NO_TIMING, "accuracy.relative_error": ERROR_LIMIT}
    report = burnish.run(recipe, feeds=case.feeds, output=output, overrides=overrides, cache=False, simulate=simulate)
    summaries = "; ".join(f"{row.name}: {row.summary}" for row in report.rows[2:])
    print_line(target.name, case.name, report.verdict, summaries, *report.reasons[:1])
    return onnx.load(next(output.glob("*.onnx")))


def convert_with_runtime_optimizer(case: FusionCase) -> onnx.ModelProto:
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(onnx.load(case.source), *case.runtime_arguments, opt_level=0, use_gpu=True)
    if all(entry.domain != "com.microsoft" for entry in optimized.model.opset_import):
        optimized.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    optimized.convert_float_to_float16(keep_io_types=True)
    optimized.topological_sort()
    return optimized.model


def convert_with_onnxscript(case: FusionCase) -> onnx.ModelProto:
    """onnxscript has no fp16 conversion, so ONNX Runtime's follows its fusions."""
    from onnxscript import ir, optimizer
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model = ir.load(case.source)
    optimizer.optimize(model)
    ir.save(optimize_for_ort(model)[0], fused := case.source.with_name("onnxscript.onnx"))
    return convert_with_runtime(fused)


def write_variants(case: FusionCase, target: Target, options: argparse.Namespace) -> dict[str, Path]:
    fuse = {"fuse": {"padding": options.padding}}
    converters: dict[str, Callable[[], onnx.ModelProto]] = {
        BASELINE_LABEL: lambda: convert_with_burnish(case, target, ["cleanup", "fp16"], options.simulate),
        "ORT optimizer": lambda: convert_with_runtime_optimizer(case),
        "onnxscript": lambda: convert_with_onnxscript(case),
        "Burnish": lambda: convert_with_burnish(case, target, ["cleanup", fuse, "fp16"], options.simulate),
    }
    paths = {}
    for index, (label, convert) in enumerate(converters.items()):
        with warnings.catch_warnings(action="ignore"):
            model = run_guarded([target.name, case.name, label], convert)
        if model is not None:
            paths[label] = case.source.with_name(f"variant_{index}.onnx")
            onnx.save(model, paths[label])
    return paths


def count_webgpu_launches(path: Path, feed: Feed) -> int:
    """Count the programs that the provider logs for a second run, which has no one-time work."""
    config = create_session_config(TARGETS["webgpu"], SessionSettings())
    options, stderr_copy = devices.create_session_options(config), os.dup(2)
    options.log_severity_level = LOG_LEVEL_INFO
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            session = ort.InferenceSession(path, options)
            session.run(None, feed)
            offset = os.lseek(2, 0, os.SEEK_CUR)
            session.run(None, feed)
            del session
        finally:
            os.dup2(stderr_copy, 2)
            os.close(stderr_copy)
        log.seek(offset)
        return log.read().count(b"Starting program")


def describe_kernels(path: Path, target: Target, feed: Feed) -> str:
    """Profile one run, after the provider's own optimizations. The profile has launches only with CUPTI."""
    with closing(open_session(path, target, profile_directory=path.parent)) as session:
        session.run(feed)
        events = json.loads(session.end_profiling().read_text(encoding="utf-8"))
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    on_cpu = [node["op_name"] for node in nodes if node["provider"] == "CPUExecutionProvider"]
    on_device = [node["op_name"] for node in nodes if node["provider"] != "CPUExecutionProvider"]
    device_attention, cpu_attention = (
        sum(name.endswith("Attention") for name in names) for names in (on_device, on_cpu)
    )
    launch_count = sum(event["cat"] == "Kernel" for event in events)
    launch_count = count_webgpu_launches(path, feed) if target.name == "webgpu" else launch_count
    return (
        f"{launch_count or 'untraced'} launches; {len(on_device)} nodes, and {len(on_cpu)} on the CPU; "
        f"{device_attention} fused attention, and {cpu_attention} on the CPU; {on_device.count('Softmax')} Softmax"
    )


def compute_unpadded_error(outputs: Feed, reference: Feed, feed: Feed) -> float:
    """Return the relative L2 error of the first output."""
    name, expected = next(iter(reference.items()))
    mask = next((array != 0 for key, array in feed.items() if "mask" in key and array.shape == expected.shape[:2]), ...)
    return float(np.linalg.norm((outputs[name] - expected)[mask]) / np.linalg.norm(expected[mask]))


def measure_variants(case: FusionCase, target: Target, paths: Mapping[str, Path], length: int) -> None:
    """Time the variants in turns, with IO binding and the same session settings."""
    feed, labels = case.holdout[length], [target.name, case.name, f"{length} tokens"]
    with closing(open_reference_session(case.source)) as session:
        reference = session.run(feed)

    def load_variant(path: Path) -> tuple[float, str, Callable[[], float]]:
        kernels = describe_kernels(path, target, feed)
        session = stack.enter_context(closing(open_session(path, target)))
        error, timer = (
            compute_unpadded_error(session.run(feed), reference, feed),
            session.create_timer(feed, bound=True),
        )
        timer()
        return error, kernels, timer

    with ExitStack() as stack:
        variants = {key: loaded for key in paths if (loaded := run_guarded([*labels, key], load_variant, paths[key]))}
        rounds, deadline = [], time.monotonic() + TIMING_SECONDS
        while variants and (len(rounds) < MIN_TIMING_ROUNDS or time.monotonic() < deadline):
            rounds.append([timer() for _, _, timer in variants.values()])
    seconds = dict(zip(variants, np.median(rounds, axis=0) if rounds else (), strict=True))
    for label, (error, kernels, _) in variants.items():
        speedup = seconds.get(BASELINE_LABEL, np.nan) / seconds[label]
        print_line(*labels, label, f"error {error:.2g}", f"{seconds[label] * 1000:.2f} ms, {speedup:.2f}x", kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL.onnx[:TYPE[:HEADS:HIDDEN]]", help="by default, two seeded models"
    )
    parser.add_argument("--target", choices=GPU_TARGETS, help="by default, the first that works here")
    parser.add_argument("--lengths", nargs="+", type=int, default=[32, 512])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--small", action="store_true", help="shrink the seeded models, for a software driver")
    parser.add_argument("--simulate", action="store_true", help="run Burnish's passes without the device")
    parser.add_argument("--padding", choices=["any", "right"], default="any", help="ORT's optimizer assumes `right`")
    options = parser.parse_args()

    name = next(filter(probe_target, [options.target] if options.target else GPU_TARGETS), None)
    if name is None:
        parser.exit(3, "No GPU provider works here. docs/targets.md says how to install one.\n")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        given = (create_given_case(argument, options, Path(directory)) for argument in options.models)
        keys = ((model_type, length) for model_type in SEEDED_MODELS for length in options.lengths)
        for case in given if options.models else (create_seeded_case(*key, options, Path(directory)) for key in keys):
            paths = write_variants(case, TARGETS[name], options)
            for length in case.holdout:
                measure_variants(case, TARGETS[name], paths, length)


if __name__ == "__main__":
    main()

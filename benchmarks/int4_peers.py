"""Burnish's int4 beside onnxruntime-genai's builds, ONNX Runtime's quantizers and NNCF, on text that none of them saw.

    python benchmarks/int4_peers.py --directory WORK

Needs onnxruntime-genai, NNCF, OpenVINO (it speeds NNCF up), torch and transformers. The source is genai's fp32 build of
`--model`. Builds that are already in WORK are reused, with their recorded cost. Burnish gets no data. The peers
calibrate on the tokens that it samples, and are not charged for sampling them.
"""

import argparse
import json
import logging
import os
import signal
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime as ort
from processes import BURNISH, ProcessCommand, print_header, print_row, run_once
from tokenizers import Tokenizer

import burnish
from burnish.passes import Int4
from burnish.passes.int4.calibration import calibrate_weights
from burnish.passes.int4.candidates import CandidateBuilder
from burnish.passes.int4.scheme import select_scheme
from burnish.passes.int4.traces import create_traces
from burnish.passes.int4.weights import find_weights
from burnish.passes.precision.preparation import prepare_model

ROW_COUNT, ROW_LENGTH = 8, 256
PROMPT_LENGTH, DECODE_ROUND_COUNT = 64, 60
SAMPLED_TOKEN_COUNT, PROBE_ROW_COUNT = 4096, 2
"""What `int4` samples by default, and the rows of it that measure sensitivity and do not calibrate."""

GENAI_BUILDS = {
    "fp32": ("fp32",),
    "genai-int4": ("int4",),
    "genai-k_quant_mixed": ("int4", "algo_config=k_quant_mixed"),
}
CALIBRATED_BUILDS = ("ort-gptq", "nncf-awq", "int4-rounding")
BUILD_NAMES = (*GENAI_BUILDS, "ort-rtn", *CALIBRATED_BUILDS, "burnish-87", "burnish-114")


def save_calibration_tokens(directory: Path) -> None:
    class SaveSampledTokens(burnish.Pass):
        name, exact = "save_sampled_tokens", True

        def run(self, model, context):
            rows = [feed["input_ids"][0] for feed in context.bench.generate_text_feeds(SAMPLED_TOKEN_COUNT)]
            np.save(directory / "calibration.npy", rows[:-PROBE_ROW_COUNT])
            sys.exit()  # Skips the rest of the run.

    recipe = {"passes": [SaveSampledTokens()], "data": {"samples": 2}, "max_new_tokens": 2, "latency": {"seconds": 0}}
    burnish.run(recipe, model=directory / "fp32", output=directory / "unused", cache=False)


def run_rounding_stage(directory: Path) -> None:
    """Do with `int4`'s code only what the peers do: calibrate on given tokens, and round every weight to 4 bits."""
    feeds = read_calibration_feeds(directory)

    class RoundWeights(burnish.Pass):
        name, exact = "round_weights", False

        def run(self, model, context):
            prepare_model(model)
            weights, scheme = find_weights(model, {})[0], select_scheme(context.target, Int4())
            calibrated = calibrate_weights(weights, create_traces(model, feeds, (), context), scheme, context)
            quantized = CandidateBuilder(model, scheme, calibrated).build_model(dict.fromkeys(weights, 4))
            return burnish.Outcome(quantized, changed=True, summary="")

    recipe = {"model": str(directory / "fp32"), "passes": [RoundWeights()]}
    burnish.run(recipe, output=directory / "int4-rounding", evaluate=False, cache=False)


def read_calibration_feeds(directory: Path) -> list[dict[str, np.ndarray]]:
    return [create_feed(directory, row) for row in np.load(directory / "calibration.npy")]


def create_command(name: str, arguments: argparse.Namespace) -> Sequence[object]:
    if name in GENAI_BUILDS:
        precision, *options = GENAI_BUILDS[name]
        builder = (sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", arguments.model, "-e", "cpu")
        return (*builder, "-o", name, "-p", precision, "-c", "hub", "--extra_options", "hf_token=false", *options)
    if not name.startswith("burnish-"):
        script = Path(__file__).absolute()
        return (sys.executable, script, "--directory", ".", "--child", name, "--timeout", arguments.timeout)
    recipe = {
        "model": "fp32",
        "passes": [{"int4": {"max_size_mb": float(name.removeprefix("burnish-"))}}],
        "accuracy": {"kl_divergence": 1},
        "latency": {"seconds": 0},
        "output": name,
    }
    (arguments.directory / f"{name}.yaml").write_text(json.dumps(recipe), encoding="utf-8")
    return (*BURNISH, "run", f"{name}.yaml", "--no-cache")


def get_or_create_build(name: str, arguments: argparse.Namespace) -> str:
    """Return the time and peak memory that the build took."""
    directory, cost_path = arguments.directory, arguments.directory / f"{name}.cost"
    if not cost_path.exists():
        if name in CALIBRATED_BUILDS:
            get_or_create_build("calibration", arguments)
        start = os.times()
        cost = run_once(ProcessCommand(create_command(name, arguments), [directory / name]), directory)
        prefix = "" if (directory / name).exists() else "stopped after "
        end = os.times()
        cpu_seconds = end.children_user + end.children_system - start.children_user - start.children_system
        text = f"{prefix}{cost.seconds:.0f} s ({cpu_seconds:.0f} s of CPU), {cost.megabytes / 1000:.1f} GB"
        cost_path.write_text(text, encoding="utf-8")
    return cost_path.read_text("utf-8")


def quantize_with_peer(name: str, directory: Path) -> None:
    model, path = onnx.load(directory / "fp32" / "model.onnx"), directory / name / "model.onnx"
    untie_output_layer(model.graph)
    feeds = read_calibration_feeds(directory) if name in CALIBRATED_BUILDS else []
    if name.startswith("ort-"):
        from onnxruntime.quantization.matmul_nbits_quantizer import GPTQWeightOnlyQuantConfig, MatMulNBitsQuantizer

        logging.disable()
        options = {"op_types_to_quantize": ("MatMul", "Gather")}
        options = {"algo_config": GPTQWeightOnlyQuantConfig(feeds)} if feeds else options
        quantizer = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, **options)
        quantizer.process()
        model = quantizer.model.model
    else:
        import nncf

        unpack_projections(model.graph)
        mode = nncf.CompressWeightsMode.INT4_ASYM
        model = nncf.compress_weights(model, mode=mode, group_size=32, dataset=nncf.Dataset(feeds), awq=True)
    path.parent.mkdir()
    onnx.save(model, path)


def untie_output_layer(graph: onnx.GraphProto) -> None:
    """Fold the Transpose of the tied table, because the peers quantize only weights that are initializers."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in initializers]:
        transposed = onnx.numpy_helper.to_array(initializers[node.input[0]]).T
        graph.initializer.append(onnx.numpy_helper.from_array(transposed, node.output[0]))
        graph.node.remove(node)


def unpack_projections(graph: onnx.GraphProto) -> None:
    """Split each packed gate and up projection in two, because NNCF otherwise matches no layer and skips AWQ."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    for split in [node for node in graph.node if node.op_type == "Split"]:
        if (product := producers[split.input[0]]).op_type != "MatMul":
            continue
        packed, index = initializers[product.input[1]], list(graph.node).index(split)
        weights = np.split(onnx.numpy_helper.to_array(packed), len(split.output), axis=1)
        for output, weight in zip(split.output, weights, strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{output}/weight"))
            inputs = product.input[0], f"{output}/weight"
            graph.node.insert(index, onnx.helper.make_node("MatMul", inputs, [output], f"{output}/MatMul"))
        graph.node.remove(product)
        graph.node.remove(split)
        graph.initializer.remove(packed)


def create_feed(directory: Path, tokens: Sequence[int]) -> dict[str, np.ndarray]:
    decoder = json.loads((directory / "fp32" / "genai_config.json").read_text("utf-8"))["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers, input_ids = range(decoder["num_hidden_layers"]), np.array([tokens], np.int64)
    cache = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
    return {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids), **cache}


def compute_log_probabilities(session: ort.InferenceSession, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    logits = session.run(["logits"], feed)[0][0]
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def measure_accuracy(
    sessions: Mapping[str, ort.InferenceSession], feeds: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Return the mean KL divergence and top-1 agreement of each session against `fp32`."""
    totals = {name: np.zeros(2) for name in sessions}
    for feed in feeds:
        expected = compute_log_probabilities(sessions["fp32"], feed)
        for name, session in sessions.items():
            actual = expected if name == "fp32" else compute_log_probabilities(session, feed)
            divergence = np.vecdot(np.exp(expected), expected - actual)
            totals[name] += divergence.mean(), (actual.argmax(-1) == expected.argmax(-1)).mean()
    return {name: total / len(feeds) for name, total in totals.items()}


def measure_decode_seconds(
    sessions: Mapping[str, ort.InferenceSession], prompt: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Return the median CPU time of one decode step on one thread, with the sessions interleaved."""
    names = [name for name in prompt if name.startswith("past_key_values")]
    cache = sessions["fp32"].run([name.replace("past_key_values", "present") for name in names], prompt)
    step = {"input_ids": prompt["input_ids"][:, :1], "attention_mask": np.ones((1, PROMPT_LENGTH + 1), np.int64)}
    step |= dict(zip(names, cache, strict=True))
    seconds: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(DECODE_ROUND_COUNT):
        for name, session in sessions.items():
            start = time.thread_time()
            session.run(None, step)
            seconds[name].append(time.thread_time() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def measure_builds(directory: Path, names: Sequence[str], text_path: Path) -> dict[str, list[str]]:
    """Return the size, KL divergence, top-1 agreement and decode speed of each build that finished."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    paths = {name: path for name in names if (path := directory / name / "model.onnx").exists()}
    sessions = {name: ort.InferenceSession(path, options) for name, path in paths.items()}
    tokens = Tokenizer.from_file(str(directory / "fp32" / "tokenizer.json")).encode(text_path.read_text("utf-8")).ids
    rows = [tokens[start : start + ROW_LENGTH] for start in range(0, ROW_COUNT * ROW_LENGTH, ROW_LENGTH)]
    seconds = measure_decode_seconds(sessions, create_feed(directory, tokens[:PROMPT_LENGTH]))
    accuracy = measure_accuracy(sessions, [create_feed(directory, row) for row in rows])
    return {
        name: [
            f"{sum(file.stat().st_size for file in path.parent.glob('model.onnx*')) / 1e6:.1f}",
            *(f"{value:.3f}" for value in accuracy[name]),
            f"{seconds['fp32'] / seconds[name]:.2f}",
        ]
        for name, path in paths.items()
    }


def run_child(name: str, directory: Path, timeout: int) -> None:
    if name == "calibration":
        save_calibration_tokens(directory)
    elif name == "int4-rounding":
        run_rounding_stage(directory)
    else:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))  # No output directory marks the build as stopped.
        signal.alarm(timeout)
        quantize_with_peer(name, directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--directory", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--builds", nargs="+", default=BUILD_NAMES, help="burnish-N has `max_size_mb: N`.")
    parser.add_argument("--timeout", type=int, default=900, help="Seconds after which a peer's quantizer is stopped.")
    parser.add_argument("--build-only", action="store_true", help="Print only the cost of each build.")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run_child(arguments.child, arguments.directory, arguments.timeout)
        return
    arguments.directory.mkdir(parents=True, exist_ok=True)
    costs = {name: get_or_create_build(name, arguments) for name in ("fp32", *arguments.builds)}
    figures = {} if arguments.build_only else measure_builds(arguments.directory, list(costs), arguments.text)
    print_header("Model", "MB", "KL", "Top-1", "Decode speed", "Build")
    for name, cost in costs.items():
        print_row(name, *figures.get(name, [""] * 4), cost)


if __name__ == "__main__":
    main()

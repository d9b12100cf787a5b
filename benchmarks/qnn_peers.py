"""Burnish's 16-bit activations with 8-bit weights beside ONNX Runtime's `get_qnn_qdq_config`, on QNN.

    python benchmarks/qnn_peers.py --images DIRECTORY --text SENTENCES.txt

Every quantizer gets the same fixed-shape fp32 model and calibration samples. The errors are on other samples, from the
CPU with QDQ fusions off, and from QNN with CPU fallback off. On x86-64 that is Qualcomm's compiler and emulator.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from int8_peers import (
    IMAGE_PREPROCESSING,
    CalibrationFeedReader,
    create_peer_parser,
    parse_data_arguments,
    read_batches,
)
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

import burnish
from burnish.engine.data.dataset import DataBatch
from burnish.engine.data.spec import DataSpec, ImageSpec
from burnish.engine.models.locator import locate_model
from burnish.engine.runtime.devices import create_session_options
from burnish.engine.support.progress import Progress
from burnish.engine.targets.registry import TARGETS
from burnish.engine.targets.session_config import create_session_config
from burnish.passes.capabilities import SessionSettings

WHOLE_GRAPH_SETTINGS = SessionSettings(session={"session.disable_cpu_ep_fallback": True})
PEER_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "ORT, uint8 weights (Olive's)": {"weight_type": quantization.QuantType.QUInt8},
    "ORT, per-channel int8 weights": {"weight_type": quantization.QuantType.QInt8, "per_channel": True},
}


def run_burnish(model: Path, passes: Sequence[Any], output: Path, batches: Sequence[DataBatch] = ()) -> Path:
    """Without `batches`, nothing is evaluated. No limit applies, so no layer stays in float."""
    recipe = {"model": str(model), "target": "qnn", "passes": passes}
    keywords: dict[str, Any] = {"evaluate": False}
    if batches:
        keywords = {"feeds": [batch.feed for batch in batches], "overrides": {"accuracy.relative_error": 10}}
    report = burnish.run(recipe, output=output, simulate=True, cache=False, **keywords)
    print(f"  {report.rows[-1].summary}", flush=True)
    return output / "model.onnx"


def run_model(path: Path, batches: Sequence[DataBatch], options: Any) -> list[Any]:
    session = ort.InferenceSession(path, options, enable_fallback=False)
    return [session.run(None, batch.feed)[0] for batch in batches]


def quantize_model(model: Path, batches: Sequence[DataBatch], directory: Path) -> dict[str, Path]:
    """Return the model that each quantizer makes, by name."""
    models = {"Burnish": run_burnish(model, [{"int8": {"activation_type": "uint16"}}], directory / "burnish", batches)}
    for index, (name, settings) in enumerate(PEER_SETTINGS.items()):
        models[name], reader = directory / f"peer{index}.onnx", CalibrationFeedReader(batches)
        config = get_qnn_qdq_config(model, reader, activation_type=quantization.QuantType.QUInt16, **settings)
        quantization.quantize(model, models[name], config)
    return models


def compare_models(source: Path, models: Mapping[str, Path], batches: Sequence[DataBatch], qnn_count: int) -> None:
    """Print the errors on the CPU, then on QNN for the first `qnn_count` of `batches`. With 0, QNN only compiles."""
    cpu_options = ort.SessionOptions()
    cpu_options.intra_op_num_threads = 1
    cpu_options.add_session_config_entry("session.disable_quant_qdq", "1")
    expected = run_model(source, batches, cpu_options)

    def describe_error(outputs: Sequence[Any]) -> str:
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(outputs, expected, strict=False)]
        return f"mean error {np.mean(errors):.4f} on {len(errors)} samples" if errors else "not run"

    for name, path in models.items():
        error = describe_error(run_model(path, batches, cpu_options))
        print(f"  {name:<32}CPU: {error}, {path.stat().st_size / 1e6:.1f} MB", flush=True)
    for name, path in models.items():
        options = create_session_options(create_session_config(TARGETS["qnn"], WHOLE_GRAPH_SETTINGS))
        try:
            result = f"every node taken, {describe_error(run_model(path, batches[:qnn_count], options))}"
        except Exception as rejection:
            result = f"rejected: {str(rejection)[:200]}"
        print(f"  {name:<32}QNN: {result}", flush=True)


def main() -> None:
    parser = create_peer_parser()
    parser.add_argument("--calibration-count", type=int, default=32)
    parser.add_argument("--holdout-count", type=int, default=16)
    parser.add_argument("--qnn-count", type=int, default=1, help="samples to run on QNN, whose emulator is slow")
    arguments = parse_data_arguments(__doc__, parser)
    jobs: dict[str, tuple[str, DataSpec, dict[str, Any]]] = {}
    count = arguments.calibration_count + arguments.holdout_count
    if arguments.images:
        spec = DataSpec(path=arguments.images, samples=count, image=ImageSpec(**IMAGE_PREPROCESSING))
        jobs["ResNet-50"] = arguments.resnet, spec, {"pixel_values": [1, 3, 224, 224]}
    if arguments.text:
        spec = DataSpec(path=arguments.text, samples=count, tokenizer=arguments.tokenizer)
        jobs["MiniLM"] = arguments.minilm, spec, {"batch_size": 1, "sequence_length": 64}
    for name, (location, spec, shapes) in jobs.items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            passes = [{"fix_shapes": shapes}, {"opset": {"version": 21}}, "cleanup", "fuse"]
            model = run_burnish(locate_model(location, Progress()), passes, directory / "fp32")
            batches = read_batches(spec, model, directory)
            models = quantize_model(model, batches[arguments.holdout_count :], directory)
            compare_models(model, models, batches[: arguments.holdout_count], arguments.qnn_count)


if __name__ == "__main__":
    main()

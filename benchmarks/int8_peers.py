"""Burnish's int8 beside ONNX Runtime's own quantizer, on data that neither of them saw.

    python benchmarks/int8_peers.py --images DIRECTORY --text SENTENCES.txt

ResNet-50 is set beside Olive's best setting, which is `quantize_static` with per-channel int8 weights and uint8
activations. MiniLM is set beside plain `quantize_dynamic`, and is given half of that model's error as its limit.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from hub_models import MODELS
from onnxruntime import quantization

import burnish
from burnish.engine.data.dataset import DataBatch
from burnish.engine.data.sources import open_data
from burnish.engine.data.spec import DataSpec, ImageSpec
from burnish.engine.models.locator import locate_model
from burnish.engine.models.reader import read_model
from burnish.engine.support.model_uri import Location
from burnish.engine.support.progress import Progress

IMAGE_PREPROCESSING: dict[str, Any] = {
    "resize": 256,
    "crop": 224,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
CALIBRATION_IMAGE_COUNT = 100
RESNET_LIMIT = 0.018


class CalibrationFeedReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Sequence[DataBatch]) -> None:
        self._feeds = (batch.feed for batch in batches)

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._feeds, None)


def read_batches(spec: DataSpec, model: Path, temporary_directory: Path) -> list[DataBatch]:
    dataset = open_data(spec, read_model(model), Path(tempfile.mkdtemp(dir=temporary_directory)), Progress())
    return [dataset[index] for index in range(len(dataset))]


def measure_models(
    models: Mapping[str, Path], batches: Sequence[DataBatch], threads: int
) -> dict[str, dict[str, float]]:
    """Run the models in turns on each batch. The first is the baseline. With one thread, time is CPU time."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    clock = time.process_time if threads == 1 else time.perf_counter
    sessions = {name: ort.InferenceSession(path, options) for name, path in models.items()}
    records: dict[str, list[tuple[Any, ...]]] = {name: [] for name in models}
    for batch in batches:
        baseline = None
        for name, session in sessions.items():
            start = clock()
            output = session.run(None, batch.feed)[0]
            seconds = clock() - start
            baseline = output if baseline is None else baseline
            is_correct = batch.labels is not None and output.argmax() == batch.labels[0]
            records[name].append((seconds, np.linalg.norm(output - baseline), np.linalg.norm(baseline), is_correct))
    columns = {name: np.array(rows, float).T for name, rows in records.items()}
    baseline_seconds = next(iter(columns.values()))[0]
    return {
        name: {
            "speedup": float(np.median(baseline_seconds / seconds)),
            "mean error": float(np.mean(errors / norms)),
            "error over all": float(np.linalg.norm(errors) / np.linalg.norm(norms)),
            **({"top-1": float(is_correct.mean())} if batches[0].labels else {}),
        }
        for name, (seconds, errors, norms, is_correct) in columns.items()
    }


def run_burnish(model: Path, data: Mapping[str, Any], limit: float, output: Path, threads: int) -> Path:
    start, cpu_start = time.perf_counter(), time.process_time()
    report = burnish.run(
        {
            "model": str(model),
            "target": {"provider": "cpu", "session": {"intra_op_num_threads": threads}},
            "data": data,
            "passes": ["cleanup", "int8"],
            "accuracy": {"relative_error": limit, "over": "mean"},
            "output": str(output),
        },
        cache=False,
    )
    seconds = f"{time.perf_counter() - start:.0f} s ({time.process_time() - cpu_start:.0f} s of CPU)"
    print(f"Burnish, with a limit of {limit:.3g}, in {seconds}: {report.rows[-1].summary}")
    return output / "model.onnx"


def print_results(title: str, results: Mapping[str, Mapping[str, float]]) -> None:
    print(title)
    for name, metrics in results.items():
        print(f"  {name:<36}" + "   ".join(f"{key} {value:.4g}" for key, value in metrics.items()))


def benchmark_resnet(model: Path, images: Path, temporary_directory: Path, threads: int) -> None:
    batches = read_batches(DataSpec(path=images, image=ImageSpec(**IMAGE_PREPROCESSING)), model, temporary_directory)
    calibration_indices = range(0, len(batches), max(len(batches) // CALIBRATION_IMAGE_COUNT, 2))[
        :CALIBRATION_IMAGE_COUNT
    ]
    calibration_batches = [batches[index] for index in calibration_indices]
    holdout_batches = [batch for index, batch in enumerate(batches) if index not in calibration_indices]
    directory = Path(tempfile.mkdtemp(dir=temporary_directory))
    for index, batch in enumerate(calibration_batches):
        shutil.copy(batch.image_paths[0], directory / f"{index:03}{batch.image_paths[0].suffix}")
    burnish_model = run_burnish(
        model,
        {"path": str(directory), "image": IMAGE_PREPROCESSING},
        RESNET_LIMIT,
        temporary_directory / "resnet",
        threads,
    )
    peers = {
        "Olive's best setting": quantization.QuantType.QInt8,
        "the same, uint8 weights": quantization.QuantType.QUInt8,
    }
    models = {"fp32": model, "Burnish": burnish_model}
    for name, weight_type in peers.items():
        models[name] = temporary_directory / f"resnet-{weight_type}.onnx"
        quantization.quantize_static(
            model,
            models[name],
            CalibrationFeedReader(calibration_batches),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=weight_type,
        )
    print_results(f"ResNet-50 on {len(holdout_batches)} other images", measure_models(models, holdout_batches, threads))


def benchmark_minilm(model: Path, tokenizer: Location, text: Path, temporary_directory: Path, threads: int) -> None:
    lines = text.read_text(encoding="utf-8").splitlines()
    split_files = [temporary_directory / "calibration.txt", temporary_directory / "holdout.txt"]
    for start, split_file in enumerate(split_files):
        split_file.write_text("\n".join(lines[start::2]), encoding="utf-8")
    calibration_batches, holdout_batches = (
        read_batches(DataSpec(path=split_file, tokenizer=tokenizer), model, temporary_directory)
        for split_file in split_files
    )
    models = {"fp32": model, "quantize_dynamic": temporary_directory / "minilm-plain.onnx"}
    quantization.quantize_dynamic(model, models["quantize_dynamic"])
    limit = measure_models(models, calibration_batches, threads)["quantize_dynamic"]["mean error"] / 2
    data = {"path": str(split_files[0]), "tokenizer": tokenizer}
    models["Burnish"] = run_burnish(model, data, limit, temporary_directory / "minilm", threads)
    print_results(f"MiniLM on {len(holdout_batches)} other sentences", measure_models(models, holdout_batches, threads))


def create_peer_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--resnet", default=MODELS["ResNet-50"])
    parser.add_argument("--minilm", default=MODELS["MiniLM"])
    parser.add_argument("--tokenizer", default="hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")
    return parser


def parse_data_arguments(description: str | None, options: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse `options`, and `--images` and `--text`, of which one is required."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, parents=[options])
    parser.add_argument("--images", type=Path, help="ImageNet photographs, with a labels.csv for top-1")
    parser.add_argument("--text", type=Path, help="English sentences, one a line")
    arguments = parser.parse_args()
    if not arguments.images and not arguments.text:
        parser.error("give --images, --text or both")
    return arguments


def main() -> None:
    parser = create_peer_parser()
    parser.add_argument("--threads", type=int, default=0, help="0 lets ONNX Runtime choose")
    arguments = parse_data_arguments(__doc__, parser)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.images:
            model = locate_model(arguments.resnet, Progress())
            benchmark_resnet(model, arguments.images, Path(temporary_directory), arguments.threads)
        if arguments.text:
            model = locate_model(arguments.minilm, Progress())
            benchmark_minilm(model, arguments.tokenizer, arguments.text, Path(temporary_directory), arguments.threads)


if __name__ == "__main__":
    main()

"""fp16 from Burnish and from its peers' converters, evaluated on WebGPU. Prints the tables of docs/fp16.md.

    python benchmarks/fp16_peers.py --images DIRECTORY [MODEL...]

It needs Burnish's `export` and `webgpu` extras. DIRECTORY holds at least 12 photographs. Every error is measured
on inputs that no conversion saw: other photographs, real sentences, or phonemes from another seed.
"""

import argparse
import importlib.util
import runpy
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from hub_models import MODELS, fetch_model_path
from onnxconverter_common import float16
from processes import print_header, print_row

import burnish

SENTENCES = (
    "The ferry leaves at seven, unless the fog is too thick.",
    "Why does bread rise faster in a warm kitchen?",
    "She paid 1,250 euros for a second-hand piano in 2019.",
    "Turn left after the bridge and follow the river north.",
)
PREPROCESSING = {"resize": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SEARCH_IMAGE_COUNT, HOLDOUT_IMAGE_COUNT = 8, 4
NO_TIMING = {"latency.seconds": 0}


@dataclass(frozen=True)
class Fp16BenchmarkCase:
    name: str
    data: Mapping[str, Any] | None
    """What Burnish is given. None makes it generate inputs."""
    holdout: Mapping[str, Any]
    accuracy: Mapping[str, float] = field(default_factory=dict)


def make_cases(images: Path, directory: Path) -> list[Fp16BenchmarkCase]:
    image_files = sorted(images.glob("*.jpg"))
    search_directory, holdout_directory = directory / "search", directory / "holdout"
    for split_directory, files in (
        (search_directory, image_files[:SEARCH_IMAGE_COUNT]),
        (holdout_directory, image_files[-HOLDOUT_IMAGE_COUNT:]),
    ):
        split_directory.mkdir()
        for file in files:
            shutil.copy(file, split_directory)
    text = directory / "sentences.txt"
    text.write_text("\n".join(SENTENCES), encoding="utf-8")

    def create_text_data(name: str) -> dict[str, Any]:
        return {"path": text, "tokenizer": "/".join(MODELS[name].split("/")[:4])}

    return [
        Fp16BenchmarkCase(
            "ResNet-50",
            {"path": search_directory, "image": PREPROCESSING},
            {"path": holdout_directory, "image": PREPROCESSING},
        ),
        Fp16BenchmarkCase("MiniLM", None, create_text_data("MiniLM")),
        Fp16BenchmarkCase("SmolLM2", None, create_text_data("SmolLM2")),
        Fp16BenchmarkCase("Piper", None, {"seed": 1, "samples": 4}, {"relative_error": 0.02}),
    ]


def convert_with_onnxconverter(model: onnx.ModelProto) -> onnx.ModelProto:
    return float16.convert_float_to_float16(model, keep_io_types=True)


def convert_with_onnxruntime(model: onnx.ModelProto) -> onnx.ModelProto:
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    convert = runpy.run_path(str(package / "transformers/float16.py"))["convert_float_to_float16"]
    return convert(model, min_positive_val=1e-7, max_finite_val=1e4, keep_io_types=True)


def measure_webgpu_error(case: Fp16BenchmarkCase, candidate: Path, *, simulate: bool = False) -> str:
    """The relative error of the worst sample, or what went wrong instead."""
    try:
        report = burnish.compare(
            fetch_model_path(case.name),
            candidate,
            data=case.holdout,
            target="webgpu",
            simulate=simulate,
            overrides=NO_TIMING,
        )
    except burnish.BurnishError:
        return "does not load"
    if (accuracy := report.rows[-1].accuracy) is None:
        return "does not load"
    output = accuracy.outputs[0]
    if output.changed_shapes or output.new_non_finite:
        return "wrong length" if output.changed_shapes else "NaN or inf"
    return f"{output.metrics['relative_error'].worst:.2g}"


def measure_peer_error(
    case: Fp16BenchmarkCase, convert: Callable[[onnx.ModelProto], onnx.ModelProto], directory: Path
) -> str:
    with warnings.catch_warnings(action="ignore"):
        try:
            onnx.save(convert(onnx.load(fetch_model_path(case.name))), directory / "peer.onnx")
        except Exception as error:  # A peer's crash is a result.
            return f"raises {type(error).__name__}"
    return measure_webgpu_error(case, directory / "peer.onnx")


def run_burnish(case: Fp16BenchmarkCase, target: str, directory: Path) -> tuple[list[str], Path]:
    """The fraction of MACs in fp16, the size, the number of trial models and the error, with the model."""
    output = directory / f"{case.name}-{target}"
    recipe = {"model": fetch_model_path(case.name), "passes": ["fp16"], "target": target, "accuracy": case.accuracy}
    report = burnish.run(recipe, data=case.data, output=output, overrides=NO_TIMING)
    if not report.passed:
        raise SystemExit(f"{case.name} did not pass on {target}: {report.reasons}")
    row, model = report.result, output / "model.onnx"
    size = row.size_bytes / report.source.size_bytes
    fraction, trials = row.shares["multiply_adds_in_fp16"], row.counts["trial_models"]
    return [f"{fraction:.1%}", f"{size:.3f}", str(trials), measure_webgpu_error(case, model)], model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("models", nargs="*", help="Some of ResNet-50, MiniLM, SmolLM2 and Piper. By default all.")
    options = parser.parse_args()
    burnish_columns = ("MACs in fp16", "Size", "Trial models", "Error")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        cases = [case for case in make_cases(options.images, directory) if case.name in (options.models or MODELS)]
        print_header("Model", "onnxconverter-common", "ONNX Runtime's converter", "Burnish", *burnish_columns[:-1])
        for case in cases:
            peers = [
                measure_peer_error(case, converter, directory)
                for converter in (convert_with_onnxconverter, convert_with_onnxruntime)
            ]
            *summary_cells, error = run_burnish(case, "cpu", directory)[0]
            print_row(case.name, *peers, error, *summary_cells)
        print()
        print_header("Model", *burnish_columns, "Error by `--simulate`")
        for case in cases:
            cells, model = run_burnish(case, "webgpu", directory)
            print_row(case.name, *cells, measure_webgpu_error(case, model, simulate=True))


if __name__ == "__main__":
    main()

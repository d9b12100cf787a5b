"""Burnish beside its peers, as whole processes, interleaved. Prints the tables of docs/performance.md.

    python benchmarks/peers.py --images DIRECTORY --olive-python PATH

It needs Burnish's `export` extra, onnxsim, onnxslim and onnxscript. DIRECTORY holds ImageNet photographs and a
labels.csv with the columns file and label.
Olive needs an environment of its own; without one, its rows are left out.
"""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path

from hub_models import MODELS, fetch_model_path
from processes import BURNISH, ProcessCommand, ProcessCost, print_header, print_row, run_interleaved

IMAGE_COUNT = 64
PEER_TIMEOUT_SECONDS = 30

# A peer that is stopped counts as finished, so its ratio is a lower bound.
TIMEOUT_SCRIPT = f"""
import os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
signal.alarm({PEER_TIMEOUT_SECONDS})
"""

# The module is run by its path, as importing its package would add seconds that the converter does not need.
RUNTIME_CONVERTER_SCRIPT = """
import importlib.util, pathlib, runpy, sys, onnx
package = pathlib.Path(importlib.util.find_spec("onnxruntime").origin).parent
convert = runpy.run_path(str(package / "transformers/float16.py"))["convert_float_to_float16"]
onnx.save(convert(onnx.load(sys.argv[1]), keep_io_types=True), "peer.onnx")
"""
SIMPLIFIER_SCRIPTS = {
    "onnxsim": "import sys, onnx, onnxsim; onnx.save(onnxsim.simplify(sys.argv[1])[0], 'peer.onnx')",
    "onnxslim": "import sys, onnxslim; onnxslim.slim(sys.argv[1], 'peer.onnx')",
}
FUSION_SCRIPTS = {
    "ONNX Runtime's optimizer": """
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]), opt_level=0).save_model_to_file("peer.onnx")
""",
    "onnxscript": """
from onnxscript import ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
ir.save(optimize_for_ort(ir.load(sys.argv[1]))[0], "peer.onnx")
""",
}


def print_comparison(job: str, ours: ProcessCost, peer: str, theirs: ProcessCost) -> None:
    print_row(
        job, ours, peer, theirs, f"{theirs.seconds / ours.seconds:.1f}x", f"{ours.megabytes / theirs.megabytes:.2f}"
    )


def create_no_eval_command(model: str, pass_name: str, directory: Path) -> ProcessCommand:
    recipe = directory / f"{pass_name}.yaml"
    recipe.write_text(json.dumps({"model": str(fetch_model_path(model)), "passes": [pass_name]}))
    return ProcessCommand([*BURNISH, "run", recipe, "--no-eval"], stale_directories=[directory / "out"])


def select_models(options: argparse.Namespace, *names: str) -> list[str]:
    return [name for name in names if name in options.models]


def benchmark_fp16(directory: Path, options: argparse.Namespace) -> None:
    for model in select_models(options, "ResNet-50", "Kokoro", "ViT-B/16", "BERT-base", "GPT-2", "SmolLM2"):
        peer = ProcessCommand([sys.executable, "-c", RUNTIME_CONVERTER_SCRIPT, fetch_model_path(model)])
        ours, theirs = run_interleaved(
            [create_no_eval_command(model, "fp16", directory), peer], directory, options.repeats
        )
        print_comparison(f"`fp16`, `--no-eval`: {model}", ours, "ONNX Runtime's converter", theirs)


def compare_with_fastest_peer(
    pass_name: str, model: str, scripts: dict[str, str], directory: Path, repeats: int, *arguments: object
) -> None:
    peers = [
        ProcessCommand([sys.executable, "-c", TIMEOUT_SCRIPT + script, fetch_model_path(model), *arguments])
        for script in scripts.values()
    ]
    ours, *costs = run_interleaved([create_no_eval_command(model, pass_name, directory), *peers], directory, repeats)
    name, theirs = min(zip(scripts, costs, strict=True), key=lambda pair: pair[1].seconds)
    name = "all stopped unfinished" if theirs.seconds >= PEER_TIMEOUT_SECONDS else name
    print_comparison(f"`{pass_name}`, `--no-eval`: {model}", ours, name, theirs)


def benchmark_cleanup(directory: Path, options: argparse.Namespace) -> None:
    for model in select_models(options, "MiniLM", "DINOv2", "Piper", "Kokoro", "ViT-B/16", "BERT-base", "SmolLM2"):
        compare_with_fastest_peer("cleanup", model, SIMPLIFIER_SCRIPTS, directory, options.repeats)


def benchmark_fuse(directory: Path, options: argparse.Namespace) -> None:
    arguments = {"BERT-base": ("bert", 12, 768), "SmolLM2": ("gpt2", 9, 576)}
    for model in select_models(options, *arguments):
        compare_with_fastest_peer("fuse", model, FUSION_SCRIPTS, directory, options.repeats, *arguments[model])


def copy_image_subset(source: Path, directory: Path) -> Path:
    with (source / "labels.csv").open(newline="") as file:
        rows = list(csv.reader(file))[: IMAGE_COUNT + 1]
    directory.mkdir()
    for name, _ in rows[1:]:
        shutil.copyfile(source / name, directory / name)
    (directory / "labels.csv").write_text("".join(f"{name},{label}\n" for name, label in rows))
    return directory


def create_olive_workflow(model: Path, images: Path) -> dict:
    accuracy = {"name": "accuracy_score", "priority": 1, "metric_config": {"task": "multiclass", "num_classes": 1000}}
    data = {
        "name": "photographs",
        "user_script": str(Path(__file__).with_name("olive_script.py").absolute()),
        "load_dataset_config": {"type": "load_labelled_images", "directory": str(images)},
        "post_process_data_config": {"type": "predict_class"},
    }
    metrics = [
        {"name": "accuracy", "type": "accuracy", "data_config": "photographs", "sub_types": [accuracy]},
        {
            "name": "latency",
            "type": "latency",
            "data_config": "photographs",
            "sub_types": [{"name": "avg", "priority": 2}],
        },
    ]
    return {
        "input_model": {"type": "ONNXModel", "model_path": str(model)},
        "data_configs": [data],
        "evaluator": {"metrics": metrics},
        "passes": {
            "cleanup": {"type": "OnnxPeepholeOptimizer"},
            "fp16": {"type": "OnnxFloatToFloat16", "keep_io_types": True},
        },
        "cache_dir": "olive-cache",
        "output_dir": "olive-out",
    }


def benchmark_recipe(directory: Path, options: argparse.Namespace) -> None:
    if not (options.images and options.olive_python):
        return
    model, images = fetch_model_path("ResNet-50"), copy_image_subset(options.images, directory / "images")
    (directory / "olive.json").write_text(json.dumps(create_olive_workflow(model, images)))
    # Both report top-1 and neither is held to it. Burnish keeps its limit on the relative error.
    ours = [*BURNISH, "run", "resnet50-fp16", "--model", model, "--data", images, "--set", "accuracy.top1_drop="]
    theirs = [options.olive_python.absolute(), "-m", "olive", "run", "--config", "olive.json"]
    for job, caches in (("empty cache", ("cache", "olive-cache")), ("again, from the cache", ("out", "olive-out"))):
        commands = [
            ProcessCommand(arguments, [directory / cache])
            for arguments, cache in zip((ours, theirs), caches, strict=True)
        ]
        burnish_cost, olive_cost = run_interleaved(commands, directory, options.repeats)
        print_comparison(
            f"ResNet-50: `cleanup`, `fp16`, {IMAGE_COUNT} images, latency; {job}", burnish_cost, "Olive", olive_cost
        )


def benchmark_start_up(directory: Path, options: argparse.Namespace) -> None:
    (directory / "typo.yaml").write_text("model: model.onnx\npasses: [fp61]\n")
    jobs = {
        "`--help`": ProcessCommand([*BURNISH, "--help"]),
        "`list`": ProcessCommand([*BURNISH, "list"]),
        "a recipe with a typo": ProcessCommand([*BURNISH, "run", "typo.yaml"], exit_code=2),
    }
    for job, cost in zip(jobs, run_interleaved(list(jobs.values()), directory, options.repeats), strict=True):
        print_row(job, f"{cost.seconds:.2f} s", "", "", "", "")


def main() -> None:
    jobs = {
        job.__name__.removeprefix("benchmark_"): job
        for job in (benchmark_recipe, benchmark_fp16, benchmark_cleanup, benchmark_fuse, benchmark_start_up)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--olive-python", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=jobs, nargs="+", default=list(jobs))
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    options = parser.parse_args()
    print_header("Job", "Burnish", "Peer", "Its cost", "Faster by", "Memory ratio")
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            jobs[name](Path(directory), options)


if __name__ == "__main__":
    main()

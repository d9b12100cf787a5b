"""The commands that have no peer, as whole processes, beside the time that ONNX Runtime needs for their work.

    python benchmarks/commands.py

It needs Burnish's `export` extra. The inputs are generated.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hub_models import MODELS, fetch_model_path
from processes import BURNISH, ProcessCommand, print_header, print_row, run_interleaved, run_once

APPLY_SCRIPT = "import sys, burnish; burnish.apply(sys.argv[1], ['cleanup', 'fp16'])"
HTML_REPORT_SCRIPT = """
import burnish
from burnish.engine.rendering.html_report import render_page
render_page(burnish.load_report("out/compare/rejected"))
"""


def iter_commands(model: Path, directory: Path) -> Iterator[tuple[str, ProcessCommand]]:
    (directory / "fp16.yaml").write_text(json.dumps({"model": str(model), "passes": ["fp16"], "output": "fp16"}))
    run_once(ProcessCommand([*BURNISH, "run", "fp16.yaml", "--no-eval"]), directory)
    compare = [*BURNISH, "compare", model, "fp16/model.onnx", "--set"]
    yield "`compare` with fp16", ProcessCommand([*compare, "accuracy.relative_error=10"])
    yield "the same, missing a limit", ProcessCommand([*compare, "accuracy.relative_error=1e-9"], exit_code=1)
    yield "its page, from `report.json`", ProcessCommand([sys.executable, "-c", HTML_REPORT_SCRIPT])
    yield "`inspect --target coreml`", ProcessCommand([*BURNISH, "inspect", model, "--target", "coreml"])
    yield "`profile`", ProcessCommand([*BURNISH, "profile", model])
    yield "`optimize`", ProcessCommand([*BURNISH, "optimize", model, "--no-cache"])
    yield "`burnish.apply`: `cleanup`, `fp16`", ProcessCommand([sys.executable, "-c", APPLY_SCRIPT, model])


def measure_runtime_seconds(command: ProcessCommand, directory: Path) -> list[float]:
    """The seconds of loading and of inference, from one more run."""
    timer_command = [sys.executable, Path(__file__).with_name("runtime_clock.py").absolute(), "times.json"]
    run_once(ProcessCommand([*timer_command, *command.arguments[1:]], exit_code=command.exit_code), directory)
    return json.loads((directory / "times.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=["MiniLM", "DINOv2", "SmolLM2"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_header("Model", "Job", "Whole process", "Of that, inference", "Loading sessions")
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            for job, command in iter_commands(fetch_model_path(name), directory):
                (cost,), (load_seconds, inference_seconds) = (
                    run_interleaved([command], directory, options.repeats),
                    measure_runtime_seconds(command, directory),
                )
                print_row(
                    name,
                    job,
                    cost,
                    *(f"{seconds:.1f} s" if seconds else "" for seconds in (inference_seconds, load_seconds)),
                )


if __name__ == "__main__":
    main()

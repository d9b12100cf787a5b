"""Print a digest of the model that each of a few recipes writes, to show that a refactoring changes no byte.

python benchmarks/written_models.py [MODEL.onnx ...] > before.txt
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import burnish

DEMO = Path(__file__).parent.parent / "recipes/demo"
EVALUATED_PIPELINES = (["cleanup", "fp16"], ["cleanup", "int8"], [{"int8": {"mode": "dynamic", "aim": "size"}}])
UNEVALUATED_PIPELINES = (["cleanup"], ["cleanup", "fp16"], [{"opset": 20}], [{"conv_transpose": {"mode": "subpixel"}}])


def print_digest(model: Path, passes: list, **keywords: object) -> None:
    with tempfile.TemporaryDirectory() as directory:
        burnish.run({"model": str(model), "passes": passes}, output=directory, cache=False, **keywords)
        (written,) = Path(directory).rglob("*.onnx")
        print(hashlib.sha256(written.read_bytes()).hexdigest()[:16], model.parent.name, passes)


def main() -> None:
    for passes in EVALUATED_PIPELINES:
        print_digest(DEMO / "digits.onnx", passes, data=str(DEMO / "digits.npz"), simulate=True)
    for model in (DEMO / "digits.onnx", *map(Path, sys.argv[1:])):
        for passes in UNEVALUATED_PIPELINES:
            print_digest(model, passes, evaluate=False)


if __name__ == "__main__":
    main()

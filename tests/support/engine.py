"""Small models on disk, and the command line run in this process."""

import json
from pathlib import Path

import numpy as np
import onnx
import yaml
from click.testing import CliRunner

import burnish
from burnish.cli import burnish as group
from support.models import parse_model, random_normal

FAST_LATENCY_SECTION = {"seconds": 0}
"""A `latency` section that times only a few rounds."""


def save_model(proto, path="model.onnx"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, str(path))
    return Path(path).absolute()


def create_dense_model(seed=1):
    """Two layers, with an Identity for `cleanup` to remove."""
    text = """g (float[batch,32] x) => (float[batch,10] y) {
        h = MatMul(x, w)
        same = Identity(h)
        bent = Relu(same)
        y = MatMul(bent, v)
    }"""
    return parse_model(text, w=random_normal(seed, 32, 32, scale=0.2), v=random_normal(seed + 1, 32, 10, scale=0.2))


def create_overflowing_model():
    """sqrt(x * x), which is inf in fp16 at x = 300."""
    return parse_model("""g (float[batch,4] x) => (float[batch,4] y) {
        [square] squares = Mul(x, x)
        [root] y = Sqrt(squares)
    }""")


def save_arrays(path="data.npz", **arrays):
    np.savez(path, **(arrays or {"x": random_normal(0, 6, 32)}))
    return Path(path).absolute()


def create_recipe(**overrides):
    """A recipe for `dense` in the working directory, whose model and data are written if they are not there."""
    if "model" not in overrides and not Path("model.onnx").exists():
        save_model(create_dense_model())
    if "data" not in overrides and not Path("data.npz").exists():
        save_arrays()
    return {
        "model": "model.onnx",
        "data": "data.npz",
        "passes": ["cleanup"],
        "latency": FAST_LATENCY_SECTION,
        "output": "out",
    } | overrides


def run_recipe(cache=False, **overrides):
    return burnish.run(create_recipe(**overrides), cache=cache)


def write_recipe(path="recipe.yaml", **overrides):
    Path(path).write_text(yaml.safe_dump(create_recipe(**overrides)), encoding="utf-8")
    return str(path)


def invoke_cli(*arguments):
    result = CliRunner().invoke(group, [str(argument) for argument in arguments], catch_exceptions=False)
    assert "unexpectedly" not in result.stderr, result.stderr
    return result


def invoke_cli_json(*arguments):
    result = invoke_cli(*arguments, "--json")
    return result.exit_code, json.loads(result.stdout)


def read_directory_contents(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()
    }


SCALING_PASS_SOURCE = '''
from dataclasses import dataclass, field

import onnx_ir as ir

import burnish


@dataclass(frozen=True, kw_only=True)
class Scale(burnish.Pass):
    """Multiply the weight v."""

    name = "scale"
    exact = {exact}
    factor: float = field(default=1.0, metadata=burnish.doc("The factor.", minimum=0))

    def run(self, model, context):
        weight = model.graph.initializers["v"]
        weight.const_value = ir.tensor(weight.const_value.numpy() * self.factor)
        return burnish.Outcome(model, changed=True, summary="scaled")
'''


def create_scaling_pass(factor, *, exact=False, **options):
    """A user's pass that puts a known relative error on `dense`."""
    file = Path("exact_scale.py" if exact else "scale.py")
    if not file.exists():
        file.write_text(SCALING_PASS_SOURCE.format(exact=exact), encoding="utf-8")
    return {f"{file}:Scale": {"factor": factor, **options}}

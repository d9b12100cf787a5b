"""Real backends for tests: markers that skip with the reason where one is missing, and small helpers."""

from functools import cache

import onnx
import onnxruntime as ort
import pytest

from burnish.engine.runtime.availability import format_install_command, has_package, require_target
from burnish.engine.support.errors import TargetError
from burnish.engine.targets.registry import TARGETS
from support.models import parse_model, random_normal

WEBGPU, QNN, TENSORRT_RTX = TARGETS["webgpu"], TARGETS["qnn"], TARGETS["tensorrt-rtx"]


@cache
def get_skip_reason(name):
    """Why the target cannot run here, or None if it can."""
    try:
        require_target(TARGETS[name])
    except TargetError as error:
        return " ".join(str(error).splitlines()[:-1])
    return None


def _create_skip_marker(name):
    # A condition given as text is evaluated only when a marked test is about to run, so collecting starts no provider.
    return pytest.mark.skipif(
        f"__import__('support.targets').targets.get_skip_reason({name!r}) is not None",
        reason=f"needs {format_install_command(TARGETS[name].package)} and {TARGETS[name].required_hardware}",
    )


requires_runtime_1_32 = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32),
    reason="older ONNX Runtimes treat this edge case otherwise",
)
needs_webgpu = _create_skip_marker("webgpu")
needs_qnn = _create_skip_marker("qnn")
needs_tensorrt_rtx_compiler = pytest.mark.skipif(
    not has_package(TENSORRT_RTX.compiler),
    reason=f"needs NVIDIA's compiler: {format_install_command(TENSORRT_RTX.compiler)}",
)


def save_with_external_data(proto, directory, name="model.onnx"):
    """The path of the model, written with its larger weights as external data, as the engine stages models."""
    path, copy = directory / name, onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=f"{name}.data")
    return path


def create_small_network(batch=1):
    """A convolution and a dense layer, which every backend fully supports."""
    return parse_model(
        f"""net (float[{batch}, 3, 8, 8] x) => (float[{batch}, 4] y) {{
            [conv] a = Conv(x, w)
            [relu] b = Relu(a)
            [flatten] c = Flatten(b)
            [dense] y = MatMul(c, v)
        }}""",
        w=random_normal(0, 4, 3, 3, 3),
        v=random_normal(1, 144, 4),
    )


def create_partitioned_network():
    """The same with a Hardmax in the middle, which WebGPU and QNN leave to the CPU."""
    return parse_model(
        """net (float[1, 3, 8, 8] x) => (float[1, 4] y) {
            [conv] a = Conv(x, w)
            [pick] b = Hardmax(a)
            [flatten] c = Flatten(b)
            [dense] y = MatMul(c, v)
        }""",
        w=random_normal(0, 4, 3, 3, 3),
        v=random_normal(1, 144, 4),
    )


def create_image_feed(seed=2, batch=1):
    return {"x": random_normal(seed, batch, 3, 8, 8)}

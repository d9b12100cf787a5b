"""Adding a target takes one registry entry and, optionally, one rule set. `TOY` is a complete example."""

import ast
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.targets.registry import CPU, TARGETS, PackageRequirement, Target, find_target
from burnish.engine.targets.rules.common import SupportRuleSet
from burnish.passes.capabilities import QuantizationSupport, UnsupportedReason
from support.errors import raises_code
from support.int8 import create_image_feeds, create_residual_network
from support.models import to_ir
from support.targets import create_image_feed, create_partitioned_network, create_small_network, save_with_external_data


def reject_fp16_kernel(node):
    yield UnsupportedReason(f"Toy's fp16 {node.op_type} is incorrect", "fp16_kernel", fatal=True)


TOY_RULES = SupportRuleSet(
    display_name="Toy", unsupported_operators=frozenset({"Hardmax"}), fp16_rules={"MatMul": reject_fp16_kernel}
)
TOY = Target(
    name="toy",
    provider="ToyNpuExecutionProvider",
    summary="a target for tests",
    package=PackageRequirement("toy-plugin", "toy_plugin"),
    accumulates_fp16=True,
    quantization=QuantizationSupport(activation_type="int8", symmetric=True, supports_dynamic=False),
    rules=f"{__name__}:TOY_RULES",
    options={"use_turbo": True},
)


@pytest.fixture(autouse=True)
def register_toy_target(monkeypatch):
    monkeypatch.setitem(TARGETS, TOY.name, TOY)


def simulate_on_toy(model, passes):
    feeds = [create_image_feed(seed) for seed in range(8)]
    return burnish.apply(model, passes, feeds=feeds, target="toy", simulate=True)


def test_target_is_found_by_its_name_and_its_provider():
    assert find_target("toy") is find_target("ToyNpu") is find_target(TOY.provider) is TOY


def test_missing_package_is_reported():
    with raises_code("target_unavailable", match='pip install "toy-plugin"'):
        burnish.apply(create_small_network(), [], target="toy")


def test_inspect_applies_the_rules(tmp_path):
    result = burnish.inspect(save_with_external_data(create_partitioned_network(), tmp_path), target="toy").target
    assert (result.answered_by, result.partitions) == ("rules", 2)
    assert [issue.nodes for issue in result.obstacles] == [("pick",)]


def test_run_predicts_placement_and_writes_the_session_settings(tmp_path):
    model, output = save_with_external_data(create_partitioned_network(), tmp_path), tmp_path / "out"
    report = burnish.run({"model": str(model), "target": "toy", "passes": ["cleanup"]}, simulate=True, output=output)
    assert report.result.placement.cpu_nodes == ("pick",)
    assert json.loads((output / "settings.json").read_text())["provider"] == TOY.provider
    assert "'use_turbo': '1'" in (output / "open_model.py").read_text()


def test_fp16_avoids_the_faulty_kernel():
    model = to_ir(onnx.shape_inference.infer_shapes(simulate_on_toy(create_small_network(), ["fp16"]).model))
    dtypes = {node.op_type: node.inputs[0].dtype.numpy() for node in model.graph}
    assert (dtypes["Conv"], dtypes["MatMul"]) == (np.float16, np.float32)


def test_cpu_target_avoids_the_faulty_kernel_for_portability(monkeypatch):
    matmul = to_ir(create_small_network()).graph[-1]
    assert CPU.has_fp16_kernel_bug(matmul)
    monkeypatch.setitem(TARGETS, TOY.name, replace(TOY, rules=None))
    assert not CPU.has_fp16_kernel_bug(matmul)


def test_int8_follows_the_quantization_support():
    graph = burnish.apply(
        create_residual_network(), ["int8"], feeds=create_image_feeds(), target="toy", simulate=True
    ).model.graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [initializers[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {(point.dtype.name, point.item()) for point in zero_points} == {("int8", 0)}
    with pytest.raises(burnish.PassError, match="toy"):
        simulate_on_toy(create_small_network(), [{"int8": {"mode": "dynamic"}}])


def test_no_source_module_compares_a_target_with_a_name():
    root, comparisons = Path(__file__).parents[3], []
    for path in (*root.glob("engine/**/*.py"), *root.glob("passes/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_compare = isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(("target", "target.name"))
            if is_compare and any(isinstance(part, ast.Constant) and part.value in TARGETS for part in ast.walk(node)):
                comparisons.append(f"{path}:{node.lineno}")
    assert comparisons == []

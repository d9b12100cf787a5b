"""Verdicts, placement limits and written settings follow each provider's real behaviour."""

import json
import subprocess
import sys

import numpy as np
import pytest

import burnish
from burnish.engine.runtime.compiler import compile_model
from burnish.engine.runtime.device_session import DeviceSession
from burnish.engine.targets.pipelines import list_compatibility_passes, list_shape_passes
from burnish.engine.targets.registry import TARGETS
from burnish.engine.targets.spec import TargetSpec
from burnish.passes import FixShapes, Opset
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu, to_ir
from support.targets import (
    QNN,
    create_image_feed,
    create_partitioned_network,
    create_small_network,
    needs_qnn,
    needs_webgpu,
    save_with_external_data,
)

OVERFLOW_MODEL = parse_model(
    "g (float[4,16] x) => (float[4,16] y) { s = Mul(x, x)  r = Sqrt(s)  y = MatMul(r, w) }",
    w=random_normal(0, 16, 16, scale=0.25),
)
OVERFLOW_FEED = {"x": 400 + random_normal(1, 4, 16, scale=20)}


@pytest.fixture
def run_model(tmp_path):
    def run_passes(model, feed, target, passes=(), simulate=True, **sections):
        recipe = {"model": save_with_external_data(model, tmp_path), "passes": list(passes), "target": target}
        recipe |= {"latency": {"seconds": 0}, **sections}
        return burnish.run(recipe, feeds=[feed], simulate=simulate, output=tmp_path / "out", cache=False)

    return run_passes


@pytest.mark.parametrize("passes", [[], ["fp16"]])
@pytest.mark.parametrize("simulate", [True, pytest.param(False, marks=needs_qnn)])
def test_qnn_fails_a_model_that_overflows_in_fp32_nodes(run_model, passes, simulate):
    report = run_model(OVERFLOW_MODEL, OVERFLOW_FEED, "qnn", passes, simulate)
    assert report.exit_code == 1
    assert any("keeping a node in fp32 cannot" in note for note in report.notes)
    assert report.target.arithmetic is None if simulate else report.target.arithmetic.fp32_format == "fp16"


@pytest.mark.parametrize(
    ("target", "passes", "passed"),
    [
        ("openvino", [], False),
        ({"provider": "openvino", "options": {"device_type": "CPU"}}, [], True),
        ("tensorrt", [], True),
        ("tensorrt", ["fp16"], False),
        ("tensorrt-rtx", ["fp16"], True),
        ("cuda", ["fp16"], True),
    ],
)
def test_simulation_lowers_fp32_nodes_where_the_provider_does(run_model, target, passes, passed):
    assert run_model(OVERFLOW_MODEL, OVERFLOW_FEED, target, passes).passed == passed


@pytest.mark.parametrize(("options", "is_rounded"), [({}, True), ({"use_tf32": False}, False)])
def test_cuda_is_simulated_with_its_default_tf32(run_model, options, is_rounded):
    accuracy = run_model(OVERFLOW_MODEL, OVERFLOW_FEED, {"provider": "cuda", "options": options}).source.accuracy
    assert (accuracy.relative_error.worst > 1e-4) == ("tf32" in str(accuracy.witness)) == is_rounded


@pytest.mark.parametrize(
    ("target", "passes", "expected"),
    [
        ("coreml", [], {"ModelFormat": "MLProgram"}),
        ("cuda", ["fp16"], {"use_tf32": "0", "enable_cuda_graph": "0"}),
        ("cuda", [], {"enable_cuda_graph": "0"}),
        ("tensorrt", ["fp16"], {"trt_fp16_enable": "true", "trt_cuda_graph_enable": "false"}),
    ],
)
def test_settings_hold_the_options_that_the_model_needs(run_model, tmp_path, target, passes, expected):
    assert run_model(create_small_network(), create_image_feed(), target, passes).passed
    settings = json.loads((tmp_path / "out" / "settings.json").read_text())
    assert settings["options"] == expected
    snippet = (tmp_path / "out" / "open_model.py").read_text()
    assert all(f"{key!r}: {value!r}" in snippet for key, value in expected.items())
    assert ("CUDAExecutionProvider" in settings.get("fallback_providers", ())) == (target == "tensorrt")


@pytest.mark.parametrize("simulate", [True, pytest.param(False, marks=needs_webgpu)])
@pytest.mark.parametrize(
    ("limits", "failure"),
    [
        ({"max_cpu_nodes": 0}, "CPU node count is 1 (pick)"),
        ({"max_partitions": 1}, "partition count is 2"),
        ({"max_cpu_nodes": 1, "max_partitions": 2}, None),
    ],
)
def test_placement_limits(run_model, simulate, limits, failure):
    report = run_model(create_partitioned_network(), create_image_feed(), "webgpu", simulate=simulate, placement=limits)
    assert failure in report.reasons[0] if failure else report.passed


def test_an_unknown_placement_cannot_meet_a_limit(run_model):
    report = run_model(create_small_network(), create_image_feed(), "openvino", placement={"max_cpu_nodes": 0})
    assert report.verdict == "incomplete" and report.result.placement is None


def test_dynamic_int8_is_predicted_on_the_cpu_for_cuda(run_model):
    model = parse_model(
        """g (float[4,16] x) => (float[4,16] y) {
            [quantize] q, scale, zero = DynamicQuantizeLinear(x)
            [product] p = MatMulInteger(q, w, zero)
            y = Cast <to = 1> (p)
        }""",
        w=np.eye(16, dtype=np.int8),
    )
    assert run_model(model, OVERFLOW_FEED, "cuda").result.placement.cpu_nodes == ("quantize", "product")


@needs_qnn
def test_a_compiled_model_gives_the_placement_and_is_what_the_snippet_opens(run_model, tmp_path):
    model, feed = create_partitioned_network(), create_image_feed()
    placement = run_model(model, feed, "qnn", ["compile"]).result.placement
    assert (placement.is_compiled, placement.cpu_nodes, placement.partitions) == (True, ("pick",), 2)
    (tmp_path / "out" / "model.onnx").unlink()
    np.save(tmp_path / "x.npy", feed["x"])
    script = "import numpy, open_model; numpy.save('../y', open_model.run({'x': numpy.load('../x.npy')})[0])"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "out", check=True, capture_output=True)
    assert compute_relative_l2_error(np.load(tmp_path / "y.npy"), run_on_cpu(model, feed)["y"]) < 0.01


@needs_qnn
def test_a_context_model_that_differs_is_a_failure(tmp_path, monkeypatch):
    outputs = iter([{"y": np.ones(4)}, {"y": np.full(4, 1.01)}])
    monkeypatch.setattr(DeviceSession, "run", lambda *_: next(outputs))
    path = save_with_external_data(create_small_network(), tmp_path)
    assert "differs" in compile_model(path, QNN, SessionSettings(), None, tmp_path / "out", [{}]).failure


def test_default_pipelines_fix_shapes_and_opsets():
    spec = TargetSpec(provider="qnn", shapes={"batch": 2, "length": (1, 2, 3)})
    assert list_shape_passes(spec) == (FixShapes(sizes={"batch": 2}),)
    with raises_code("static_shapes_required", match='"batch": SIZE'):
        list_compatibility_passes(QNN, to_ir(create_small_network("batch")))
    model = to_ir(parse_model("g (float[4] x) => (float[4] y) { y = Sin(x) }", opset=23, ir_version=11))
    assert list_compatibility_passes(TARGETS["directml"], model) == (Opset(version=21),)
    assert list_compatibility_passes(TARGETS["cuda"], model) == ()

"""int4 on real back ends, alone and as q4f16."""

import onnx
import pytest

from support.int4 import create_decoder, create_token_feeds, get_initializers, run_int4_pass
from support.targets import needs_tensorrt_rtx_compiler, needs_webgpu

Q4F16_LIMITS = {"kl_divergence": 0.003}


def run_q4f16(directory, **recipe):
    source, feeds = create_decoder(), create_token_feeds(8, length=24)
    return run_int4_pass(directory, source, feeds, Q4F16_LIMITS, later_passes=["fp16"], recipe=recipe)


def get_kl_divergence(report):
    return next(check.value for check in report.result.accuracy.checks if check.metric == "kl_divergence")


def test_int4_alone_is_run_rather_than_simulated(tmp_path):
    report, _ = run_int4_pass(tmp_path, create_decoder(1), create_token_feeds(4))
    assert report.result.accuracy.witness.method == "run"


def test_q4f16_is_simulated_on_the_cpu_and_keeps_one_copy_of_the_scales(tmp_path):
    report, model = run_q4f16(tmp_path)
    assert report.result.accuracy.witness.method == "simulated"
    scales = {name: array for name, array in get_initializers(model).items() if "/scales" in name}
    assert [array.dtype.name for array in scales.values()] == ["float16"] * 7
    assert all(node.input[2] in scales for node in model.graph.node if node.op_type == "MatMulNBits")


@needs_webgpu
def test_q4f16_on_webgpu_matches_its_simulation(tmp_path):
    real, _ = run_q4f16(tmp_path / "real", target="webgpu")
    simulated, _ = run_q4f16(tmp_path / "simulated", target="webgpu", simulate=True)
    assert real.verdict == "passed"
    assert not {"embed", "head", "up_0"} & set(real.result.placement.cpu_nodes)
    assert get_kl_divergence(real) == pytest.approx(get_kl_divergence(simulated), rel=0.25)


@needs_tensorrt_rtx_compiler
@pytest.mark.parametrize("later_passes", [["compile"], ["fp16", "compile"]])
def test_tensorrt_rtx_compiles_the_qdq_form(tmp_path, later_passes):
    recipe = {"target": "tensorrt-rtx", "simulate": True}
    feeds = create_token_feeds(4, length=24)
    _, model = run_int4_pass(tmp_path, create_decoder(1), feeds, later_passes=later_passes, recipe=recipe)
    assert {onnx.TensorProto.INT4, onnx.TensorProto.INT8} <= {tensor.data_type for tensor in model.graph.initializer}
    assert (tmp_path / "out" / "model.engine").exists()

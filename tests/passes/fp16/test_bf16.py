"""The bf16 pass, from structure alone and through simulated runs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import burnish
from burnish.engine.targets.registry import TARGETS
from burnish.passes.base import PassError
from burnish.passes.fp16 import Bf16
from burnish.passes.graph import inference
from burnish.passes.precision.reasons import Fp32Reason
from burnish.passes.simulation import create_cpu_model, simulate_rounding
from support.fp16 import (
    FLOAT32_MIN,
    compute_max_error,
    create_matmul_model,
    create_row_feed,
    create_weight,
    get_nodes_with_reason,
)
from support.int8 import create_image_feeds, create_residual_network
from support.models import apply_pass, random_normal, run_on_cpu
from support.targets import needs_tensorrt_rtx_compiler

CUDA = TARGETS["cuda"].capabilities


def find_bf16_nodes(model):
    inference.annotate_model(model)
    return {
        node.name for node in model.graph if node.op_type != "Cast" and node.outputs[0].dtype == ir.DataType.BFLOAT16
    }


def run_simulated(proto, feeds, passes=("bf16",), target="cuda", **keys):
    return burnish.apply(proto, list(passes), feeds=feeds, target=target, simulate=True, **keys)


def create_feeds(scale=1.0):
    return [{"x": random_normal(seed, 6, 16, scale=scale)} for seed in range(4)]


@pytest.mark.parametrize("name", ["cpu", "webgpu", "directml", "coreml", "openvino", "qnn"])
def test_a_target_without_bf16_kernels_is_an_error(name):
    with pytest.raises(PassError, match=rf"the {name} target has no bf16 kernels.*Use `fp16`"):
        apply_pass(Bf16(), create_matmul_model("y = Relu(h)"), TARGETS[name].capabilities)


def test_activations_beyond_the_range_of_fp16_are_converted():
    proto = create_matmul_model("[last] y = MatMul(h, w)")
    result = run_simulated(proto, create_feeds(1e7), accuracy={"relative_error": 0.02})
    row = result.report.rows[-1]
    assert result.report.verdict == "passed"
    assert row.shares["multiply_adds_in_bf16"] == 1
    assert row.summary.endswith("in bf16")


def test_the_search_keeps_a_cancelling_layer_in_fp32():
    body = "[offset] a = Add(h, b) [restore] c = Sub(a, b) [last] y = MatMul(c, w)"
    proto = create_matmul_model(body, b=np.full(16, 100, np.float32))
    result = run_simulated(proto, create_feeds(), accuracy={"relative_error": 0.02})
    row = result.report.rows[-1]
    assert result.report.verdict == "passed"
    assert row.shares["multiply_adds_in_bf16"] == 1
    assert get_nodes_with_reason(row, Fp32Reason.ACCURACY_LOSS) >= {"offset", "restore"}
    assert not any("fp16" in text for text in (*row.notes, *(finding.text for finding in row.findings)))


def test_a_mask_that_would_round_to_infinity_is_clamped():
    mask = np.where(np.arange(6)[:, None] < 5, np.triu(np.full((6, 16), FLOAT32_MIN), 4), FLOAT32_MIN)
    body = "a = Add(h, mask) p = Softmax(a) [last] y = MatMul(p, w)"
    proto, feed = create_matmul_model(body, mask=mask.astype(np.float32)), create_row_feed()
    model = apply_pass(Bf16(), proto, CUDA).model
    assert compute_max_error(run_on_cpu(simulate_rounding(model, CUDA), feed), run_on_cpu(proto, feed)) < 0.02


@pytest.mark.parametrize(
    ("target", "op_type"), [("cuda", "LeakyRelu"), ("cuda", "ReduceMax"), ("tensorrt-rtx", "HardSwish")]
)
def test_a_node_without_a_bf16_kernel_stays_in_fp32(target, op_type):
    proto = create_matmul_model(f"[bend] a = {op_type}(h) b = Add(a, h) y = MatMul(b, w)", opset=22)
    outcome = apply_pass(Bf16(), proto, TARGETS[target].capabilities)
    assert get_nodes_with_reason(outcome, Fp32Reason.NO_KERNEL) == {"bend"}


def test_the_opset_is_not_raised_if_a_node_would_fall_back_to_the_cpu():
    outcome = apply_pass(Bf16(), create_residual_network(), CUDA)
    assert outcome.model.opset_imports[""] == 17
    assert "in that opset cuda has no kernel for MaxPool" in outcome.notes[0]


def test_convolutions_raise_the_opset():
    proto, feed = create_residual_network(), create_image_feeds(1)[0]
    outcome = apply_pass(Bf16(), proto, TARGETS["tensorrt-rtx"].capabilities)
    assert outcome.model.opset_imports[""] == 22
    assert find_bf16_nodes(outcome.model) >= {"stem", "first", "second", "sum", "head"}
    assert compute_max_error(run_on_cpu(simulate_rounding(outcome.model, CUDA), feed), run_on_cpu(proto, feed)) < 0.02


def test_the_cpu_model_rounds_only_at_its_boundaries():
    proto = create_matmul_model("a = MatMul(h, v) b = MatMul(a, v) y = MatMul(b, v)", v=create_weight(2))
    model, feed = apply_pass(Bf16(), proto, CUDA).model, create_row_feed()
    cpu_model = create_cpu_model(model)
    assert sum(node.op_type == "Cast" for node in cpu_model.graph) == 4
    assert compute_max_error(run_on_cpu(cpu_model, feed), run_on_cpu(proto, feed)) < 0.02


def test_later_passes_and_bf16_inputs_are_checked():
    proto = create_matmul_model("same = Identity(h) y = MatMul(same, w)")
    passes = [{"bf16": {"keep_io_types": False}}, "cleanup"]
    result = run_simulated(proto, create_feeds(), passes, accuracy={"relative_error": 0.02})
    assert result.report.verdict == "passed"
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "MatMul"]


@needs_tensorrt_rtx_compiler
def test_nvidias_compiler_builds_a_bf16_engine(tmp_path):
    onnx.save(create_residual_network(batch=1), tmp_path / "source.onnx")
    recipe = {
        "model": str(tmp_path / "source.onnx"),
        "passes": ["bf16", "compile"],
        "accuracy": {"relative_error": 0.05},
    }
    feeds, output_directory = create_image_feeds(4), tmp_path / "out"
    report = burnish.run(
        recipe, feeds=feeds, target="tensorrt-rtx", simulate=True, output=output_directory, cache=False
    )
    assert report.rows[1].shares["multiply_adds_in_bf16"] == 1
    assert (output_directory / "model.engine").exists()

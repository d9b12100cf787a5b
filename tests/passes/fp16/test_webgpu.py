"""Real fp16 arithmetic, on the WebGPU provider."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest
from onnx.shape_inference import infer_shapes

from burnish.engine.runtime.session_factory import open_session
from burnish.engine.support.errors import TargetError
from burnish.passes.fp16 import Fp16
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import compute_max_error, create_weight, get_nodes_with_reason, run_fp16_pass
from support.fp16_graphs import GRAPHS
from support.models import apply_pass, parse_model, random_normal, run_on_cpu, to_ir
from support.targets import WEBGPU, needs_webgpu, save_with_external_data

pytestmark = needs_webgpu


def device_error(model, source, feed, directory):
    session = open_session(save_with_external_data(model, directory), WEBGPU)
    try:
        return compute_max_error(session.run(feed), run_on_cpu(source, feed))
    finally:
        session.close()


@pytest.mark.parametrize("name", GRAPHS)
def test_a_hard_graph_is_right_on_the_device(name, tmp_path):
    proto, feed = GRAPHS[name]()
    assert device_error(ir.to_proto(apply_pass(Fp16(), proto).model), proto, feed, tmp_path) < 0.01


@pytest.mark.parametrize("name", ["rms_norm_by_reciprocal", "rotary_positions", "softplus_by_hand"])
def test_the_same_graph_is_wrong_when_every_node_is_forced(name, tmp_path):
    proto, feed = GRAPHS[name]()
    forced = apply_pass(Fp16(force_nodes=("*",)), proto).model
    assert device_error(ir.to_proto(forced), proto, feed, tmp_path) > 0.1


def test_the_device_judges_and_its_long_sum_is_restored():
    text = "g (float[4,16] x) => (float[4,8] y) { h = MatMul(x, w) \n r = Relu(h) \n [long] y = MatMul(r, v) }"
    proto = parse_model(text, w=create_weight(1, 16, 16384), v=abs(create_weight(2, 16384, 8)))
    feeds = [{"x": random_normal(seed, 4, 16)} for seed in range(4)]
    result, row = run_fp16_pass(proto, feeds, target="webgpu", accuracy={"relative_error": 0.002})
    assert result.report.passed
    assert get_nodes_with_reason(row, Fp32Reason.ACCURACY_LOSS) == {"long"}
    assert row.shares["weight_bytes_in_fp16"] == 1


@pytest.mark.parametrize(("length", "held"), [("100", set()), ("3000", {"up"}), ("T", {"up"})])
def test_a_transposed_convolution_that_may_be_long_stays_in_fp32(length, held, tmp_path):
    text = f"""g (float[1,4,{length}] x) => (float[1,4,L] y) {{
        h = Conv(x, w)
        [up] longer = ConvTranspose <strides = [2]> (h, v)
        y = Relu(longer)
    }}"""
    proto = parse_model(text, w=random_normal(1, 4, 4, 1), v=random_normal(2, 4, 4, 4))
    outcome = apply_pass(Fp16(), proto, WEBGPU.capabilities)
    feed = {"x": random_normal(0, 1, 4, 100 if length == "100" else 3000)}
    assert get_nodes_with_reason(outcome, Fp32Reason.KERNEL_DEFECT) == held
    assert device_error(ir.to_proto(outcome.model), proto, feed, tmp_path) < 0.01


@pytest.mark.parametrize(
    ("call", "x_shape", "is_faulty"),
    [
        ('Resize <mode = "linear"> (x, , scales)', (1, 4, 8, 8), False),
        ('Resize <mode = "cubic"> (x, , scales)', (1, 4, 8, 8), True),
        ("ConvTranspose <strides = [2, 1]> (x, w2)", (1, 4, 3000, 1), True),
        ("ConvTranspose <strides = [2, 1, 1]> (x, w3)", (1, 4, 3000, 1, 1), False),
    ],
)
def test_the_rules_name_the_kernels_that_are_faulty_on_the_device(call, x_shape, is_faulty, tmp_path):
    def build_model(element_type, dtype):
        weight = random_normal(1, 4, 4, 3, 1).astype(dtype)
        text = f"g ({element_type}{list(x_shape)} x) => ({element_type}[] y) {{ y = {call} }}"
        return parse_model(text, w2=weight, w3=weight[..., None], scales=np.float32([1, 1, 2, 2]))

    fp16_model, x = build_model("float16", np.float16), random_normal(0, *x_shape)
    expected = run_on_cpu(build_model("float", np.float32), {"x": x})
    with closing(open_session(save_with_external_data(fp16_model, tmp_path), WEBGPU)) as session:
        try:
            error = compute_max_error(session.run({"x": x.astype(np.float16)}), expected)
        except TargetError:
            error = np.inf
    assert (error > 0.01) == is_faulty
    assert WEBGPU.capabilities.has_fp16_kernel_bug(to_ir(infer_shapes(fp16_model)).graph[0]) == is_faulty

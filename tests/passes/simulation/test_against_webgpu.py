"""The simulated error of single nodes against that of the WebGPU provider's fp16 kernels."""

import numpy as np
import pytest

from burnish.engine.runtime.session_factory import open_session
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu
from support.simulation import FP16_ACCUMULATION_TARGET, run_simulated, to_fp16
from support.targets import WEBGPU, needs_webgpu, save_with_external_data

pytestmark = needs_webgpu


def compute_error_ratio(call, x, output_directory, **weights):
    """The simulated error divided by the real one."""
    feed, fp16_weights = {"x": to_fp16(x)}, {name: to_fp16(w) for name, w in weights.items() if w.dtype.kind == "f"}
    fp32_weights = weights | {name: np.float32(w) for name, w in fp16_weights.items()}
    weights |= fp16_weights
    text = f"g (float16{list(x.shape)} x) => (float16[] y) {{ y = {call} }}"
    fp32_model = parse_model(text.replace("float16", "float"), **fp32_weights)
    expected = run_on_cpu(fp32_model, {"x": np.float32(feed["x"])})["y"]
    session = open_session(save_with_external_data(parse_model(text, **weights), output_directory), WEBGPU)
    try:
        real_error = compute_relative_l2_error(session.run(feed)["y"], expected)
    finally:
        session.close()
    return (
        compute_relative_l2_error(run_simulated(text, feed, FP16_ACCUMULATION_TARGET, **weights)["y"], expected)
        / real_error
    )


@pytest.mark.parametrize(
    ("call", "x_shape", "w_shape"),
    [
        ("MatMul(x, w)", (2, 32, 128), (2, 128, 32)),
        ("Gemm<transB=1>(x, w)", (32, 256), (64, 256)),
        ("Gemm<transB=1>(x, w)", (32, 254), (64, 254)),
        ("Conv<pads=[1,1,1,1]>(x, w)", (1, 32, 8, 8), (32, 32, 3, 3)),
        ("Conv(x, w)", (1, 128, 8, 8), (32, 128, 1, 1)),
        ("Conv<strides=[2]>(x, w)", (1, 128, 64), (32, 128, 1)),
        ("Conv(x, w)", (16, 32, 3, 3), (64, 32, 3, 3)),
        ("Conv<group=4>(x, w)", (1, 32, 8, 8), (32, 8, 3, 3)),
        ("Conv(x, w)", (1, 16, 6, 6, 6), (16, 16, 3, 3, 3)),
        ("ConvTranspose<strides=[2,2]>(x, w)", (1, 32, 6, 6), (32, 16, 4, 4)),
    ],
)
def test_each_product_kernel_is_predicted(call, x_shape, w_shape, tmp_path):
    assert 0.85 < compute_error_ratio(call, random_normal(0, *x_shape), tmp_path, w=random_normal(1, *w_shape)) < 1.3


@pytest.mark.parametrize("op_type", ["Sigmoid", "Tanh", "Elu", "Sinh", "Asinh", "Atanh"])
def test_the_intermediates_of_an_activation_are_predicted(op_type, tmp_path):
    assert 0.85 < compute_error_ratio(f"{op_type}(x)", random_normal(0, 1024, scale=0.02), tmp_path) < 1.3


@pytest.mark.parametrize(("bits", "offset"), [(4, 0), (4, 2), (8, 0)])
def test_the_accumulation_of_matmul_nbits_is_predicted(bits, offset, tmp_path):
    random = np.random.default_rng(0)
    levels, scales = random.integers(0, 256, (64, 48, 4 * bits), np.uint8), random.uniform(0.5, 1, (64, 48)) / 2**bits
    call = f"com.microsoft.MatMulNBits<K=1536, N=64, bits={bits}, block_size=32>(x, levels, scales)"
    assert (
        0.85
        < compute_error_ratio(call, random_normal(0, 32, 1536) + offset, tmp_path, levels=levels, scales=scales)
        < 1.3
    )

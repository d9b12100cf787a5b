import onnx

from support.int8 import (
    compute_output_error,
    create_image_feeds,
    create_residual_network,
    get_initializer_arrays,
    run_int8_pass,
)
from support.models import parse_model, random_normal
from support.targets import needs_qnn, needs_tensorrt_rtx_compiler


@needs_qnn
def test_qnn_accepts_every_layer_and_compiles_a_context_model(tmp_path):
    source = create_residual_network(batch=1)
    row, _ = run_int8_pass(
        tmp_path, source, create_image_feeds(), later_passes=["compile"], run_options={"target": "qnn"}
    )
    # The provider leaves the rounding of the model's own inputs and outputs to the CPU.
    assert set(row.placement.cpu_nodes) <= {"x/QuantizeLinear", "y/DequantizeLinear"}
    assert (tmp_path / "out" / "model_ctx.onnx").exists()


def test_tensorrt_gets_symmetric_int8_with_float_biases(tmp_path):
    source = create_residual_network()
    _, written = run_int8_pass(
        tmp_path, source, create_image_feeds(), run_options={"target": "tensorrt-rtx", "simulate": True}
    )
    assert not get_initializer_arrays(written, onnx.TensorProto.UINT8) + get_initializer_arrays(
        written, onnx.TensorProto.INT32
    )
    assert not any(each.any() for each in get_initializer_arrays(written, onnx.TensorProto.INT8) if each.ndim < 2)


@needs_tensorrt_rtx_compiler
def test_nvidias_compiler_accepts_the_model(tmp_path):
    options = {"target": "tensorrt-rtx", "simulate": True}
    run_int8_pass(
        tmp_path, create_residual_network(batch=1), create_image_feeds(), later_passes=["compile"], run_options=options
    )
    assert (tmp_path / "out" / "model.engine").exists()


def test_a_transposed_convolution_is_int8_only_where_there_is_a_kernel(tmp_path):
    source = parse_model(
        """net (float[1, 3, 12, 12] x) => (float[1, 4, 24, 24] y) {
            a = Conv(x, w0)
            y = ConvTranspose<strides = [2, 2]>(a, w1, b1)
        }""",
        w0=random_normal(0, 6, 3, 1, 1),
        w1=random_normal(1, 6, 4, 2, 2),
        b1=random_normal(2, 4),
    )
    on_cpu, _ = run_int8_pass(tmp_path / "cpu", source, create_image_feeds())
    on_qnn, written = run_int8_pass(
        tmp_path / "qnn", source, create_image_feeds(), run_options={"target": "qnn", "simulate": True}
    )
    assert (on_cpu.counts["static_layers"], on_qnn.counts["static_layers"]) == (1, 2)
    assert compute_output_error(written, source, create_image_feeds(2, seed=100)) < 0.04

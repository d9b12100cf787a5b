"""16-bit activations, the search from 8 to 16 bits to float, and uint8 weights."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.engine.targets.registry import TARGETS
from burnish.passes.base import PassError
from burnish.passes.graph import traversal
from burnish.passes.int8 import Int8
from burnish.passes.int8.reasons import Int8SkipReason
from support.fp16 import compute_max_error
from support.int8 import (
    FLOAT32_MIN,
    compute_output_error,
    create_attention_block,
    create_gated_encoder,
    create_image_feeds,
    create_masked_token_feeds,
    create_residual_network,
    create_token_feeds,
    find_fp32_nodes,
    get_initializer_arrays,
    run_int8_pass,
)
from support.models import apply_pass, parse_model, random_normal, run_on_cpu
from support.targets import needs_qnn

SIMULATED_QNN = {"target": "qnn", "simulate": True}


def measure_error(written, source, feeds):
    """Without the runtime's fusions, which round the activations of a MatMul to 8 bits."""
    return np.mean([compute_max_error(run_on_cpu(written, feed), run_on_cpu(source, feed)) for feed in feeds])


def list_float_nodes(proto):
    """The nodes that read an fp32 value which no DequantizeLinear produces, other than quantizers."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    nodes = (node for node in model.graph if not node.op_type.endswith("uantizeLinear"))
    return [
        node.name
        for node in nodes
        if any(
            value.dtype == ir.DataType.FLOAT
            and not traversal.is_dequantized(value)
            and not traversal.is_op(node, "Relu")
            for value in node.inputs
        )
    ]


def get_result_dtype(proto, name):
    (quantizer,) = ir.from_proto(proto).graph.node(name).successors()
    return quantizer.inputs[2].dtype


@pytest.mark.parametrize("activation_type", ["uint16", "int16"])
@pytest.mark.parametrize("fill_value", [-10000, FLOAT32_MIN])
def test_16_bit_activations_quantize_a_whole_attention_block(tmp_path, activation_type, fill_value):
    source = create_attention_block(fill_value)
    row, written = run_int8_pass(tmp_path, source, create_masked_token_feeds(), activation_type=activation_type)
    assert list_float_nodes(written) == []
    assert row.shares["multiply_adds_with_16_bit_activations"] == 1
    assert get_result_dtype(written, "softmax").name == activation_type.upper()
    assert measure_error(written, source, create_masked_token_feeds(4, seed=100)) < 0.012


def test_a_mask_that_calibration_never_sets_still_masks(tmp_path):
    source = create_attention_block()
    feeds = create_masked_token_feeds(min_length=8)
    _, written = run_int8_pass(tmp_path, source, feeds, run_options=SIMULATED_QNN, activation_type="uint16")
    assert measure_error(written, source, create_masked_token_feeds(4, seed=100)) < 0.012


def test_the_right_operand_of_an_activation_product_is_symmetric(tmp_path):
    _, written = run_int8_pass(
        tmp_path, create_attention_block(), create_masked_token_feeds(), activation_type="uint16"
    )
    graph = ir.from_proto(written).graph
    for name in ("scores", "mix"):
        assert traversal.get_constant_array(graph.node(name).inputs[1].producer().inputs[2]) == 32768


def test_a_layer_that_is_always_zero_stays_in_fp32_with_its_relu(tmp_path):
    source = parse_model(
        """net (float[1, 3, 12, 12] x) => (float[1, 4, 12, 12] y) {
            [dead] a = Conv(x, w, bias)
            [relu] b = Relu(a)
            c = Conv(x, v)
            [sum] y = Add(b, c)
        }""",
        w=random_normal(0, 4, 3, 1, 1),
        v=random_normal(1, 4, 3, 1, 1),
        bias=np.full(4, -100, np.float32),
    )
    row, written = run_int8_pass(tmp_path, source, create_image_feeds(), activation_type="uint16")
    assert find_fp32_nodes(row, Int8SkipReason.ALL_ZERO) == ["dead", "relu", "sum"]
    assert measure_error(written, source, create_image_feeds(2, seed=100)) < 0.01


def create_rescaling_network(scale_ratio):
    """The middle spreads the channels over `scale_ratio` and undoes that, which leaves few levels for the smallest."""
    text = """net (float[1, 256, 16] x) => (float[1, 256, 16] y) {
        [first] a = MatMul(x, w0)
        [second] b = MatMul(a, w1)
        [raise] c = Mul(b, scales)
        [lower] d = Div(c, scales)
        [third] e = MatMul(d, w2)
        [fourth] y = MatMul(e, w3)
    }"""
    weights = {f"w{index}": np.linalg.qr(random_normal(index, 16, 16))[0] for index in range(4)}
    return parse_model(text, scales=np.geomspace(scale_ratio**-0.5, scale_ratio**0.5, 16, dtype=np.float32), **weights)


@pytest.mark.parametrize(
    ("scale_ratio", "wide_names", "float_names"), [(1, [], []), (200, ["raise"], []), (1e6, [], ["raise", "lower"])]
)
def test_an_npu_gets_8_bits_then_16_bits_then_float(tmp_path, scale_ratio, wide_names, float_names):
    source, feeds = (
        create_rescaling_network(scale_ratio),
        [{"x": random_normal(seed, 1, 256, 16)} for seed in range(16)],
    )
    row, written = run_int8_pass(tmp_path, source, feeds, {"relative_error": 0.08}, run_options=SIMULATED_QNN)
    assert find_fp32_nodes(row, Int8SkipReason.ACCURACY_LIMIT) == list_float_nodes(written) == float_names
    assert all(get_result_dtype(written, name) == ir.DataType.UINT16 for name in wide_names)
    assert float_names or get_result_dtype(written, "first") == ir.DataType.UINT8
    assert measure_error(written, source, feeds[:8]) < 0.08


@pytest.mark.parametrize(
    ("source", "feeds"),
    [(create_residual_network(), create_image_feeds()), (create_gated_encoder(), create_token_feeds())],
    ids=["static", "dynamic"],
)
def test_uint8_weights_are_as_accurate_as_int8(tmp_path, source, feeds):
    _, signed = run_int8_pass(tmp_path / "signed", source, feeds)
    _, unsigned = run_int8_pass(tmp_path / "unsigned", source, feeds, weight_type="uint8")
    assert sum(array.ndim > 1 for array in get_initializer_arrays(unsigned, onnx.TensorProto.UINT8)) >= 3
    assert compute_output_error(unsigned, source, feeds) < 1.1 * compute_output_error(signed, source, feeds)


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("tensorrt", {"activation_type": "uint16"}, "no kernels for `activation_type: uint16`. Set it to int8,"),
        ("qnn", {"activation_type": "int16"}, "Set it to uint8 or uint16"),
        ("tensorrt", {"weight_type": "uint8"}, "Set `weight_type: int8`"),
        (
            "cpu",
            {"activation_type": "uint16", "mode": "dynamic"},
            "uint16 activations has no kernels for `mode: dynamic`",
        ),
        ("cpu", {"activation_type": "uint16"}, "needs calibration on real data"),
    ],
)
def test_a_type_without_kernels_is_an_error(target, options, expected):
    with pytest.raises(PassError, match=expected):
        apply_pass(Int8(**options), create_gated_encoder(), TARGETS[target].capabilities)


@needs_qnn
@pytest.mark.parametrize("options", [{"activation_type": "uint16", "weight_type": "uint8"}, {}], ids=["a16w8", "mixed"])
def test_qnn_takes_a_whole_attention_block(tmp_path, options):
    source, feeds = create_attention_block(), create_masked_token_feeds()
    row, _ = run_int8_pass(tmp_path, source, feeds, {"relative_error": 0.025}, run_options={"target": "qnn"}, **options)
    assert set(row.placement.cpu_nodes) <= {"y/DequantizeLinear"}
    assert not row.findings
    assert row.counts["nodes_with_16_bit_activations"] > 0

import onnx_ir as ir
import pytest
from onnxconverter_common import float16

import burnish
from burnish.passes.onnxconverter_fp16 import OnnxconverterFp16
from support.errors import raises_code
from support.fp16 import as_float32, create_matmul_model, get_fp16_op_types
from support.models import apply_pass, parse_model

BODY = "[bend] r = Relu(h)\n[last] y = MatMul(r, w)"


def test_it_makes_what_the_library_makes():
    ours = ir.to_proto(apply_pass(OnnxconverterFp16(), create_matmul_model(BODY)).model)
    theirs = float16.convert_float_to_float16(create_matmul_model(BODY), keep_io_types=True)
    assert [(node.op_type, node.input) for node in ours.graph.node] == [
        (node.op_type, node.input) for node in theirs.graph.node
    ]
    assert ours.graph.initializer[0].raw_data == theirs.graph.initializer[0].raw_data


@pytest.mark.parametrize("options", [{"op_block_list": ("Relu",)}, {"node_block_list": ("bend",)}])
def test_block_lists(options):
    assert get_fp16_op_types(apply_pass(OnnxconverterFp16(**options), create_matmul_model(BODY)).model) == [
        "MatMul",
        "MatMul",
    ]


def test_clamped_constants_are_reported():
    outcome = apply_pass(OnnxconverterFp16(), create_matmul_model("y = Mul(h, c)", c=as_float32([32768])))
    assert "32768" in outcome.notes[0]


def test_a_node_that_is_not_there_is_an_error():
    with raises_code("unknown_node", match="'bend'"):
        apply_pass(OnnxconverterFp16(node_block_list=("bent",)), create_matmul_model(BODY))


def test_a_failure_of_the_library_is_a_clear_error():
    once = ir.to_proto(apply_pass(OnnxconverterFp16(), create_matmul_model(BODY)).model)
    with raises_code("conversion_failed", match="already converted"):
        apply_pass(OnnxconverterFp16(), once)


def test_its_overflow_fails_the_run_on_the_cpu_and_the_node_is_named():
    proto = parse_model("g (float[4] x) => (float[4] y) { [square] s = Mul(x, x) \n [root] y = Sqrt(s) }")
    with pytest.raises(burnish.LimitError, match="square"):
        burnish.apply(proto, ["onnxconverter_fp16"], feeds=[{"x": as_float32([300] * 4)}], latency={"seconds": 0})

"""The generated kernel tables and the operator lists, against the providers that are installed."""

import runpy
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from burnish.engine.results.records import Row
from burnish.engine.runtime.compiler import find_compiler_errors
from burnish.engine.runtime.predicted_placement import predict_placement
from burnish.engine.runtime.session_factory import query_placement
from burnish.engine.targets.registry import CPU, TARGETS
from support.models import parse_model, to_ir
from support.targets import TENSORRT_RTX, needs_qnn, needs_tensorrt_rtx_compiler, needs_webgpu

SCRIPT = Path(__file__).parents[3] / "scripts" / "generate_kernel_tables.py"
UNARY_OPS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid Hardmax LeakyRelu Log
    LogSoftmax Neg Reciprocal ReduceMax ReduceProd Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus
    Softsign Sqrt Tan Tanh ThresholdedRelu Transpose"""


def compare_placements(proto, name, tmp_path):
    onnx.save(proto, tmp_path / "model.onnx")
    row = predict_placement(Row(name="source", kind="source", status="measured"), to_ir(proto), TARGETS[name])
    actual = query_placement(tmp_path / "model.onnx", TARGETS[name])
    assert actual.cpu_nodes and set(row.placement.cpu_nodes) == set(actual.cpu_nodes)


def create_parallel_model(op_types, type_name, opset):
    outputs = ", ".join(f"{type_name}[?, ?] y_{op_type}" for op_type in op_types)
    nodes = " ".join(f"[{op_type}_node] y_{op_type} = {op_type}(x)" for op_type in op_types)
    return parse_model(f"g ({type_name}[4, 4] x) => ({outputs}) {{ {nodes} }}", opset=opset, ir_version=10)


@needs_webgpu
@pytest.mark.parametrize("opset", [13, 22])
def test_webgpu_places_float_operators_as_predicted(tmp_path, opset):
    compare_placements(create_parallel_model(UNARY_OPS.split(), "float", opset), "webgpu", tmp_path)


@needs_webgpu
@pytest.mark.parametrize("type_name", ["int32", "int64"])
def test_webgpu_places_integer_operators_as_predicted(tmp_path, type_name):
    model = create_parallel_model(
        ["Abs", "Neg", "Sign", "ReduceMax", "ReduceSum", "Transpose", "Shrink"], type_name, 17
    )
    compare_placements(model, "webgpu", tmp_path)


@needs_webgpu
def test_webgpu_keeps_shape_computations_on_the_cpu_as_predicted(tmp_path):
    text = """g (float[n, m] x) => (float[?, ?] y) <float[2] two = {2, 3}> {
        [shape] s = Shape(x)  [cast] f = Cast <to = 1> (s)  [scale] d = Mul(f, two)  [back] i = Cast <to = 7> (d)
        [tile] y = Tile(x, i)
    }"""
    compare_placements(parse_model(text), "webgpu", tmp_path)


@needs_qnn
def test_qnn_places_float_operators_as_predicted(tmp_path):
    compare_placements(create_parallel_model(UNARY_OPS.split(), "float", 17), "qnn", tmp_path)


@needs_qnn
def test_qnn_takes_erf_only_in_a_gelu(tmp_path):
    text = """g (float[4, 4] x) => (float[4, 4] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        [div] d = Div(x, root)  [gelu_erf] e = Erf(d)  [add] a = Add(e, one)  [mul] m = Mul(x, a)
        [scale] h = Mul(m, half)  [plain_erf] y = Erf(h)
    }"""
    compare_placements(parse_model(text), "qnn", tmp_path)


@needs_tensorrt_rtx_compiler
def test_nvidia_compiler_accepts_the_operators_that_its_rules_accept(tmp_path):
    proto = create_parallel_model(UNARY_OPS.split(), "float", 17)
    onnx.save(proto, tmp_path / "model.onnx")
    assert not any(map(TENSORRT_RTX.find_unsupported_reasons, to_ir(proto).graph))
    assert find_compiler_errors(tmp_path / "model.onnx", TENSORRT_RTX) == []


def test_the_cpu_table_lists_the_operators_of_the_installed_registry():
    script = runpy.run_path(str(SCRIPT))
    header, *lines = (script["OUTPUT_DIRECTORY"] / "cpu.txt").read_text(encoding="utf-8").splitlines()
    if ort.__version__ not in header:
        pytest.skip("the table is for another release of ONNX Runtime")

    def list_versions(table):  # Types vary by processor.
        return {(line.split()[0], version) for line in table for version in line.split()[1].split(",")}

    generated = list_versions(script["format_table"](script["read_registry"](CPU)))
    assert {key for key in list_versions(lines) ^ generated if "." not in key[0]} == set()


def test_a_node_that_no_provider_implements_is_a_refusal():
    proto = parse_model("g (bfloat16[2,2] x) => (bfloat16[2,2] y) { y = MatMul(x, x) }")
    row = Row(name="source", kind="source", status="measured")
    assert "no MatMul kernel for bfloat16" in predict_placement(row, to_ir(proto), TARGETS["directml"]).refusal
    assert predict_placement(row, to_ir(proto), TARGETS["cuda"]).refusal is None

"""The targets' operator rules, and their agreement with the backends that run without a device."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.engine.runtime.compiler import find_compiler_errors
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.targets.registry import TARGETS, load_rule_set
from burnish.passes.conv_transpose import ConvTranspose
from burnish.passes.graph import inference
from support.conv_transpose import create_layer_model
from support.models import apply_pass, parse_model, random_normal, to_ir
from support.targets import (
    QNN,
    TENSORRT_RTX,
    WEBGPU,
    needs_qnn,
    needs_tensorrt_rtx_compiler,
    needs_webgpu,
    save_with_external_data,
)


def find_last_node_reasons(proto, name):
    model = to_ir(proto)
    inference.annotate_model(model)
    return TARGETS[name].find_unsupported_reasons(model.graph[-1])


def create_deconv(shape=(1, 2, 5, 5), weight_shape=(2, 3, 3, 3), **attributes):
    return create_layer_model(list(shape), list(weight_shape), strides=[2] * (len(weight_shape) - 2), **attributes)


def create_graph(line, inputs="float[1, 4, 6, 6] x", opset=17, **initializers):
    return parse_model(
        f"g ({inputs}) => (float[] y) {{ {line} }}", opset=opset, domains=["com.microsoft"], **initializers
    )


def create_resize(attributes, scale):
    return create_graph(f"y = Resize <{attributes}> (x, , s)", s=np.float32([1, 1, scale, scale]))


CONDITIONAL_SQUEEZE = """size = Size (x)  is_single = Equal (size, one)
    y = If (is_single) <
        then_branch = squeezed () => (float[4] t) { t = Squeeze (x, a) },
        else_branch = unchanged () => (float[n, 4] e) { e = Identity (x) }>"""
EQUAL_PADS = {"pads": [1, 1, 1, 1]}
DYNAMIC = "float[n, 4, 6, 6] x"


@pytest.mark.parametrize(
    ("name", "proto", "code", "fixed_by"),
    [
        ("coreml", create_layer_model(None, [2, 3, 3, 3], **EQUAL_PADS), "unknown_rank", "fix_shapes"),
        ("coreml", create_deconv(computed=["w"], **EQUAL_PADS), "non_constant_weight", "conv_transpose"),
        (
            "coreml",
            create_deconv((1, 2, 3, 3, 3), (2, 1, 2, 2, 2), computed=["w"], pads=[0] * 6),
            "non_constant_weight",
            None,
        ),
        ("coreml", create_deconv(computed=["b"], **EQUAL_PADS), "non_constant_bias", "conv_transpose"),
        ("coreml", create_deconv(auto_pad="SAME_LOWER"), "auto_pad", "conv_transpose"),
        ("coreml", create_deconv(pads=[1, 0, 1, 0]), "unequal_pads", "conv_transpose"),
        ("coreml", create_deconv(), "implicit_pads", "conv_transpose"),
        ("coreml", create_deconv(kernel_shape=[2, 2], **EQUAL_PADS), "kernel_shape", None),
        ("coreml", create_deconv(output_shape=[9, 9], **EQUAL_PADS), "output_shape", "conv_transpose"),
        ("coreml", create_deconv(output_padding=[0, 1], **EQUAL_PADS), "output_padding", "conv_transpose"),
        ("coreml", create_deconv((1, 2, 5, 16385), **EQUAL_PADS), "max_dimension", None),
        ("coreml", create_graph("y = Neg (x)"), "operator", None),
        ("coreml", create_graph("y = com.microsoft.FastGelu (x)"), "operator", None),
        ("coreml", create_graph("y = Relu (x)", "float[1, 1, 2, 2, 2, 2] x"), "max_rank", None),
        ("coreml", create_graph("y = Relu (x)", "float[0, 2] x"), "empty_tensor", None),
        (
            "coreml",
            create_graph("y = Conv (x, w)", "float[1, 1, 3, 3, 3] x", w=random_normal(0, 1, 1, 2, 2, 2)),
            "spatial_rank",
            None,
        ),
        ("coreml", create_graph("y = Slice (x, a, b)", DYNAMIC, a=[0], b=[1]), "dynamic_shape", "fix_shapes"),
        ("coreml", create_graph("y = Pad (x, p)", p=[0, 0, 0, -1, 0, 0, 0, 0]), "negative_pads", None),
        ("coreml", create_graph('y = Pad <mode = "reflect"> (x, p)', p=[0, 1, 0, 0, 0, 0, 0, 0]), "reflect_axes", None),
        (
            "coreml",
            create_graph('y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', DYNAMIC),
            "dynamic_shape",
            "fix_shapes",
        ),
        ("coreml", create_graph("s = Shape (x)  y = Reshape (x, s)", DYNAMIC), "non_constant_shape", "fix_shapes"),
        ("coreml", create_graph("y = Reshape (x, s)", "float[6] x, int64[2] s"), "non_constant_shape", None),
        ("qnn", create_deconv(dilations=[1, 2]), "dilation", "conv_transpose"),
        ("qnn", create_graph("y = Relu (x)", DYNAMIC), "dynamic_shape", "fix_shapes"),
        ("tensorrt", create_deconv(output_shape=[12, 12]), "output_shape", "conv_transpose"),
        ("tensorrt", create_deconv(output_shape=[9, 10]), "output_shape", "conv_transpose"),
        ("tensorrt", create_deconv(auto_pad="VALID", output_padding=[1, 1]), "auto_pad", "conv_transpose"),
        ("tensorrt", create_deconv((1, 1, 2, 2, 2, 2), (1, 1, 1, 1, 1, 1)), "spatial_rank", None),
        ("tensorrt-rtx", create_graph("y = NonZero (x)"), "operator", None),
        ("directml", create_graph("y = Sin (x)", opset=22), "max_opset", "opset"),
        ("directml", create_graph("y = RMSNormalization (x, s)", opset=23, s=random_normal(0, 6)), "operator", None),
        ("directml", create_graph("y = Unique (x)"), "operator", None),
        (
            "directml",
            create_graph("y = GridSample (x, g)", "float[1,1,2,2] x, float[1,2,2,2] g", opset=20),
            "max_opset",
            "opset",
        ),
        ("cuda", create_graph("y, s, z = DynamicQuantizeLinear (x)"), "operator", None),
        ("cuda", create_graph("p = MatMulInteger (x, x)", "uint8[2, 2] x, float[1] y"), "dtype", None),
        ("coreml", create_graph("p = Add (x, x)", "int32[2] x, float[1] y"), "dtype", None),
        ("coreml", create_graph("y = MatMul (x, v)", v=random_normal(0, 6)), "min_rank", None),
        ("coreml", create_graph("y = Gather (x, i)", DYNAMIC, i=np.int64(0)), "dynamic_shape", "fix_shapes"),
        ("coreml", create_graph("y = ReduceSum (x, a)", "float[2, 2] x, int64[1] a"), "non_constant_axes", None),
        (
            "coreml",
            create_graph("y = BatchNormalization (x, v, v, v, v)", "float[1, 4, 6] x", v=random_normal(0, 4)),
            "spatial_rank",
            None,
        ),
        ("coreml", create_resize('mode = "cubic"', 2), "resize_mode", None),
        ("coreml", create_resize('mode = "nearest"', 2), "nearest_mode", None),
        ("coreml", create_resize('mode = "linear"', 1.5), "resize_scales", None),
        ("coreml", create_resize('mode = "linear"', 0.25), "resize_scales", None),
        (
            "tensorrt",
            create_graph(CONDITIONAL_SQUEEZE, "float[n, 4] x", a=np.int64([0]), one=np.int64(4)),
            "branch_ranks",
            "fix_shapes",
        ),
        ("webgpu", create_graph("y = Sin (x)", opset=22), "max_opset", "opset"),
        ("webgpu", create_graph("y = Selu (x)"), "operator", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_reports_its_code_and_fix(name, proto, code, fixed_by):
    (reason,) = find_last_node_reasons(proto, name)
    assert (reason.code, reason.fixed_by) == (code, fixed_by)


@pytest.mark.parametrize(
    ("name", "proto"),
    [
        ("coreml", create_deconv(dilations=[2, 2], output_padding=[0, 0], kernel_shape=[3, 3], **EQUAL_PADS)),
        ("coreml", create_deconv(("n", 2, "h", 16384), auto_pad="VALID")),
        ("coreml", create_graph("s = Shape (x)  y = Reshape (x, s)")),
        (
            "coreml",
            create_graph("w = Neg (k)  y = ConvTranspose <pads = [0, 0, 0, 0]> (x, w)", k=random_normal(0, 4, 1, 2, 2)),
        ),
        ("coreml", create_graph("y = com.microsoft.QuickGelu (x)")),
        ("qnn", create_deconv(output_padding=[1, 1])),
        ("tensorrt", create_graph("y = NonZero (x)")),
        ("tensorrt", create_deconv(pads=[0, 1, 2, 0], output_padding=[1, 1])),
        ("tensorrt", create_deconv(output_shape=[9, 11])),
        ("directml", create_graph("y = Relu (x)", opset=22)),
        ("directml", create_graph("y = Transpose (x)", opset=21)),
        ("coreml", create_graph("y = ReduceMin (x)")),
        ("coreml", create_resize('mode = "linear"', 0.5)),
        ("coreml", create_resize('nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', 2)),
        ("webgpu", create_graph("y = SimplifiedLayerNormalization (x, s)", s=random_normal(0, 6))),
        ("cpu", create_deconv(output_shape=[9, 9])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_supported_nodes_violate_no_rule(name, proto):
    assert find_last_node_reasons(proto, name) == []


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.rules])
def test_rules_handle_a_node_without_shapes(name):
    rule_set = load_rule_set(TARGETS[name].rules)
    for op_type in {*rule_set.operator_rules, *(rule_set.supported_operators or ()), *rule_set.unsupported_operators}:
        assert onnx.defs.has(op_type) or op_type in rule_set.unsupported_operators
        reasons = TARGETS[name].find_unsupported_reasons(ir.node(op_type, [ir.Value(name="a"), ir.Value(name="b")]))
        assert not any(
            reason.code in ("max_rank", "unknown_rank", "spatial_rank", "dynamic_shape") for reason in reasons
        )


def test_fused_operators_are_offered_only_where_they_exist():
    def is_supported(name, op_type):
        return not TARGETS[name].find_unsupported_reasons(
            ir.node(op_type, [ir.Value(name="x"), ir.Value(name="scale")])
        )

    assert all(is_supported(name, "LayerNormalization") for name in TARGETS)
    assert [name for name in TARGETS if not is_supported(name, "Gelu")] == ["directml"]
    assert [name for name in TARGETS if not is_supported(name, "RMSNormalization")] == ["directml", "coreml"]


def fix_conv_transpose(proto, name):
    return ir.to_proto(apply_pass(ConvTranspose(), proto, TARGETS[name].capabilities).model)


@needs_tensorrt_rtx_compiler
def test_nvidia_compiler_rejects_output_shape_and_accepts_the_fixed_node(tmp_path):
    proto = create_layer_model([1, 2, 5, 5], [2, 3, 3, 3], strides=[3, 3], output_shape=[17, 17])
    ((node, reason),) = find_compiler_errors(save_with_external_data(proto, tmp_path), TENSORRT_RTX)
    assert node == "up"
    assert "negative" in reason
    assert (
        find_compiler_errors(
            save_with_external_data(fix_conv_transpose(proto, "tensorrt-rtx"), tmp_path, "fixed.onnx"), TENSORRT_RTX
        )
        == []
    )


def list_cpu_nodes(proto, provider, path):
    session = open_session(save_with_external_data(proto, path.parent, path.name), provider)
    nodes = session.placement.cpu_nodes
    session.close()
    return nodes


@needs_qnn
def test_qnn_rejects_dilation_and_accepts_the_fixed_node(tmp_path):
    proto = parse_model(
        """g (float[1, 2, 5, 5] x) => (float[1, 3, 13, 13] y) {
            h = Relu (x)
            ["up"] y = ConvTranspose <strides = [2, 2], dilations = [2, 2]> (h, w)
        }""",
        w=random_normal(0, 2, 3, 3, 3),
    )
    assert list_cpu_nodes(proto, QNN, tmp_path / "source.onnx") == ("up",)
    assert list_cpu_nodes(fix_conv_transpose(proto, "qnn"), QNN, tmp_path / "fixed.onnx") == ()


@needs_webgpu
def test_webgpu_cpu_fallback_matches_its_rules(tmp_path):
    lines = '["a"] a = Relu (x)  ["b"] b = Hardmax (a)  ["c"] c = Sin (b)  ["d"] y = Tanh (c)'
    proto = parse_model(f"g (float[2, 3] x) => (float[2, 3] y) {{ {lines} }}", opset=22, ir_version=10)
    predicted = {node.name for node in to_ir(proto).graph if WEBGPU.find_unsupported_reasons(node)}
    assert set(list_cpu_nodes(proto, WEBGPU, tmp_path / "model.onnx")) == predicted == {"b", "c"}

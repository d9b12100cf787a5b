"""`burnish inspect`, on real backends where they are installed."""

import dataclasses
import json
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from burnish.cli import burnish
from burnish.engine.commands.inspect import inspect_model
from burnish.engine.results.inspection import InterfaceEntry, WeightSummary
from burnish.engine.runtime.availability import check_installation
from burnish.engine.support.errors import ModelError, RecipeError
from burnish.engine.targets.registry import TARGETS
from burnish.passes.conv_transpose import ConvTranspose
from support.conv_transpose import create_layer_model
from support.errors import raises_code
from support.models import apply_pass, parse_model, random_normal
from support.targets import needs_qnn, needs_tensorrt_rtx_compiler, needs_webgpu, save_with_external_data

without_coreml = pytest.mark.skipif(sys.platform == "darwin", reason="the provider answers on macOS, not the rules")


def create_three_node_model(
    middle="ConvTranspose <strides = [2], pads = [1, 1], output_padding = [1]> (a, w)", size="n"
):
    text = f"""g (float[1, 2, {size}] x) => (float[1, 2, m] y) {{
        ["first"] a = Relu (x)
        ["middle"] b = {middle}
        ["last"] y = Tanh (b)
    }}"""
    return parse_model(text, w=random_normal(0, 2, 2, 3))


def inspect_compatibility(proto, directory, name):
    return inspect_model(save_with_external_data(proto, directory), name).target


def invoke_inspect(*arguments):
    return CliRunner().invoke(burnish, ["inspect", *map(str, arguments)])


def test_the_summary_counts_subgraphs_constants_and_external_data(tmp_path):
    proto = parse_model(
        """g (float[batch, ?, 300] x, bool flag, float[300] bias, seq(int64[2]) items) => (float[batch, ?, 300] y) {
            k = Constant <value = int64[2] {1, 2}> ()
            y = If (flag) <
                then_branch = a () => (float[] t) { t = Add (x, bias) },
                else_branch = b () => (float[] e) { h = Cast <to = 1> (fp16_bias)  e = Add (x, h) }
            >
        }""",
        bias=random_normal(0, 300),
        fp16_bias=random_normal(1, 300).astype(np.float16),
    )
    result = inspect_model(save_with_external_data(proto, tmp_path))
    assert result.inputs[0] == InterfaceEntry("x", "float32", ("batch", None, 300))
    assert [(entry.type, entry.optional) for entry in result.inputs[1:]] == [
        ("bool", False),
        ("float32", True),
        ("sequence of int64", False),
    ]
    assert (result.node_count, result.opsets) == (5, {"ai.onnx": 17})
    assert next(iter(result.operators.items())) == ("Add", 2)
    assert result.weights == {
        "float32": WeightSummary(1, 300, 1200),
        "float16": WeightSummary(1, 300, 600),
        "int64": WeightSummary(1, 2, 16),
    }
    assert result.size_bytes == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert json.loads(json.dumps(dataclasses.asdict(result)))["target"] is None


@without_coreml
def test_rules_report_the_node_its_fix_and_the_partition_count(tmp_path):
    before = inspect_compatibility(create_three_node_model(), tmp_path, "CoreMLExecutionProvider")
    assert (before.answered_by, before.target_nodes, before.cpu_nodes, before.partitions) == ("rules", 2, 1, 2)
    (issue,) = before.obstacles
    assert (issue.nodes, issue.operators, issue.mended_by) == (
        ("middle",),
        ("ConvTranspose",),
        "conv_transpose",
    )

    after = inspect_compatibility(
        ir.to_proto(apply_pass(ConvTranspose(), create_three_node_model(), TARGETS["coreml"].capabilities).model),
        tmp_path,
        "coreml",
    )
    assert (after.obstacles, after.target_nodes, after.partitions) == ((), 3, 1)


@without_coreml
def test_constant_folded_nodes_are_not_checked(tmp_path):
    proto = parse_model("g (float[2] x) => (float[2] y) { s = Shape (x)  k = ConstantOfShape (s)  y = Add (x, k) }")
    result = inspect_compatibility(proto, tmp_path, "coreml")
    assert (result.obstacles, result.target_nodes) == ((), 1)


@without_coreml
def test_fix_shapes_is_suggested_only_for_data_independent_shapes(tmp_path):
    proto = parse_model(
        """g (float[n] x) => (float[?] y, int64[1, ?] z) {
            ["early"] y = Slice (x, start, stop)
            found = NonZero (x)
            ["late"] z = Slice (found, start, stop)
        }""",
        start=[0],
        stop=[1],
    )
    obstacles = [
        issue for issue in inspect_compatibility(proto, tmp_path, "coreml").obstacles if "Slice" in issue.reason
    ]
    assert {issue.nodes: issue.mended_by for issue in obstacles} == {("early",): "fix_shapes", ("late",): None}


@without_coreml
def test_rules_report_unknown_ranks(tmp_path):
    proto = parse_model("g (float[n] x, int64[k] s) => (float[] y) { r = Reshape (x, s)  y = Relu (r) }")
    assert "rank could not be inferred" in inspect_compatibility(proto, tmp_path, "coreml").notes[0]


@without_coreml
def test_full_cpu_fallback_has_no_partition(tmp_path):
    result = inspect_compatibility(parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }"), tmp_path, "coreml")
    assert (result.target_nodes, result.cpu_nodes, result.partitions) == (0, 1, 0)
    assert result.obstacles[0].nodes == ("Neg_0",)


@pytest.mark.skipif(check_installation(TARGETS["openvino"])[0], reason="CUDA is here, and would answer")
def test_unavailable_target_without_rules_is_reported_as_unchecked(tmp_path):
    result = invoke_inspect(save_with_external_data(create_three_node_model(), tmp_path), "--target", "openvino")
    assert result.exit_code == 0
    assert "no rules" in result.stdout
    assert "All nodes are supported" not in result.stdout
    assert inspect_model(tmp_path / "model.onnx", "openvino").target.answered_by is None


def test_cpu_provider_is_queried(tmp_path):
    assert inspect_compatibility(create_three_node_model(), tmp_path, "cpu").answered_by == "provider"
    unknown = parse_model("g (float[2] x) => (float[2] y) { y = acme.Magic (x) }", domains=["acme"])
    (issue,) = inspect_compatibility(unknown, tmp_path, "cpu").obstacles
    assert issue.fatal
    assert "Magic" in issue.reason


@needs_tensorrt_rtx_compiler
@pytest.mark.skipif(check_installation(TARGETS["tensorrt-rtx"])[0], reason="the provider is here, and would answer")
def test_compiler_reports_the_first_error_and_rules_the_rest(tmp_path):
    proto = parse_model(
        "g (float[4] x) => (int64[1, ?] y, int64[1, ?] z) { y = NonZero (x)  h = Neg (x)  z = NonZero (h) }"
    )
    result = inspect_compatibility(proto, tmp_path, "tensorrt-rtx")
    assert result.answered_by == "compiler"
    assert {issue.source for issue in result.obstacles} == {"compiler", "rules"}
    assert sorted(name for issue in result.obstacles for name in issue.nodes) == ["NonZero_0", "NonZero_2"]


@needs_tensorrt_rtx_compiler
def test_node_that_tensorrt_miscomputes_is_reported(tmp_path):
    proto = create_layer_model([1, 2, 5, 5], [2, 3, 3, 3], strides=[2, 2], output_shape=[10, 10])
    (issue,) = inspect_compatibility(proto, tmp_path, "tensorrt-rtx").obstacles
    assert (issue.source, issue.fatal, issue.mended_by) == ("rules", True, "conv_transpose")


@needs_webgpu
def test_webgpu_answers_and_the_rules_explain(tmp_path):
    result = inspect_compatibility(create_three_node_model("Hardmax (a)"), tmp_path, "webgpu")
    assert (result.answered_by, result.cpu_nodes, result.partitions) == ("provider", 1, 2)
    assert (result.obstacles[0].nodes, result.obstacles[0].reason) == (("middle",), "WebGPU has no Hardmax operator")


@needs_qnn
def test_full_cpu_fallback_on_a_provider_is_explained(tmp_path):
    result = inspect_compatibility(create_three_node_model(), tmp_path, "qnn")
    assert (result.answered_by, result.target_nodes, result.partitions) == ("provider", 0, 0)
    assert result.obstacles[0].mended_by == "fix_shapes"


def test_bad_input_is_named(tmp_path):
    with raises_code("unknown_target", RecipeError, match="coreml"):
        inspect_model(save_with_external_data(create_three_node_model(), tmp_path), "corml")
    with pytest.raises(ModelError, match=r"missing\.onnx"):
        inspect_model(tmp_path / "missing.onnx")
    assert invoke_inspect(tmp_path / "missing.onnx").exit_code == 2


@without_coreml
def test_the_command_prints_names_as_text(tmp_path):
    proto = create_three_node_model()
    proto.graph.node[1].name = "[bold]up[/]\x1b[2J"
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "[red]x :smile:"
    onnx.save(proto, tmp_path / "model.onnx")
    result = invoke_inspect(tmp_path / "model.onnx", "--target", "coreml")
    assert result.exit_code == 0
    assert "\x1b" not in result.stdout
    for text in (r"[bold]up[/]\x1b[2J", "[red]x :smile:", "2 partitions", "conv_transpose"):
        assert text in result.stdout

    report = json.loads(invoke_inspect(tmp_path / "model.onnx", "--target", "coreml", "--json").stdout)
    assert report["target"]["obstacles"][0]["nodes"] == [proto.graph.node[1].name]


def test_attention_blocks_are_listed_as_fused_or_with_a_reason(tmp_path):
    text = """g (float[2,5,16] x) => (float[2,5,16] y) {
        [fused] h = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)
        split = Reshape(h, head_shape)
        q = Transpose <perm = [0, 2, 1, 3]> (split)
        k = Transpose <perm = [0, 2, 3, 1]> (split)
        scores = MatMul(q, k)
        [softmax] weights = Softmax(scores)
        heads = MatMul(weights, q)
        merged = Transpose <perm = [0, 2, 1, 3]> (heads)
        y = Reshape(merged, shape)
    }"""
    proto = parse_model(text, domains=["com.microsoft"], head_shape=[2, 5, 2, 8], shape=[2, 5, 16])
    path = save_with_external_data(proto, tmp_path)
    blocks = [(block.node, block.is_fused, block.reason) for block in inspect_model(path).attention]
    assert blocks == [("fused", True, ""), ("softmax", False, "")]
    assert inspect_model(path, "coreml").attention[1].code == "unsupported_operator"
    output = " ".join(invoke_inspect(path, "--target", "coreml").stdout.split())
    assert "Attention: 1 of 2 blocks fused" in output and "not fused, because coreml has no" in output

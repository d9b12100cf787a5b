"""The written operators, without evaluation."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.engine.targets.registry import TARGETS
from burnish.passes import Cleanup, Fp16, Int4
from burnish.passes.base import PassError
from support.int4 import VOCABULARY_SIZE, WIDTH, create_decoder, create_token_feeds, get_bit_widths, get_initializers
from support.int8 import count_kernels
from support.models import apply_pass, compute_relative_l2_error, list_op_types, parse_model, random_normal, run_on_cpu

MAX_ERRORS = {4: 0.17, 8: 0.015}


def create_linear_model(weight, nodes="[layer] y = MatMul(x, w)", dtype="float", **constants):
    return parse_model(f"g ({dtype}[n,k] x) => ({dtype}[n,m] y) {{{nodes}}}", w=weight, **constants)


def list_finding_codes(outcome):
    return {node: finding.code for finding in outcome.findings for node in finding.nodes}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    channel_count=st.sampled_from([64, 70, 96, 129]),
    bits=st.sampled_from([4, 8]),
    block_size=st.sampled_from([16, 32, 128]),
    symmetric=st.sampled_from([None, True]),
    target=st.sampled_from(["cpu", "directml", "tensorrt-rtx"]),
    magnitude=st.sampled_from([1e-7, 0.05, 1e6]),
    transposes=st.booleans(),
)
def test_lookup_and_gemm_match_the_source(channel_count, bits, block_size, symmetric, target, magnitude, transposes):
    text = f"""g (int64[2,3] ids, float[4,{channel_count}] x) => (float[2,3,{channel_count}] rows, float[4,65] y) {{
        rows = Gather(table, ids)
        y = Gemm<alpha=0.5, beta=2.0, transB={int(transposes)}>(x, w, bias)
    }}"""
    weight = random_normal(1, 65, channel_count, scale=magnitude)
    table, bias = random_normal(0, 77, channel_count, scale=magnitude), random_normal(2, 65, scale=magnitude)
    source = parse_model(text, table=table, w=weight if transposes else weight.T.copy(), bias=bias)
    model = apply_pass(Int4(bits=bits, block_size=block_size, symmetric=symmetric), source, TARGETS[target]).model
    feed = {"ids": np.array([[0, 76, -1], [5, -77, 5]]), "x": random_normal(3, 4, channel_count)}
    expected = run_on_cpu(source, feed)
    for name, actual in run_on_cpu(model, feed).items():
        assert 0 < compute_relative_l2_error(actual, expected[name]) < MAX_ERRORS[bits]
    assert not model.graph.initializers.keys() & {"table", "w"}


@pytest.mark.parametrize("head", ["Transpose", "copy"])
@pytest.mark.parametrize("target", ["cpu", "directml", "tensorrt-rtx"])
def test_tied_table_is_stored_once(head, target):
    source, (feed,) = create_decoder(0, head=head), create_token_feeds(1)
    model = apply_pass(Int4(), source, TARGETS[target]).model
    (table,) = [array for array in get_initializers(ir.to_proto(model)).values() if array.size > 1000]
    assert table.nbytes == VOCABULARY_SIZE * WIDTH // (2 if target == "cpu" else 1)
    assert compute_relative_l2_error(run_on_cpu(model, feed)["logits"], run_on_cpu(source, feed)["logits"]) < 0.15
    assert ("GatherBlockQuantized" in list_op_types(model)) == (target == "cpu")


def test_scales_are_stored_in_fp16_and_widened_at_load_time(tmp_path):
    proto = ir.to_proto(apply_pass(Int4(), create_decoder(1), TARGETS["cpu"]).model)
    assert {array.dtype.name for name, array in get_initializers(proto).items() if "scales" in name} == {"float16"}
    kernels = count_kernels(proto, tmp_path)
    assert (kernels["MatMulNBits"], kernels["Cast"], kernels["Identity"]) == (4, 0, 0)


def test_cleanup_keeps_the_model_correct_without_graph_optimization():
    source, (feed,) = create_decoder(1), create_token_feeds(1)
    model = apply_pass(Cleanup(), ir.to_proto(apply_pass(Int4(), source, TARGETS["cpu"]).model)).model
    assert compute_relative_l2_error(run_on_cpu(model, feed)["logits"], run_on_cpu(source, feed)["logits"]) < 0.2
    assert sum(value.const_value.nbytes for value in model.graph.initializers.values()) < 33_000


@pytest.mark.parametrize(("target", "option", "expected"), [("cpu", None, 4), ("cuda", None, 0), ("cpu", 0, 0)])
def test_accuracy_level_follows_the_target(target, option, expected):
    model = apply_pass(
        Int4(accuracy_level=option), create_linear_model(random_normal(0, 64, 64)), TARGETS[target]
    ).model
    assert model.graph[-1].attributes.get_int("accuracy_level", 0) == expected


def test_qdq_form_has_positive_scales_and_no_zero_points():
    model = apply_pass(Int4(), create_linear_model(random_normal(0, 128, 64)), TARGETS["tensorrt-rtx"]).model
    assert list_op_types(model) == ["DequantizeLinear", "MatMul"]
    levels, scales = (value.const_value for value in model.graph[0].inputs)
    assert (levels.dtype, scales.shape, model.opset_imports[""]) == (ir.DataType.INT4, (2, 64), 21)
    assert (scales.numpy() > 0).all()


def test_fp16_source_gets_fp16_operands():
    source = create_linear_model(random_normal(0, 64, 64).astype(np.float16), dtype="float16")
    model, feed = apply_pass(Int4(), source).model, {"x": random_normal(1, 3, 64).astype(np.float16)}
    assert list_op_types(model) == ["MatMulNBits"]
    assert compute_relative_l2_error(run_on_cpu(model, feed)["y"], run_on_cpu(source, feed)["y"]) < 0.12


@pytest.mark.parametrize(
    ("nodes", "weight", "code"),
    [
        ("s = ReduceMax(w) [layer] p = MatMul(x, w) y = Add(p, s)", random_normal(0, 64, 64), "shared_weight"),
        ("[layer] y = MatMul(x, w)", random_normal(0, 8, 512), "narrow_weight"),
        ("[layer] y = MatMul(w, x)", random_normal(0, 64, 64), "unsupported_operator"),
        ("[layer] y = Gemm<transA=1>(x, w)", random_normal(0, 64, 64), "unsupported_operator"),
        ("[layer] y = MatMul(x, w)", np.full((64, 64), np.nan, np.float32), "non_finite_weight"),
    ],
)
def test_unquantizable_weight_is_reported_with_its_reason(nodes, weight, code):
    outcome = apply_pass(Int4(), create_linear_model(weight, nodes))
    assert not outcome.changed
    assert list_finding_codes(outcome) == {"layer": code}
    assert "'layer'" in outcome.failure


@pytest.mark.parametrize("options", [{"keep_nodes": ("he*",)}, {"keep_ops": ("Gather",)}, {"embeddings": False}])
def test_excluding_one_consumer_keeps_a_tied_table_in_float(options):
    outcome = apply_pass(Int4(**options), create_decoder(1))
    assert get_bit_widths(ir.to_proto(outcome.model)) == {"gate_0": 4, "up_0": 4, "down_0": 4}
    codes = list_finding_codes(outcome)
    assert {codes["embed"], codes["head"]} == {"user_excluded", "shared_weight"}


def test_second_run_changes_nothing():
    first = apply_pass(Int4(keep_nodes=("up_0",)), create_decoder(1)).model
    assert not apply_pass(Int4(), ir.to_proto(first)).changed


@pytest.mark.parametrize(
    ("options", "target", "code"),
    [
        ({}, "coreml", "weight_only_unsupported"),
        ({"symmetric": False}, "tensorrt-rtx", "zero_points_unsupported"),
        ({"bits": 4, "max_size_mb": 1}, "cpu", "conflicting_options"),
        ({"max_size_mb": 0.01}, "cpu", "max_size_too_small"),
    ],
)
def test_impossible_options_are_errors(options, target, code):
    with pytest.raises(PassError) as error:
        apply_pass(Int4(**options), create_decoder(1), TARGETS[target])
    assert error.value.code == code


def test_cache_of_fused_attention_is_not_recurrent_state():
    text = """g (float[1,s,64] x, float[1,2,p,16] past_key, float[1,2,p,16] past_value, int32[1] lengths, int32 total)
        => (float[1,s,64] y, float[1,2,t,16] present_key, float[1,2,t,16] present_value) {
        [qkv] packed = MatMul(x, w)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            packed, , , past_key, past_value, lengths, total)
    }"""
    outcome = apply_pass(Int4(), parse_model(text, domains=["com.microsoft"], w=random_normal(0, 64, 128)))
    assert list_finding_codes(outcome) == {"qkv": "4_bits"}


@pytest.mark.parametrize(("target", "tables_with_zero_points"), [("cpu", {"lookup"}), ("cuda", {"lookup", "tied"})])
def test_zero_points_are_omitted_only_where_they_slow_a_product(target, tables_with_zero_points):
    text = """g (int64[n] ids) => (float[n,80] y) {
        [lookup] a = Gather(u, ids) [tied] b = Gather(v, ids) h = Add(a, b) y = Gemm<transB=1>(h, v)
    }"""
    source = parse_model(text, u=random_normal(0, 80, 64), v=random_normal(1, 80, 64))
    names = apply_pass(Int4(), source, TARGETS[target]).model.graph.initializers
    assert {name.split("/")[0] for name in names if name.endswith("/zero_points")} == tables_with_zero_points


@pytest.mark.parametrize("magnitude", [0, 1e-9])
def test_qdq_scales_of_a_padding_row_or_dead_output_stay_positive_in_fp16(magnitude):
    table, weight = random_normal(0, 80, 64), random_normal(1, 64, 80)
    table[0] *= magnitude
    weight[:, 0] *= magnitude
    text = "g (int64[n] ids) => (float[n,80] y) {h = Gather(table, ids) y = MatMul(h, w)}"
    model = apply_pass(Int4(), parse_model(text, table=table, w=weight), TARGETS["tensorrt-rtx"]).model
    model = apply_pass(Fp16(), ir.to_proto(model), TARGETS["tensorrt-rtx"]).model
    scales = [node.inputs[1].const_value.numpy() for node in model.graph if node.op_type == "DequantizeLinear"]
    assert [(array.dtype.name, array.min() > 0) for array in scales] == [("float16", True)] * 2

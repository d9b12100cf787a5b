import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.int8 import Int8
from burnish.passes.int8.reasons import Int8SkipReason
from support.int8 import (
    compute_output_error,
    count_kernels,
    create_gated_encoder,
    create_optimized_session,
    create_token_feeds,
    find_fp32_nodes,
    get_initializer_arrays,
    run_int8_pass,
)
from support.models import apply_pass, compute_relative_l2_error, list_op_types, parse_model, random_normal, run_on_cpu

UNSEEN = create_token_feeds(4, seed=100)


def test_matrix_products_become_integer_kernels_in_their_own_opset(tmp_path):
    source = create_gated_encoder(opset=11)
    row, written = run_int8_pass(tmp_path, source, create_token_feeds())
    assert row.summary.startswith("dynamic int8: 100% of MACs")
    assert written.opset_import[0].version == 11
    found = count_kernels(written, tmp_path)
    assert (found["QuantizeLinear"], found["MatMulInteger"], found["MatMul"]) == (2, 3, 0)
    assert [node.name for node in written.graph.node if node.op_type == "MatMulInteger"] == ["gate", "up", "down"]
    assert compute_output_error(written, source, UNSEEN) < 0.03


def test_real_data_smooths_outlier_channels_and_generated_inputs_do_not(tmp_path):
    source = create_gated_encoder(scale_ratio=50)
    fitted_row, calibrated = run_int8_pass(tmp_path / "real", source, create_token_feeds())
    plain_row, plain = run_int8_pass(tmp_path / "generated", source, None)
    assert "activations_balanced" in fitted_row.counts.keys() - plain_row.counts.keys()
    assert compute_output_error(calibrated, source, UNSEEN) < compute_output_error(plain, source, UNSEEN) / 4


def test_products_can_be_static(tmp_path):
    source = create_gated_encoder()
    row, written = run_int8_pass(tmp_path, source, create_token_feeds(), mode="static")
    assert row.counts["static_layers"] == 3
    assert count_kernels(written, tmp_path).keys().isdisjoint({"MatMul", "DynamicQuantizeLinear"})
    assert compute_output_error(written, source, UNSEEN) < 0.06


def test_aim_size_stores_the_embedding_in_int8(tmp_path):
    source = create_gated_encoder()
    row, written = run_int8_pass(tmp_path, source, create_token_feeds(), aim="size")
    assert row.shares["weights_in_int8"] > 0.98
    assert "embed" in {node.name for node in written.graph.node}
    assert written.ByteSize() < source.ByteSize() / 2.5
    assert compute_output_error(written, source, UNSEEN) < 0.04


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("aim", ["speed", "size"])
def test_a_tied_embedding_is_stored_once(aim, per_channel):
    source = parse_model(
        """net (int64[1, length] tokens) => (float[1, length, 200] y) {
            a = Gather(table, tokens)
            turned = Transpose(table)
            y = MatMul(a, turned)
        }""",
        table=random_normal(0, 200, 32),
    )
    model = apply_pass(Int8(aim=aim, per_channel=per_channel), source).model
    large_tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value.size > 200]
    assert [tensor.nbytes for tensor in large_tensors] == [200 * 32]
    assert compute_relative_l2_error(run_on_cpu(model, UNSEEN[0])["y"], run_on_cpu(source, UNSEEN[0])["y"]) < 0.02


def test_a_weight_that_a_kept_node_needs_gets_no_int8_copy():
    source = parse_model(
        """net (float[n, 16] x) => (float[n, 16] y) {
            [kept] a = MatMul(x, w)
            [tied] b = MatMul(a, w)
            [free] y = MatMul(b, v)
        }""",
        w=random_normal(0, 16, 16),
        v=random_normal(1, 16, 16),
    )
    outcome = apply_pass(Int8(keep_nodes=("kept",)), source)
    assert find_fp32_nodes(outcome, Int8SkipReason.SHARED_WEIGHT) == ["tied"]
    assert list_op_types(outcome.model).count("MatMulInteger") == 1


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_row_does_not_depend_on_the_rest_of_its_batch(tmp_path, opset, calibrated):
    source = parse_model(
        """net (float[n, length, 32] x) => (float[n, length, 32] y) {
            a = MatMul(x, w)
            b = Relu(a)
            c = MatMul(b, v)
            d = Elu(c)
            e = MatMul(d, u)
            y = Add(e, bias)
        }""",
        opset=opset,
        bias=random_normal(3, 32, scale=1e-3),
        **{name: random_normal(seed, 32, 32, scale=0.2) for seed, name in enumerate("wvu")},
    )
    if calibrated:
        _, written = run_int8_pass(tmp_path, source, [{"x": random_normal(seed, 1, 8, 32)} for seed in range(16)])
    else:
        written = ir.to_proto(apply_pass(Int8(), source).model)
    batch = (
        random_normal(100, 4, 3, 32) * np.float32([0, 0.01, 1, 100])[:, None, None] * np.float32([1, 10, 0.1])[:, None]
    )
    session, expected = create_optimized_session(written), run_on_cpu(source, {"x": batch})["y"]
    (batched,) = session.run(None, {"x": batch})
    for index in np.ndindex(4, 3):
        (alone,) = session.run(None, {"x": batch[index][None, None]})
        np.testing.assert_allclose(batched[index], alone[0, 0], rtol=1e-6)
        assert compute_relative_l2_error(batched[index], expected[index]) < 0.05
    assert session.run(None, {"x": batch[:0]})[0].shape == (0, 3, 32)


def test_a_statically_single_row_uses_the_fused_kernel(tmp_path):
    source = parse_model(
        "net (float[1, 1, 32] x) => (float[1, 1, 8] y) { y = MatMul(x, w) }", w=random_normal(0, 32, 8)
    )
    assert count_kernels(ir.to_proto(apply_pass(Int8(), source).model), tmp_path) == {"DynamicQuantizeMatMul": 1}


def test_row_quantization_does_not_saturate_on_weights_and_inputs_of_one_sign():
    source = parse_model(
        "net (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=1 + random_normal(0, 64, 8, scale=0.1)
    )
    feed = {"x": np.ones((4, 64), np.float32)}
    assert compute_output_error(ir.to_proto(apply_pass(Int8(), source).model), source, [feed]) < 0.005


def test_a_skewed_input_gets_a_skewed_zero_point(tmp_path):
    source = parse_model(
        "net (float[n, 32] x) => (float[n, 8] y) { a = Elu(x) y = MatMul(a, w) }", w=random_normal(0, 32, 8)
    )
    _, written = run_int8_pass(tmp_path, source, [{"x": random_normal(seed, 4, 32, scale=3)} for seed in range(16)])
    (zero_point,) = get_initializer_arrays(written, onnx.TensorProto.UINT8)
    assert zero_point <= 48


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_keeps_its_bias(transposed):
    weight = random_normal(0, 8, 6)
    source = parse_model(
        f"net (float[n, 8] x, float[n, 6] c) => (float[n, 6] y) {{ y = Gemm<transB = {transposed}>(x, w, c) }}",
        w=weight.T.copy() if transposed else weight,
    )
    model, feed = apply_pass(Int8(), source).model, {"x": random_normal(1, 5, 8), "c": random_normal(2, 5, 6)}
    assert "Gemm" not in list_op_types(model)
    assert compute_relative_l2_error(run_on_cpu(model, feed)["y"], run_on_cpu(source, feed)["y"]) < 0.02


def create_branching_model():
    return parse_model(
        """net (float[n, 16] x, bool flag) => (float[n, 16] y) {
            y = If(flag) <
                then_branch = yes () => (float[n, 16] a) { [once] a = MatMul(x, w) },
                else_branch = no () => (float[n, 16] a) { [first] b = MatMul(x, w) [second] a = MatMul(b, v) }
            >
        }""",
        w=random_normal(0, 16, 16),
        v=random_normal(1, 16, 16),
    )


def test_products_in_subgraphs_are_dynamic_and_share_their_weights(tmp_path):
    source, feeds = (
        create_branching_model(),
        [{"x": random_normal(seed, 4, 16), "flag": np.array(seed > 1)} for seed in range(4)],
    )
    row, written = run_int8_pass(tmp_path / "auto", source, feeds)
    assert row.counts["dynamic_layers"] == 3
    assert len(get_initializer_arrays(written, onnx.TensorProto.INT8)) == 2
    assert compute_output_error(written, source, feeds) < 0.03
    row, _ = run_int8_pass(tmp_path / "static", source, feeds, mode="static")
    assert sorted(find_fp32_nodes(row, Int8SkipReason.SUBGRAPH)) == ["first", "once", "second"]


def test_a_mixed_model_gets_static_convolutions_and_dynamic_products(tmp_path):
    source = parse_model(
        """net (float[1, 8, 16] x) => (float[1, 8, 16] y) {
            a = Conv<pads = [1, 1]>(x, w)
            y = MatMul(a, v)
        }""",
        w=random_normal(0, 8, 8, 3),
        v=random_normal(1, 16, 16),
    )
    feeds = [{"x": random_normal(seed, 1, 8, 16)} for seed in range(16)]
    row, written = run_int8_pass(tmp_path, source, feeds)
    assert row.summary.startswith("static and dynamic int8: 100%")
    assert compute_output_error(written, source, feeds) < 0.04

import numpy as np
import pytest

from burnish.engine.targets.registry import TARGETS
from burnish.passes.base import PassError
from burnish.passes.int8 import Int8
from burnish.passes.int8.reasons import Int8SkipReason
from support.errors import raises_code
from support.int8 import create_gated_encoder, create_residual_network, find_fp32_nodes, run_int8_pass
from support.models import apply_pass, list_op_types, parse_model, random_normal


def test_static_ranges_are_never_taken_from_generated_inputs(tmp_path):
    with raises_code("calibration_data_required", match=r"`mode: static`.*--data"):
        run_int8_pass(tmp_path, create_gated_encoder(), None, mode="static")


@pytest.mark.parametrize("mode", ["auto", "static"])
def test_a_convolutional_network_cannot_be_quantized_without_running_it(mode):
    with raises_code("calibration_data_required", match="--no-eval"):
        apply_pass(Int8(mode=mode), create_residual_network())


def test_dynamic_mode_leaves_convolutions_and_can_store_them():
    source = parse_model(
        "net (float[1, 32, 8] x) => (float[1, 64, 4] y) { [conv] a = Conv(x, w) y = MatMul(a, v) }",
        w=random_normal(0, 64, 32, 3),
        v=random_normal(1, 6, 4),
    )
    assert find_fp32_nodes(apply_pass(Int8(mode="dynamic"), source), Int8SkipReason.NEEDS_RANGES) == ["conv"]
    assert apply_pass(Int8(mode="dynamic", aim="size"), source).shares["weights_in_int8"] > 0.98


def test_dynamic_mode_is_rejected_on_a_target_without_dynamic_kernels():
    with raises_code("dynamic_int8_unsupported", match="qnn"):
        apply_pass(Int8(mode="dynamic"), create_gated_encoder(), TARGETS["qnn"].capabilities)


def test_a_keep_nodes_pattern_without_a_match_is_an_error():
    with pytest.raises(PassError, match=r"'gait'.*keep_nodes.*'gate'"):
        apply_pass(Int8(keep_nodes=("gait",)), create_gated_encoder())


@pytest.mark.parametrize(
    ("text", "weight", "reason"),
    [
        ("(float[4,4] x) => (float[4,4] y) { [n] y = MatMul(x, x) }", random_normal(0, 1), Int8SkipReason.NO_WEIGHT),
        (
            "(float[4,4] x, float[4,4] w) => (float[4,4] y) { [n] y = MatMul(x, w) }",
            random_normal(0, 4, 4),
            Int8SkipReason.NO_WEIGHT,
        ),
        (
            "(float[4,4] x) => (float[4,4] y) { [n] y = Gemm<alpha = 2.0>(x, w) }",
            random_normal(0, 4, 4),
            Int8SkipReason.UNSUPPORTED_FORM,
        ),
        (
            "(float[4,4] x) => (float[2,4,4] y) { [n] y = MatMul(x, w) }",
            random_normal(0, 2, 4, 4),
            Int8SkipReason.UNSUPPORTED_FORM,
        ),
        (
            "(float[4,4] x) => (float[4,4] y) { [n] y = MatMul(x, w) }",
            random_normal(0, 4, 4) * np.inf,
            Int8SkipReason.NOT_FINITE,
        ),
        (
            "(float16[4,4] x) => (float16[4,4] y) { [n] y = MatMul(x, w) }",
            np.eye(4, dtype="f2"),
            Int8SkipReason.NOT_FP32,
        ),
    ],
)
def test_a_model_with_nothing_to_quantize_fails_with_the_reason(text, weight, reason):
    outcome = apply_pass(Int8(), parse_model(f"net {text}", w=weight))
    assert not outcome.changed
    assert reason.value in outcome.failure
    assert find_fp32_nodes(outcome, reason) == ["n"]


def test_a_model_without_layers_fails():
    outcome = apply_pass(Int8(), parse_model("net (float[4] x) => (float[4] y) { y = Relu(x) }"))
    assert "no convolution or matrix product" in outcome.failure


def test_operators_can_be_kept_by_type():
    outcome = apply_pass(Int8(keep_ops=("MatMul",), aim="size"), create_gated_encoder())
    assert list_op_types(outcome.model).count("MatMul") == 3
    assert outcome.summary.startswith("weight-only int8: 0% of MACs")


def test_a_layer_that_computes_a_length_stays_in_fp32():
    source = parse_model(
        """net (float[1, 4] x) => (float[rows, 4] y) {
            [duration] a = MatMul(x, w)
            b = Abs(a)
            c = Ceil(b)
            d = Cast<to = 7>(c)
            repeats = Reshape(d, flat)
            [sound] e = MatMul(x, v)
            y = Tile(e, repeats)
        }""",
        w=random_normal(0, 4, 2),
        v=random_normal(1, 4, 4),
        flat=np.int64([2]),
    )
    outcome = apply_pass(Int8(), source)
    assert find_fp32_nodes(outcome, Int8SkipReason.PRECISION_CRITICAL) == ["duration"]
    assert outcome.counts["dynamic_layers"] == 1


def test_layers_in_local_functions_are_quantized_or_kept_by_their_call():
    source = parse_model(
        """net (float[n, 4] x) => (float[n, 4] y) {
            [one] a = local.dense(x, w)
            [two] y = local.dense(a, v)
        }
        <domain: "local", opset_import: ["" : 17]> dense (x, w) => (y) { y = MatMul(x, w) }""",
        domains=["local"],
        w=random_normal(0, 4, 4),
        v=random_normal(1, 4, 4),
    )
    types = list_op_types(apply_pass(Int8(keep_nodes=("two",)), source).model)
    assert (types.count("MatMulInteger"), types.count("MatMul")) == (1, 1)

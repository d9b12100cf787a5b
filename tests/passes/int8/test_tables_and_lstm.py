"""Embedding tables and LSTM nodes, which the default options quantize beside the matrix products."""

import numpy as np
import onnx
import pytest

from burnish.engine.targets.registry import TARGETS
from burnish.passes.int8 import Int8
from burnish.passes.int8.reasons import Int8SkipReason
from support.int8 import (
    compute_output_error,
    create_gated_encoder,
    create_token_feeds,
    find_fp32_nodes,
    get_initializer_arrays,
    run_int8_pass,
)
from support.models import apply_pass, parse_model, random_normal


def has_int8_table(proto):
    return any(array.shape == (200, 32) for array in get_initializer_arrays(proto, onnx.TensorProto.INT8))


@pytest.mark.parametrize("scale_ratio", [1, 300])
def test_an_embedding_table_is_stored_in_int8_even_with_outlier_columns(tmp_path, scale_ratio):
    source = create_gated_encoder(scale_ratio)
    row, written = run_int8_pass(tmp_path, source, create_token_feeds())
    assert has_int8_table(written)
    assert row.shares["weights_in_int8"] > 0.98
    assert compute_output_error(written, source, create_token_feeds(4, seed=100)) < 0.025


def test_a_table_that_misses_a_limit_stays_in_fp32(tmp_path):
    table = random_normal(0, 200, 32) + 300
    source = parse_model(
        """net (int64[n, length] tokens) => (float[n, length, 32] y) {
            [embed] a = Gather(table, tokens)
            b = Sub(a, offset)
            y = MatMul(b, w)
        }""",
        table=table,
        offset=np.float32(300),
        w=random_normal(1, 32, 32),
    )
    row, written = run_int8_pass(tmp_path, source, create_token_feeds(), {"relative_error": 0.05})
    assert not has_int8_table(written)
    assert find_fp32_nodes(row, Int8SkipReason.ACCURACY_LIMIT) == ["embed"]


def test_no_table_is_quantized_unless_a_limit_is_checked():
    outcome = apply_pass(Int8(), create_gated_encoder())
    assert "weights_only_stored_in_int8" not in outcome.counts


def create_lstm(direction="forward", direction_count=1):
    return parse_model(
        f"""net (float[steps, 2, 32] x) => (float[steps, {direction_count}, 2, 24] y) {{
            [lstm] y = LSTM<hidden_size = 24, direction = "{direction}">(x, w, r, b)
        }}""",
        w=random_normal(0, direction_count, 96, 32, scale=0.15),
        r=random_normal(1, direction_count, 96, 24, scale=0.15),
        b=random_normal(2, direction_count, 192, scale=0.1),
    )


@pytest.mark.parametrize(
    ("direction", "direction_count", "options"),
    [("forward", 1, {}), ("bidirectional", 2, {}), ("reverse", 1, {"weight_type": "uint8", "per_channel": False})],
)
def test_an_lstm_gets_the_int8_kernel(tmp_path, direction, direction_count, options):
    source, feeds = (
        create_lstm(direction, direction_count),
        [{"x": random_normal(seed, 20, 2, 32)} for seed in range(4)],
    )
    row, written = run_int8_pass(tmp_path, source, feeds, {"relative_error": 0.05}, **options)
    assert [node.op_type for node in written.graph.node] == ["DynamicQuantizeLSTM"]
    assert (row.counts["dynamic_layers"], row.shares["multiply_adds_in_int8"], row.findings) == (1, 1, ())
    assert compute_output_error(written, source, [{"x": random_normal(100, 90, 2, 32)}]) < 0.03


def test_an_lstm_stays_in_fp32_on_a_target_without_the_kernel():
    outcome = apply_pass(Int8(), create_lstm(), TARGETS["cuda"].capabilities)
    assert find_fp32_nodes(outcome, Int8SkipReason.NO_KERNEL) == ["lstm"]

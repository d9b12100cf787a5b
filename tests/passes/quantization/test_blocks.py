import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.passes.quantization.blocks import BlockFormat, fit_covering_grid, search_grid
from burnish.passes.quantization.gptq import GptqQuantizer
from burnish.passes.quantization.packing import pack_levels, unpack_levels
from burnish.passes.quantization.scaling import search_channel_scales
from support.models import random_normal

ASYMMETRIC = BlockFormat(4, 32, symmetric=False)


def restore_weights(grid, weights, gptq=None):
    steps = grid.quantize_weights(weights, gptq) - grid.zero_points[:, None]
    return (steps * grid.scales[:, None]).reshape(-1, weights.shape[1])[: len(weights)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(16, 100), st.booleans(), st.booleans(), st.sampled_from([0, 1, -3]))
def test_searched_grid_beats_the_covering_grid(seed, channel_count, symmetric, allows_negative_scales, mean):
    weights = random_normal(seed, channel_count, 40) + mean
    weights[:, 0] = 0
    block_format = BlockFormat(4, 32, symmetric, np.float16, allows_negative_scales)
    grid, estimated_error = search_grid(weights, np.ones(channel_count), block_format)
    restored = restore_weights(grid, weights)
    covering = restore_weights(fit_covering_grid(weights, BlockFormat(4, 32, symmetric=True)), weights)
    assert np.square(restored - weights).sum() < np.square(covering - weights).sum()
    assert np.square(restored - weights).sum() == pytest.approx(estimated_error, rel=0.05)
    assert not restored[:, 0].any()
    assert np.array_equal(grid.scales, grid.scales.astype(np.float16))
    assert allows_negative_scales or (grid.scales > 0).all()


def test_clipping_search_favors_the_channels_with_large_error_weights():
    weights, error_weights = random_normal(0, 64, 200), np.where(np.arange(64) % 16, 1, 100)
    errors = [
        error_weights @ np.square(restore_weights(search_grid(weights, each, ASYMMETRIC)[0], weights) - weights).sum(1)
        for each in (error_weights, np.ones(64))
    ]
    assert errors[0] < 0.7 * errors[1]


def test_gptq_and_channel_scaling_each_reduce_the_output_error():
    mixing = np.eye(128, dtype=np.float32) + random_normal(1, 128, 4) @ random_normal(2, 4, 128, scale=0.1)
    rows = random_normal(0, 4000, 128) @ mixing * np.exp(random_normal(3, 128))
    weights, gptq = random_normal(4, 128, 100), GptqQuantizer(rows[:2000].T @ rows[:2000], 2000)

    def measure_error(scales, quantizer):
        scaled = weights * scales[:, None]
        restored = restore_weights(search_grid(scaled, gptq.error_weights, ASYMMETRIC)[0], scaled, quantizer)
        return np.square(rows[2000:] @ (restored / scales[:, None] - weights)).sum()

    nearest, compensated = (measure_error(np.ones(128, np.float32), quantizer) for quantizer in (None, gptq))
    scales, error_reduction = search_channel_scales(weights, gptq.error_weights, ASYMMETRIC)
    gptq.divide_inputs(scales)
    assert compensated < 0.8 * nearest
    assert error_reduction > 1.3
    assert compensated / measure_error(scales, gptq) == pytest.approx(error_reduction, rel=0.3)


def test_packing_puts_the_earlier_level_in_the_low_bits():
    packed = pack_levels(np.array([[1, 2, 15]], np.uint8), 4)
    assert packed.tolist() == [[0x21, 0x0F]]
    assert unpack_levels(packed, 4).tolist() == [[1, 2, 15, 0]]

"""int4 on decoders with a cache, and on encoder-decoders."""

from pathlib import Path

import pytest

import burnish
from support.generation import create_generation_recipe, write_decoder_directory, write_encoder_decoder_directory

pytestmark = pytest.mark.usefixtures("_working_directory")


@pytest.fixture
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_int4(model, options, **overrides):
    recipe = create_generation_recipe(model, [{"int4": options}], accuracy={"kl_divergence": 10}, **overrides)
    return burnish.run({key: value for key, value in recipe.items() if value is not None}, cache=False)


def test_decoder_without_data_calibrates_on_its_own_text():
    directory = write_decoder_directory()
    calibrated, data_free = (run_int4(directory, {"calibration_tokens": count}, data=None) for count in (2048, 0))
    row = calibrated.rows[1]
    assert row.counts["calibration_tokens"] > 1500
    assert any("sampled itself" in note for note in row.notes)
    assert row.accuracy.checks[0].value < data_free.rows[1].accuracy.checks[0].value


@pytest.mark.parametrize("merged", [True, False])
def test_max_size_bounds_all_components_together(merged):
    directory = write_encoder_decoder_directory(merged=merged)
    max_bytes = 0.28 * sum(path.stat().st_size for path in Path(directory).rglob("*.onnx"))
    report = run_int4(directory, {"max_size_mb": max_bytes / 1e6})
    assert report.verdict == "passed"
    assert 0.9 * max_bytes < sum(path.stat().st_size for path in Path("out").rglob("*.onnx")) <= max_bytes
    assert all(row.counts["weights_rounded_with_GPTQ"] for row in report.rows[1:])

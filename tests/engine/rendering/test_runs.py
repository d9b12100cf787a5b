"""The page that a real run writes."""

import html

import numpy as np
import onnx
import pytest
from PIL import Image

import burnish
from support.models import parse_model
from support.report import MARKUP

OVERFLOWING = """g (float[N, 3, 8, 8] image) => (float[N, 3, 8, 8] y) {
    scaled = Mul(image, gain)
    squared = Mul(scaled, scaled)
    y = Sqrt(squared)
}"""


@pytest.mark.parametrize("report_images", [False, True])
def test_a_failed_run_on_images_names_the_overflow_and_shows_images_on_request(tmp_path, report_images):
    model = parse_model(OVERFLOWING, gain=np.float32(2000))
    model.graph.node[1].name = MARKUP
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "images").mkdir()
    for shade in (200, 250):
        Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / "images" / f"{shade}.png")
    recipe = {
        "model": tmp_path / "model.onnx",
        "data": {"path": tmp_path / "images", "image": {"mean": 0}},
        "passes": ["onnxconverter_fp16"],
    }

    report = burnish.run(
        recipe, output=tmp_path / "out", overrides={"latency.seconds": 0.1, "report_images": report_images}
    )

    text = (tmp_path / "out" / "rejected" / "report.html").read_text(encoding="utf-8")
    assert report.result.divergence.first_overflow.node == MARKUP
    assert "<strong>Failed</strong>" in text
    assert "First overflow" in text
    assert MARKUP not in text
    assert MARKUP in html.unescape(text)
    assert text.count('<img src="data:image/jpeg') == 2 * report_images
    assert tmp_path.name not in (tmp_path / "out/rejected/report.json").read_text(encoding="utf-8")
    assert burnish.load_report(tmp_path / "out" / "rejected") == report

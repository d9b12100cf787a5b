import base64
import html
import io
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from burnish.engine.rendering.html_report import render_notebook_view, render_page
from burnish.engine.rendering.thumbnails import THUMBNAIL_SIZE, create_thumbnail
from burnish.engine.results.records import Row, TargetInfo
from burnish.engine.runtime.session import Placement
from burnish.passes.base import Finding
from support.report import create_accuracy_record, create_full_report, create_latency_record, create_report_from_rows

SOURCE = Row(name="source", kind="source", status="measured", size_bytes=1000, nodes=3)
FP16_ROW = Row(name="fp16", kind="lossy", status="changed", size_bytes=500, nodes=5)


def get_text(report, anchor=None):
    """The text of the page, or of one section."""
    pattern = f'<section id="{anchor}">(.*?)</section>' if anchor else "<body>(.*)"
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", re.search(pattern, render_page(report), re.S)[1])).split())


def get_anchors(report):
    return re.findall('<section id="(.*?)"', render_page(report))


def test_the_verdict_and_its_reasons_come_first():
    report = create_full_report(error=0.03)
    assert get_text(report).startswith("Burnish report Failed resnet")
    assert get_text(report).index(report.reasons[0]) < get_text(report).index("Top-1")
    order = "trials passes limits latency layers findings placement nodes samples run"
    assert get_anchors(report) == order.split()


def test_the_page_needs_no_script_and_points_nowhere_else():
    text = render_page(create_full_report())
    assert "<script" not in text
    assert """<meta http-equiv="Content-Security-Policy" content="default-src 'none';""" in html.unescape(text)
    assert all(address.startswith(("#", "data:")) for address in re.findall('(?:src|href)="(.*?)"', text))
    assert not re.search(r"url\(|@import|https?:", text)


def test_each_pass_has_its_figures_and_bars_in_proportion():
    report = create_full_report()
    assert "fp16 most nodes in fp16 51 MB 30 0.002 75.0% CUDA 4 ms 2.00x 1.94 to 2.06" in get_text(report, "passes")
    assert "conv_transpose no clear win reverted" in get_text(report, "passes")
    assert "compile not run" in get_text(create_full_report(error=0.03), "passes")
    fp16 = re.search(r"most nodes in fp16.*?</tr>", render_page(report), re.S)[0]
    assert re.findall(r'width="(.*?)%"', fp16) == ["50.00", "100.00", "50.00"]


def test_only_a_cached_latency_shows_its_date():
    for anchor in ("passes", "latency"):
        assert get_text(create_full_report(), anchor).count("cached, measured 2026-03-04 05:06:07 UTC") == 1


def test_limits_show_their_values_and_standing():
    assert "the limit is at most 0.01 stated 20% Met" in get_text(create_full_report(), "limits")
    assert "the limit is at most 0.01 stated 3 times Missed" in get_text(create_full_report(error=0.03), "limits")


@pytest.mark.parametrize(("error", "shown"), [(0.010001, "101%"), (50, "over 1,000 times"), (math.inf, "exceeded")])
def test_a_miss_never_reads_as_within_the_allowance(error, shown):
    assert f"stated {shown} Missed" in get_text(create_full_report(error=error), "limits")


def test_the_first_overflow_and_jump_are_marked_and_named():
    text = get_text(create_full_report(error=0.03), "layers")
    assert "first overflow first jump" in text
    assert re.search(r"Mul_20_out inf or NaN .*? First overflow \S+Mul_10 .*? First jump", text)


def test_findings_placement_and_profiles_name_their_nodes():
    report = create_full_report()
    assert "weight bytes 98% casts added 4 Kept in fp32: their values pass 65,504 30 nodes" in get_text(
        report, "findings"
    )
    assert "CPU fallback in fp16 6 nodes /encoder/layer.0" in get_text(report, "placement")
    assert re.search(r"Before: source .*Mul_0 Conv on CUDA 0.8 ms .*After: fp16 .* 0.3 ms", get_text(report, "nodes"))
    assert "Memcpy Conv on CUDA, unattributed" in get_text(report, "nodes")


def test_trials_show_the_limit_the_choice_and_what_others_would_need():
    report = create_full_report()
    assert "limit 0.01 source" in get_text(report, "trials")
    assert "needs --set accuracy.relative_error=0.04" in get_text(report, "trials")
    assert "6. tune out of time" in get_text(report, "trials")
    assert render_page(report).count('<circle class="chosen"') == 2


def test_trials_with_no_timings_are_charted_by_size():
    report = create_full_report()
    report = replace(report, trials=tuple(replace(trial, median_ms=None, speedup=None) for trial in report.trials))
    assert render_page(report).count('<circle class="chosen"') == 1
    assert "Median" not in get_text(report, "trials")


def test_an_unverified_run_claims_no_measurement():
    report = create_report_from_rows([SOURCE, FP16_ROW], data=None)
    assert get_text(report).startswith("Burnish report Unverified")
    assert "Accuracy not measured Median latency (cuda) not measured" in get_text(report)
    assert get_anchors(report) == ["passes", "run"]


def test_a_simulated_run_says_so_beside_each_error():
    predicted = Placement("CUDAExecutionProvider", None, 5)
    rows = [SOURCE, replace(FP16_ROW, accuracy=create_accuracy_record(0.002, method="simulated"), placement=predicted)]
    report = create_report_from_rows(rows, target=TargetInfo("cuda", "CUDAExecutionProvider", None))
    for anchor in ("passes", "limits", "samples"):
        assert "fp16 simulated on CPU" in get_text(report, anchor)
    assert "Simulation: sums" in get_text(report, "limits")
    assert "not measured" in get_text(report, "latency")
    assert "predicted from operator support rules" in get_text(report, "placement")


def test_a_comparison_details_every_candidate_and_features_none():
    candidates = [
        replace(
            FP16_ROW,
            name=name,
            kind="candidate",
            status="measured",
            accuracy=create_accuracy_record(error),
            failures=failures,
        )
        for name, error, failures in (("first", 0.5, ("too far",)), ("second", 0.001, ()))
    ]
    report = create_report_from_rows([SOURCE, *candidates])
    assert re.search("first .* Missed .* second .* Met", get_text(report, "limits"))
    assert "1 of 2 candidates meet the limits: relative_error (limit 0.01). first: too far Model" in get_text(report)


@pytest.mark.parametrize("value", [math.inf, math.nan, 0.0, 5e-324, 1.7e308])
def test_extreme_errors_never_reach_the_geometry(value):
    report = create_full_report(error=value)
    row = report.rows[3]
    layers = tuple(replace(layer, relative_error=value) for layer in row.divergence.layers)
    row = replace(row, divergence=replace(row.divergence, layers=layers), latency=create_latency_record(0.0))
    trials = tuple(replace(trial, error=value) for trial in report.trials)
    geometry = re.findall(
        r' (?:d|x|y|cx|cy|width)="(.*?)"', render_page(replace(report, rows=(SOURCE, row), trials=trials))
    )
    assert geometry
    assert not [text for text in geometry if re.search("nan|inf", text)]


def test_the_page_stops_growing_with_the_graph():
    def create_large_report(nodes):
        report = create_full_report(nodes=nodes)
        many = tuple(f"line {n}" for n in range(nodes))
        row = replace(report.rows[3], findings=tuple(map(Finding, many)), notes=many, failures=many)
        return replace(report, rows=(SOURCE, report.rows[3], row), name="n" * nodes)

    assert len(render_page(create_large_report(6000))) < 1.2 * len(render_page(create_large_report(1200))) < 150_000
    assert "and 5,900 more, in report.json" in get_text(create_large_report(6000), "findings")


def test_characters_that_cannot_be_shown_are_replaced():
    report = create_full_report(lambda text: f"{text}\x00\udcff\N{RIGHT-TO-LEFT OVERRIDE}")
    for text in (render_page(report), render_notebook_view(report)):
        assert "resnet" + r"\x00\udcff\u202e" in text.encode().decode()


def test_a_notebook_shows_the_summary_and_holds_the_page_in_a_sandbox():
    view = create_full_report()._repr_html_()
    assert "<td>51 MB</td>" in view
    inner = html.unescape(re.search('<iframe [^>]*sandbox="" [^>]*srcdoc="(.*?)"', view, re.S)[1])
    assert "Slowest nodes" in inner
    assert 'href="#' not in inner


def decode_image(address):
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))


@pytest.mark.parametrize(
    ("mode", "colour", "name", "grey"),
    [("RGB", "grey", "a.jpg", 128), ("RGBA", 0, "a.png", 255), ("I;16", 128 * 257, "a.png", 128), ("1", 0, "a.bmp", 0)],
)
def test_an_image_is_small_and_looks_as_a_viewer_shows_it(tmp_path, mode, colour, name, grey):
    Image.new(mode, (4 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE), colour).save(tmp_path / name)
    small = decode_image(create_thumbnail(str(tmp_path / name)))
    assert small.size == (THUMBNAIL_SIZE, THUMBNAIL_SIZE // 2)
    assert small.convert("L").getpixel((5, 5)) == pytest.approx(grey, abs=2)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert decode_image(create_thumbnail(str(tmp_path / "a.jpg"))).size == (20, 40)


@pytest.mark.parametrize("name", ["missing.png", "text.png", "cut.png", ".", "nul\x00.png"])
def test_an_image_that_cannot_be_read_leaves_the_table(tmp_path, name):
    (tmp_path / "text.png").write_text("no picture")
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:200])
    report = create_full_report(image_path=str(tmp_path / name))
    assert "<img" not in render_page(report)
    assert "sample 0 0.002 class 4, was 3 label 3" in get_text(report, "samples")


def test_drawing_imports_nothing_heavy(pytestconfig):
    code = (
        "import sys, support.report; from burnish.engine.rendering.html_report import render_page;"
        "render_page(support.report.create_full_report());"
        "print(sorted({'numpy', 'onnx', 'onnx_ir', 'onnxruntime', 'PIL'} & set(sys.modules)))"
    )
    tests = pytestconfig.rootpath / "tests"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tests, text=True).strip() == "[]"


@pytest.mark.parametrize(("share", "shown"), [(0.99996, "99.9%"), (1.0, "100%"), (0.29, "29%")])
def test_a_share_is_100_percent_only_when_it_is_all(share, shown):
    assert f"weights {shown}" in get_text(
        create_report_from_rows([SOURCE, replace(FP16_ROW, shares={"weights": share})]), "findings"
    )


def test_beside_an_infinite_error_a_tiny_one_has_an_empty_bar():
    passes = re.search('<section id="passes">.*?</section>', render_page(create_full_report(error=math.inf)), re.S)[0]
    assert re.findall(r'"relative_error \(limit 0.01\)">\s*<span.*?width="(.*?)%"', passes) == [
        "0.00",
        "0.00",
        "100.00",
    ]

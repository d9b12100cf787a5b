"""The page as headless Chromium lays it out. One launch loads every case, each in a frame of its own width."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image

from burnish.engine.rendering.html_report import render_notebook_view, render_page
from support.report import MARKUP, create_full_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
PHONE, TABLET, DESKTOP = 320, 830, 1200
HOST = "<h1>Title</h1><table><tr><td>cell</td></tr></table><p class='good muted'>text</p>"

PROBE = """
function measureFrame(frame) {
  const doc = frame.contentDocument, all = selector => [...doc.querySelectorAll(selector)];
  const style = element => frame.contentWindow.getComputedStyle(element);
  const overflows = (element, holder) => {
    const inner = element.getBoundingClientRect(), outer = element.closest(holder).getBoundingClientRect();
    return inner.left < outer.left - 1 || inner.right > outer.right + 1;
  };
  all("details").forEach(details => details.open = true);
  return {
    title: doc.title,
    text: doc.body.textContent,
    tags: all("*").map(element => element.tagName + element.getAttributeNames()),
    overflowX: doc.documentElement.scrollWidth - doc.documentElement.clientWidth,
    overflowing: [...all("table").filter(table => table.closest(".panel") && overflows(table, ".panel")),
            ...all("svg text").filter(text => overflows(text, ".frame"))].map(element => element.textContent),
    images: all("img").map(image => image.naturalWidth),
    fetched: frame.contentWindow.performance.getEntriesByType("resource").map(entry => entry.name),
    hostStyles: all("#host, #host *, body").map(style).map(s => [s.color, s.backgroundColor, s.font, s.margin]),
    colours: Object.fromEntries(["page", "card", "ink", "muted", "data", "good", "warn", "bad"].map(
      name => [name, style(doc.documentElement).getPropertyValue("--" + name)])),
  };
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  const layouts = Object.fromEntries(frames.map(frame => [frame.id, measureFrame(frame)]));
  document.body.innerHTML = "<pre id=layouts></pre>";
  document.getElementById("layouts").textContent = JSON.stringify(layouts);
};
"""


def append_markup(text):
    return text + MARKUP


def append_long_word(text):
    return text + "x" * 300


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser")
    image_path = directory / "image_path.png"
    Image.new("RGB", (40, 30), "teal").save(image_path)
    plain, hostile = (create_full_report(text, error=0.03, image_path=str(image_path)) for text in (str, append_markup))
    long, large = (
        render_page(create_full_report(append_long_word, error=0.03)),
        render_page(create_full_report(nodes=6000)),
    )
    cases = {
        "plain": (render_page(plain), DESKTOP, "light"),
        "dark": (render_page(plain), DESKTOP, "dark"),
        "markup": (render_page(hostile), PHONE, "light"),
        "long-phone": (long, PHONE, "light"),
        "long-tablet": (long, TABLET, "light"),
        "large-phone": (large, PHONE, "light"),
        "large-tablet": (large, TABLET, "light"),
        "host": (f"<div id=host>{HOST}</div>", DESKTOP, "light"),
        "notebook": (f"<div id=host>{HOST}</div>{render_notebook_view(hostile)}", DESKTOP, "light"),
    }
    frames = (
        f'<iframe id="{name}" style="width: {width}px; color-scheme: {scheme}" srcdoc="{html.escape(text)}"></iframe>'
        for name, (text, width, scheme) in cases.items()
    )
    harness = directory / "harness.html"
    harness.write_text(f"<!doctype html><meta charset=utf-8><script>{PROBE}</script>{''.join(frames)}", "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS.split(), *as_root, "--hide-scrollbars", f"--user-data-dir={directory / 'profile'}"]
    dump = subprocess.run([*command, "--dump-dom", harness.as_uri()], capture_output=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search('<pre id="layouts">(.*)</pre>', dump.stdout.decode(), re.S)[1]))


def test_markup_in_names_adds_no_element_or_attribute(layouts):
    assert layouts["markup"]["tags"] == layouts["plain"]["tags"]
    assert layouts["markup"]["title"].startswith(f"Failed: resnet{MARKUP}")


@pytest.mark.parametrize("text", ["Mul_7", "sample 1", "models/resnet.onnx", "[cleanup, fp16]"])
def test_markup_in_names_is_shown_as_text(layouts, text):
    assert append_markup(text) in layouts["markup"]["text"]


@pytest.mark.parametrize("case", ["plain", "markup", "long-phone", "long-tablet", "large-phone", "large-tablet"])
def test_nothing_scrolls_sideways_or_leaves_its_box(layouts, case):
    assert layouts[case]["overflowX"] == 0
    assert layouts[case]["overflowing"] == []


def test_pictures_decode_and_nothing_is_fetched(layouts):
    assert layouts["plain"]["images"] == [40, 40, 40]
    assert layouts["plain"]["fetched"] == []


def compute_luminance(colour):
    digits = colour.lstrip("#")
    channels = [byte / 255 for byte in bytes.fromhex(digits if len(digits) == 6 else "".join(2 * d for d in digits))]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("case", ["plain", "dark"])
def test_text_has_the_contrast_of_wcag_aa_in_both_themes(layouts, case):
    colours = {name: compute_luminance(colour) + 0.05 for name, colour in layouts[case]["colours"].items()}
    backgrounds = [colours.pop("page"), colours.pop("card")]
    assert (backgrounds[0] < colours["ink"]) == (case == "dark")
    assert min(max(ink / background, background / ink) for ink in colours.values() for background in backgrounds) >= 4.5


def test_the_notebook_view_leaves_the_notebook_as_it_was(layouts):
    assert layouts["notebook"]["hostStyles"] == layouts["host"]["hostStyles"]
    assert append_markup("Failed: resnet") in layouts["notebook"]["text"]
    assert not [tag for tag in layouts["notebook"]["tags"] if tag.startswith(("STYLE", "SCRIPT", "IMG"))]

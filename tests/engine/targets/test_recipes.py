"""End-to-end tests of the built-in recipes and target passes. Small models replace the hub models."""

import json
import os
import runpy

import numpy as np
import onnx
import pytest
from PIL import Image

import burnish
from burnish.engine.runtime.ort_session import RuntimeSession
from burnish.engine.runtime.subprocess_client import SubprocessClient
from support.errors import raises_code
from support.models import parse_model, random_normal
from support.targets import (
    create_image_feed,
    create_partitioned_network,
    create_small_network,
    get_skip_reason,
    needs_qnn,
    needs_tensorrt_rtx_compiler,
    needs_webgpu,
    save_with_external_data,
)

FAST_OVERRIDES = {"data.samples": 4, "latency.seconds": 0}


@pytest.fixture
def classifier(tmp_path):
    """A classifier of red, green and blue images with ResNet-50's interface."""
    model = parse_model(
        """colours (float[batch, 3, 224, 224] pixel_values) => (float[batch, 3] logits) {
            patches = Conv<strides = [16, 16]>(pixel_values, w)
            bright = Relu(patches)
            pooled = GlobalAveragePool(bright)
            flat = Flatten(pooled)
            logits = Gemm(flat, v)
        }""",
        w=np.eye(3, dtype=np.float32)[:, :, None, None] * np.full((4, 4), 0.06, np.float32),
        v=np.eye(3, dtype=np.float32) + random_normal(0, 3, 3, scale=0.01),
    )
    for index in range(6):
        (tmp_path / "images" / str(index % 3)).mkdir(parents=True, exist_ok=True)
        colour = tuple(250 - index if channel == index % 3 else 20 for channel in range(3))
        Image.new("RGB", (40, 30), colour).save(tmp_path / "images" / str(index % 3) / f"{index}.png")
    return {"model": save_with_external_data(model, tmp_path), "data": tmp_path / "images", "output": tmp_path / "out"}


def get_row(report, name):
    return next(row for row in report.rows if row.name == name)


@pytest.mark.parametrize(
    "name", ["fp16", "cuda", "directml", "coreml", pytest.param("tensorrt-rtx", marks=needs_tensorrt_rtx_compiler)]
)
def test_a_resnet_recipe_prepares_a_classifier_without_its_device(classifier, name):
    report = burnish.run(f"resnet50-{name}", simulate=name != "fp16", overrides={"latency.seconds": 0}, **classifier)
    accuracy = get_row(report, "fp16").accuracy
    assert report.verdict == "passed"
    assert (accuracy.witness.method, accuracy.labels.top1, accuracy.labels.baseline_top1) == ("simulated", 1, 1)
    assert ("model.engine" in report.files) == (name == "tensorrt-rtx")
    if name in ("cuda", "directml", "coreml"):
        assert "skipped" in get_row(report, "tune").notes[0]
        assert report.result.latency is None


@pytest.mark.parametrize("name", ["cuda", "directml", "coreml", "tensorrt-rtx"])
def test_a_missing_target_stops_the_run_before_the_model_is_fetched(tmp_path, name):
    if get_skip_reason(name) is None:
        pytest.skip(f"{name} is present")
    with raises_code("target_unavailable", burnish.TargetError, match="--simulate"):
        burnish.run(f"resnet50-{name}", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_minilm_recipe_converts_an_encoder(tmp_path):
    model = parse_model(
        """encoder (int64[batch, length] input_ids) => (float[batch, length, 16] last_hidden_state) {
            embedded = Gather(table, input_ids)
            last_hidden_state = MatMul(embedded, w)
        }""",
        table=random_normal(0, 100, 16),
        w=random_normal(1, 16, 16),
    )
    report = burnish.run(
        "minilm-fp16", model=save_with_external_data(model, tmp_path), output=tmp_path / "out", overrides=FAST_OVERRIDES
    )
    assert report.verdict == "passed_on_generated_inputs"
    assert report.result.size_bytes < 0.7 * report.source.size_bytes


def test_the_piper_recipe_leaves_no_output_padding_for_coreml(tmp_path):
    model = parse_model(
        """voice (int64[B, N] input, int64[B] input_lengths, float[3] scales) => (float[B, 1, ?] output) {
            embedded = Gather(table, input)
            frames = Transpose<perm = [0, 2, 1]>(embedded)
            mixed = Conv(frames, mix)
            audio = ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(mixed, w)
            speed = ReduceMax(scales)
            output = Mul(audio, speed)
        }""",
        table=random_normal(0, 130, 8),
        mix=random_normal(1, 8, 8, 1),
        w=random_normal(2, 8, 1, 3),
    )
    output = tmp_path / "out"
    report = burnish.run(
        "piper-coreml",
        model=save_with_external_data(model, tmp_path),
        output=output,
        simulate=True,
        overrides=FAST_OVERRIDES,
    )
    assert report.verdict == "passed_on_generated_inputs"
    attributes = [attribute for node in onnx.load(output / "model.onnx").graph.node for attribute in node.attribute]
    assert not any(any(attribute.ints) for attribute in attributes if attribute.name == "output_padding")


def run_on_target(model, tmp_path, target, **recipe_keys):
    recipe = {"model": str(save_with_external_data(model, tmp_path)), "target": target, "output": str(tmp_path / "out")}
    return burnish.run({**recipe, "passes": [{"tune": {"seconds": 600}}], **recipe_keys}, overrides=FAST_OVERRIDES)


def test_tuning_on_the_cpu_writes_settings_and_a_relocatable_snippet(tmp_path):
    report = run_on_target(
        create_small_network(), tmp_path, {"provider": "cpu", "session": {"intra_op_num_threads": 1}}
    )
    assert get_row(report, "tune").counts["tried"] >= 3
    assert json.loads((tmp_path / "out" / "settings.json").read_text())["session"]["intra_op_num_threads"] == 1
    assert runpy.run_path(str(tmp_path / "out/open_model.py"))["run"](create_image_feed())[0].shape == (1, 4)


@needs_webgpu
def test_on_webgpu_placement_bound_latency_and_tuning_are_real(tmp_path):
    report = run_on_target(create_partitioned_network(), tmp_path, "webgpu")
    assert report.verdict == "passed"
    assert report.source.placement.cpu_nodes == ("pick",)
    assert report.source.latency.on_device.timing.median_ms > 0
    codes = [finding.code for finding in get_row(report, "tune").findings]
    assert len(codes) == 6
    assert "failed" not in codes


@needs_webgpu
def test_a_feed_that_overrides_a_default_is_timed_without_binding():
    model = parse_model(
        "g (float[1,4] x, float[4] gain) => (float[1,4] y) { y = Mul(x, gain) }", gain=random_normal(0, 4)
    )
    feeds = {"x": random_normal(1, 1, 4), "gain": random_normal(2, 4)}
    report = burnish.apply(model, [], feeds=feeds, target="webgpu", latency={"seconds": 0}).report
    assert report.passed and report.source.latency.on_device


@needs_webgpu
def test_crash_leaves_the_previous_output_intact(tmp_path, monkeypatch):
    run_on_target(create_small_network(), tmp_path, "webgpu", passes=["cleanup"])
    before = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    call = SubprocessClient.call_function

    def crash_after_loading(client, function, *arguments):
        return (
            call(client, os._exit, 70) if function is RuntimeSession.get_notes else call(client, function, *arguments)
        )

    monkeypatch.setattr(SubprocessClient, "call_function", crash_after_loading)
    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(burnish.TargetError, match=r"webgpu.*exit code 70"):
        run_on_target(create_small_network(batch=2), tmp_path, "webgpu", passes=["cleanup"])
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


@needs_qnn
def test_a_qnn_context_model_is_published_beside_the_portable_one(tmp_path):
    report = run_on_target(create_small_network(), tmp_path, "qnn", passes=["compile"])
    assert {"model.onnx", "model_ctx.onnx", "model_ctx_qnn.bin"} <= set(report.files)


@needs_tensorrt_rtx_compiler
def test_the_demo_model_compiles_in_fp16_for_a_range_of_batches(tmp_path):
    overrides = {"passes": ["fp16", "compile"], "data.samples": 16}
    target = {"provider": "tensorrt-rtx", "shapes": {"batch": [1, 8, 32]}}
    report = burnish.run("quickstart", target=target, simulate=True, output=tmp_path, overrides=overrides)
    assert report.verdict == "passed"
    assert "from 1x1x8x8 to 32x1x8x8" in get_row(report, "compile").summary
    assert (tmp_path / "model.engine").stat().st_size > report.result.size_bytes

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from burnish.engine.runtime import compilation_cache
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.runtime.subprocess_client import get_shared_client
from burnish.engine.support.cache_paths import get_cache_directory
from burnish.engine.support.errors import TargetError
from burnish.engine.targets.session_config import create_session_config
from burnish.engine.targets.snippets import generate_snippet
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu
from support.targets import (
    WEBGPU,
    create_image_feed,
    create_partitioned_network,
    create_small_network,
    needs_webgpu,
    save_with_external_data,
)

pytestmark = needs_webgpu

CAPTURE = SessionSettings({"enableGraphCapture": True})


def test_a_model_runs_whole_on_the_device_and_prints_nothing(tmp_path, capfd):
    model = create_small_network()
    session = open_session(save_with_external_data(model, tmp_path), WEBGPU)
    assert (
        compute_relative_l2_error(session.run(create_image_feed())["y"], run_on_cpu(model, create_image_feed())["y"])
        < 1e-5
    )
    placement = session.placement
    assert (placement.provider, placement.target_nodes, placement.partitions) == (WEBGPU.provider, 4, 1)
    assert placement.cpu_nodes == ()
    assert session.load_seconds > 0
    assert capfd.readouterr() == ("", "")


def test_fp16_really_overflows_there(tmp_path):
    model = parse_model("g (float16[4] x) => (float16[4] y) { square = Mul(x, x)  y = Sqrt(square) }")
    feed = {"x": np.full(4, 300, np.float16)}
    assert np.isfinite(run_on_cpu(model, feed)["y"]).all()
    assert (open_session(save_with_external_data(model, tmp_path), WEBGPU).run(feed)["y"] != 300).all()


def test_nodes_on_the_cpu_are_named_and_split_the_model(tmp_path):
    placement = open_session(save_with_external_data(create_partitioned_network(), tmp_path), WEBGPU).placement
    assert (placement.cpu_nodes, placement.target_nodes, placement.partitions) == (("pick",), 3, 2)


def test_fused_and_nested_nodes_keep_the_models_names(tmp_path):
    model = parse_model(
        """g (double[2, 2] d, float[2] x, bool c) => (double[2, 2] y, float[2] z) {
            [product] p = MatMul(d, w)
            [bias] y = Add(p, b)
            [choose] z = If(c) <
                then_branch = one () => (float[2] top) { [pick] top = Hardmax(x) },
                else_branch = other () => (float[2] minus) { [negate] minus = Neg(x) }
            >
        }""",
        w=np.eye(2) + 1,
        b=np.ones(2),
    )
    assert set(open_session(save_with_external_data(model, tmp_path), WEBGPU).placement.cpu_nodes) == {
        "product",
        "bias",
        "pick",
    }


def test_full_cpu_fallback_is_an_error(tmp_path):
    with raises_code("no_supported_nodes", TargetError):
        open_session(
            save_with_external_data(parse_model("g (float[2] x) => (float[2] y) { y = Hardmax(x) }"), tmp_path), WEBGPU
        )


def test_invalid_option_or_feed_is_an_error_and_the_session_remains_usable(tmp_path):
    path = save_with_external_data(create_small_network(), tmp_path)
    session = open_session(path, WEBGPU)
    with raises_code("model_rejected", TargetError, match="sideways"):
        open_session(path, WEBGPU, SessionSettings({"preferredLayout": "sideways"}))
    with raises_code("inference_failed", TargetError):
        session.run(create_image_feed(batch=2))
    assert session.run(create_image_feed())["y"].shape == (1, 4)


def test_bound_timing_takes_integers_scalars_and_outputs_of_varying_shape(tmp_path):
    model = parse_model("""g (float[N] x, int64[2] at, float scale) => (float[2] y, int64[1, ?] indices) {
        picked = Gather(x, at)
        y = Mul(picked, scale)
        indices = NonZero(y)
    }""")
    session = open_session(save_with_external_data(model, tmp_path), WEBGPU)
    feed = {"x": random_normal(0, 5), "at": np.array([4, 1]), "scale": np.float32(2)}
    for bound in (False, True):
        timer = session.create_timer(feed, bound=bound)
        assert timer() > 0 and timer() > 0


def test_graph_capture_is_used_only_for_bound_timing(tmp_path):
    model = create_small_network()
    session = open_session(save_with_external_data(model, tmp_path), WEBGPU, CAPTURE)
    assert session.create_timer(create_image_feed(), bound=True)() > 0
    assert "use graph capture" in session.placement.notes[-1]
    assert (
        compute_relative_l2_error(session.run(create_image_feed(9))["y"], run_on_cpu(model, create_image_feed(9))["y"])
        < 1e-5
    )


@pytest.mark.parametrize(
    ("model", "blocker"), [(create_small_network("N"), "dynamic axes"), (create_partitioned_network(), "on the CPU")]
)
def test_model_that_cannot_be_captured_is_timed_with_a_note(tmp_path, model, blocker):
    session = open_session(save_with_external_data(model, tmp_path), WEBGPU, CAPTURE)
    assert session.create_timer(create_image_feed(), bound=True)() > 0
    assert blocker in session.placement.notes[-1]


def test_a_profile_names_the_provider(tmp_path):
    session = open_session(
        save_with_external_data(create_small_network(), tmp_path), WEBGPU, profile_directory=tmp_path / "profiles"
    )
    session.run(create_image_feed())
    events = json.loads(session.end_profiling().read_text())
    assert WEBGPU.provider in {event["args"].get("provider") for event in events}


def test_compilation_cache_is_keyed_by_weights_and_evicts_old_entries(tmp_path, monkeypatch):
    """WebGPU ignores the option, and substitutes for the providers that have a compilation cache."""
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_ENTRIES", 2)
    target = replace(WEBGPU, cache_options={"cachePath": "{}"})

    def is_cache_warm(seed, name):
        (tmp_path / name).mkdir()
        model = parse_model(
            "g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=random_normal(seed, 64, 64)
        )
        notes = open_session(save_with_external_data(model, tmp_path / name), target).placement.notes
        return any("compilation cache" in note for note in notes)

    assert not is_cache_warm(0, "first")
    (directory,) = (get_cache_directory() / "engines").iterdir()
    (directory / "engine").touch()
    assert is_cache_warm(0, "same weights")
    os.utime(directory, (0, 0))
    assert not is_cache_warm(1, "other weights")
    assert not is_cache_warm(2, "third weights")
    assert not directory.exists()


def test_a_crash_is_an_error_and_the_next_session_gets_a_new_process(tmp_path):
    path = save_with_external_data(create_small_network(), tmp_path)
    session = open_session(path, WEBGPU)
    with raises_code("provider_crashed", TargetError):
        get_shared_client(WEBGPU).call_function(os._exit, 70)
    with raises_code("provider_crashed", TargetError, match="webgpu.*exit code 70"):
        session.run(create_image_feed())
    session.close()
    assert open_session(path, WEBGPU).run(create_image_feed())["y"].shape == (1, 4)


def test_the_snippet_runs_on_the_device_in_a_plain_python(tmp_path):
    save_with_external_data(create_small_network(), tmp_path)
    code = generate_snippet(
        create_session_config(WEBGPU, SessionSettings({"preferredLayout": "NCHW"})), "model.onnx", io_binding=True
    )
    code += "import numpy\nprint(run({'x': numpy.ones((1, 3, 8, 8), 'f')})[0].tolist())"
    (tmp_path / "open_model.py").write_text(code)
    printed = subprocess.run([sys.executable, tmp_path / "open_model.py"], capture_output=True, text=True, check=True)
    expected = run_on_cpu(create_small_network(), {"x": np.ones((1, 3, 8, 8), np.float32)})["y"]
    assert compute_relative_l2_error(json.loads(printed.stdout), expected) < 1e-5

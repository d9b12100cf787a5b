import json

import ml_dtypes
import numpy as np
import pytest

from burnish.engine.runtime.devices import create_session_options
from burnish.engine.runtime.session_factory import open_reference_session, open_session
from burnish.engine.targets.registry import CPU
from burnish.engine.targets.session_config import create_session_config
from burnish.engine.targets.snippets import generate_snippet
from burnish.passes.capabilities import SessionSettings
from burnish.passes.context import InferenceError
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu
from support.targets import create_image_feed, create_small_network, requires_runtime_1_32, save_with_external_data


def test_outputs_come_by_name_in_the_order_asked(tmp_path):
    model = parse_model("g (float x) => (float b, float a) { b = Neg(x)  a = Abs(b) }")
    session = open_session(save_with_external_data(model, tmp_path), CPU)
    feed = {"x": np.float32(2)}
    assert list(session.run(feed).items()) == [("b", -2), ("a", 2)]
    assert session.run(feed, ["a"]) == {"a": 2}
    assert session.run(feed, []) == {}
    assert (session.placement.provider, session.placement.cpu_nodes) == (CPU.provider, ())


def test_bfloat16_goes_in_and_comes_out(tmp_path):
    model = parse_model("""g (bfloat16[2] x, float[2] z) => (bfloat16[2] y, float[2] fp32, seq(float[2]) both) {
        fp32 = Cast<to = 1>(x)
        sum = Add(fp32, z)
        y = Cast<to = 16>(sum)
        both = SequenceConstruct(fp32, z)
    }""")
    feed = {"x": np.array([1.5, -2], ml_dtypes.bfloat16), "z": np.ones(2, np.float32)}
    outputs = open_reference_session(save_with_external_data(model, tmp_path)).run(feed)
    assert outputs["y"].dtype == ml_dtypes.bfloat16
    assert outputs["y"].tolist() == [2.5, -1]
    assert [part.tolist() for part in outputs["both"]] == [[1.5, -2], [1, 1]]


def test_strings_and_sequences_run_and_are_timed_with_copies(tmp_path):
    model = parse_model("""g (string[2] words, seq(float[2]) parts) => (string[2] same, float[4] joined) {
        same = Identity(words)
        joined = ConcatFromSequence<axis = 0>(parts)
    }""")
    session = open_session(save_with_external_data(model, tmp_path), CPU)
    feed = {"words": np.array(["é", "007"]), "parts": [random_normal(0, 2), random_normal(1, 2)]}
    outputs = session.run(feed)
    assert outputs["same"].tolist() == ["é", "007"]
    np.testing.assert_array_equal(outputs["joined"], np.concatenate(feed["parts"]))
    assert session.create_timer(feed, bound=True)() > 0
    assert "host copies" in session.placement.notes[0]


@pytest.mark.parametrize("optimize", [True, False])
def test_the_reference_keeps_a_cast_to_fp16_and_back(tmp_path, optimize):
    model = parse_model("""g (float[2] x) => (float[2] y) {
        square = Mul(x, x)
        fp16 = Cast<to = 10>(square)
        fp32 = Cast<to = 1>(fp16)
        y = Sqrt(fp32)
    }""")
    y = open_reference_session(save_with_external_data(model, tmp_path), optimize=optimize).run(
        {"x": np.array([300, 1e-5], np.float32)}
    )["y"]
    assert y.tolist() == [np.inf, 0]


def test_the_reference_does_not_fuse_dequantize_into_a_lossy_kernel(tmp_path):
    weight, scale = np.random.default_rng(0).integers(-127, 128, (64, 32), np.int8), np.full(32, 0.01, np.float32)
    model = parse_model(
        "g (float[4, 64] x) => (float[4, 32] y) { w = DequantizeLinear<axis = 1>(q, s)  y = MatMul(x, w) }",
        opset=21,
        ir_version=10,
        q=weight,
        s=scale,
    )
    x = random_normal(1, 4, 64)
    assert (
        compute_relative_l2_error(
            open_reference_session(save_with_external_data(model, tmp_path)).run({"x": x})["y"], x @ (weight * scale)
        )
        < 1e-6
    )


@requires_runtime_1_32
def test_the_reference_normalises_a_sum_with_a_large_mean(tmp_path):
    model = parse_model(
        """g (float[1, 2, 64] a, float[1, 2, 64] b) => (float[1, 2, 64] y) {
            sum = Add(a, b)
            y = LayerNormalization(sum, g, h)
        }""",
        g=np.ones(64, np.float32),
        h=np.zeros(64, np.float32),
    )
    feed = {"a": random_normal(0, 1, 2, 64), "b": np.full((1, 2, 64), 3000, np.float32)}
    assert (
        compute_relative_l2_error(
            open_reference_session(save_with_external_data(model, tmp_path)).run(feed)["y"],
            run_on_cpu(model, feed)["y"],
        )
        < 1e-6
    )


def test_failures_are_errors_and_print_nothing(tmp_path, capfd):
    with pytest.raises(InferenceError, match=r"cannot load.*Nonsense"):
        open_reference_session(
            save_with_external_data(parse_model("g (float x) => (float y) { y = Nonsense(x) }"), tmp_path, "bad.onnx")
        )
    session = open_reference_session(
        save_with_external_data(
            parse_model("g (float[2] x, int64[1] s) => (float[?] y) { y = Reshape(x, s) }"), tmp_path
        )
    )
    feed = {"x": random_normal(0, 2), "s": np.array([3])}
    for failing in (lambda: session.run(feed), session.create_timer(feed), session.create_timer(feed, bound=True)):
        with pytest.raises(InferenceError, match="cannot run"):
            failing()
    assert capfd.readouterr() == ("", "")


def test_a_bound_output_may_change_its_shape_between_runs(tmp_path):
    model = parse_model("""g (float[200] x) => (int64[1, ?] y) {
        noise = RandomUniformLike(x)
        chosen = Greater(noise, x)
        y = NonZero(chosen)
    }""")
    timer = open_session(save_with_external_data(model, tmp_path), CPU).create_timer(
        {"x": np.full(200, 0.5, np.float32)}, bound=True
    )
    assert all(timer() > 0 for _ in range(10))


def test_profile_is_written_to_profile_directory(tmp_path):
    session = open_session(
        save_with_external_data(create_small_network(), tmp_path), CPU, profile_directory=tmp_path / "profiles"
    )
    session.run(create_image_feed())
    profile = session.end_profiling()
    assert profile.parent == tmp_path / "profiles"
    assert any(event["cat"] == "Node" for event in json.loads(profile.read_text()))


@pytest.mark.parametrize("io_binding", [False, True])
def test_the_snippet_opens_the_model_with_the_same_settings(tmp_path, io_binding):
    model = create_small_network()
    settings = SessionSettings(
        session={"intra_op_num_threads": 1, "graph_optimization_level": "basic"}, io_binding=io_binding
    )
    code = generate_snippet(
        create_session_config(CPU, settings),
        save_with_external_data(model, tmp_path, "it's.onnx").name,
        io_binding=io_binding,
    )
    names = {"__file__": str(tmp_path / "open_model.py")}
    exec(code, names)
    assert "burnish" not in code.lower()
    assert names["session"].get_session_options().intra_op_num_threads == 1
    assert names["session"].get_session_options().graph_optimization_level.name == "ORT_ENABLE_BASIC"
    assert (
        compute_relative_l2_error(names["run"](create_image_feed())[0], run_on_cpu(model, create_image_feed())["y"])
        < 1e-5
    )


@pytest.mark.parametrize(
    ("usable_count", "session", "expected"), [(8, {}, 0), (2, {}, 2), (2, {"intra_op_num_threads": 3}, 3)]
)
def test_default_thread_count_follows_cpu_affinity(monkeypatch, usable_count, session, expected):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr("os.process_cpu_count", lambda: usable_count)
    config = create_session_config(CPU, SessionSettings(session=session))
    assert create_session_options(config).intra_op_num_threads == expected

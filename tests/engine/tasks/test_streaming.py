"""Recurrent models, run on whole sequences with their own state."""

import numpy as np
import pytest
import soundfile

import burnish
from burnish.engine.tasks.streaming import find_state_pairs
from support.engine import FAST_LATENCY_SECTION, create_recipe, save_arrays, save_model
from support.errors import raises_code
from support.models import parse_model, random_normal, run_on_cpu, to_ir

CHUNK_SIZE = 32


def create_recurrent_model(decay=0.9, state=("h_in", "h_out"), chunk_size=CHUNK_SIZE):
    text = f"""g (float[batch,{chunk_size}] x, float[batch,{CHUNK_SIZE}] {state[0]})
        => (float[batch,{CHUNK_SIZE}] y, float[batch,{CHUNK_SIZE}] {state[1]}) {{
        update = MatMul(x, w)
        decayed = Mul({state[0]}, decay)
        {state[1]} = Add(decayed, update)
        y = MatMul({state[1]}, v)
    }}"""
    weights = {name: random_normal(seed, CHUNK_SIZE, CHUNK_SIZE, scale=0.2) for seed, name in enumerate("wv")}
    return parse_model(text, decay=np.float32(decay), **weights)


def compare_streams(source, candidate, data, **overrides):
    paths = save_model(source, "source.onnx"), save_model(candidate, "candidate.onnx")
    return burnish.compare(*paths, data=data, overrides={"latency": FAST_LATENCY_SECTION} | overrides)


def run_sequence(model, chunks):
    state, outputs = np.zeros((1, CHUNK_SIZE), np.float32), []
    for chunk in chunks:
        output, state = run_on_cpu(model, {"x": chunk[None], "h_in": state}).values()
        outputs.append(output)
    return np.concatenate(outputs, axis=1)


def test_each_model_runs_the_sequence_on_its_own_state():
    source, candidate = create_recurrent_model(), create_recurrent_model(0.8)
    chunks = random_normal(5, 16, CHUNK_SIZE)
    report = compare_streams(source, candidate, save_arrays(x=chunks))
    expected, actual = run_sequence(source, chunks), run_sequence(candidate, chunks)
    (output,) = report.result.accuracy.outputs
    assert (report.task, report.verdict, output.name) == ("streaming", "failed", "y")
    assert output.metrics["max_abs_error"].worst == pytest.approx(np.abs(actual - expected).max(), rel=1e-4)


def test_a_drift_that_only_a_longer_sequence_shows_fails():
    data = save_arrays(x=1 + random_normal(5, 64, CHUNK_SIZE, scale=0.1))
    report = compare_streams(create_recurrent_model(1), create_recurrent_model(0.9987), data)
    assert report.result.accuracy.relative_error.worst < 0.01
    assert any("64 steps" in reason for reason in report.reasons)


@pytest.mark.parametrize(("chunk_size", "overrides"), [(CHUNK_SIZE, {}), ("length", {"chunk_size": CHUNK_SIZE})])
def test_audio_files_are_cut_into_chunks(tmp_path, chunk_size, overrides):
    waveform = random_normal(0, 10 * CHUNK_SIZE, scale=0.1)
    (tmp_path / "clips").mkdir()
    soundfile.write("clips/noise.wav", waveform, 8000, "FLOAT")
    models = [create_recurrent_model(decay, chunk_size=chunk_size) for decay in (0.9, 0.8)]
    report = compare_streams(*models, {"path": "clips", "sample_rate": 8000}, **overrides)
    expected, actual = (run_sequence(model, waveform.reshape(10, -1)) for model in models)
    error = report.result.accuracy.outputs[0].metrics["max_abs_error"].worst
    assert error == pytest.approx(np.abs(actual - expected).max(), rel=1e-4)


def test_a_pass_calibrates_on_every_step_with_its_state():
    states = []

    class RecordStates(burnish.Pass):
        name, exact = "record_states", True

        def run(self, model, context):
            states.extend(tensors["h_out"] for tensors in context.bench.collect_tensors(model, ["h_out"], [0]))
            return burnish.Outcome(model, changed=False, summary="")

    path, data = save_model(create_recurrent_model(decay=1)), save_arrays(x=np.ones((16, CHUNK_SIZE), np.float32))
    burnish.run(create_recipe(model=path, data=data, passes=[RecordStates()]))
    np.testing.assert_allclose(states, np.arange(1, 17)[:, None, None] * states[0], rtol=1e-5)


@pytest.mark.parametrize("has_data", [True, False])
def test_a_model_with_declared_pairs_is_converted(has_data):
    path = save_model(create_recurrent_model(state=("carry", "result")), "recurrent.onnx")
    data = save_arrays(x=random_normal(5, 64, CHUNK_SIZE)) if has_data else {"generate": {"x": {"range": [-1, 1]}}}
    recipe = create_recipe(model=path, data=data, passes=["cleanup", "fp16"], accuracy={"relative_error": 0.1})
    report = burnish.run(recipe | {"state": {"carry": "result"}})
    assert (report.reasons, report.task, report.result.kind) == ((), "streaming", "lossy")


@pytest.mark.parametrize(
    ("names", "is_state"),
    [
        *(((state, output), True) for state, output in [("state", "stateN"), ("cache", "cache_next"), ("h0", "hn")]),
        (("in_cache_0", "out_cache_0"), True),
        (("audio_in", "audio_out"), False),
        (("h_in", "c_out"), False),
    ],
)
def test_state_pairs_are_inferred_from_names(names, is_state):
    assert find_state_pairs(to_ir(create_recurrent_model(state=names))) == (dict([names]) if is_state else {})


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        ({"task": "streaming"}, "no_state"),
        ({"state": {"cary": "result"}}, "unknown_input"),
        ({"state": {"carry": "output"}}, "unknown_output"),
        ({"state": {"carry": "result", "x": "y"}}, "invalid_state"),
        ({"accuracy": {"exact_match": 1}, "data": {}}, "inapplicable_limit"),
    ],
)
def test_bad_options_are_errors(overrides, code):
    path = save_model(create_recurrent_model(state=("carry", "result")), "recurrent.onnx")
    with raises_code(code):
        burnish.run(create_recipe(model=path, **overrides))

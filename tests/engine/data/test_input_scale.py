"""Generated inputs whose real magnitude is unknown are reported in `unscaled_inputs`."""

import numpy as np
import pytest

from burnish.engine.data.spec import GenerateSpec, ImageSpec
from support.data import open_test_data
from support.models import parse_model

SIGNAL = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"
CAST = "g ({}[1,64] x) => (float[1,64] y) {{ f = Cast <to = 1> (x)  y = Relu(f) }}"
PAIR = "g (float[1,8] x, float[1] {0}) => (float[1,8] y) {{ y = Mul(x, {0}) }}"
CACHE = "g (float[1,2,{},4] past_key, float[1,2,1,4] x) => (float[1,2,?,4] y) {{ y = Concat <axis = 2> (past_key, x) }}"
STATED = {"generate": {"x": GenerateSpec(range=(0, 9))}}


@pytest.mark.parametrize(
    ("graph", "options", "expected"),
    [
        (SIGNAL, {}, ("x",)),
        (SIGNAL, {"generate": {"x": GenerateSpec(shape=(1, 3, 8, 8))}}, ("x",)),
        (SIGNAL, STATED, ()),
        (SIGNAL, {"generate": {"x": GenerateSpec(value=0)}}, ()),
        (SIGNAL, {"image": ImageSpec(mean=0.5)}, ()),
        ("g (float[1,64] x) => (float[1,64] y) { y = Log(x) }", {}, ("x",)),
        (CAST.format("int16"), {}, ()),
        (CAST.format("int32"), {}, ("x",)),
        (PAIR.format("speed"), STATED, ()),
        (PAIR.format("timestep"), STATED, ("timestep",)),
        (CACHE.format("past_length"), STATED, ()),
        (CACHE.format(5), STATED, ("past_key",)),
    ],
)
def test_unscaled_inputs(graph, options, expected, tmp_path):
    assert open_test_data(parse_model(graph), tmp_path, **options).unscaled_inputs == expected


@pytest.mark.parametrize("dtype", ["int16", "uint8"])
def test_narrow_integer_signals_span_their_type(dtype, tmp_path):
    values = np.concatenate([batch.feed["x"] for batch in open_test_data(parse_model(CAST.format(dtype)), tmp_path)])
    limits = np.iinfo(dtype)
    assert int(values.max()) - int(values.min()) > 0.95 * (limits.max - limits.min)


def test_input_generated_beside_text_is_unscaled(tmp_path):
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    model = parse_model("g (string[1] text, float[1,8] style) => (float[1,8] y) { y = Relu(style) }")
    dataset = open_test_data(
        model, tmp_path, path=tmp_path / "lines.txt", generate={"style": GenerateSpec(shape=(1, 8))}
    )
    assert dataset.unscaled_inputs == ("style",)

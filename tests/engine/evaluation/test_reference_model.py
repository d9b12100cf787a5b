"""The reference on an older ONNX Runtime. These tests also pass on 1.24, whose own kernels fail them."""

import numpy as np
import onnx_ir as ir
import pytest

import burnish
from burnish.engine.evaluation.reference_model import create_reference_model
from burnish.engine.runtime import session_factory
from support.errors import raises_code
from support.models import compute_relative_l2_error, list_op_types, parse_model, random_normal, run_on_cpu, to_ir
from support.targets import save_with_external_data


@pytest.fixture(autouse=True)
def assume_legacy_kernels(monkeypatch):
    monkeypatch.setattr(session_factory, "has_legacy_kernels", lambda: True)


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        ("y = LayerNormalization(x, gain, bias)", (2,)),
        ("y, mean, inverse = LayerNormalization <axis = 1> (x, gain, bias)", (1, 2)),
        ("y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (x, zeros, gain, bias)", (2,)),
        (
            """m = ReduceMean <axes = [-1]> (x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean <axes = [-1]> (s)
            e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) k = Mul(n, gain) y = Add(k, bias)""",
            (2,),
        ),
    ],
)
def test_a_layer_norm_with_a_large_mean_keeps_its_precision(body, axes, tmp_path):
    x, gain, bias = random_normal(0, 1, 4, 64) + 300, random_normal(1, 64), random_normal(2, 64)
    constants = {"zeros": np.zeros_like(x), "two": np.float32(2), "epsilon": np.float32(1e-5)}
    text = f"g (float[1,4,64] x) => (float[1,4,64] y) {{ {body} }}"
    model = create_reference_model(
        to_ir(parse_model(text, domains=["com.microsoft"], gain=gain, bias=bias, **constants))
    )
    assert not any("LayerNormalization" in op_type for op_type in list_op_types(model))
    path = save_with_external_data(ir.to_proto(model), tmp_path)
    centered = x - x.mean(axes, np.float64, keepdims=True)
    expected = centered / np.sqrt(centered.var(axes, keepdims=True) + 1e-5) * gain + bias
    assert compute_relative_l2_error(session_factory.open_reference_session(path).run({"x": x})["y"], expected) < 1e-4


def create_upsampling_model(input_size):
    return parse_model(
        f"g (float[1,1,{input_size}] x) => (float[1,1,9] y) "
        "{ [up] y = ConvTranspose <strides = [2], output_shape = [9]> (x, w) }",
        w=random_normal(0, 1, 1, 3),
    )


def test_an_invalid_conv_transpose_has_no_baseline(tmp_path):
    recipe = {"model": save_with_external_data(create_upsampling_model(3), tmp_path), "passes": []}
    with raises_code("no_baseline", match="'up' is invalid.*`output_shape` exceeds"):
        burnish.run(recipe, output=tmp_path / "out", cache=False)


def test_a_dynamic_conv_transpose_runs_only_at_valid_sizes():
    proto, feed = create_upsampling_model("T"), {"x": random_normal(0, 1, 1, 4)}
    model = create_reference_model(to_ir(proto))
    np.testing.assert_array_equal(run_on_cpu(model, feed)["y"], run_on_cpu(proto, feed)["y"])
    with pytest.raises(Exception, match="input_too_small_for_output_shape"):
        run_on_cpu(model, {"x": random_normal(0, 1, 1, 3)})

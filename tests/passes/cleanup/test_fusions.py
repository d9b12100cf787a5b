import math

import numpy as np
import pytest

from burnish.passes.capabilities import TargetCapabilities, UnsupportedReason
from support.cleanup import make_int64_array, run_checked_cleanup
from support.models import list_op_types, parse_model, random_normal
from support.targets import requires_runtime_1_32

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "eps": 1e-5, "root2": math.sqrt(2), "rough": 1.414}
NUMBERS |= {"inverse_root2": math.sqrt(0.5), "k": 0.044715, "slope": math.sqrt(2 / math.pi), "minus_half": -0.5}
WEIGHTS = {name: np.float32(number) for name, number in NUMBERS.items()}
WEIGHTS |= {
    "last": make_int64_array(-1),
    "middle": make_int64_array(1),
    "gamma": random_normal(1, 8),
    "beta": random_normal(2, 8),
}

CENTRE = "m = ReduceMean(x, last) d = Sub(x, m) "
SPREAD = "q = Pow(d, two) v = ReduceMean(q, last) e = Add(v, eps) "
LAYER_NORM = CENTRE + SPREAD + "s = Sqrt(e) n = Div(d, s) g = Mul(n, gamma) y = Add(g, beta)"
RMS_NORM = (
    "q = Mul(x, x) v = ReduceMean(q, last) e = Add(eps, v) s = Sqrt(e) r = Div(one, s) n = Mul(x, r) y = Mul(gamma, n)"
)
GELU = "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
GATE = "t = Tanh(u) g = Add(one, t) h = Mul(half, x) y = Mul(h, g)"


def create_model(body, opset=23, shape="N,4,8"):
    return parse_model(
        f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}", opset=opset, ir_version=11, **WEIGHTS
    )


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (LAYER_NORM, "LayerNormalization"),
        (CENTRE + SPREAD + "r = Pow(e, minus_half) y = Mul(r, d)", "LayerNormalization"),
        (CENTRE + SPREAD + "s = Sqrt(e) r = Reciprocal(s) n = Mul(d, r) y = Add(n, beta)", "LayerNormalization"),
        (RMS_NORM, "RMSNormalization"),
        (GELU, "Gelu"),
        ("a = Mul(inverse_root2, x) b = Erf(a) c = Add(one, b) d = Div(c, two) y = Mul(x, d)", "Gelu"),
        ("a = Pow(x, three) b = Mul(a, k) c = Add(x, b) u = Mul(c, slope) " + GATE, "Gelu"),
        ("a = Mul(k, x) b = Mul(a, x) c = Add(one, b) d = Mul(x, slope) u = Mul(d, c) " + GATE, "Gelu"),
    ],
)
def test_each_spelling_becomes_one_node(body, fused):
    assert list_op_types(run_checked_cleanup(create_model(body)).model) == [fused]


def test_a_norm_over_a_dynamic_length_becomes_an_instance_norm():
    proto = create_model(CENTRE + SPREAD + "s = Sqrt(e) y = Div(d, s)", shape="N,4,T")
    assert list_op_types(run_checked_cleanup(proto).model) == ["InstanceNormalization"]


@requires_runtime_1_32
def test_a_layer_norm_far_from_zero_keeps_its_result():
    run_checked_cleanup(create_model(LAYER_NORM), [{"x": random_normal(0, 3, 4, 8) + 20}])


@pytest.mark.parametrize(
    ("body", "opset", "absent"),
    [
        (GELU, 19, "Gelu"),
        (GELU.replace("root2", "rough"), 23, "Gelu"),
        (GELU.replace("Mul(x, c)", "Mul(a, c)"), 23, "Gelu"),
        (RMS_NORM, 22, "RMSNormalization"),
        (LAYER_NORM.replace("(x, last)", "(x, middle)"), 18, "LayerNormalization"),
        (LAYER_NORM.replace("last", "middle"), 18, "LayerNormalization"),
        (LAYER_NORM.replace("Pow(d, two)", "Pow(x, two)"), 18, "LayerNormalization"),
    ],
)
def test_no_fusion_of_another_formula_or_in_an_opset_without_the_operator(body, opset, absent):
    result = run_checked_cleanup(create_model(body, opset)).model
    assert absent not in list_op_types(result)
    assert result.opset_imports[""] == opset


def test_no_fusion_into_what_the_target_refuses():
    asked = []

    def refusals(node):
        asked.append((node.op_type, node.inputs[0].dtype.name, len(node.inputs[0].shape)))
        return [UnsupportedReason("it has none")]

    assert "Erf" in list_op_types(
        run_checked_cleanup(create_model(GELU), target=TargetCapabilities(find_unsupported_reasons=refusals)).model
    )
    assert set(asked) == {("Gelu", "FLOAT", 3)}

"""Subgraphs that ONNX Runtime fuses when it loads a model. Each reads `h` and computes `r`."""

from support.fp16 import as_float32, as_int64, create_weight
from support.models import parse_model, random_normal

_CENTER = "mean = ReduceMean<axes=[-1]>({0})\ncentered = Sub({0}, mean)\n"
_NORMALIZE = """squares = Pow({0}, two)
    variance = ReduceMean<axes=[-1]>(squares)
    shifted = Add(variance, epsilon)
    deviation = Sqrt(shifted)
    unit = Div({0}, deviation)
"""
_AFFINE = "scaled = Mul(unit, gain)\nr = Add(scaled, bias)"
_RESIDUAL = "biased = Add(h, bias)\nskip = Add(biased, x)\n"

FUSED_PATTERNS = {
    "layer_norm": _CENTER.format("h") + _NORMALIZE.format("centered") + _AFFINE,
    "layer_norm_with_two_subs": _CENTER.format("h")
    + "again = Sub(h, mean)\n"
    + _NORMALIZE.format("centered").replace("Div(centered", "Div(again")
    + _AFFINE,
    "rms_norm": _NORMALIZE.format("h") + "r = Mul(gain, unit)",
    "skip_layer_norm": _RESIDUAL + "r = LayerNormalization(skip, gain, bias)",
    "decomposed_skip_layer_norm": _RESIDUAL + _CENTER.format("skip") + _NORMALIZE.format("centered") + _AFFINE,
    "skip_rms_norm": _RESIDUAL + _NORMALIZE.format("skip") + "r = Mul(unit, gain)",
    "bias_gelu": """b = Add(h, bias)
        d = Div(b, root_two)
        e = Erf(d)
        p = Add(e, one)
        m = Mul(b, p)
        r = Mul(m, half)""",
    "fast_gelu": """cube = Pow(h, three)
        c = Mul(cube, cubic)
        s = Add(h, c)
        a = Mul(s, slope)
        t = Tanh(a)
        p = Add(t, one)
        m = Mul(h, half)
        r = Mul(m, p)""",
    "quick_gelu": "a = Mul(h, root_two)\ns = Sigmoid(a)\nr = Mul(h, s)",
    "transposed_scaled_product": "t = Transpose<perm=[0,2,1]>(h)\np = MatMul(x, t)\ns = Mul(p, half)\nr = MatMul(s, x)",
    "bias_softmax": "b = Add(h, x)\nr = Softmax(b)",
    "gemm_activation": "f = Reshape(h, flat)\np = MatMul(f, w)\nb = Add(p, bias)\na = Relu(b)\nr = Reshape(a, full)",
    "reciprocal_product": "a = Abs(h)\np = Add(a, one)\nd = Div(one, p)\nr = Mul(d, x)",
    "relu_clip": "a = Relu(h)\nr = Clip(a, half, three)",
}


def build_fused_graph(name):
    constants = {"two": 2, "three": 3, "one": 1, "half": 0.5, "epsilon": 1e-3, "root_two": 2**0.5}
    constants |= {"cubic": 0.044715, "slope": 0.7978845834732056}
    constants = {key: as_float32(value) for key, value in constants.items()}
    constants |= {
        "gain": random_normal(3, 16),
        "bias": random_normal(4, 16),
        "flat": as_int64([6, 16]),
        "full": as_int64([1, 6, 16]),
    }
    body = FUSED_PATTERNS[name]
    text = f"g (float[1,6,16] x) => (float[1,6,16] y) {{ h = MatMul(x, w)\n{body}\ny = MatMul(r, v) }}"
    return parse_model(
        text, w=create_weight(1), v=create_weight(2), **{key: value for key, value in constants.items() if key in body}
    )

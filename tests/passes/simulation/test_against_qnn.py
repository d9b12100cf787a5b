"""The simulation of QNN's approximate fp16 kernels is neither optimistic nor far too pessimistic on its emulator."""

from contextlib import closing

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.runtime.session_factory import open_session
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.simulation import simulate_rounding
from burnish.passes.simulation.lowering import lower_fp32_nodes
from burnish.passes.simulation.unmodelled_kernels import list_unmodelled_kernels
from support.fp16 import validate_model
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu, to_ir
from support.simulation import OptimizedSession
from support.targets import QNN, needs_qnn, save_with_external_data

ERF_GELU = "d = Div(u, root2) e = Erf(d) a = Add(e, one) m = Mul(u, a) {} = Mul(m, half)"
SCALARS = {"root2": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5), "two": np.float32(2)}
ROUNDING_ONLY = TargetCapabilities(name="device", is_cpu=False)


def simulate_model(proto, feed, target=QNN):
    simulated = simulate_rounding(lower_fp32_nodes(to_ir(proto), target, "fp16"), target)
    validate_model(simulated)
    return OptimizedSession(simulated).run(feed)


def measure_errors(proto, feed, directory):
    """Return the simulated and the emulated relative error of each output."""
    with closing(open_session(save_with_external_data(proto, directory), QNN)) as session:
        assert not session.placement.cpu_nodes
        results = simulate_model(proto, feed), session.run(feed)
    return {
        name: [compute_relative_l2_error(result[name], expected) for result in results]
        for name, expected in run_on_cpu(proto, feed).items()
    }


def assert_errors_agree(errors):
    assert {name: pair for name, pair in errors.items() if not 0.85 * pair[1] <= pair[0] <= 3 * pair[1] + 4e-4} == {}


KERNEL_CASES = {
    **{name: (f"{name}({{}})", 0, 2) for name in ("Atan", "Cos", "Elu", "Exp", "Selu", "Sin", "Softplus")},
    **{name: (f"{name}({{}})", 0, 2) for name in ("HardSigmoid", "HardSwish", "LeakyRelu", "LpNormalization")},
    "fused_gelu": ("Gelu({})", -3, 0.5),
    "fused_tanh_gelu": ('Gelu <approximate = "tanh"> ({})', 0, 2),
    "fused_silu": ("com.microsoft.QuickGelu <alpha = 1.0> ({})", -4, 1),
    "fused_sigmoid": ("Sigmoid({})", -4, 2),
    "fused_tanh": ("Tanh({})", 0, 2),
    "reciprocal": ("Reciprocal({})", 10, 2),
    "quotient": ("Div(gain, {})", 10, 2),
    "flushed_quotient": ("Div(gain, {})", 16000, 1000),
    "power": ("Pow({}, half)", 10, 2),
    "root": ("Sqrt({})", 10, 2),
    "logarithm": ("Log({})", 10, 2),
    "softmax": ("Softmax({})", 0, 1),
    "softmax_offset": ("Softmax({})", 30, 1),
    "log_softmax": ("LogSoftmax({})", 30, 1),
    "layer_norm": ("LayerNormalization({}, gain)", 3, 1),
    "batch_norm": ("BatchNormalization({}, channels, channels, channels, channels)", 0, 1),
    "instance_norm": ("InstanceNormalization({}, channels, channels)", 3, 1),
    "mean": ("ReduceMean({}, last)", 3, 1),
    "l2_norm": ("ReduceL2({}, last)", 0, 1),
    "pool": ("AveragePool <kernel_shape = [3, 3]> ({})", 0, 1),
    "sum": ("Sum({}, gain, half)", 0, 1),
    "average": ("Mean({}, gain, half)", 0, 1),
    "einsum": ('Einsum <equation = "bhij,bhkj->bhik"> ({0}, {0})', 0, 1),
    "rotary": ("RotaryEmbedding({}, angles, angles)", 0, 1),
}
"""The node, and the mean and standard deviation of its input. The input of a `fused` case passes through a Conv."""


@needs_qnn
def test_each_kernel_has_the_error_of_the_emulator(tmp_path):
    inputs = ", ".join(f"float[1,8,16,64] {name}_x" for name in KERNEL_CASES)
    outputs = ", ".join(f"float[?,?,?,?] {name}_y" for name in KERNEL_CASES)
    nodes = "\n".join(
        f"{name}_h = Conv({name}_x, identity) {name}_y = {node.format(f'{name}_h')}"
        if name.startswith("fused")
        else f"{name}_y = {node.format(f'{name}_x')}"
        for name, (node, _, _) in KERNEL_CASES.items()
    )
    proto = parse_model(
        f"g ({inputs}) => ({outputs}) {{ {nodes} }}",
        opset=23,
        ir_version=11,
        domains=["com.microsoft"],
        half=SCALARS["half"],
        identity=np.eye(8, dtype=np.float32)[:, :, None, None],
        last=np.int64([-1]),
        gain=1 + random_normal(0, 64, scale=0.2),
        channels=1 + random_normal(1, 8, scale=0.2),
        angles=random_normal(2, 1, 16, 32),
    )
    feed = {
        f"{name}_x": (mean + random_normal(3, 1, 8, 16, 64, scale=scale)).astype(np.float16).astype(np.float32)
        for name, (_, mean, scale) in KERNEL_CASES.items()
    }
    assert list_unmodelled_kernels(to_ir(proto), QNN) == ()
    assert_errors_agree(measure_errors(proto, feed, tmp_path))


def create_encoder_layer():
    """Attention, and a decomposed Gelu and layer norm. As in BERT, most Gelu inputs are negative."""
    text = f"""g (float[1,16,64] x) => (float[1,16,64] y) {{
        q = MatMul(x, wq) t = Transpose <perm = [0, 2, 1]> (x) scores = MatMul(q, t) p = Softmax <axis = 2> (scores)
        context = MatMul(p, x) h = MatMul(context, w1) u = Add(h, bias) {ERF_GELU.format("g")} o = MatMul(g, w2)
        mean = ReduceMean <axes = [-1]> (o) c = Sub(o, mean) s = Pow(c, two) v = ReduceMean <axes = [-1]> (s)
        r = Add(v, epsilon) deviation = Sqrt(r) n = Div(c, deviation) k = Mul(n, gain) y = Add(k, gain)
    }}"""
    weights = {
        "wq": random_normal(0, 64, 64, scale=0.02),
        "w1": random_normal(1, 64, 256, scale=0.1),
        "w2": random_normal(2, 256, 64, scale=0.1),
        "gain": 1 + random_normal(3, 64, scale=0.1),
    }
    proto = parse_model(text, opset=11, bias=np.full(256, -2.5, "f"), epsilon=np.float32(1e-12), **weights, **SCALARS)
    return proto, {"x": random_normal(4, 1, 16, 64)}


def create_convolutional_network():
    """SiLU, HardSwish, and a squeeze-and-excitation gate."""
    text = """g (float[1,3,16,16] x) => (float[1,64] y, float[1,64] probabilities) {
        a = Conv(x, w1) s = Sigmoid(a) silu = Mul(a, s)
        b = Conv(silu, w2) h = HardSigmoid <alpha = 0.16666667> (b) swish = Mul(b, h)
        pooled = GlobalAveragePool(swish) c = Conv(pooled, w3) gate = Sigmoid(c) gated = Mul(swish, gate)
        features = GlobalAveragePool(gated) flat = Flatten(features) y = Gemm(flat, w4) probabilities = Softmax(y)
    }"""
    shapes = {"w1": (16, 3, 3, 3), "w2": (32, 16, 3, 3), "w3": (32, 32, 1, 1), "w4": (32, 64)}
    weights = {name: random_normal(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    return parse_model(text, **weights), {"x": random_normal(4, 1, 3, 16, 16)}


@needs_qnn
@pytest.mark.parametrize("create_network", [create_encoder_layer, create_convolutional_network])
def test_a_network_has_the_error_of_the_emulator(create_network, tmp_path):
    assert_errors_agree(measure_errors(*create_network(), tmp_path))


@pytest.mark.parametrize("is_fp16", [False, True])
def test_a_decomposed_gelu_has_the_error_of_the_kernel(is_fp16):
    dtype, type_name = (np.float16, "float16") if is_fp16 else (np.float32, "float")
    scalars = {name: dtype(value) for name, value in SCALARS.items()}
    fused, decomposed = (
        parse_model(f"g ({type_name}[4096] u) => ({type_name}[4096] y) {{ {body} }}", opset=20, ir_version=9, **scalars)
        for body in ("y = Gelu(u)", ERF_GELU.format("y"))
    )
    feed = {"u": (random_normal(0, 4096, scale=0.3) - 3).astype(dtype)}
    expected = simulate_model(fused, feed, ROUNDING_ONLY)["y"].astype(np.float32)
    errors = [compute_relative_l2_error(simulate_model(proto, feed)["y"], expected) for proto in (fused, decomposed)]
    assert errors[0] > 0.05 and errors[1] == pytest.approx(errors[0], rel=0.3)
    assert list_unmodelled_kernels(to_ir(decomposed), QNN) == ()


def test_non_finite_inputs_and_masks_are_simulated():
    proto = parse_model("g (float[4] x) => (float[4] y, float[3] p) { y = Tanh(x) s = Gather(x, i) p = Softmax(s) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([0, 1, 2]), "i"))
    actual = simulate_model(proto, {"x": np.float32([-np.inf, -65504, 0, np.nan])})
    np.testing.assert_allclose(actual["y"], [-1, -1, 0, np.nan], atol=1e-3)
    np.testing.assert_allclose(actual["p"], [0, 0, 1], atol=3e-3)


@pytest.mark.parametrize(
    ("node", "opset", "kernel"),
    [
        ("CumSum(x, axis)", 17, "CumSum"),
        ("Elu <alpha = 0.5> (x)", 17, "Elu(alpha=0.5)"),
        ("Sigmoid(x)", 8, "Sigmoid"),
        ("Sigmoid(x)", 17, None),
    ],
)
def test_a_kernel_without_an_error_model_makes_the_verdict_incomplete(node, opset, kernel, tmp_path):
    proto = parse_model(f"g (float[2,8] x) => (float[2,8] y) {{ y = {node} }}", opset=opset, axis=np.int64(1))
    recipe = {"model": save_with_external_data(proto, tmp_path), "passes": [], "target": "qnn"}
    report = burnish.run(
        recipe, feeds=[{"x": random_normal(0, 2, 8)}], simulate=True, output=tmp_path / "out", cache=False
    )
    assert report.verdict == ("incomplete" if kernel else "passed")
    assert all(f"fp16 {kernel}. Run without --simulate" in reason for reason in report.reasons)

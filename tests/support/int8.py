"""Small networks with uneven channels, and whole runs of the int8 pass on them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

import burnish
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu

LOOSE_LIMITS = {"relative_error": 10}
FLOAT32_MIN = np.finfo(np.float32).min


def create_channel_scales(seed, count, scale_ratio=50):
    """A factor for each channel, from 1 / `scale_ratio` to 1."""
    return np.random.default_rng(seed).permutation(np.geomspace(1 / scale_ratio, 1, count)).astype(np.float32)


def create_residual_network(scale_ratio=1, opset=17, batch="n"):
    """A stem, a residual block and a head. The channels of the block's sum differ in range by `scale_ratio`."""
    scales = create_channel_scales(0, 16, scale_ratio)
    output_scales, input_scales = scales[:, None, None, None], scales[None, :, None, None]
    return parse_model(
        f"""net (float[{batch}, 3, 12, 12] x) => (float[{batch}, 10] y) {{
            [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
            [stem_relu] b = Relu(a)
            [pool] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            [first] d = Conv<pads = [1, 1, 1, 1]>(c, w1)
            [first_relu] e = Relu(d)
            [second] f = Conv(e, w2, b2)
            [sum] g = Add(f, c)
            [sum_relu] h = Relu(g)
            [mean] i = GlobalAveragePool(h)
            [flatten] j = Flatten(i)
            [head] y = Gemm<transB = 1>(j, w3, b3)
        }}""",
        opset=opset,
        w0=random_normal(1, 16, 3, 3, 3, scale=0.2) * output_scales,
        b0=random_normal(2, 16, scale=0.1) * scales,
        w1=random_normal(3, 16, 16, 3, 3, scale=0.1) / input_scales,
        w2=random_normal(4, 16, 16, 1, 1, scale=0.25) * output_scales,
        b2=random_normal(5, 16, scale=0.1) * scales,
        w3=random_normal(6, 10, 16, scale=0.25) / scales,
        b3=random_normal(7, 10, scale=0.1),
    )


def create_gated_encoder(scale_ratio=1, opset=17):
    """An embedding table with outlier channels, two products that share their input, and a third."""
    scales = create_channel_scales(0, 32, scale_ratio)
    return parse_model(
        """net (int64[n, length] tokens) => (float[n, length, 32] y) {
            [embed] a = Gather(table, tokens)
            [gate] b = MatMul(a, w0)
            [up] c = MatMul(a, w1)
            [bend] d = Tanh(b)
            [mix] e = Mul(d, c)
            [down] f = MatMul(e, w2)
            [shift] y = Add(f, b2)
        }""",
        opset=opset,
        table=random_normal(1, 200, 32) * scales,
        w0=random_normal(2, 32, 48, scale=0.2) / scales[:, None],
        w1=random_normal(3, 32, 48, scale=0.2) / scales[:, None],
        w2=random_normal(4, 48, 32, scale=0.2),
        b2=random_normal(5, 32),
    )


def create_attention_block(fill_value=FLOAT32_MIN):
    """A masked self-attention and a Gelu layer at fixed shapes."""
    return parse_model(
        """net (int64[1, 8] tokens, int64[1, 8] mask) => (float[1, 8, 32] y) {
        [embed] a = Gather(table, tokens)
        [norm] b = LayerNormalization(a, gamma, beta)
        [query] q = MatMul(b, w0)
        [key] k = MatMul(b, w1)
        [value] v = MatMul(b, w2)
        kt = Transpose<perm = [0, 2, 1]>(k)
        [scores] s = MatMul(q, kt)
        scaled = Div(s, root)
        m = Cast<to = 1>(mask)
        inverse = Sub(one, m)
        [fill] bias = Mul(inverse, fill_value)
        [masked] t = Add(scaled, bias)
        [softmax] p = Softmax(t)
        [mix] c = MatMul(p, v)
        [residual] d = Add(c, b)
        [up] e = MatMul(d, w3)
        f = Add(e, beta)
        [gelu] g = Gelu(f)
        [down] h = MatMul(g, w4)
        y = Tanh(h)
    }""",
        opset=20,
        table=random_normal(1, 200, 32),
        gamma=1 + random_normal(2, 32, scale=0.2),
        beta=random_normal(3, 32, scale=0.2),
        root=np.float32(32**0.5),
        one=np.float32(1),
        fill_value=np.float32(fill_value),
        **{f"w{i}": random_normal(4 + i, 32, 32, scale=32**-0.5) for i in range(5)},
    )


def create_masked_token_feeds(count=16, seed=10, min_length=3):
    random = np.random.default_rng(seed)
    masks = (np.arange(8) < random.integers(min_length, 9, (count, 1, 1))).astype(np.int64)
    return [{"tokens": random.integers(0, 200, (1, 8)), "mask": mask} for mask in masks]


def create_image_feeds(count=16, seed=10):
    return [{"x": random_normal(seed + index, 1, 3, 12, 12)} for index in range(count)]


def create_token_feeds(count=16, seed=10):
    random = np.random.default_rng(seed)
    return [{"tokens": random.integers(0, 200, (1, random.integers(20, 40)))} for _ in range(count)]


def run_int8_pass(directory, proto, feeds, accuracy=LOOSE_LIMITS, *, later_passes=(), run_options=None, **options):
    """Return the report row and, if the run passed, the written model. Tiny models are kept even if slower."""
    directory.mkdir(exist_ok=True)
    onnx.save(proto, directory / "source.onnx")
    recipe = {
        "model": str(directory / "source.onnx"),
        "passes": [{"int8": {"keep_if": "always", **options}}, *later_passes],
        "latency": {"seconds": 0},
        "target": {"provider": "cpu", "session": {"intra_op_num_threads": 1}},
        **({"accuracy": accuracy} if accuracy else {}),
    }
    report = burnish.run(recipe, feeds=feeds, output=directory / "out", cache=False, **(run_options or {}))
    if report.verdict in ("failed", "incomplete"):
        return report.rows[1], None
    output_model = onnx.load(directory / "out" / "model.onnx")
    onnx.checker.check_model(output_model, full_check=True)
    return report.rows[1], output_model


def create_optimized_session(proto, path=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(path or "")
    return ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def count_kernels(proto, directory):
    """The operators that the CPU provider really runs."""
    create_optimized_session(proto, directory / "optimized.onnx")
    return Counter(node.op_type for node in onnx.load(directory / "optimized.onnx").graph.node)


def compute_output_error(output_model, source, feeds):
    """The mean relative error of the first output, with the kernels that users get."""
    session = create_optimized_session(output_model)
    name = source.graph.output[0].name
    return np.mean(
        [compute_relative_l2_error(session.run([name], feed)[0], run_on_cpu(source, feed)[name]) for feed in feeds]
    )


def find_fp32_nodes(row, reason):
    return [name for finding in row.findings if finding.code == reason.name.lower() for name in finding.nodes]


def get_initializer_arrays(proto, data_type):
    return [onnx.numpy_helper.to_array(each) for each in proto.graph.initializer if each.data_type == data_type]

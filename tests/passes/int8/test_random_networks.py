"""Seeded random networks with shared activations, groups, transposed convolutions, shared weights and Gemm forms."""

import numpy as np
import onnx
import pytest

from support.int8 import create_optimized_session, run_int8_pass
from support.models import compute_relative_l2_error, parse_model, run_on_cpu

SIZE = 6


class NetworkBuilder:
    """Builds a random network whose convolutions keep the spatial size, so that any two values can be joined."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.initializers, self.unconsumed = [], {}, {}

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def add_weight(self, *shape, fan_in=1):
        matches = [name for name, array in self.initializers.items() if array.shape == shape]
        if matches and self.random.random() < 0.4:
            return self.choose(*matches)
        name = f"w{len(self.initializers)}"
        self.initializers[name] = (self.random.normal(size=shape) / fan_in**0.5).astype(np.float32)
        return name

    def add_node(self, operator, *inputs, rank):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(inputs)})")
        self.unconsumed = {value: own for value, own in self.unconsumed.items() if value not in inputs} | {name: rank}
        return name

    def add_convolution(self, source, channels):
        group = self.choose(1, 1, channels, 2 if channels % 2 == 0 else 1)
        outputs = group * self.choose(1, 2) if group > 2 else self.choose(4, 8)
        kernel, transposed = self.choose(1, 3), self.random.random() < 0.25
        shape = (channels, outputs // group) if transposed else (outputs, channels // group)
        weight = self.add_weight(*shape, kernel, kernel, fan_in=channels // group * kernel**2)
        bias = self.choose([], [self.add_weight(outputs, fan_in=10)])
        operator = f"{'ConvTranspose' if transposed else 'Conv'}<group = {group}, pads = {[kernel // 2] * 4}>"
        return self.add_node(operator, source, weight, *bias, rank=4), outputs

    def add_image_node(self, values):
        source, channels = self.choose(*values[-3:])
        other, other_channels = self.choose(*values)
        match self.choose("convolution", "convolution", "convolution", "unary", "binary", "product"):
            case "unary":
                pool = "Pool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
                operator = self.choose("Relu", "Relu", "LeakyRelu", "Sigmoid", f"Max{pool}", f"Average{pool}")
                return self.add_node(operator, source, rank=4), channels
            case "binary" if channels == other_channels:
                return self.add_node(self.choose("Add", "Add", "Mul"), source, other, rank=4), channels
            case "binary":
                return self.add_node("Concat<axis = 1>", source, other, rank=4), channels + other_channels
            case "product":
                return self.add_node("MatMul", source, self.add_weight(SIZE, SIZE, fan_in=SIZE), rank=4), channels
        return self.add_convolution(source, channels)

    def add_product(self, values):
        source, channels = self.choose(*values[-2:])
        outputs, form = self.choose(1, 4, 8), self.choose("MatMul", "Transpose", "Gemm", "transB", "alpha")
        shape = (outputs, channels) if form in ("Transpose", "transB") else (channels, outputs)
        weight = self.add_weight(*shape, fan_in=channels)
        if form in ("MatMul", "Transpose"):
            weight = self.add_node("Transpose", weight, rank=2) if form == "Transpose" else weight
            result = self.add_node("MatMul", source, weight, rank=2)
        else:
            bias_shape = self.choose(None, (outputs,), (1, outputs), (1,), ())
            bias = [] if bias_shape is None else [self.add_weight(*bias_shape, fan_in=10)]
            attributes = {"Gemm": "", "transB": "<transB = 1>", "alpha": "<alpha = 0.5>"}[form]
            result = self.add_node(f"Gemm{attributes}", source, weight, *bias, rank=2)
        return (self.add_node("LeakyRelu", result, rank=2) if self.random.random() < 0.3 else result), outputs

    def build_model(self):
        images = [("x", 4)]
        for _ in range(self.random.integers(2, 9)):
            images.append(self.add_image_node(images))
        source, channels = self.choose(*images[1:])
        pooled = self.add_node("GlobalMaxPool", source, rank=4)
        matrices = [(self.add_node("Flatten", pooled, rank=2), channels)]
        for _ in range(self.random.integers(1, 5)):
            matrices.append(self.add_product(matrices))
        outputs = ", ".join(f"float[{', '.join('?' * rank)}] {name}" for name, rank in self.unconsumed.items())
        body = "\n".join(self.lines)
        used = {name: array for name, array in self.initializers.items() if f"{name}," in body or f"{name})" in body}
        text = f"net (float[{self.choose('1', 'n')}, 4, {SIZE}, {SIZE}] x) => ({outputs}) {{ {body} }}"
        return parse_model(text, opset=self.choose(11, 13, 17, 21), **used)


@pytest.mark.parametrize("seed", range(24))
def test_random_network_is_quantized_accurately(tmp_path, seed):
    builder = NetworkBuilder(seed)
    source = builder.build_model()
    feeds = [{"x": builder.random.normal(size=(1, 4, SIZE, SIZE)).astype(np.float32)} for _ in range(32)]
    target = builder.choose("cpu", "cpu", "cpu", "qnn", "tensorrt")
    row, written = run_int8_pass(
        tmp_path,
        source,
        feeds,
        {"max_abs_error": 1e6},
        run_options={"target": target, "simulate": target != "cpu"},
        mode=builder.choose("auto", "auto", "static"),
        aim=builder.choose("speed", "size"),
        per_channel=builder.choose(True, True, False),
        calibration=builder.choose("auto", "auto", "minmax", "percentile"),
        search=False,
    )
    if written is None:
        assert row.failures[0].startswith("No layer could be quantized")
        return
    # Even-numbered feeds calibrate, so no range clips them and the error is rounding alone.
    session, calibration_feeds = create_optimized_session(written), feeds[::2]
    for output in source.graph.output:
        actual = np.stack([session.run([output.name], feed)[0] for feed in calibration_feeds])
        expected = np.stack([run_on_cpu(source, feed)[output.name] for feed in calibration_feeds])
        assert compute_relative_l2_error(actual, expected) < 0.15
    assert count_weight_bytes(written) <= count_weight_bytes(source)


def count_weight_bytes(model):
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return sum(array.nbytes for array in arrays if sum(size > 1 for size in array.shape) > 1)

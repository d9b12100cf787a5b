"""Models with the shapes of ResNet-50, BERT and Llama and seeded weights, as exporters write them."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

Feed = dict[str, np.ndarray]
ModelWithFeeds = tuple[onnx.ModelProto, list[Feed]]

_CLASS_COUNT = 1000
_VOCABULARY_SIZE = 4096
_HEAD_COUNT = 8


class SeededGraphBuilder:
    """Builds a graph with seeded weights, whose output is that of the last node."""

    def __init__(self, seed: int, opset: int = 20) -> None:
        self.random = np.random.default_rng(seed)
        self._opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output = f"value_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op_type, names, [output], name=f"node_{output}", **attributes))
        return output

    def _add_initializer(self, values: np.ndarray) -> str:
        self._initializers.append(onnx.numpy_helper.from_array(np.asarray(values), f"weight_{len(self._initializers)}"))
        return self._initializers[-1].name

    def sample_normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def add_conv(
        self, x: str, channels: int, filters: int, size: int = 3, stride: int = 1, group: int = 1, gain: float = 1
    ) -> str:
        depth = channels // group * size**2
        weight = self.sample_normal(filters, channels // group, size, size, scale=gain * (2 / depth) ** 0.5)
        bias = self.sample_normal(filters, scale=0.1)
        return self.add_node("Conv", x, weight, bias, pads=[size // 2] * 4, strides=[stride] * 2, group=group)

    def add_conv_transpose(self, x: str, channels: int, filters: int) -> str:
        weight = self.sample_normal(channels, filters, 2, 2, scale=channels**-0.5)
        return self.add_node("ConvTranspose", x, weight, strides=[2, 2])

    def add_linear(self, x: str, depth: int, width: int, *, bias: bool = False) -> str:
        product = self.add_node("MatMul", x, self.sample_normal(depth, width, scale=depth**-0.5))
        return self.add_node("Add", self.sample_normal(width, scale=0.05), product) if bias else product

    def build_case(self, x: np.ndarray) -> ModelWithFeeds:
        return self.build_model({"x": x}), [{"x": x}]

    def build_model(self, feed: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """The inputs take the types and shapes of `feed`."""
        declare, to_type = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
        inputs = [declare(name, to_type(array.dtype), array.shape) for name, array in feed.items()]
        outputs = [declare(self._nodes[-1].output[0], onnx.TensorProto.FLOAT, None)]
        graph = onnx.helper.make_graph(self._nodes, "case", inputs, outputs, self._initializers)
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", self._opset)])
        return onnx.shape_inference.infer_shapes(model)


def build_resnet50(
    batch: int, size: int, width: int, feed_count: int, block_counts: Sequence[int] = (3, 4, 6, 3)
) -> ModelWithFeeds:
    graph = SeededGraphBuilder(0, opset=17)
    add_node = graph.add_node
    x, channels = add_node("Relu", graph.add_conv("image", 3, width, size=7, stride=2)), width
    x = add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block_count in enumerate(block_counts):
        for block in range(block_count):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = add_node("Relu", graph.add_conv(x, channels, inner, size=1))
            y = add_node("Relu", graph.add_conv(y, inner, inner, stride=stride))
            # At full gain each of the 16 blocks would double the variance, which a trained network's does not.
            y = graph.add_conv(y, inner, 4 * inner, size=1, gain=0.25)
            shortcut = x if block else graph.add_conv(x, channels, 4 * inner, size=1, stride=stride, gain=0.7)
            x, channels = add_node("Relu", add_node("Add", y, shortcut)), 4 * inner
    features = add_node("Flatten", add_node("GlobalAveragePool", x))
    add_node("Gemm", features, graph.sample_normal(channels, _CLASS_COUNT, scale=channels**-0.5))
    feeds = [{"image": graph.sample_normal(batch, 3, size, size)} for _ in range(feed_count)]
    return graph.build_model(feeds[0]), feeds


def build_encoder(batch: int, length: int, width: int, layer_count: int, feed_count: int) -> ModelWithFeeds:
    """A post-norm encoder with an additive padding mask at the lowest fp32 number."""
    graph, one = SeededGraphBuilder(1, opset=17), np.float32(1)
    add_node = graph.add_node

    def add_norm(x: str, residual: str | np.ndarray) -> str:
        scale, bias = 1 + graph.sample_normal(width, scale=0.1), graph.sample_normal(width, scale=0.05)
        return add_node("LayerNormalization", add_node("Add", x, residual), scale, bias, axis=-1, epsilon=1e-12)

    visible = add_node("Cast", add_node("Unsqueeze", "attention_mask", np.int64([1, 2])), to=onnx.TensorProto.FLOAT)
    mask = add_node("Mul", add_node("Sub", one, visible), np.finfo(np.float32).min)
    tokens = add_node("Gather", graph.sample_normal(_VOCABULARY_SIZE, width), "input_ids")
    x = add_norm(tokens, graph.sample_normal(length, width, scale=0.3))
    for _ in range(layer_count):
        query, key, value = (_split_heads(graph, graph.add_linear(x, width, width, bias=True), width) for _ in range(3))
        x = add_norm(
            graph.add_linear(_add_attention(graph, query, key, value, mask, width), width, width, bias=True), x
        )
        hidden = graph.add_linear(x, width, 4 * width, bias=True)
        gate = add_node("Add", add_node("Erf", add_node("Div", hidden, np.float32(2**0.5))), one)
        hidden = add_node("Mul", add_node("Mul", hidden, gate), np.float32(0.5))
        x = add_norm(graph.add_linear(hidden, 4 * width, width, bias=True), x)
    feeds = _create_token_feeds(graph, batch, length, feed_count)
    for feed in feeds:
        token_counts = graph.random.integers(length // 2, length + 1, (batch, 1))
        feed["attention_mask"] = (np.arange(length) < token_counts).astype(np.int64)
    return graph.build_model(feeds[0]), feeds


def build_decoder(batch: int, length: int, width: int, layer_count: int, feed_count: int) -> ModelWithFeeds:
    """The prefill of a pre-norm decoder. As in trained ones, a residual channel has a square above the fp16 range."""
    graph, half = SeededGraphBuilder(2, opset=17), width // _HEAD_COUNT // 2
    add_node = graph.add_node
    angles = np.tile(np.arange(length)[:, None] * 1e4 ** (-np.arange(half) / half), 2).astype(np.float32)

    def add_norm(x: str) -> str:
        power = add_node("ReduceMean", add_node("Pow", x, np.float32(2)), axes=[-1])
        inverse = add_node("Div", np.float32(1), add_node("Sqrt", add_node("Add", power, np.float32(1e-5))))
        return add_node("Mul", gain * (1 + graph.sample_normal(width, scale=0.1)), add_node("Mul", x, inverse))

    def add_rotation(x: str) -> str:
        first, second = (add_node("Slice", x, *np.int64([[start], [start + half], [3]])) for start in (0, half))
        rotated = add_node("Concat", add_node("Neg", second), first, axis=-1)
        return add_node("Add", add_node("Mul", x, np.cos(angles)), add_node("Mul", rotated, np.sin(angles)))

    embeddings, gain = graph.sample_normal(_VOCABULARY_SIZE, width), np.full(width, 400 / width**0.5, np.float32)
    embeddings[:, 0], gain[0] = 400, width**-0.5
    mask = np.triu(np.full((length, length), np.finfo(np.float32).min), 1)
    x = add_node("Gather", embeddings, "input_ids")
    for _ in range(layer_count):
        normalized = add_norm(x)
        query, key, value = (_split_heads(graph, graph.add_linear(normalized, width, width), width) for _ in range(3))
        attended = _add_attention(graph, add_rotation(query), add_rotation(key), value, mask, width)
        x = add_node("Add", x, graph.add_linear(attended, width, width))
        normalized = add_norm(x)
        gate, hidden = (graph.add_linear(normalized, width, 3 * width) for _ in range(2))
        hidden = add_node("Mul", add_node("Mul", gate, add_node("Sigmoid", gate)), hidden)
        x = add_node("Add", x, graph.add_linear(hidden, 3 * width, width))
    graph.add_linear(add_norm(x), width, _VOCABULARY_SIZE)
    feeds = _create_token_feeds(graph, batch, length, feed_count)
    return graph.build_model(feeds[0]), feeds


def _split_heads(graph: SeededGraphBuilder, x: str, width: int) -> str:
    heads = graph.add_node("Reshape", x, np.int64([0, 0, _HEAD_COUNT, width // _HEAD_COUNT]))
    return graph.add_node("Transpose", heads, perm=[0, 2, 1, 3])


def _add_attention(
    graph: SeededGraphBuilder, query: str, key: str, value: str, mask: str | np.ndarray, width: int
) -> str:
    add_node = graph.add_node
    scores = add_node("MatMul", query, add_node("Transpose", key, perm=[0, 1, 3, 2]))
    scores = add_node("Add", add_node("Div", scores, np.float32((width // _HEAD_COUNT) ** 0.5)), mask)
    heads = add_node("MatMul", add_node("Softmax", scores, axis=-1), value)
    return add_node("Reshape", add_node("Transpose", heads, perm=[0, 2, 1, 3]), np.int64([0, 0, width]))


def _create_token_feeds(graph: SeededGraphBuilder, batch: int, length: int, count: int) -> list[Feed]:
    return [{"input_ids": graph.random.integers(0, _VOCABULARY_SIZE, (batch, length))} for _ in range(count)]

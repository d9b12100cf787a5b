"""Random operators that draw the same numbers in every model, so that two models can be compared.

Each one is replaced by a hash of the element's position, in integer arithmetic that every provider gets exactly:
u(i) = (A[i mod p] + B[i mod q] + C[i mod r]) mod 2^22, with tables drawn from the node's name. This is tabulation
hashing, so any three elements are independent. Each batch, and each Loop iteration, starts elsewhere in the period pqr.
"""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from ..graph import inference, lazy_tensors, traversal
from ..graph.inlining import create_inlined_copy
from ..graph.probe_builder import ProbeBuilder
from ..graph.traversal import get_required_input

_BATCH_INPUT = "burnish_noise_batch"
_TABLE_SIZES = (1021, 1031, 1033)
_HASH_MODULUS = 1 << 22
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def has_random_ops(model: ir.Model) -> bool:
    """Whether any node may draw random numbers."""
    return any(
        traversal.is_random(node) for root in traversal.get_root_graphs(model) for node in traversal.iter_nodes(root)
    )


def create_batch_feed(batch: int) -> dict[str, lazy_tensors.Array]:
    """Return the additional input of a model from `replace_random_ops`."""
    return {_BATCH_INPUT: np.array([batch], np.int64)}


def replace_random_ops(model: ir.Model) -> ir.Model:
    """Return a copy whose random values depend only on node name, element index and `create_batch_feed`."""
    model = create_inlined_copy(model)
    if any(value.name == _BATCH_INPUT for value in model.graph.inputs):
        return model
    batch = ir.Value(name=_BATCH_INPUT, type=ir.TensorType(_INT64), shape=ir.Shape([1]))
    model.graph.inputs.append(batch)
    random_nodes = list(_find_random_nodes(model.graph, [batch]))
    if any(_get_output_type(node) is None for node, _ in random_nodes):
        inference.annotate_model(model)
    names = traversal.NameGenerator(model)
    for node, counters in random_nodes:
        _RandomOpLowering(node, ProbeBuilder(names, model.opset_imports[""], node.name), counters).replace_node()
    return model


def _find_random_nodes(graph: ir.Graph, counters: list[ir.Value]) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Each random node, with the batch index and the iteration counter of every enclosing Loop."""
    for node in graph:
        if traversal.is_random(node):
            yield node, counters
        for subgraph in traversal.get_subgraphs(node):
            iteration = subgraph.inputs[:1] if traversal.is_op(node, "Loop") else ()
            yield from _find_random_nodes(subgraph, [*counters, *iteration])


def _get_output_type(node: ir.Node) -> ir.DataType | None:
    if (dtype_attribute := node.attributes.get_int("dtype")) is not None:
        return ir.DataType(dtype_attribute)
    if node.op_type == "Multinomial":
        return ir.DataType.INT32
    reference_input = node.inputs[0] if node.inputs else None
    return _FLOAT if reference_input is None else reference_input.dtype


class _RandomOpLowering:
    """Replaces one random node by deterministic nodes, which compute in fp32."""

    def __init__(self, node: ir.Node, builder: ProbeBuilder, counters: list[ir.Value]) -> None:
        self._node, self._builder, self._counters = node, builder, counters
        self._op = builder.add_op
        self._dtype = _get_output_type(node) or _FLOAT
        self._table_generator = np.random.default_rng(list(hashlib.sha256((node.name or "").encode()).digest()))

    def replace_node(self) -> None:
        node = self._node
        lowerings: dict[str, Callable[[], list[ir.Value]]] = {
            "RandomUniform": self._build_uniform,
            "RandomNormal": self._build_normal,
            "Bernoulli": self._build_bernoulli,
            "Multinomial": self._build_multinomial,
            "Dropout": self._build_dropout,
        }
        samples, *others = lowerings[node.op_type.removesuffix("Like")]()
        output_cast = ir.node("Cast", [samples], {"to": int(self._dtype)}, name=node.name)
        results = [output_cast.outputs[0], *others][: len(node.outputs)]
        assert node.graph is not None
        node.prepend([*self._builder.nodes, output_cast])
        for old, new in zip(node.outputs, results, strict=True):
            if old.name:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)

    def _build_uniform(self) -> list[ir.Value]:
        low, high = self._node.attributes.get_float("low", 0.0), self._node.attributes.get_float("high", 1.0)
        return [self._op("Add", self._op("Mul", self._build_unit_uniform(self._build_shape()), high - low), low)]

    def _build_normal(self) -> list[ir.Value]:
        """Box and Muller: sqrt(-2 ln u) cos(pi v) is standard normal."""
        op, shape = self._op, self._build_shape()
        radius = op("Sqrt", op("Mul", op("Log", self._build_unit_uniform(shape)), -2.0))
        standard = op("Mul", radius, op("Cos", op("Mul", self._build_unit_uniform(shape), math.pi)))
        mean, scale = self._node.attributes.get_float("mean", 0.0), self._node.attributes.get_float("scale", 1.0)
        return [op("Add", op("Mul", standard, scale), mean)]

    def _build_bernoulli(self) -> list[ir.Value]:
        return [self._op("Less", self._build_unit_uniform(self._build_shape()), self._cast_input(0))]

    def _build_multinomial(self) -> list[ir.Value]:
        """The largest of logit - ln(-ln u) falls on each class with that class's probability."""
        op, logits = self._op, self._builder.add_list_op("Unsqueeze", self._cast_input(0), axes=[1])
        shape = op("Mul", op("Shape", logits), [1, self._node.attributes.get_int("sample_size", 1), 1])
        scores = op("Sub", logits, op("Log", op("Neg", op("Log", self._build_unit_uniform(shape)))))
        return [op("ArgMax", scores, axis=2, keepdims=0)]

    def _build_dropout(self) -> list[ir.Value]:
        op, cast = self._op, self._builder.add_cast
        data, ratio_input = get_required_input(self._node, 0), self._node.inputs[1]
        ratio = op("Mul", 0.5 if ratio_input is None else self._cast_input(1), self._cast_input(2))
        mask = op("Greater", self._build_unit_uniform(self._build_shape()), ratio)
        gain = op("Div", cast(mask, _FLOAT), op("Sub", 1.0, ratio))
        compute_dtype = ir.DataType.DOUBLE if self._dtype == ir.DataType.DOUBLE else _FLOAT
        return [op("Mul", cast(data, compute_dtype), cast(gain, compute_dtype)), mask]

    def _cast_input(self, index: int) -> ir.Value:
        return self._builder.add_cast(get_required_input(self._node, index), _FLOAT)

    def _build_shape(self) -> ir.Value:
        reference_input = self._node.inputs[0] if self._node.inputs else None
        if reference_input is None:
            return self._builder.to_value(list(self._node.attributes["shape"].as_ints()))
        return self._op("Shape", reference_input)

    def _build_unit_uniform(self, shape: ir.Value) -> ir.Value:
        """A tensor that is uniform between 0 and 1, exclusive, and independent of those made before."""
        op = self._op
        positions = self._builder.add_range(op("ReduceProd", op("Concat", shape, [1], axis=0), keepdims=0))
        total = self._builder.to_value(0)
        for size in _TABLE_SIZES:
            table = self._table_generator.integers(_HASH_MODULUS, size=size, dtype=np.int64)
            indices = self._build_modulo(op("Add", positions, self._build_table_offset(size)), size)
            total = op("Add", total, op("Gather", table, indices))
        hash_value = self._builder.add_cast(self._build_modulo(total, _HASH_MODULUS), _FLOAT)
        return op("Reshape", op("Mul", op("Add", hash_value, 0.5), 1 / _HASH_MODULUS), shape)

    def _build_table_offset(self, size: int) -> ir.Value:
        """Where in a table this draw begins. Steps of an irrational fraction of the period keep draws far apart."""
        offset = self._builder.to_value(0)
        for depth, counter in enumerate(self._counters):
            stride = int(math.prod(_TABLE_SIZES) * (math.exp(depth + 1) % 1)) % size
            offset = self._op("Add", offset, self._op("Mul", counter, stride))
        return offset

    def _build_modulo(self, value: ir.Value, size: int) -> ir.Value:
        """Spelled out, since Mod is missing from old opsets and from several providers."""
        return self._op("Sub", value, self._op("Mul", self._op("Div", value, size), size))

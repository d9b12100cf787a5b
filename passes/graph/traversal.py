"""Traverse and query the in-memory graph, and rewire its nodes and values."""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from . import lazy_tensors

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

RESCALED_SUFFIX = "/equalized"
"""The name suffix of a value that a pass has rescaled, which is not comparable with the source model's value."""

GRAPH_ATTRIBUTE_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_PLACEHOLDER_AXIS_NAMES = frozenset({"", "*", "-1", "?", "_", "any", "dynamic", "none", "null", "unk", "unknown"})


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Return whether `node` is one of `op_types` in the standard domain."""
    return node is not None and node.op_type in op_types and node.domain == ""


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graph attributes of `node`, without nested graphs."""
    nested_graphs: list[ir.Graph] = []
    # This is a hot path, and the mapping's own methods are four times slower than `data`.
    for attribute in node.attributes.data.values():
        value_type = attribute.type
        if value_type in GRAPH_ATTRIBUTE_TYPES and attribute.value is not None:
            nested_graphs += [attribute.value] if value_type == ir.AttributeType.GRAPH else attribute.value
    return nested_graphs


def get_root_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def iter_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `graph` and all its nested subgraphs, in preorder."""
    yield graph
    for node in graph:
        for inner in get_subgraphs(node):
            yield from iter_graphs(inner)


def iter_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes of `graph` in order, each followed by those of its subgraphs."""
    for node in graph:
        yield node
        for inner in get_subgraphs(node):
            yield from iter_nodes(inner)


def count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in iter_nodes(model.graph))


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_required_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_required_graph_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs of `graph` that have no default value."""
    return [value for value in graph.inputs if not value.is_initializer()]


def get_static_sizes(value: ir.Value | None) -> list[int | None] | None:
    """Return the size of each axis, with None for a dynamic or negative one, or None if the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def is_static(value: ir.Value | None) -> bool:
    static_sizes = get_static_sizes(value)
    return static_sizes is not None and None not in static_sizes


def has_static_inputs(model: ir.Model) -> bool:
    return all(map(is_static, model.graph.inputs))


def is_axis_name(name: str | None) -> bool:
    """Return whether `name` identifies an axis. Some exporters give one placeholder to every dynamic axis."""
    return name is not None and name.casefold() not in _PLACEHOLDER_AXIS_NAMES


def get_constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of a constant `value`. An initializer that is also an input is a default, not a constant."""
    if value is None or value.is_graph_input():
        return None
    producer = value.producer()
    if producer is None:
        return value.const_value
    if not is_op(producer, "Constant") or "sparse_value" in producer.attributes:
        return None
    # `get_const_tensor` is slow, and exporters write thousands of Constant nodes with a `value` attribute.
    value_attribute = producer.attributes.get("value")
    return ir.convenience.get_const_tensor(value) if value_attribute is None else value_attribute.value


def get_constant_array(value: ir.Value | None) -> lazy_tensors.Array | None:
    tensor = get_constant(value)
    return None if tensor is None else tensor.numpy()


def is_dequantized(value: ir.Value | None) -> bool:
    return value is not None and is_op(value.producer(), "DequantizeLinear")


def is_random(node: ir.Node) -> bool:
    """Return whether `node` may generate random numbers, as Dropout does in training mode."""
    if is_op(node, "Dropout") and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = get_constant_array(node.inputs[2])
        return training is None or bool(training.any())
    return is_op(node, *RANDOM_OPERATORS)


class NameGenerator:
    """Generates names that no node or value of `model` uses."""

    def __init__(self, model: ir.Model) -> None:
        self._used_names: set[str | None] = set()
        self._suffix_counts: dict[str, int] = {}
        for graph in iter_graphs(model.graph):
            self._used_names.update(value.name for value in graph.inputs)
            self._used_names.update(graph.initializers)
            for node in graph:
                self._used_names.add(node.name)
                self._used_names.update(value.name for value in node.outputs)

    def create_unique_name(self, base_name: str) -> str:
        name = base_name
        while name in self._used_names:
            self._suffix_counts[base_name] = self._suffix_counts.get(base_name, 0) + 1
            name = f"{base_name}_{self._suffix_counts[base_name]}"
        self._used_names.add(name)
        return name


def create_constant_value(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    shape = ir.Shape(lazy_tensors.get_dims(tensor))
    return ir.Value(name=name, shape=shape, type=ir.TensorType(tensor.dtype), const_value=tensor)


def add_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    value = create_constant_value(tensor, name)
    graph.register_initializer(value)
    return value


def set_inputs(node: ir.Node, values: Iterable[ir.Value | None]) -> None:
    """Replace all inputs of `node` in linear time. onnx-ir's public methods rebuild the tuple once per input."""
    new_inputs = tuple(values)
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = new_inputs
    for index, value in enumerate(new_inputs):
        if value is not None:
            value._add_usage(node, index)


def replace_uses(replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Redirect the consumers of each key to its value, updating each consumer once."""
    for consumer in dict.fromkeys(usage.node for value in replacements for usage in value.uses()):
        set_inputs(consumer, [value and replacements.get(value, value) for value in consumer.inputs])


def isolate_outputs(model: ir.Model, outputs: Iterable[ir.Value]) -> None:
    """Move the name and declaration of each of `outputs` that has consumers to a new Identity of it.

    ONNX Runtime propagates the declared shape of an output to its consumers, even when the declaration is wrong.
    """
    consumed = {value: producer for value in outputs if value.uses() and (producer := value.producer())}
    if not consumed:
        return
    names, copies = NameGenerator(model), {}
    for value, producer in consumed.items():
        copy = copies[value] = ir.Value(name=value.name, type=value.type, shape=value.shape)
        copy.doc_string = value.doc_string
        copy.metadata_props.update(value.metadata_props)
        value.name, value.shape = names.create_unique_name(f"{value.name}_internal"), None
        node_name = names.create_unique_name(f"{copy.name}/Identity")
        producer.append(ir.node("Identity", [value], outputs=[copy], name=node_name))
    model.opset_imports.setdefault("", 17)
    model.graph.outputs[:] = [copies.get(value, value) for value in model.graph.outputs]


def remove_if_unused(value: ir.Value | None, *decoder_op_types: str) -> None:
    """Remove the constant `value` if it has no consumer, together with its chain of `decoder_op_types` producers."""
    if value is None or value.uses() or value.is_graph_output() or value.is_graph_input() or value.graph is None:
        return
    producer = value.producer()
    if producer is None:
        del value.graph.initializers[value.name or ""]
    elif is_op(producer, "Constant", *decoder_op_types):
        sources = producer.inputs
        value.graph.remove(producer, safe=True)
        for source in sources:
            remove_if_unused(source, *decoder_op_types)


def iter_defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the named inputs, initializers and node outputs of `graph`."""
    values = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)])
    return (value for value in values if value.name)


def iter_initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield every initializer and its tensor, including those of subgraphs."""
    for graph in iter_graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value


def get_large_initializers(model: ir.Model) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """Return the initializers whose data `serialize_without_weights` omits."""
    return [(value, tensor) for value, tensor in iter_initializers(model) if lazy_tensors.is_large(tensor)]

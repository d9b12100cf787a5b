"""Find the 16-bit float formats that a model uses."""

from collections.abc import Iterator

import onnx_ir as ir

from ..graph import traversal
from .float_format import FLOAT_FORMATS, FloatFormat

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")


def has_16_bit_floats(model: ir.Model, float_format: FloatFormat | None = None) -> bool:
    """Whether the model stores or computes any tensor in `float_format`, by default in fp16 or bf16."""
    return any(float_format is None or each.dtype == float_format.dtype for each in find_float_formats(model))


def find_float_formats(model: ir.Model) -> list[FloatFormat]:
    """Return the 16-bit formats in which `model` stores or computes a tensor."""
    defaults = (attribute for function in model.functions.values() for attribute in function.attributes.values())
    all_graphs = (graph for root in traversal.get_root_graphs(model) for graph in traversal.iter_graphs(root))
    dtypes = {dtype for graph in all_graphs for dtype in _iter_declared_types(graph)}
    dtypes.update(_get_attribute_type(attribute, in_function=True) for attribute in defaults)
    return [float_format for float_format in FLOAT_FORMATS if float_format.dtype in dtypes]


def _iter_declared_types(graph: ir.Graph) -> Iterator[ir.DataType | int | None]:
    """Every fp16 tensor descends from an input, a weight or an attribute, so no inference is needed."""
    yield from (value.dtype for value in (*graph.inputs, *graph.outputs))
    initializers = (value for value in graph.initializers.values() if not is_only_widened(value))
    yield from (value.const_value.dtype for value in initializers if value.const_value is not None)
    for node in graph:
        yield from (_get_attribute_type(attribute, in_function=False) for attribute in node.attributes.values())


def is_only_widened(value: ir.Value) -> bool:
    """Whether every consumer is a Cast to fp32, as for the scales of `int4`. Such storage rounds nothing."""
    return bool(value.uses()) and all(
        traversal.is_op(node, "Cast") and node.attributes["to"].value == ir.DataType.FLOAT for node in value.consumers()
    )


def _get_attribute_type(attribute: ir.Attr, *, in_function: bool) -> ir.DataType | int | None:
    if attribute.value is None:
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        dtype: ir.DataType = attribute.value.dtype  # `as_tensor` checks a protocol, which is slow.
        return dtype
    if attribute.type == ir.AttributeType.INT and (in_function or attribute.name in TYPE_ATTRIBUTES):
        return attribute.as_int()
    return None

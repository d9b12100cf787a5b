"""Common subexpression elimination and weight deduplication."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.failure import MatchFailure
from ..graph.operators import COMMUTATIVE_OPS
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES, ValueAnalysis
from .rule import define_rule

_SAMPLE_ELEMENTS = 8192


def is_pure_node(node: ir.Node, opset: int) -> bool:
    """Whether the node is known to work on its listed inputs alone, and to give the same result every time."""
    return node.domain == "" and _is_pure_operator(node.op_type, opset)


@cache
def _is_pure_operator(op_type: str, opset: int) -> bool:
    # A remaining Identity produces a graph output, and a remaining Dropout may be in training mode.
    if op_type in traversal.RANDOM_OPERATORS or op_type in ("Dropout", "Identity") or not onnx.defs.has(op_type, opset):
        return False
    attributes = onnx.defs.get_schema(op_type, opset).attributes.values()
    return all(attribute.type != onnx.defs.OpSchema.AttrType.GRAPH for attribute in attributes)


@define_rule("common_subexpressions")
def eliminate_common_subexpressions(rewriter: Rewriter, node: ir.Node) -> bool:
    if not is_pure_node(node, rewriter.analysis.opset):
        return False
    inputs = tuple(map(rewriter.analysis.get_equality_key, node.inputs))
    key = (
        node.op_type,
        frozenset(inputs) if node.op_type in COMMUTATIVE_OPS else inputs,
        frozenset(map(_get_attribute_key, node.attributes.data.values())),
        tuple([bool(value.name) for value in node.outputs]),
    )
    equivalent_values = [rewriter.find_available_value((key, index)) for index in range(len(node.outputs))]
    if None not in equivalent_values:
        return rewriter.replace_node(node, *equivalent_values)
    for index, value in enumerate(node.outputs):
        rewriter.register_available_value((key, index), value)
    return False


def _get_attribute_key(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        if value.dtype == ir.DataType.STRING or lazy_tensors.is_large(value):
            raise MatchFailure(t"the attribute {attribute.name} is too costly to compare")
        return attribute.name, value.dtype, value.shape.numpy(), value.tobytes()
    if attribute.type in (ir.AttributeType.TENSORS, ir.AttributeType.SPARSE_TENSOR):
        raise MatchFailure(t"the attribute {attribute.name} is too costly to compare")
    return attribute.name, repr(value)  # Unlike ==, this tells 0.0 from -0.0.


def merge_weights(rewriter: Rewriter) -> list[ir.TensorProtocol]:
    """Replace equal initializers with the first of them, and return the removed tensors."""
    dropped = []
    for graph in traversal.iter_graphs(rewriter.model.graph):
        tensors = {
            value: tensor
            for value in graph.initializers.values()
            if (tensor := traversal.get_constant(value)) is not None and tensor.dtype != ir.DataType.STRING
            if rewriter.use_counts[value] and not value.is_graph_output()
        }
        groups = [list(tensors)]
        for key in (_get_dtype_and_shape, _sample_elements, _compute_digest):
            groups = [part for group in groups for part in _group_duplicates(group, partial(key, rewriter.analysis))]
        for kept, *copies in groups:
            for value in copies:
                rewriter.replace_uses(value, kept)
                del graph.initializers[value.name or ""]
                dropped.append(tensors[value])
    return dropped


def _group_duplicates(values: list[ir.Value], key: Callable[[ir.Value], Hashable]) -> list[list[ir.Value]]:
    """The sets of two or more that agree in the key."""
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _get_dtype_and_shape(analysis: ValueAnalysis, value: ir.Value) -> Hashable:
    return analysis.get_dtype(value), analysis.get_shape(value)


def _sample_elements(analysis: ValueAnalysis, value: ir.Value) -> Hashable:
    """Return all of a small weight, and of a large one a prefix, which tells most apart."""
    if analysis.get_info(value).get_byte_count() <= MAX_EVALUATED_BYTES:
        return analysis.get_equality_key(value)
    tensor = analysis.get_tensor(value)
    return lazy_tensors.read_prefix(tensor, min(tensor.size, _SAMPLE_ELEMENTS)).tobytes()


def _compute_digest(analysis: ValueAnalysis, value: ir.Value) -> Hashable:
    if analysis.get_info(value).get_byte_count() <= MAX_EVALUATED_BYTES:
        return None
    digest = hashlib.sha256()
    for block in lazy_tensors.iter_blocks(analysis.get_tensor(value)):
        digest.update(np.ascontiguousarray(block).view(np.uint8).data)
    return digest.digest()

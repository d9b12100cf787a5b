"""Compute the linear layers that read one tensor, such as Q, K and V or the two of a gated MLP, with one MatMul."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.rewriter import Rewriter
from .kind import FusionContext, FusionDeclined, define_kind
from .operands import absorb_vector

_MAX_PACKED_COUNT = 5
"""QKV beside a gated MLP. More layers belong to different blocks, whose results would all have to stay in memory."""


@dataclass(frozen=True)
class _Projection:
    weight: ir.Value
    bias: ir.Value | None
    output: ir.Value
    width: int


def _match_projection(rewriter: Rewriter, node: ir.Node, source: ir.Value) -> _Projection | None:
    if not traversal.is_op(node, "MatMul") or node.inputs[0] is not source:
        return None
    weight = traversal.get_required_input(node, 1)
    tensor = traversal.get_constant(weight)
    if (
        tensor is None
        or len(dims := lazy_tensors.get_dims(tensor)) != 2
        or 0 in dims
        or not tensor.dtype.is_floating_point()
    ):
        return None
    output, bias = absorb_vector(rewriter, node.outputs[0], "Add")
    if isinstance(bias, ir.Value) and traversal.get_constant(bias) is not None:
        return _Projection(weight, bias, output, dims[1])
    return _Projection(weight, None, node.outputs[0], dims[1])


def _pack_constants(rewriter: Rewriter, values: Sequence[ir.Value | None], widths: Sequence[int]) -> ir.Value:
    """Concatenate on the last axis, with zeros for None. Layers that share their weights share the result."""
    packed: dict[Hashable, ir.Value] = rewriter.get_memo("packed_constants")
    if (key := (*values, *widths)) not in packed:
        first = next(filter(None, values))
        dtype = rewriter.analysis.get_dtype(first)
        tensors = [
            ir.Tensor(np.zeros(width, dtype.numpy()), dtype) if value is None else rewriter.analysis.get_tensor(value)
            for value, width in zip(values, widths, strict=True)
        ]
        name = rewriter.names.create_unique_name(f"{first.name}_packed")
        packed[key] = traversal.add_initializer(rewriter.model.graph, name, lazy_tensors.concatenate_columns(tensors))
    return packed[key]


def _find_grouped_attention(rewriter: Rewriter, projections: list[_Projection]) -> ir.Node | None:
    """Return the GroupQueryAttention whose query, key and value are the outputs of `projections`, and only them."""
    outputs = {projection.output for projection in projections}
    if any(rewriter.use_counts[output] != 1 or output.is_graph_output() for output in outputs):
        return None
    (node,) = projections[0].output.consumers()
    is_grouped = (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")
    return node if is_grouped and len(outputs) == 3 and outputs == set(node.inputs[:3]) else None


@define_kind("packed_projections", "MatMul")
def pack_projections(context: FusionContext, node: ir.Node) -> bool:
    rewriter, source = context.rewriter, traversal.get_required_input(node, 0)
    if _match_projection(rewriter, node, source) is None:
        return False
    counts, key, projections = rewriter.get_memo("projection_counts"), (source, node.graph), []
    if counts.get(key, 0) <= _MAX_PACKED_COUNT:  # Counting again for each of many layers would be quadratic.
        siblings = (consumer for consumer in source.consumers() if consumer.graph is node.graph)
        projections = [match for sibling in siblings if (match := _match_projection(rewriter, sibling, source))]
        counts[key] = len(projections)
    if counts[key] < 2:
        return False
    if counts[key] > _MAX_PACKED_COUNT:
        raise FusionDeclined(t"more than {_MAX_PACKED_COUNT} layers read the same tensor", "too_many_projections")
    if len({rewriter.use_counts[projection.weight] for projection in projections}) > 1:
        raise FusionDeclined("one of the weights is shared, and would be stored twice", "shared_weight")
    attention = _find_grouped_attention(rewriter, projections)
    # A canonical order lets layers with the same weights share the packed ones.
    projections.sort(key=lambda each: attention.inputs.index(each.output) if attention else each.weight.name or "")
    widths, biases = [each.width for each in projections], [each.bias for each in projections]
    with rewriter.create_builder(node) as builder:
        packed = builder.add_op(
            "MatMul", source, _pack_constants(rewriter, [each.weight for each in projections], widths)
        )
        if any(biases):
            packed = builder.add_op("Add", packed, _pack_constants(rewriter, biases, widths))
        parts = builder.add_split(packed, widths, axis=rewriter.analysis.get_rank(source) - 1)
        rewriter.replace_subgraph(builder, {each.output: part for each, part in zip(projections, parts, strict=True)})
    if attention is not None:  # It takes the packed tensor, so the Split is removed.
        rewriter.set_inputs(attention, [packed, None, None, *attention.inputs[3:]])
    return True

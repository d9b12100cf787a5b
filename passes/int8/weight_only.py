"""Weight-only quantization: weights are stored in int8 and dequantized for use, which reduces size but not latency."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..graph.traversal import get_required_input
from ..precision.operators import get_node_name
from .rewriter import Int8Rewriter
from .schemes import UINT8_WEIGHT_ZERO_POINT

_MIN_ELEMENT_COUNT = 4096
_MIN_TABLE_FRACTION = 0.02
"""A table with a smaller fraction of the weight bytes is not worth its error, unless the aim is size."""
_MIN_COLUMN_SPREAD, _MIN_COLUMN_SCALE = 1.5, 1e-3
_INT8_MAX = 127

WEIGHT_INPUTS = {"Conv": (1,), "ConvTranspose": (1,), "Gather": (0,), "Gemm": (1,), "MatMul": (0, 1)}
WEIGHT_INPUTS |= dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2))


@dataclass(frozen=True, eq=False)
class WeightOnlyTensor:
    """One int8 weight with scales that broadcast over it, and the nodes that consume it dequantized."""

    uses: Sequence[tuple[ir.Node, int]]
    quantized_weight: ir.TensorProtocol
    scales: ir.TensorProtocol
    is_transposed: bool = False
    """`quantized_weight` is transposed, because an integer kernel consumes it in that layout."""
    column_scales: ir.TensorProtocol | None = None
    """A second factor for an embedding table, whose outlier columns would otherwise set the scale of every row."""

    @property
    def name(self) -> str:
        node, index = self.uses[0]
        return f"{get_node_name(node)} input {index}"


def find_weight_only_tensors(model: ir.Model, excluded: Collection[ir.Node]) -> list[WeightOnlyTensor]:
    """Return the large fp32 weights and embeddings that no node in `excluded`, and no other operator, consumes."""
    uses: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
    for node in traversal.iter_nodes(model.graph):
        if node not in excluded and traversal.is_op(node, *WEIGHT_INPUTS):
            for index in WEIGHT_INPUTS[node.op_type]:
                uses.setdefault(get_required_input(node, index), []).append((node, index))
    matches = (
        _quantize_tensor(tensor, consumers)
        for value, consumers in uses.items()
        if (tensor := traversal.get_constant(value)) is not None
        and len(consumers) == len(value.uses())
        and not value.is_graph_output()
    )
    return [weight_only for weight_only in matches if weight_only is not None]


def find_embedding_tables(model: ir.Model, excluded: Collection[ir.Node]) -> list[WeightOnlyTensor]:
    """As `find_weight_only_tensors`, for the large tables that only Gather reads. Their lookups cost almost nothing."""
    min_bytes = _MIN_TABLE_FRACTION * sum(tensor.nbytes for _, tensor in traversal.iter_initializers(model))

    def is_large_lookup(node: ir.Node) -> bool:
        table = traversal.get_constant(node.inputs[0]) if _is_embedding(node) else None
        return table is not None and table.nbytes >= min_bytes

    others = (node for node in traversal.iter_nodes(model.graph) if not is_large_lookup(node))
    return find_weight_only_tensors(model, {*excluded, *others})


def _is_embedding(node: ir.Node) -> bool:
    return traversal.is_op(node, "Gather") and node.attributes.get_int("axis", 0) == 0


def _quantize_tensor(tensor: ir.TensorProtocol, uses: Sequence[tuple[ir.Node, int]]) -> WeightOnlyTensor | None:
    shape = tuple(tensor.shape.numpy())
    if tensor.dtype != ir.DataType.FLOAT or len(shape) < 2 or tensor.size < _MIN_ELEMENT_COUNT:
        return None
    leading_shape = shape[:2] if traversal.is_op(uses[0][0], "GRU", "LSTM", "RNN") else shape[:1]

    def iter_rows() -> Iterator[Array]:
        rows = tensor.numpy().reshape(np.prod(leading_shape), -1)
        step = max(lazy_tensors.BLOCK_ELEMENTS // rows.shape[1], 1)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    is_table = len(shape) == 2 and all(_is_embedding(node) for node, _ in uses)
    column_scales = _compute_column_scales(iter_rows()) if is_table else None

    def iter_blocks() -> Iterator[tuple[Array, Array]]:
        for rows in iter_rows():
            block = rows if column_scales is None else rows / column_scales
            abs_max = np.abs(block).max(1, keepdims=True)
            yield block, np.maximum(abs_max / _INT8_MAX, np.finfo(np.float32).tiny)

    scales = np.concatenate([row_scales for _, row_scales in iter_blocks()])
    scales = scales.reshape(leading_shape + (1,) * (len(shape) - len(leading_shape)))
    if not np.isfinite(scales).all() or 2 * scales.size > tensor.size:
        return None
    quantized = lazy_tensors.StreamedTensor(
        lambda: (np.rint(block / row_scales).astype(np.int8).reshape(-1) for block, row_scales in iter_blocks()),
        ir.DataType.INT8,
        shape,
    )
    column_tensor = None if column_scales is None else ir.Tensor(column_scales)
    return WeightOnlyTensor(uses, quantized, ir.Tensor(scales), column_scales=column_tensor)


def _compute_column_scales(blocks: Iterable[Array]) -> Array | None:
    """Return the relative L2 norm of each column, or None if the norms are too similar to be worth a Mul."""
    squares: Array = np.asarray(sum(np.square(block, dtype=np.float64).sum(0) for block in blocks))
    norms: Array = np.sqrt(squares)
    if not np.isfinite(norms).all() or norms.max() <= _MIN_COLUMN_SPREAD * np.median(norms):
        return None
    relative_norms: Array = norms / norms.max()
    return relative_norms.clip(_MIN_COLUMN_SCALE).astype(np.float32)


def write_weight_only_tensors(rewriter: Int8Rewriter, tensors: Iterable[WeightOnlyTensor]) -> None:
    """Dequantize each weight, which ONNX Runtime folds at load time, or only the gathered rows of an embedding."""
    for weight_only in tensors:
        for source_node, index in weight_only.uses:
            node, builder = rewriter.nodes[source_node.name], rewriter.create_builder(source_node)
            name = get_required_input(node, index).name
            quantized = rewriter.add_constant(f"{name}/int8", weight_only.quantized_weight)
            scales = rewriter.add_constant(f"{name}/scale", weight_only.scales)
            if weight_only.is_transposed:
                quantized = builder.add_op("Transpose", quantized, perm=[1, 0])
            is_embedding = _is_embedding(node)
            if is_embedding:
                quantized = builder.add_op("Gather", quantized, node.inputs[1])
                if len(weight_only.scales.shape) == len(weight_only.quantized_weight.shape):
                    scales = builder.add_op("Gather", scales, node.inputs[1])
            levels = builder.add_op("Cast", quantized, to=int(ir.DataType.FLOAT))
            if weight_only.quantized_weight.dtype == ir.DataType.UINT8:
                levels = builder.add_op("Sub", levels, float(UINT8_WEIGHT_ZERO_POINT))
            result = builder.add_op("Mul", levels, scales)
            if weight_only.column_scales is not None:
                result = builder.add_op(
                    "Mul", result, rewriter.add_constant(f"{name}/column_scale", weight_only.column_scales)
                )
            if is_embedding:
                builder.nodes[-1].name = node.name
                rewriter.replace_subgraph(builder, {node.outputs[0]: result})
            else:
                rewriter.insert_nodes(builder, node, before=True)
                rewriter.set_input(node, index, result)

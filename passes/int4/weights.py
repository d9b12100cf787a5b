"""Find the weights of matrix products and embedding lookups, each with all its consumers."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.lazy_tensors import Array
from ..precision.operators import get_node_name

_MIN_ELEMENT_COUNT, _MIN_CHANNEL_COUNT = 4096, 16
_CHUNK_ELEMENTS, _MIN_CHUNK_OUTPUTS = 1 << 21, 512
"""GPTQ takes one Python step per channel and chunk, so the chunks of a wide layer exceed `_CHUNK_ELEMENTS`."""
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class SkipReason(enum.Enum):
    USER_EXCLUDED = "The recipe excludes them."
    UNSUPPORTED_OPERATOR = "Only MatMul, Gemm and Gather have block-quantized forms."
    SHARED_WEIGHT = "Another node needs the same weight in float, so a quantized copy would only add size."
    NARROW_WEIGHT = f"They have fewer than {_MIN_CHANNEL_COUNT} input channels, which is the smallest block."
    NON_FINITE_WEIGHT = "Their weights contain inf or NaN."


@dataclass(eq=False)
class Weight:
    """A matrix of `channel_count` inputs and `output_count` outputs. An embedding is one output of its table."""

    tensor: ir.TensorProtocol
    is_output_major: bool
    """`tensor` has the shape [outputs, channels]."""
    abs_max: float
    stored_bytes: int = 0
    """The size of `tensor` and of its identical copies, such as the transposed copy of a tied embedding table."""
    consumers: list[ir.Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return get_node_name(self.consumers[0])

    @property
    def channel_count(self) -> int:
        return lazy_tensors.get_dims(self.tensor)[self.is_output_major]

    @property
    def output_count(self) -> int:
        return lazy_tensors.get_dims(self.tensor)[not self.is_output_major]

    @property
    def products(self) -> list[ir.Node]:
        return [node for node in self.consumers if not is_lookup(node)]

    @property
    def is_table(self) -> bool:
        return any(map(is_lookup, self.consumers))

    def read_matrix(self) -> Array:
        """Return a view of shape [channels, outputs], in the stored type."""
        array = self.tensor.numpy()
        return array.T if self.is_output_major else array

    def iter_chunks(self, channel_scales: Array | None = None) -> Iterator[Array]:
        """Yield fp32 copies of consecutive outputs, of shape [channels, outputs], times `channel_scales`."""
        matrix, step = self.read_matrix(), max(_CHUNK_ELEMENTS // self.channel_count, _MIN_CHUNK_OUTPUTS)
        for start in range(0, self.output_count, step):
            chunk = np.array(matrix[:, start : start + step], np.float32, order="C")
            yield chunk if channel_scales is None else np.multiply(chunk, channel_scales[:, None], out=chunk)


def is_lookup(node: ir.Node) -> bool:
    return node.op_type == "Gather"


def get_activation(node: ir.Node) -> ir.Value:
    """Return the left operand of a product, or the indices of a lookup."""
    return traversal.get_required_input(node, int(is_lookup(node)))


def find_weights(
    model: ir.Model, excluded_nodes: Mapping[ir.Node, enum.Enum]
) -> tuple[list[Weight], dict[ir.Node, enum.Enum]]:
    """Return the quantizable weights in graph order, and the reason for each consumer of another large weight."""
    weights: dict[tuple[ir.DataType, int, bytes], list[Weight]] = defaultdict(list)
    reasons: dict[ir.Node, enum.Enum] = {}
    for value, tensor in traversal.iter_initializers(model):
        is_matrix = len(tensor.shape) > 1 and tensor.size >= _MIN_ELEMENT_COUNT
        if not is_matrix or tensor.dtype not in _FLOAT_TYPES or value.is_graph_input():
            continue
        layouts = {node: _get_layout(node, index, flag, tensor) for node, index, flag in _iter_uses(value, False)}
        skipped: dict[ir.Node, enum.Enum] = {
            node: excluded_nodes.get(node) or layout  # type: ignore[misc]
            for node, layout in layouts.items()
            if node in excluded_nodes or isinstance(layout, SkipReason)
        }
        if skipped or value.is_graph_output():
            reasons |= dict.fromkeys(layouts, SkipReason.SHARED_WEIGHT) | skipped
        elif not np.isfinite(abs_max := np.max([np.abs(block).max() for block in lazy_tensors.iter_blocks(tensor)])):
            reasons |= dict.fromkeys(layouts, SkipReason.NON_FINITE_WEIGHT)
        else:
            orientations = dict.fromkeys(layouts.values())
            for orientation in orientations:
                weight = _find_or_add(weights, Weight(tensor, bool(orientation), float(abs_max)))
                weight.stored_bytes += tensor.nbytes
                weight.consumers += [node for node, layout in layouts.items() if layout is orientation]
    return _sort_by_graph_order(model, (weight for copies in weights.values() for weight in copies)), reasons


def _iter_uses(value: ir.Value, is_transposed: bool) -> Iterator[tuple[ir.Node, int, bool]]:
    """Yield each consumer of `value` beyond Transpose and Identity nodes, its input index, and the orientation."""
    for node, index in value.uses():
        if traversal.is_op(node, "Identity", "Transpose") and not node.outputs[0].is_graph_output():
            swaps_axes = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
            yield from _iter_uses(node.outputs[0], is_transposed != swaps_axes)
        else:
            yield node, index, is_transposed


def _get_layout(node: ir.Node, index: int, is_transposed: bool, tensor: ir.TensorProtocol) -> bool | SkipReason:
    """Return whether `node` reads the stored `tensor` as [outputs, channels], or why it cannot be quantized."""
    attributes = node.attributes
    if traversal.is_op(node, "Gather") and index == 0 and attributes.get_int("axis", 0) in (0, -2):
        is_output_major = not is_transposed
    elif traversal.is_op(node, "MatMul", "Gemm") and index == 1 and not attributes.get_int("transA", 0):
        is_output_major = is_transposed != bool(attributes.get_int("transB", 0))
    else:
        return SkipReason.UNSUPPORTED_OPERATOR
    dims = lazy_tensors.get_dims(tensor)
    if len(dims) != 2 or (node.op_type != "Gather" and _is_weight(node.inputs[0])):
        return SkipReason.UNSUPPORTED_OPERATOR
    return is_output_major if dims[is_output_major] >= _MIN_CHANNEL_COUNT else SkipReason.NARROW_WEIGHT


def _is_weight(value: ir.Value | None) -> bool:
    tensor = traversal.get_constant(value)
    return tensor is not None and tensor.size >= _MIN_ELEMENT_COUNT


def _find_or_add(weights: dict[tuple[ir.DataType, int, bytes], list[Weight]], weight: Weight) -> Weight:
    """Return the earlier weight with the same elements in either orientation, or else add `weight`."""
    key = weight.tensor.dtype, weight.output_count, weight.read_matrix()[:, -1].tobytes()
    for other in weights[key]:
        if all(map(np.array_equal, weight.iter_chunks(), other.iter_chunks(), strict=True)):
            return other
    weights[key].append(weight)
    return weight


def _sort_by_graph_order(model: ir.Model, weights: Iterable[Weight]) -> list[Weight]:
    indices = {node: index for index, node in enumerate(traversal.iter_nodes(model.graph))}
    used_weights = list(weights)
    for weight in used_weights:
        weight.consumers.sort(key=indices.__getitem__)
    return sorted(used_weights, key=lambda weight: indices[weight.consumers[0]])

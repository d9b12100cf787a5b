"""Match an attention block by what it computes, to a record that names no exporter and no target."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod

import onnx_ir as ir

from ...graph import traversal
from ...graph.dimensions import Dimension, Shape, multiply_dimensions
from ...graph.failure import MatchFailure
from ...graph.value_analysis import ValueAnalysis
from ..kind import FusionDeclined
from ..products import PRODUCT_OPS, parse_product
from . import layouts, operands, scores
from .layouts import Axis, Label
from .operands import Source
from .scores import ScoreChain, WeightChain

_MAX_SEARCH_DEPTH = 8


@dataclass(frozen=True)
class AttentionMatch:
    """`output = softmax(steps(scale * query @ key^T)) @ value`, for each batch element and head."""

    softmax: ir.Node
    scores: ScoreChain
    weights: WeightChain
    query: tuple[Source, ...]
    key: tuple[Source, ...]
    value: tuple[Source, ...]
    output: tuple[Source, ...]
    sizes: dict[Label, Dimension]
    """The size of each logical axis. H, G, D and E are static."""
    dtype: ir.DataType

    def get_static_size(self, labels: str) -> int:
        """Return the product of the sizes of the static axes `labels`."""
        return prod(size for label, size in self.sizes.items() if label in labels and isinstance(size, int))

    def describe_heads(self) -> str:
        groups = f", {self.sizes['H']} for keys and values" if self.sizes["G"] != 1 else ""
        return f"{self.get_static_size('HG')} heads of size {self.sizes['D']}{groups}"

    def get_broadcast_groups(self, score_shape: Shape) -> list[tuple[Axis, ...]]:
        """Return the logical axes of each batch and head axis of scores that have the shape `score_shape`."""
        return layouts.split_batch_dimensions(score_shape[:-2], self.get_static_size("H"), self.get_static_size("G"))


def is_attention_softmax(node: ir.Node) -> bool:
    """Return whether `node` is a Softmax between two products of activations, however they are connected."""

    def has_product(neighbors: set[ir.Node], *, is_upstream: bool) -> bool:
        for _ in range(_MAX_SEARCH_DEPTH):
            products = {item for item in neighbors if item.op_type in PRODUCT_OPS}
            if any(all(traversal.get_constant(value) is None for value in item.inputs) for item in products):
                return True
            neighbors = {
                other
                for item in neighbors - products
                for other in (item.predecessors() if is_upstream else item.successors())
            }
        return False

    return traversal.is_op(node, "Softmax") and all(has_product({node}, is_upstream=flag) for flag in (False, True))


def match_attention(analysis: ValueAnalysis, softmax: ir.Node) -> AttentionMatch:
    """Return the block around `softmax`, or raise `MatchFailure`."""
    score_chain, weight_chain = scores.trace_scores(analysis, softmax), scores.trace_weights(analysis, softmax)
    first, second = score_chain.product, weight_chain.product
    score_shape = analysis.get_shape(first.outputs[0])
    weight_shape = analysis.get_shape(weight_chain.weights)
    positions = weight_shape[-2:][:: -1 if weight_chain.is_transposed else 1]
    if (
        len(positions) < 2
        or positions != score_shape[-2:]
        or analysis.get_shape(softmax.outputs[0])[-1] != positions[1]
    ):
        raise FusionDeclined("a Reshape may change the query or key axis of the scores", "reshaped_scores")

    qk = parse_product(analysis, first)
    query_index = 0 if qk.output[-2] in qk.left else 1
    query, key = (traversal.get_required_input(first, index) for index in (query_index, 1 - query_index))
    qk_labels: dict[str, Label] = {qk.output[-2]: "S", qk.output[-1]: "T"}
    qk_labels |= dict.fromkeys(set(qk.left + qk.right) - set(qk.output), "D")

    pv = parse_product(analysis, second)
    weight_index = second.inputs.index(weight_chain.weights)
    value, weight_indices = traversal.get_required_input(second, 1 - weight_index), pv[weight_index]
    pv_labels: dict[str, Label] = dict.fromkeys(set(pv[1 - weight_index]) - set(weight_indices), "E")
    order: tuple[Label, Label] = ("T", "S") if weight_chain.is_transposed else ("S", "T")
    pv_labels |= zip(weight_indices[-2:], order, strict=True)

    sizes: dict[Label, Dimension] = {}
    roles = [
        (query, qk[query_index], qk_labels, "SD"),
        (key, qk[1 - query_index], qk_labels, "TD"),
        (value, pv[1 - weight_index], pv_labels, "TE"),
        (second.outputs[0], pv.output, pv_labels, "SE"),
    ]
    for item, indices, labels, expected in roles:
        if sorted(labels[index] for index in indices if index in labels) != sorted(expected):
            raise MatchFailure(t"{item} does not have one position axis and one channel axis")
        for index, size in zip(indices, analysis.get_shape(item), strict=True):
            if index in labels:
                sizes.setdefault(labels[index], size)
    if not isinstance(sizes["D"], int) or not isinstance(channel_count := sizes["E"], int):
        raise FusionDeclined("the head size is dynamic or not proved", "dynamic_head_size")

    key_sizes = dict(zip(qk[1 - query_index], analysis.get_shape(key), strict=True))
    key_batch = [key_sizes.get(index, 1) for index in qk.output[:-2]]
    head_count, group_size = _find_head_counts(analysis, score_shape[:-2], key_batch, key, second, channel_count)
    sizes |= {"H": head_count // group_size, "G": group_size}
    sizes["B"] = layouts.divide_exactly(multiply_dimensions(score_shape[:-2]), head_count) or 1

    qk_groups, pv_groups = (
        dict(
            zip(indices, layouts.split_batch_dimensions(shape[:-2], head_count // group_size, group_size), strict=False)
        )
        for indices, shape in ((qk.output, score_shape), (weight_indices, weight_shape))
    )
    views = []
    for (item, indices, labels, _), groups in zip(roles, (qk_groups, qk_groups, pv_groups, pv_groups), strict=True):
        axes = [(Axis(labels[index], sizes[labels[index]]),) if index in labels else groups[index] for index in indices]
        views.append(layouts.create_view(item, analysis.get_shape(item), axes))
    return AttentionMatch(
        softmax,
        score_chain,
        weight_chain,
        operands.trace_operand(analysis, views[0], folds_scale=True),
        operands.trace_operand(analysis, views[1], folds_scale=True),
        operands.trace_operand(analysis, views[2], folds_scale=False),
        tuple(operands.iter_output_views(analysis, views[3])),
        sizes,
        analysis.get_dtype(query),
    )


def _find_head_counts(
    analysis: ValueAnalysis, batch: Shape, key_batch: list[Dimension], key: ir.Value, product: ir.Node, head_size: int
) -> tuple[int, int]:
    """Return the number of query heads, and how many of them share a key/value head.

    Any divisor of the scores' `batch` sizes is a correct head count. The model's own avoids Transposes.
    """
    last = batch[-1] if batch else 1
    if len(batch) < 2:
        candidates = [1]
        with suppress(MatchFailure):
            for node in layouts.iter_layout_consumers(analysis, product.outputs[0]):
                channel_count = analysis.get_shape(node.outputs[0])[-1]
                if isinstance(channel_count, int) and channel_count % head_size == 0:
                    candidates.append(channel_count // head_size)
        head_count = max(count for count in candidates if layouts.divide_exactly(last, count) is not None)
    elif not isinstance(last, int):
        return 1, 1
    elif key_batch[-1] == 1:
        return last * (batch[-2] if len(batch) > 2 and isinstance(batch[-2], int) else 1), last
    else:
        head_count = last
    with suppress(MatchFailure):
        if head_count % (group_size := operands.find_repeat_count(analysis, key)) == 0:
            return head_count, group_size
    return head_count, 1

"""Fold connected regions of constant nodes whose intermediate values are too large to store one at a time.

A position embedding that is computed from a constant mask is such a region.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..context import Context, InferenceError
from ..graph import traversal
from ..graph.failure import MatchFailure
from ..graph.lazy_tensors import Array
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import EXACT_TYPES, MAX_EVALUATED_BYTES
from .constant_folding import can_evaluate, evaluate_nodes

_MAX_GROWTH = 0.01
"""The fraction of the model's weight bytes that the results of all regions may add."""
_EXPAND_OPSET = 8
_MAX_REGION_BYTES = 128 << 20
"""Limits the total size of the values that are read or computed."""


class ConstantRegionFolder:
    """Keeps the budgets of one run of the pass."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._evaluated_bytes = self._added_bytes = 0.0
        self._attempted_nodes: set[ir.Node] = set()

    def fold_regions(self, rewriter: Rewriter) -> int:
        """Fold the regions of the main graph, and return their count."""
        max_growth = _MAX_GROWTH * sum(tensor.nbytes for _, tensor in traversal.iter_initializers(rewriter.model))
        count = sum(self._fold_region(rewriter, nodes, max_growth) for nodes in list(_find_regions(rewriter)))
        rewriter.commit_changes()
        return count

    def _fold_region(self, rewriter: Rewriter, nodes: list[ir.Node], max_growth: float) -> bool:
        analysis, members = rewriter.analysis, set(nodes)
        weights = {value for node in nodes for value in node.inputs if value and value.producer() not in members}
        values = [value for node in nodes for value in node.outputs]
        results = [value for value in values if not members.issuperset(value.consumers())]
        size = self._evaluated_bytes + sum(analysis.get_info(value).get_byte_count() for value in (*weights, *values))
        if size > _MAX_REGION_BYTES or not 0 < len(results) < len(nodes) or members <= self._attempted_nodes:
            return False
        self._evaluated_bytes = size
        self._attempted_nodes |= members
        try:
            arrays = evaluate_nodes(rewriter, self._context, nodes, results)
        except InferenceError:
            return False
        fills = {value for value, array in arrays.items() if analysis.opset >= _EXPAND_OPSET and _is_uniform(array)}
        exclusive = (value for value in weights if rewriter.use_counts[value] == 1 and not value.is_graph_output())
        growth = sum(arrays[value].nbytes for value in arrays.keys() - fills)
        growth -= sum(analysis.get_tensor(value).nbytes for value in exclusive)
        if growth > max(max_growth - self._added_bytes, MAX_EVALUATED_BYTES):
            return False
        self._added_bytes += max(growth, 0)
        for value, array in arrays.items():
            _store_result(rewriter, value, array, is_fill=value in fills)
        for node in filter(rewriter.contains_node, reversed(nodes)):
            rewriter.remove_node(node)
        return True


def _is_uniform(array: Array) -> bool:
    return array.nbytes > MAX_EVALUATED_BYTES and array.tobytes() == array.flat[0].tobytes() * array.size


def _store_result(rewriter: Rewriter, value: ir.Value, array: Array, *, is_fill: bool) -> None:
    """A repeated element becomes an Expand, which takes no space, and which most consumers then do not need."""
    producer = value.producer()
    assert producer is not None
    if is_fill:
        builder = rewriter.create_builder(producer)
        result = builder.add_op("Expand", np.array(array.flat[0]), array.shape)
        rewriter.insert_nodes(builder, producer)
    else:
        result = rewriter.add_initializer(producer, ir.Tensor(array))
    rewriter.replace_uses(value, result)


def _find_regions(rewriter: Rewriter) -> Iterator[list[ir.Node]]:
    """Yield the connected components of the nodes that read only constants and each other, in graph order."""
    pending_outputs: set[ir.Value] = set()
    indices: dict[ir.Node, int] = {}
    for node in rewriter.model.graph:
        if can_evaluate(rewriter, node, pending_outputs) and all(_can_store(rewriter, value) for value in node.outputs):
            pending_outputs.update(node.outputs)
            indices[node] = len(indices)
    unvisited = set(indices)
    for start in filter(unvisited.__contains__, indices):
        region = [start]
        unvisited.remove(start)
        for node in region:
            producers = (value.producer() for value in filter(None, node.inputs))
            neighbors = unvisited.intersection([*producers, *node.successors()])
            unvisited -= neighbors
            region += neighbors
        yield sorted(region, key=indices.__getitem__)


def _can_store(rewriter: Rewriter, value: ir.Value) -> bool:
    info = rewriter.analysis.get_info(value)
    try:
        return info.dtype in EXACT_TYPES and info.get_byte_count() >= 0 and not value.is_graph_output()
    except MatchFailure:
        return False

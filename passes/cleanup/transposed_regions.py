"""Run a connected region of elementwise operators in the layout before its Transposes, where that removes some.

Exports from NHWC frameworks transpose around every convolution, with activations and residual sums in between.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import operands, operators, traversal
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES, ValueAnalysis

_REGION_OPS = operators.UNARY_ELEMENTWISE_OPS | operators.BROADCASTING_OPS | {"Clip", "Concat", "Mean", "PRelu", "Sum"}


@dataclass(eq=False)
class _Region:
    permutation: list[int]
    """That of the Transposes before the region."""
    nodes: list[ir.Node] = field(default_factory=list)

    @property
    def inverse(self) -> list[int]:
        return list(map(self.permutation.index, range(len(self.permutation))))


def cancel_region_transposes(rewriter: Rewriter) -> int:
    """Rewrite each region for which that lowers the number of Transposes, and return their count."""
    count = 0
    for graph in list(traversal.iter_graphs(rewriter.model.graph)):
        for region in _find_regions(rewriter.analysis, graph):
            if _count_removed_transposes(rewriter, region) > 0:
                _rewrite_region(rewriter, region)
                count += 1
    rewriter.commit_changes()
    return count


def _get_permutation(analysis: ValueAnalysis, node: ir.Node | None) -> list[int] | None:
    with suppress(MatchFailure):
        if node is not None and traversal.is_op(node, "Transpose"):
            return operands.get_permutation(analysis, node)
    return None


def _is_uniform(analysis: ValueAnalysis, value: ir.Value) -> bool:
    """Whether `value` has one element, and so is the same in every layout."""
    shape = analysis.get_info(value).shape
    return shape is not None and all(size == 1 for size in shape)


def _can_transpose(analysis: ValueAnalysis, value: ir.Value, rank: int) -> bool:
    info = analysis.get_info(value)
    if info.shape is None or len(info.shape) > rank:
        return False
    is_small_constant = info.tensor is not None and info.tensor.nbytes <= MAX_EVALUATED_BYTES
    return len(info.shape) == rank or is_small_constant or _is_uniform(analysis, value)


def _find_regions(analysis: ValueAnalysis, graph: ir.Graph) -> Iterator[_Region]:
    """A node joins the region of its first input that is transposed, and merges those with the same permutation."""
    regions: dict[ir.Node | None, _Region] = {}
    parents: dict[_Region, _Region] = {}

    def find_root(region: _Region) -> _Region:
        while region in parents:
            parents[region] = parents.get(parents[region], parents[region])  # Path halving.
            region = parents[region]
        return region

    members = []
    for node in graph:
        if (permutation := _get_permutation(analysis, node)) is not None:
            regions[node] = _Region(permutation)
        elif traversal.is_op(node, *_REGION_OPS):
            inputs = list(filter(None, node.inputs))
            sources = [regions[value.producer()] for value in inputs if value.producer() in regions]
            if sources and all(_can_transpose(analysis, value, len(sources[0].permutation)) for value in inputs):
                root = regions[node] = find_root(sources[0])
                others = {find_root(source) for source in sources if source.permutation == root.permutation}
                parents.update(dict.fromkeys(others - {root}, root))
                members.append(node)
    for node in members:
        find_root(regions[node]).nodes.append(node)
    return (region for region in dict.fromkeys(regions.values()) if region.nodes)


def _count_removed_transposes(rewriter: Rewriter, region: _Region) -> int:
    """Return the Transposes that the rewrite would remove, minus those that it would add."""
    analysis, members, count = rewriter.analysis, set(region.nodes), 0
    for value in {value for node in region.nodes for value in node.inputs if value and value.producer() not in members}:
        tensor = analysis.get_info(value).tensor
        if _get_permutation(analysis, value.producer()) == region.permutation:
            count += members.issuperset(value.consumers()) and not value.is_graph_output()
        elif not (_is_uniform(analysis, value) or (tensor is not None and tensor.nbytes <= MAX_EVALUATED_BYTES)):
            count -= 1
    for node in region.nodes:
        consumers = [consumer for consumer in node.outputs[0].consumers() if consumer not in members]
        inverse_count = sum(_get_permutation(analysis, consumer) == region.inverse for consumer in consumers)
        count += inverse_count - (inverse_count < len(consumers) or node.outputs[0].is_graph_output())
    return count


def _rewrite_region(rewriter: Rewriter, region: _Region) -> None:
    analysis, rank = rewriter.analysis, len(region.permutation)
    untransposed: dict[ir.Value | None, ir.Value | None] = {None: None}
    for node in region.nodes:
        builder = rewriter.create_builder(node)
        for value in filter(None, node.inputs):
            if value in untransposed:
                continue
            producer, tensor = value.producer(), analysis.get_info(value).tensor
            if producer is not None and _get_permutation(analysis, producer) == region.permutation:
                untransposed[value] = producer.inputs[0]
            elif _is_uniform(analysis, value):
                untransposed[value] = value
            elif tensor is not None and tensor.nbytes <= MAX_EVALUATED_BYTES:
                array = np.array(tensor.numpy(), ndmin=rank).transpose(region.inverse).copy()
                untransposed[value] = builder.create_constant(ir.Tensor(array, tensor.dtype))
            else:
                untransposed[value] = builder.add_op("Transpose", value, perm=region.inverse)
        attributes: dict[str, Any] = dict(node.attributes)
        if node.op_type == "Concat":
            attributes["axis"] = region.permutation[attributes["axis"].value]
        inputs = [untransposed[value] for value in node.inputs]
        untransposed[node.outputs[0]] = builder.add_op(node.op_type, *inputs, name=node.name, **attributes)
        rewriter.insert_nodes(builder, node)
    for node in reversed(region.nodes):
        result = untransposed[node.outputs[0]]
        for consumer in node.outputs[0].consumers():
            if _get_permutation(analysis, consumer) == region.inverse:
                rewriter.replace_node(consumer, result)
        if rewriter.contains_node(node):
            anchor = None if result is None else result.producer()
            assert anchor is not None
            builder = rewriter.create_builder(node)
            transposed = builder.add_op("Transpose", result, perm=region.permutation)
            rewriter.insert_nodes(builder, anchor)
            rewriter.replace_node(node, transposed)

"""Compute symbolic dimensions at run time, from the earliest values that hold them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple

import onnx_ir as ir

from ...graph import traversal
from ...graph.builder import NodeBuilder, get_graph
from ...graph.dimensions import Dimension, Polynomial, require_static
from ...graph.failure import MatchFailure
from ...graph.rewriter import Rewriter
from ...graph.shape_rules import get_shape_slice


class _SizeSource(NamedTuple):
    position: int
    value: ir.Value
    size_index: int
    is_element: bool
    """The size is an element of `value`, not one of its dimensions."""


class SizeIndex:
    """The values that hold each symbolic dimension, in topological order."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._sources: dict[Polynomial, list[_SizeSource]] = defaultdict(list)
        self._positions: dict[ir.Node, int] = {}
        self._parents: dict[ir.Graph, ir.Graph] = {}
        self._add_values(rewriter.model.graph.inputs)
        for node in traversal.iter_nodes(rewriter.model.graph):
            self._positions[node] = len(self._positions)
            subgraphs = traversal.get_subgraphs(node)
            for subgraph in subgraphs:
                self._parents[subgraph] = get_graph(node)
                self._add_values(subgraph.inputs)
            if not subgraphs:
                self._add_values(node.outputs)

    def get_position(self, node: ir.Node) -> int:
        """Return the index of `node` in topological order. A node that is newer than the index comes first."""
        return self._positions.get(node, 0)

    def build_shape(self, builder: NodeBuilder, sizes: Sequence[Dimension], before: ir.Node) -> ir.Value:
        """Return `sizes` as an int64 vector, computed from values that are defined before the node `before`."""
        if not any(isinstance(size, Polynomial) for size in sizes):
            return builder.to_value(require_static(sizes))
        parts = [[size] if isinstance(size, int) else self._build_size(builder, size, before) for size in sizes]
        return builder.to_value(parts[0]) if len(parts) == 1 else builder.add_op("Concat", *parts, axis=0)

    def detach_shape_nodes(self, values: Sequence[ir.Value], before: ir.Node) -> None:
        """Recompute each Shape of `values` from earlier values, so that it does not keep them live."""
        rewriter = self._rewriter
        shape_nodes = [node for value in values for node in value.consumers() if traversal.is_op(node, "Shape")]
        for node in filter(rewriter.contains_node, shape_nodes):  # Replacing one may remove another.
            with suppress(MatchFailure), rewriter.create_builder(node) as builder:
                sizes = get_shape_slice(rewriter.analysis, node)
                shape = self.build_shape(builder, sizes, min(node, before, key=self.get_position))
                if not builder.nodes:
                    rewriter.fold_node(node, [shape.const_value])
                elif not any(value in values for new in builder.nodes for value in new.inputs):
                    rewriter.replace_subgraph(builder, {node.outputs[0]: shape})

    def _add_values(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            info = self._rewriter.analysis.get_info(value)
            is_element = info.dtype == ir.DataType.INT64 and info.elements is not None
            sizes = info.elements.flat if is_element and info.elements is not None else info.shape or ()
            for index, size in enumerate(sizes):
                if isinstance(size, Polynomial):
                    self._sources[size].append(_SizeSource(len(self._positions) - 1, value, index, is_element))

    def _build_size(self, builder: NodeBuilder, size: Polynomial, before: ir.Node) -> ir.Value:
        """A sum is computed from its symbols if possible, because its first holder may be a cache that is replaced."""
        terms = [
            ([Polynomial([((symbol,), 1)]) for symbol in symbols], coefficient)
            for symbols, coefficient in sorted(size.terms, reverse=True)
        ]
        has_symbols = all(self._find_source(factor, before) for factors, _ in terms for factor in factors)
        if (source := self._find_source(size, before)) and not (has_symbols and len(terms) > 1):
            operands = ("Reshape", source.value, [-1]) if source.is_element else ("Shape", source.value)
            return builder.add_op("Gather", builder.add_op(*operands), [source.size_index])
        if not has_symbols:
            return self._build_quotient(builder, size, before)
        products = []
        for factors, coefficient in terms:
            values = [self._build_size(builder, factor, before) for factor in factors]
            values += [builder.to_value([coefficient])] if coefficient != 1 or not values else []
            products.append(reduce(partial(builder.add_op, "Mul"), values))
        return reduce(partial(builder.add_op, "Add"), products)

    def _build_quotient(self, builder: NodeBuilder, size: Polynomial, before: ir.Node) -> ir.Value:
        """Compute `size` from a multiple of it, such as the product of the batch size and the head count."""
        for multiple in self._sources:
            factor = max(multiple.terms)[1] // max(size.terms)[1]
            if multiple == size * factor and self._find_source(multiple, before):
                return builder.add_op("Div", self._build_size(builder, multiple, before), [factor])
        raise MatchFailure("no value before the attention block holds one of its dynamic sizes")

    def _find_source(self, size: Polynomial, before: ir.Node) -> _SizeSource | None:
        scopes = [get_graph(before)]
        while scopes[-1] in self._parents:
            scopes.append(self._parents[scopes[-1]])
        for source in self._sources.get(size, ()):
            if source.position >= self.get_position(before):
                break
            producer = source.value.producer()
            is_live = producer is None or (
                self._rewriter.contains_node(producer) and self._rewriter.is_live(source.value)
            )
            if is_live and source.value.graph in scopes:
                return source
        return None

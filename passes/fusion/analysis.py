"""The value analysis that fusions match against."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import override

import numpy as np
import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import operators, propagation, traversal
from ..graph.dimensions import Dimension, Polynomial, SymbolTable, is_at_least, require_static
from ..graph.failure import MatchFailure
from ..graph.operands import SliceRange
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import ValueAnalysis
from .products import PRODUCT_OPS, infer_product_shape

_SCORE_OPS = ("Add", "Cast", "Div", "Identity", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where")
_MAX_SCORE_DEPTH = 12

type _Scores = Mapping[ir.Node, ir.Value]
"""The input that holds the attention scores, for each broadcasting node on their way to a Softmax."""
type _SolvedSizes = Mapping[ir.Node, Mapping[int, int]]
"""Static sizes of the first output of a node, by axis."""


class _AssumingSymbolTable(SymbolTable):
    @override
    def is_nonzero(self, size: Dimension) -> bool:
        return size != 0

    @override
    def select_nonzero(self, size: Dimension, fallback: Dimension) -> Polynomial:
        assert isinstance(size, Polynomial)
        return size

    @override
    def get_symbol(self, *expression: Hashable) -> Polynomial:
        match expression:
            case "slice", int(size), SliceRange(start, Polynomial() as end, 1) if size > 1 and start is not None:
                length = end - start
                if isinstance(length, Polynomial) and is_at_least(start, 0) and is_at_least(length, 0):
                    return length
        return super().get_symbol(*expression)

    @override
    def floor_divide(self, dividend: Dimension, divisor: Dimension) -> Dimension:
        """Also cancel a divisor with several terms, such as the sum of the past and new lengths."""
        if isinstance(dividend, Polynomial) and isinstance(divisor, Polynomial) and len(divisor.terms) > 1:
            leading_terms = [
                Polynomial([max(size.terms, key=lambda term: (len(term[0]), term[0]))]) for size in (dividend, divisor)
            ]
            if (quotient := super().floor_divide(*leading_terms)) * divisor == dividend:
                return quotient
        return super().floor_divide(dividend, divisor)


def create_rewriter(model: ir.Model, target: TargetCapabilities) -> Rewriter:
    """Return a rewriter that has analyzed `model` under these assumptions.

    - Input axes that have the same name have the same size.
    - No size that is computed from them is negative, or is 0 in the target of a Reshape.
    - A dynamic slice of a static axis, such as a table of positions, stays within that axis.
    - A mask does not broadcast a dynamic axis of the attention scores to a larger size.
    """
    rewriter = Rewriter(model, target)
    analysis = rewriter.analysis
    analysis.symbols = _AssumingSymbolTable()
    for value in model.graph.inputs:
        info = analysis.infos[value]
        if info.shape is not None and value.shape is not None:
            names = [dim.value if isinstance(dim, ir.SymbolicDim) else None for dim in value.shape]
            sizes = [
                analysis.symbols.get_symbol("axis", name) if traversal.is_axis_name(name) else size or None
                for name, size in zip(names, traversal.get_static_sizes(value) or (), strict=True)
            ]
            info.shape = analysis.complete_shape(sizes)
    scores: dict[ir.Node, ir.Value] = {}
    for node in traversal.iter_nodes(model.graph):
        if traversal.is_op(node, "Softmax"):
            _find_scores(node.inputs[0], scores, _MAX_SCORE_DEPTH)
    _infer_graph(analysis, model.graph, scores, {})
    if solved := _solve_reshapes(analysis):
        _infer_graph(analysis, model.graph, scores, solved)
    return rewriter


def _find_scores(value: ir.Value | None, scores: dict[ir.Node, ir.Value], depth: int) -> bool:
    """Return whether `value` is a masked matrix product, and record the input that holds it for each Add or Where."""
    node = value.producer() if value and depth else None
    if node is None or not traversal.is_op(node, *_SCORE_OPS):
        return traversal.is_op(node, *PRODUCT_OPS)
    for source in node.inputs:
        if source is not None and _find_scores(source, scores, depth - 1):
            if node.op_type in operators.BROADCASTING_OPS:
                scores[node] = source
            return True
    return False


def _infer_graph(analysis: ValueAnalysis, graph: ir.Graph, scores: _Scores, solved: _SolvedSizes) -> None:
    """As `propagation.infer_graph`, but refine each result."""
    for node in graph:
        propagation.infer_loop_inputs(analysis, node)
        for inner in traversal.get_subgraphs(node):
            _infer_graph(analysis, inner, scores, solved)
        propagation.infer_node(analysis, node)
        if node in scores or node in solved or traversal.is_op(node, "Einsum", "Div", "Mod"):
            with suppress(MatchFailure):
                _refine_output(analysis, node, scores, solved)


def _refine_output(analysis: ValueAnalysis, node: ir.Node, scores: _Scores, solved: _SolvedSizes) -> None:
    output = node.outputs[0]
    info = analysis.infos[output]
    if node in scores:
        source = analysis.get_shape(scores[node])
        if len(shape := info.shape or source) == len(source):
            info.shape = tuple(result if size == 1 else size for size, result in zip(source, shape, strict=True))
    elif node in solved:
        info.shape = tuple(solved[node].get(axis, size) for axis, size in enumerate(analysis.get_shape(output)))
    elif node.op_type == "Einsum":
        info.shape = infer_product_shape(analysis, node)
    elif info.elements is None:
        dividend, divisor = analysis.get_elements(node.inputs[0]), analysis.get_scalar(node.inputs[1])
        if dividend.size == 1 and isinstance(dividend.item(), Polynomial) and divisor > 0:
            symbol = analysis.symbols.get_symbol(node.op_type, dividend.item(), divisor)
            info.elements = np.full(require_static(analysis.get_shape(output)), symbol, object)


def _solve_reshapes(analysis: ValueAnalysis) -> _SolvedSizes:
    """Return the sizes of Reshape outputs that only a later weight determines, such as a head count written as -1."""
    nodes = list(traversal.iter_nodes(analysis.model.graph))
    solutions: dict[Dimension, int] = {}
    for node in nodes:
        if traversal.is_op(node, "MatMul"):
            left, right = (analysis.get_info(value).shape for value in node.inputs)
            if left and right and len(right) == 2 and isinstance(left[-1], Polynomial) and isinstance(right[0], int):
                (symbols, coefficient), *other_terms = left[-1].terms
                if not other_terms and right[0] % coefficient == 0:
                    solutions[Polynomial([(symbols, 1)])] = right[0] // coefficient
    shapes = {
        node: analysis.get_info(node.outputs[0]).shape or () for node in nodes if traversal.is_op(node, "Reshape")
    }
    return {
        node: sizes
        for node, shape in shapes.items()
        if (sizes := {axis: solutions[size] for axis, size in enumerate(shape) if size in solutions})
    }

"""MatMul and Einsum in one notation."""

from typing import NamedTuple

import onnx_ir as ir

from ..graph.dimensions import Dimension, Shape
from ..graph.failure import MatchFailure
from ..graph.value_analysis import ValueAnalysis, get_attribute

PRODUCT_OPS = ("MatMul", "Einsum")


class ProductIndices(NamedTuple):
    """The Einstein notation of a MatMul or of an Einsum with two operands."""

    left: str
    right: str
    output: str


def parse_product(analysis: ValueAnalysis, node: ir.Node) -> ProductIndices:
    ranks = [analysis.get_rank(value) for value in node.inputs]
    if len(ranks) != 2 or min(ranks) < 2:
        raise MatchFailure(t"{node} is not a product of two matrices")
    batch = "".join(map(chr, range(0x100, 0x100 + max(ranks))))
    equation = get_attribute(node, "equation", "...ik,...kj->...ij").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3:
        raise MatchFailure(t"{node} has an implicit output")
    ranks.append(len(terms[2]) + max(rank - len(term) for rank, term in zip(ranks, terms, strict=False)))
    indices = [
        term.replace("...", batch[len(batch) - (rank - len(term) + 3) :])
        for term, rank in zip(terms, ranks, strict=True)
    ]
    if any(len(set(term)) != len(term) for term in indices):
        raise MatchFailure(t"{node} takes a diagonal")
    return ProductIndices(*indices)


def infer_product_shape(analysis: ValueAnalysis, node: ir.Node) -> Shape:
    indices = parse_product(analysis, node)
    sizes: dict[str, Dimension] = {}
    for term, value in zip(indices, node.inputs, strict=False):
        for index, size in zip(term, analysis.get_shape(value), strict=True):
            sizes[index] = analysis.symbols.broadcast_dimensions(sizes.get(index, 1), size)
    return tuple(sizes[index] for index in indices.output)

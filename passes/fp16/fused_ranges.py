"""Measure the intermediate values of fused operators, such as attention scores and the residual sum of a skip norm."""

from collections.abc import Iterable

import onnx_ir as ir

from ..graph import decompositions
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import Reduction, reduce_to_abs_max


def create_intermediate_reductions(nodes: Iterable[ir.Node]) -> dict[ir.Node, Reduction]:
    """Return, for each fused one of `nodes`, the reduction to the abs max of the values that its kernel stores."""
    return {
        node: Reduction(node.outputs[0], _reduce_intermediates)
        for node in filter(decompositions.has_decomposition, nodes)
    }


def _reduce_intermediates(builder: ProbeBuilder, output: ir.Value) -> ir.Value:
    node = output.producer()
    assert node is not None
    maxima = [reduce_to_abs_max(builder, value) for value in decompositions.find_intermediates(node, builder)]
    return builder.add_op("Max", 0.0, *maxima)

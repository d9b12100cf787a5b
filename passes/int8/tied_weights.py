"""Weights with several consumers: each is int8 for all of them or for none, so that it is never stored twice."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from ..precision.operators import get_known_op_type
from .layers import QuantizableLayer, list_weight_uses
from .weight_only import WEIGHT_INPUTS


def group_by_weight(layers: Iterable[QuantizableLayer]) -> dict[ir.Value, list[QuantizableLayer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.weight].append(layer)
    return groups


def list_tied_uses(group: Sequence[QuantizableLayer]) -> list[tuple[ir.Node, int]]:
    """Return the uses of the weight of `group` that are not those of its layers, such as a tied embedding's Gather."""
    layer_uses = {(layer.node, 1) for layer in group}
    return [use for use in list_weight_uses(group[0].weight) if use not in layer_uses]


def find_layers_with_fp32_weight(
    layers: Iterable[QuantizableLayer], fp32_nodes: Collection[ir.Node]
) -> Iterator[QuantizableLayer]:
    """Yield the layers whose weight has a consumer in `fp32_nodes`, or one that cannot use it dequantized."""
    for weight, group in group_by_weight(layers).items():
        dequantizable = (
            node not in fp32_nodes
            and node.inputs[index] is weight
            and index in WEIGHT_INPUTS.get(get_known_op_type(node), ())
            for node, index in list_tied_uses(group)
        )
        if weight.is_graph_output() or not all(dequantizable):
            yield from group

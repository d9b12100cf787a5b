"""Find the static layers that are slower in int8 on this CPU, from the profiles of the fp32 and int8 models.

Depthwise convolutions and their activations are memory-bound. Whether int8 speeds a block of them up depends on the
processor, and each change of precision converts the type and layout of every live activation.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..context import PassEvaluator
from ..graph import traversal
from ..graph.operators import GLOBAL_POOL_OPS
from ..precision.mac_count import ObservedShapes, count_macs_by_node
from .layers import QuantizableLayer

CONVERSION_MACS_PER_ELEMENT = 20
"""Quantizing or dequantizing an element and transposing it takes about as long as this many fp32 MACs."""
_MIN_SPEEDUP = 1.05
"""A smaller speedup of a sequence of layers is within the noise of the profiles."""


@dataclass(frozen=True)
class LayerProfile:
    """Seconds for each static layer, by name and in graph order."""

    gains: Mapping[str, float]
    """What int8 saves in the layer and in the nodes up to the next one."""
    switch_costs: Mapping[str, float]
    """What a change of precision before the layer costs."""

    def select_faster_layers(self, candidates: Collection[str]) -> set[str]:
        """Return those of `candidates` that are worth quantizing if all other layers stay in fp32."""
        gains = [gain if name in candidates else -math.inf for name, gain in self.gains.items()]
        return set(itertools.compress(self.gains, select_profitable_ranges(gains, list(self.switch_costs.values()))))


def measure_layer_profile(
    model: ir.Model,
    layers: Sequence[QuantizableLayer],
    shapes: ObservedShapes,
    variants: tuple[ir.Model, ir.Model],
    evaluator: PassEvaluator,
) -> LayerProfile:
    """Profile the static `layers` of `model`, whose fp32 and int8 forms are `variants`."""
    static = [layer for layer in layers if layer.is_static]
    (fp32_total, fp32_seconds), (int8_total, int8_seconds) = (
        _profile_layers(variant, layers, evaluator) for variant in variants
    )
    # The profiles are taken one after the other. An interleaved benchmark corrects the drift between them.
    int8_factor = fp32_total / evaluator.measure_speedup(variants[1], over=variants[0]).ratio / max(int8_total, 1e-9)
    element_seconds = CONVERSION_MACS_PER_ELEMENT * fp32_total / sum(count_macs_by_node(model, shapes).values())
    live_counts = _count_live_elements(model.graph, shapes)
    return LayerProfile(
        {each.name: fp32_seconds[each.name] - _MIN_SPEEDUP * int8_factor * int8_seconds[each.name] for each in static},
        {each.name: element_seconds * live_counts[each.node] for each in static},
    )


def select_profitable_ranges(gains: Sequence[float], switch_costs: Sequence[float]) -> list[bool]:
    """Maximize the selected `gains`, minus `switch_costs[i]` wherever only one of items i - 1 and i is selected."""
    totals, switches = [0.0, 0.0], []
    for gain, cost in zip(gains, switch_costs, strict=True):
        switches.append([totals[1 - state] - cost > totals[state] for state in (0, 1)])
        totals = [max(totals[state], totals[1 - state] - cost) + (gain if state else 0) for state in (0, 1)]
    is_selected, selection = totals[1] > totals[0], []
    for has_switched in reversed(switches):
        selection.append(is_selected)
        is_selected ^= has_switched[is_selected]
    return selection[::-1]


def _profile_layers(
    model: ir.Model, layers: Sequence[QuantizableLayer], evaluator: PassEvaluator
) -> tuple[float, Mapping[str, float]]:
    """Return the seconds of all nodes of `model`, and those of each layer with the nodes up to the next layer."""
    node_seconds = evaluator.profile_nodes(model, minimum=True)
    layer_seconds, layer_name = dict.fromkeys((layer.name for layer in layers), 0.0), layers[0].name
    for node in model.graph:
        name = node.name or ""
        layer_name = name if name in layer_seconds else layer_name
        layer_seconds[layer_name] += node_seconds.get(name, 0)
    return sum(node_seconds.values()), layer_seconds


def _count_live_elements(graph: ir.Graph, shapes: ObservedShapes) -> dict[ir.Node, int]:
    """Return the number of activation elements that are live just before each node."""
    indices = {node: index for index, node in enumerate(graph)}
    sizes: dict[ir.Value | None, int] = {}
    changes = [0] * (len(indices) + 1)
    for value in itertools.chain(graph.inputs, *(node.outputs for node in graph)):
        producer = value.producer()
        if value in shapes:
            sizes[value] = math.prod(shapes[value])
        elif value.shape is not None and value.shape.is_static():
            sizes[value] = math.prod(value.shape.numpy())
        elif producer is None or traversal.is_op(producer, "Shape", *GLOBAL_POOL_OPS):
            sizes[value] = 0
        else:
            sizes[value] = max((sizes.get(operand, 0) for operand in producer.inputs), default=0)
        start = 0 if producer is None else indices[producer] + 1
        changes[start] += sizes[value]
        changes[max([start, *(indices.get(node, -1) + 1 for node in value.consumers())])] -= sizes[value]
    return dict(zip(indices, itertools.accumulate(changes), strict=False))

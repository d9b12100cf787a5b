"""Build the model for an assignment of bit widths to weights."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from ..graph import traversal
from ..graph.rewriter import Rewriter
from .forms import NodeWriter
from .input_scaling import divide_input
from .rounding import QuantizedWeight, round_to_nearest, round_with_search
from .scheme import FLOAT_BITS, WeightOnlyScheme
from .weights import Weight, get_activation

type Assignment = Mapping[Weight, int]


class CandidateBuilder:
    """`calibrated` has 4-bit weights of `model`. The other weights and widths are rounded on first use."""

    def __init__(self, model: ir.Model, scheme: WeightOnlyScheme, calibrated: Mapping[Weight, QuantizedWeight]) -> None:
        self._model, self._scheme, self._calibrated = model, scheme, calibrated
        self.get_quantized_weight = functools.cache(self._quantize_weight)
        self._build_cached = functools.lru_cache(maxsize=2)(self._build_model)

    def build_model(self, assignment: Assignment) -> ir.Model:
        """Return the same object for a recent `assignment`, so that the evaluator can reuse its results."""
        return self._build_cached(tuple(item for item in assignment.items() if item[1] != FLOAT_BITS))

    def _quantize_weight(self, weight: Weight, bits: int) -> QuantizedWeight:
        calibrated, block_format = self._calibrated.get(weight), self._scheme.get_format(weight, bits)
        if bits == 4:
            return calibrated or round_with_search(weight, block_format)
        return round_to_nearest(weight, block_format, calibrated.channel_scales if calibrated else None)

    def _build_model(self, widths: tuple[tuple[Weight, int], ...]) -> ir.Model:
        rewriter = Rewriter(self._model.clone())
        nodes = {node.name: node for node in traversal.iter_nodes(rewriter.model.graph)}
        quantized_weights = [self.get_quantized_weight(weight, bits) for weight, bits in widths]
        scales = {
            node.name: quantized.channel_scales
            for quantized in quantized_weights
            if quantized.channel_scales is not None
            for node in quantized.weight.consumers
        }
        scaled_consumers = defaultdict(list)
        for name, node in nodes.items():
            if name in scales:
                scaled_consumers[get_activation(node), id(scales[name])].append(node)
        for (value, _), consumers in scaled_consumers.items():
            divide_input(rewriter, value, consumers, scales[consumers[0].name])
        writer = NodeWriter(rewriter, self._scheme)
        for quantized in quantized_weights:
            for node in quantized.weight.consumers:
                writer.replace_consumer(nodes[node.name], quantized)
        rewriter.remove_unused_initializers()
        return rewriter.model

"""Find the layer norms whose variance would cancel in a GPU kernel, which computes it as E[x^2] - E[x]^2."""

import onnx_ir as ir

from ..context import PassEvaluator
from ..graph import traversal
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import ProbeModel, Reduction, flatten_with_zero

_MAX_SQUARED_MEAN_RATIO = 400.0
"""With a mean of 20 standard deviations, the relative error of the fp32 result approaches 1e-4."""
_MIN_VARIANCE = 1e-12


def find_cancelling_norms(model: ir.Model, evaluator: PassEvaluator) -> frozenset[str]:
    """Return the names of the LayerNormalization and centering Sub nodes whose input has a row with a large mean."""
    reductions = {
        node.name or "": Reduction(traversal.get_required_input(node, 0), _reduce_to_squared_mean_ratio)
        for node in filter(_is_centering, traversal.iter_nodes(model.graph))
    }
    if not reductions:
        return frozenset()
    probe = ProbeModel(model, reductions.values())
    return frozenset(
        name
        for observed in evaluator.collect_tensors(probe.model, probe.output_names, repeatable=False)
        for name, reduction in reductions.items()
        if observed[probe.reduction_names[reduction]] > _MAX_SQUARED_MEAN_RATIO
    )


def _is_centering(node: ir.Node) -> bool:
    if traversal.is_op(node, "Sub"):
        return traversal.is_op(traversal.get_required_input(node, 1).producer(), "ReduceMean")
    return traversal.is_op(node, "LayerNormalization")


def _reduce_to_squared_mean_ratio(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    op, x = builder.add_op, builder.add_cast(value, ir.DataType.FLOAT)
    mean = builder.add_list_op("ReduceMean", x, axes=[-1])
    centered = op("Sub", x, mean)
    variance = builder.add_list_op("ReduceMean", op("Mul", centered, centered), axes=[-1])
    ratios = op("Div", op("Mul", mean, mean), op("Add", variance, _MIN_VARIANCE))
    return op("ReduceMax", flatten_with_zero(builder, ratios), keepdims=0)

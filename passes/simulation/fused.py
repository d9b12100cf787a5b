"""Simulate the intermediate values that the kernel of a fused operator stores in reduced precision."""

import onnx_ir as ir

from ..graph import decompositions, traversal
from ..graph.probe_builder import ProbeBuilder
from . import sums


def simulate_kernel(
    node: ir.Node, builder: ProbeBuilder, dtype: ir.DataType, *, accumulates: bool, may_overflow: bool = True
) -> ir.Value:
    """Return the first output of `node`, which has been upcast to fp32, before its final rounding to `dtype`.

    With `accumulates`, this includes the error of fp16 accumulators, as `sums.simulate_accumulation` models it.
    """
    start, intermediates = len(builder.nodes), []

    def round_intermediate(value: ir.Value, check_range: bool) -> ir.Value:
        if accumulates and (product := value.producer()) is not None and traversal.is_op(product, "MatMul"):
            value = sums.simulate_accumulation(product, builder, may_overflow=check_range)
        intermediates.append(value)
        return builder.add_cast(builder.add_cast(value, dtype), ir.DataType.FLOAT)

    outputs = decompositions.decompose_node(node, builder, round_intermediate)
    result = outputs[0] if outputs and intermediates else None
    builder.discard_unused_nodes([result], start)
    if result is not None:
        return result
    return sums.simulate_accumulation(node, builder, may_overflow=may_overflow) if accumulates else node.outputs[0]

"""What the fusions of norms, activations and projections share: neighboring nodes, weight vectors and lowering."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, override

import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder, Operand
from ..graph.dimensions import Shape
from ..graph.failure import MatchFailure
from ..graph.patterns import Input, Match, Op, Pattern, match_pattern
from ..graph.rewriter import Rewriter

_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_X = Input()
_SILU = Op("Mul", _X, Op("Sigmoid", _X))


class Upcast(Input):
    """`source`, after any number of Casts that lose nothing."""

    def __init__(self, source: Pattern[Any]) -> None:
        self._source = source

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> Iterator[None]:
        yield from match.bind_value(self._source, strip_upcasts(match.rewriter, value), consumer)


def strip_upcasts(rewriter: Rewriter, value: ir.Value) -> ir.Value:
    """Return the float tensor from which `value` is cast to its own type or to fp32, or else `value`."""
    while (node := value.producer()) is not None and traversal.is_op(node, "Cast", "Identity"):
        source = traversal.get_required_input(node, 0)
        source_type, result_type = (rewriter.analysis.get_info(each).dtype for each in (source, value))
        if source_type not in _FLOAT_TYPES or result_type not in (source_type, ir.DataType.FLOAT):
            break
        value = source
    return value


def find_sole_consumer(rewriter: Rewriter, value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the only use of `value`, if it is one of `op_types` in the same graph."""
    if rewriter.use_counts[value] != 1 or value.is_graph_output():
        return None
    (node,) = value.consumers()
    return node if traversal.is_op(node, *op_types) and node.graph is value.graph else None


def find_channel_vector(rewriter: Rewriter, value: ir.Value | None, shape: Shape, axis: int = -1) -> Operand | None:
    """Return `value` as a vector, if it has one element for each index of `axis` when it is broadcast to `shape`."""
    info, expected = rewriter.analysis.get_info(value), (shape[axis], *[1] * (-axis - 1))
    if info.shape is None or len(info.shape) > len(shape) or not isinstance(shape[axis], int):
        return None
    if info.shape != (*[1] * (len(info.shape) + axis), *expected):
        return None
    if len(info.shape) == 1:
        return value
    if info.tensor is not None:
        return info.tensor.numpy().reshape(-1)
    # Exporters unsqueeze a weight vector at run time.
    with suppress(MatchFailure):
        source = rewriter.get_producer(value, "Reshape", "Unsqueeze").inputs[0]
        return source if rewriter.analysis.get_rank(source) == 1 else None
    return None


def absorb_vector(rewriter: Rewriter, value: ir.Value, op_type: str, axis: int = -1) -> tuple[ir.Value, Operand | None]:
    """Return the output and vector of a Mul or Add that alone consumes `value`, or else `value` and None."""
    if (node := find_sole_consumer(rewriter, value, op_type)) is not None:
        other = node.inputs[1 if node.inputs[0] is value else 0]
        if (vector := find_channel_vector(rewriter, other, rewriter.analysis.get_shape(value), axis)) is not None:
            return node.outputs[0], vector
    return value, None


def split_bias(rewriter: Rewriter, value: ir.Value) -> tuple[ir.Value, Operand | None]:
    """Return the operands of an Add of a vector on the last axis that produces `value`, or else `value` and None."""
    if (node := value.producer()) is not None and traversal.is_op(node, "Add") and not value.is_graph_output():
        shape = rewriter.analysis.get_shape(value)
        for data, other in (node.inputs, node.inputs[::-1]):
            is_data = len(shape) > 1 and rewriter.analysis.get_info(data).shape == shape
            if data and is_data and (bias := find_channel_vector(rewriter, other, shape)) is not None:
                return data, bias
    return value, None


def absorb_silu(rewriter: Rewriter, value: ir.Value) -> ir.Value | None:
    """Return the SiLU of `value`, if nothing else consumes `value`."""
    if rewriter.use_counts[value] == 2 and not value.is_graph_output():
        for node in value.consumers():
            with suppress(MatchFailure):
                if node.graph is value.graph and match_pattern(_SILU, rewriter, node)[_X] is value:
                    return node.outputs[0]
    return None


def add_fused_node(builder: NodeBuilder, operator: str, *operands: Operand | None, **arguments: Any) -> ir.Node:
    """Append `operator`, which is a key of `TargetCapabilities.fused_operators`."""
    domain, _, op_type = operator.rpartition(".")
    return builder.add_node(op_type, *operands, domain=domain, **arguments)

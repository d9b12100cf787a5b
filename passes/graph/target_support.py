"""Apply a target's support rules to nodes that are not yet part of the graph."""

from collections.abc import Sequence

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from .failure import MatchFailure
from .value_analysis import ValueAnalysis, ValueInfo

type InputSource = ir.Value | ir.TensorProtocol | None
"""An input of a node that is rewritten in place. A tensor becomes an initializer."""


class UnsupportedNodeFailure(MatchFailure):
    """The target does not support a node that a rewrite would add. The reason does not name the node."""


def check_new_nodes(target: TargetCapabilities, analysis: ValueAnalysis, nodes: Sequence[ir.Node]) -> None:
    """Apply `check_node` to each of the analyzed `nodes`, except to shape arithmetic, which runs on the CPU by design.

    That is each int64 scalar or vector, and each int64 tensor that is computed only from new ones, as positions are.
    """
    sizes: set[ir.Value | None] = set()
    for node in nodes:
        result = analysis.get_info(node.outputs[0])
        is_vector = result.shape is not None and len(result.shape) <= 1
        if result.dtype == ir.DataType.INT64 and (is_vector or sizes.issuperset(node.inputs)):
            sizes.add(node.outputs[0])
        else:
            check_node(target, analysis, node, node.inputs, node.outputs)


def check_node(
    target: TargetCapabilities,
    analysis: ValueAnalysis,
    node: ir.Node,
    inputs: Sequence[InputSource],
    outputs: Sequence[ir.Value],
) -> None:
    """Raise `UnsupportedNodeFailure` if `target` rejects `node` with the analyzed `inputs` and `outputs`."""
    copy = ir.Node(
        node.domain,
        node.op_type,
        [None if source is None else _create_placeholder(analysis, source) for source in inputs],
        node.attributes.values(),
        outputs=[_create_placeholder(analysis, value) for value in outputs],
        name=node.name,
        version=analysis.model.opset_imports.get(node.domain, 1),
    )
    if reasons := target.find_unsupported_reasons(copy):
        raise UnsupportedNodeFailure(t"{target.name} does not support a new {node.op_type}: {reasons[0].reason}")


def _create_placeholder(analysis: ValueAnalysis, operand: ir.Value | ir.TensorProtocol) -> ir.Value:
    info = analysis.get_info(operand) if isinstance(operand, ir.Value) else ValueInfo.from_tensor(operand)
    return ir.Value(
        name=operand.name,
        type=None if info.dtype is None else ir.TensorType(info.dtype),
        shape=info.to_ir_shape(),
        const_value=info.tensor,
    )

"""Fuse a group norm of images, with its weights and a following SiLU."""

from dataclasses import dataclass

import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder, Operand
from ..graph.dimensions import require_int
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import get_attribute
from .kind import FusionContext, FusionDeclined, define_kind
from .operands import absorb_silu, absorb_vector, add_fused_node, find_sole_consumer

_PER_CHANNEL_WEIGHTS_OPSET = 21
_DEFAULT_EPSILON = 1e-5


@dataclass(frozen=True)
class _GroupNormMatch:
    source: ir.Value
    output: ir.Value
    group_count: int
    weight: Operand | None
    bias: Operand | None


def _match_instance_norm(rewriter: Rewriter, node: ir.Node) -> _GroupNormMatch:
    """Exporters reshape to `[batch, groups, -1]`, apply an InstanceNormalization without weights, and reshape back."""
    analysis = rewriter.analysis
    source = traversal.get_required_input(rewriter.get_exclusive_producer(node.inputs[0], "Reshape"), 0)
    shape, grouped_shape = analysis.get_shape(source), analysis.get_shape(node.inputs[0])
    restore = find_sole_consumer(rewriter, node.outputs[0], "Reshape")
    if restore is None or grouped_shape[0] != shape[0]:
        raise MatchFailure(t"{node} is not between Reshapes that keep the batch axis")
    # The analysis cannot exclude that a size such as `height - 2` is 0 or -1, so the target is compared too.
    if shape not in (analysis.get_shape(restore.outputs[0]), tuple(analysis.get_dimensions(restore.inputs[1]))):
        raise MatchFailure(t"{restore} does not restore the shape of {source}")
    if (analysis.get_array(node.inputs[1]) != 1).any() or analysis.get_array(node.inputs[2]).any():
        raise MatchFailure(t"{node} has weights")
    output, weight = absorb_vector(rewriter, restore.outputs[0], "Mul", axis=1 - len(shape))
    output, bias = absorb_vector(rewriter, output, "Add", axis=1 - len(shape))
    return _GroupNormMatch(source, output, require_int(grouped_shape[1]), weight, bias)


def _build_fp32_vector(
    builder: NodeBuilder, vector: Operand | None, dtype: ir.DataType, default: float, size: int
) -> ir.Value:
    """CUDA's kernel takes its weights only in fp32."""
    if vector is None:
        return builder.to_value(ir.tensor([default] * size, ir.DataType.FLOAT))
    is_fp32 = dtype == ir.DataType.FLOAT
    return builder.to_value(vector) if is_fp32 else builder.add_op("Cast", vector, to=int(ir.DataType.FLOAT))


@define_kind("group_norm", "GroupNormalization", "InstanceNormalization")
def fuse_group_norm(context: FusionContext, node: ir.Node) -> bool:
    rewriter, analysis = context.rewriter, context.rewriter.analysis
    if traversal.is_op(node, "InstanceNormalization"):
        norm = _match_instance_norm(rewriter, node)
    elif traversal.is_op(node, "GroupNormalization") and analysis.opset >= _PER_CHANNEL_WEIGHTS_OPSET:
        source, weight, bias = (traversal.get_required_input(node, index) for index in range(3))
        norm = _GroupNormMatch(source, node.outputs[0], get_attribute(node, "num_groups"), weight, bias)
    else:
        return False
    shape, dtype = analysis.get_shape(norm.source), analysis.get_dtype(norm.source)
    operator = context.select_operator(dtype, "com.microsoft.GroupNorm")
    if len(shape) != 4:
        raise FusionDeclined(t"the input has rank {len(shape)}, and the kernels take 4", "unsupported_rank")
    channel_count = require_int(shape[1])
    if channel_count % (2 * norm.group_count):  # CUDA's kernel reads channels in pairs.
        raise FusionDeclined("a group does not have an even number of channels", "group_size")
    activated = absorb_silu(rewriter, norm.output)
    with rewriter.create_builder(node) as builder:
        fused = add_fused_node(
            builder,
            operator,
            builder.add_op("Transpose", norm.source, perm=[0, 2, 3, 1]),
            _build_fp32_vector(builder, norm.weight, dtype, 1.0, channel_count),
            _build_fp32_vector(builder, norm.bias, dtype, 0.0, channel_count),
            activation=int(activated is not None),
            epsilon=get_attribute(node, "epsilon", _DEFAULT_EPSILON),
            groups=norm.group_count,
        )
        result = builder.add_op("Transpose", fused.outputs[0], perm=[0, 3, 1, 2])
        return rewriter.replace_subgraph(builder, {activated or norm.output: result})

"""Fold constants into a projection, which is a MatMul with a constant weight and an optional bias Add.

A scalar commutes with rearrangements and matrix products, so the scale of attention scores moves into the query's
projection: s ((x W + b) K) = (x (s W) + s b) K.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ..graph import operators, traversal
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES
from .affine_folding import FULL_PRECISION_TYPES, get_unshared_weight, iter_operand_orders
from .constant_folding import derive_tensor, scale_tensor
from .rule import define_rule

_MAX_SCALE = 32
"""Within this factor, either way, the weights and activations stay in the range that a later `fp16` pass needs."""
_MAX_PATH_LENGTH = 8
_LINEAR_OPS = (*operators.RESHAPE_OPS, "Add", "Gemm", "MatMul", "Transpose")

type _Path = list[tuple[ir.Node, list[int]]]
"""Consecutive nodes from a projection on, each with the indices of the constant inputs that take the scale."""


def _match_constant_operand(rewriter: Rewriter, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Return the variable and the constant operand of the full-precision arithmetic `node`."""
    analysis = rewriter.analysis
    for source, constant in iter_operand_orders(node):
        tensor = analysis.get_info(constant).tensor
        if source and constant and tensor is not None and tensor.dtype in FULL_PRECISION_TYPES:
            return source, constant
    raise MatchFailure(t"{node} has no fp32 or fp64 constant operand")


def _find_scaled_path(rewriter: Rewriter, value: ir.Value | None, max_length: int) -> _Path:
    """Return the nodes that compute `value` from a projection and have no other consumer."""
    if not max_length:
        raise MatchFailure(t"no projection is within {_MAX_PATH_LENGTH} nodes")
    node = rewriter.get_exclusive_producer(value, *_LINEAR_OPS)
    if node.op_type == "Add":
        source, bias = _match_constant_operand(rewriter, node)
        return [*_find_scaled_path(rewriter, source, max_length - 1), (node, [node.inputs.index(bias)])]
    if node.op_type in operators.MATMUL_OPS and rewriter.analysis.get_info(node.inputs[1]).tensor is not None:
        return [(node, [index for index, operand in enumerate(node.inputs) if index and operand is not None])]
    if node.op_type == "Gemm":
        raise MatchFailure(t"the weight of {node} is not a constant")
    if node.op_type == "MatMul":
        with suppress(MatchFailure):
            return [*_find_scaled_path(rewriter, node.inputs[0], max_length - 1), (node, [])]
    return [*_find_scaled_path(rewriter, node.inputs[node.op_type == "MatMul"], max_length - 1), (node, [])]


@define_rule("scale_into_projection", "Mul", "Div")
def fold_scale_into_projection(rewriter: Rewriter, node: ir.Node) -> bool:
    analysis, (source, constant) = rewriter.analysis, _match_constant_operand(rewriter, node)
    scalar = analysis.get_scalar(constant)
    if not 1 / _MAX_SCALE <= abs(scalar) <= _MAX_SCALE:
        return False
    if analysis.get_rank(constant) and analysis.get_rank(constant) > analysis.get_rank(source):
        return False
    scale, path = scalar if node.op_type == "Mul" else 1 / scalar, _find_scaled_path(rewriter, source, _MAX_PATH_LENGTH)
    # The nodes are copied, because their old outputs are still on record as common subexpressions.
    with rewriter.create_builder(node) as builder:
        copies: dict[ir.Value | None, ir.Value] = {}
        for original, scaled_indices in path:
            inputs = [
                scale_tensor(get_unshared_weight(rewriter, value), scale)
                if index in scaled_indices
                else copies.get(value, value)
                for index, value in enumerate(original.inputs)
            ]
            copy = builder.add_op(original.op_type, *inputs, name=original.name, **original.attributes)
            copy.name = rewriter.names.create_unique_name(f"{original.outputs[0].name}{traversal.RESCALED_SUFFIX}")
            copies[original.outputs[0]] = copy
        return rewriter.replace_subgraph(builder, {node.outputs[0]: copies[source]})


@define_rule("bias_into_projection", "Add")
def fold_bias_into_projection(rewriter: Rewriter, node: ir.Node) -> bool:
    """Merge a constant that is added after the bias of a projection with that bias."""
    analysis, (source, term) = rewriter.analysis, _match_constant_operand(rewriter, node)
    product, bias = _match_constant_operand(rewriter, rewriter.get_exclusive_producer(source, "Add"))
    analysis.get_tensor(rewriter.get_exclusive_producer(product, "MatMul").inputs[1])
    tensors = [get_unshared_weight(rewriter, term), analysis.get_tensor(bias)]
    shape = np.broadcast_shapes(*(tensor.shape.numpy() for tensor in tensors))
    if np.prod(shape) * tensors[0].dtype.itemsize > max(tensors[0].nbytes, tensors[1].nbytes, MAX_EVALUATED_BYTES):
        return False
    return rewriter.set_inputs(node, [product, derive_tensor(np.add, tensors, tensors[0].dtype, shape)])

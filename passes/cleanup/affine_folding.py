"""Fold adjacent nodes into a convolution, a matrix product or a per-channel normalization.

For a scale s and a shift t on each output channel, (W x + b) s + t = (W s) x + (b s + t).
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ..graph import operands, operators, traversal
from ..graph.dimensions import require_int, require_static
from ..graph.failure import MatchFailure
from ..graph.lazy_tensors import Array
from ..graph.rewriter import InputSource, Rewriter
from ..graph.value_analysis import MAX_EVALUATED_BYTES, get_attribute
from .constant_folding import derive_tensor
from .rule import define_rule

_AFFINE_OPS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization")
FULL_PRECISION_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
"""In narrower types, moving a rounding point would change the result."""
_MAX_SCALE = 1e12
"""Within this factor, either way, scaled weights are far from overflow and underflow."""


def iter_operand_orders(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    """The node's two operands, then the same swapped if that makes no difference."""
    left, right = node.inputs
    yield left, right
    if node.op_type in operators.COMMUTATIVE_OPS:
        yield right, left


@define_rule("batch_norm_into_layer", "BatchNormalization")
def fold_batch_norm(rewriter: Rewriter, node: ir.Node) -> bool:
    layer = rewriter.get_exclusive_producer(node.inputs[0], *_AFFINE_OPS, "MatMul")
    if not _is_inference_mode(node):
        return False
    channel_count = _get_channel_count(rewriter, layer)
    gamma, beta, mean, variance = (_get_channel_vector(rewriter, value, channel_count) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
        return _fold_affine(rewriter, node, layer, scale, beta - mean * scale)


@define_rule("scale_into_layer", "Mul", "Div")
def fold_scale(rewriter: Rewriter, node: ir.Node) -> bool:
    layer, factor = _match_layer_and_operand(rewriter, node)
    with np.errstate(all="ignore"):
        return _fold_affine(rewriter, node, layer, factor if node.op_type == "Mul" else 1 / factor, None)


@define_rule("bias_into_layer", "Add", "Sub")
def fold_bias(rewriter: Rewriter, node: ir.Node) -> bool:
    layer, term = _match_layer_and_operand(rewriter, node)
    return _fold_affine(rewriter, node, layer, None, term if node.op_type == "Add" else -term)


def _is_inference_mode(norm: ir.Node) -> bool:
    is_training = len(norm.outputs) != 1 or get_attribute(norm, "training_mode")
    return not is_training and get_attribute(norm, "spatial", 1) == 1


def _get_channel_count(rewriter: Rewriter, layer: ir.Node) -> int:
    if layer.op_type == "MatMul" and rewriter.analysis.get_rank(layer.outputs[0]) != 2:
        raise MatchFailure(t"the output of {layer} is not a matrix")
    return require_int(rewriter.analysis.get_shape(layer.outputs[0])[1])


def _get_channel_vector(rewriter: Rewriter, value: ir.Value | None, channel_count: int) -> Array:
    """A constant with one number for each channel, or one for all."""
    tensor = rewriter.analysis.get_tensor(value)
    if tensor.size not in (1, channel_count):
        raise MatchFailure(t"{value} has {tensor.size} elements, expected 1 or {channel_count}")
    return np.broadcast_to(tensor.numpy().reshape(-1).astype(np.float64), channel_count)


def _match_layer_and_operand(rewriter: Rewriter, node: ir.Node) -> tuple[ir.Node, Array]:
    for result, operand in iter_operand_orders(node):
        if rewriter.analysis.get_info(operand).tensor is not None:
            layer = rewriter.get_exclusive_producer(result, *_AFFINE_OPS)
            sizes, spatial_rank = rewriter.analysis.get_shape(operand), rewriter.analysis.get_rank(result) - 2
            varying = [index for index, size in enumerate(reversed(sizes)) if size != 1]
            if len(sizes) <= spatial_rank + 2 and varying in ([], [spatial_rank]):
                return layer, _get_channel_vector(rewriter, operand, _get_channel_count(rewriter, layer))
    raise MatchFailure(t"{node} has no per-channel constant operand")


def _fold_affine(rewriter: Rewriter, node: ir.Node, layer: ir.Node, scale: Array | None, shift: Array | None) -> bool:
    """Replace `node` with its producer `layer`, with `scale` and then `shift` folded into the weight and bias."""
    analysis, channel_count = rewriter.analysis, _get_channel_count(rewriter, layer)
    dtype, attributes = analysis.get_dtype(layer.inputs[1]), dict(layer.attributes)
    if dtype != analysis.get_dtype(node.outputs[0]):
        return False
    if dtype not in FULL_PRECISION_TYPES or (layer.op_type == "BatchNormalization" and not _is_inference_mode(layer)):
        return False
    if layer.op_type == "MatMul" and (analysis.get_rank(layer.inputs[0]), analysis.get_rank(layer.inputs[1])) != (2, 2):
        return False
    analysis.get_tensor(layer.inputs[1])  # Beside quantized weights, a bias has to keep their scale.
    inputs: list[InputSource] = [*layer.inputs[:2], None, *layer.inputs[3:]]
    bias = traversal.get_optional_input(layer, 2)
    if bias is not None or shift is not None:
        if bias is not None and analysis.get_shape(bias)[:-1] not in ((), (1,)):
            return False
        folded = np.zeros(channel_count)
        if bias is not None:
            folded = _get_channel_vector(rewriter, bias, channel_count) * get_attribute(layer, "beta", 1)
        with np.errstate(all="ignore"):
            folded = (folded * (1 if scale is None else scale) + (0 if shift is None else shift)).astype(dtype.numpy())
        if not np.isfinite(folded).all():
            return False
        inputs[2] = ir.Tensor(folded)
        attributes.pop("beta", None)
    if scale is not None:
        inputs[1] = _scale_weight(rewriter, layer, scale)
    op_type = "Gemm" if layer.op_type == "MatMul" else layer.op_type
    return rewriter.rewrite_node(node, op_type, inputs, attributes, layer.name)


def get_unshared_weight(rewriter: Rewriter, value: ir.Value | None) -> ir.TensorProtocol:
    """Return the tensor of a constant that is small, or that a modified copy would replace altogether."""
    weight = rewriter.analysis.get_tensor(value)
    if rewriter.use_counts[value] > 1 and weight.nbytes > MAX_EVALUATED_BYTES:
        raise MatchFailure(t"{value} is shared, and would be stored twice")
    return weight


def _scale_weight(rewriter: Rewriter, layer: ir.Node, scale: Array) -> ir.TensorProtocol:
    weight, size = get_unshared_weight(rewriter, layer.inputs[1]), np.abs(scale[scale != 0])
    if not ((size < _MAX_SCALE) & (size > 1 / _MAX_SCALE)).all():
        raise MatchFailure(t"the scale of {layer} is outside the range 1/{_MAX_SCALE} to {_MAX_SCALE}")
    shape = weight.shape.numpy()
    # Seen as (groups, before, channels of a group, after), every layout has its output channels on axes 0 and 2.
    groups, before = 1, 1
    if layer.op_type == "ConvTranspose":
        groups = get_attribute(layer, "group", 1)
        before = shape[0] // groups
    elif layer.op_type in ("Gemm", "MatMul") and not get_attribute(layer, "transB"):
        before = shape[0]
    if weight.size == 0:
        raise MatchFailure(t"the weight of {layer} is empty")
    factors = scale.astype(weight.dtype.numpy()).reshape(groups, 1, -1, 1)
    view = (groups, before, factors.shape[2], -1)
    return derive_tensor(lambda array: (array.reshape(view) * factors).reshape(shape), [weight], weight.dtype, shape)


@define_rule("matmul_add", "Add")
def fuse_matmul_add(rewriter: Rewriter, node: ir.Node) -> bool:
    """The product of two matrices, plus a row, is a Gemm.

    Not beside a DequantizeLinear: runtimes find their integer kernels by the pattern of the nodes around it.
    """
    analysis = rewriter.analysis
    for result, bias in iter_operand_orders(node):
        with suppress(MatchFailure):
            product = rewriter.get_exclusive_producer(result, "MatMul")
            if any(analysis.get_rank(value) != 2 or traversal.is_dequantized(value) for value in product.inputs):
                continue
            columns = analysis.get_shape(result)[1]
            row_shapes = ((), (1,), (columns,), (1, columns))
            if analysis.get_dtype(result) in FULL_PRECISION_TYPES and analysis.get_shape(bias) in row_shapes:
                return rewriter.rewrite_node(node, "Gemm", [*product.inputs, bias], name=product.name)
    return False


@define_rule("transpose_into_gemm", "Gemm")
def fold_transpose_into_gemm(rewriter: Rewriter, node: ir.Node) -> bool:
    for index, flag in enumerate(("transA", "transB")):
        with suppress(MatchFailure):
            transpose = rewriter.get_exclusive_producer(node.inputs[index], "Transpose")
            source = transpose.inputs[0]
            permutation = operands.get_permutation(rewriter.analysis, transpose)
            if permutation == [1, 0] and not traversal.is_dequantized(source):
                inputs = [*node.inputs[:index], source, *node.inputs[index + 1 :]]
                attributes = {**node.attributes, flag: int(not get_attribute(node, flag))}
                return rewriter.rewrite_node(node, "Gemm", inputs, attributes)
    return False


@define_rule("pad_into_conv", "Conv")
def fold_pad_into_conv(rewriter: Rewriter, node: ir.Node) -> bool:
    pad = rewriter.get_producer(node.inputs[0], "Pad")
    sizes = require_static(operands.get_pads(rewriter.analysis, pad))
    before, after = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    if operands.get_pad_value(rewriter.analysis, pad) != 0 or any(before[:2] + after[:2]) or min(sizes, default=-1) < 0:
        return False
    added = before[2:] + after[2:]
    conv_pads = get_attribute(node, "pads") or [0] * len(added)
    if get_attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or len(conv_pads) != len(added):
        return False
    attributes = {name: value for name, value in node.attributes.items() if name != "auto_pad"}
    pads = [first + second for first, second in zip(conv_pads, added, strict=True)]
    return rewriter.rewrite_node(node, "Conv", [pad.inputs[0], *node.inputs[1:]], {**attributes, "pads": pads})

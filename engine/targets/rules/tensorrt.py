"""Operator support of NVIDIA's ONNX parser, for TensorRT and TensorRT-RTX."""

from dataclasses import replace

import onnx_ir as ir

from burnish.passes import traversal

from .common import (
    SupportRuleSet,
    UnsupportedReason,
    UnsupportedReasons,
    combine_rules,
    get_ints_attribute,
    get_rank,
    parse_op_types,
    reject_if,
    require_max_rank,
    require_max_spatial_rank,
)
from .folding import is_constant

_NAME = "TensorRT"

_UNSUPPORTED_OPERATORS = parse_op_types(
    """AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger CumProd Det DFT DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique"""
)


def _check_conv_transpose(node: ir.Node) -> UnsupportedReasons:
    """The parser accepts many of these nodes, but computes an incorrect output size or padding."""
    if node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        if "output_shape" in node.attributes or any(get_ints_attribute(node, "output_padding")):
            reason = "TensorRT may compute the wrong size for `auto_pad` with `output_shape` or `output_padding`"
            yield UnsupportedReason(reason, "auto_pad", "conv_transpose", fatal=True)
    elif "output_shape" in node.attributes and not _has_symmetric_padding(node):
        reason = "TensorRT derives pads from `output_shape` incorrectly: it rejects negative pads and shifts odd ones"
        yield UnsupportedReason(reason, "output_shape", "conv_transpose", fatal=True)


def _has_symmetric_padding(node: ir.Node) -> bool:
    """Whether `output_shape` is known to crop both ends equally. The parser miscomputes even that case in 1-D."""
    lengths = get_ints_attribute(node, "output_shape")
    data, weight = (traversal.get_static_sizes(traversal.get_optional_input(node, index)) or [] for index in (0, 1))
    strides, dilations = (get_ints_attribute(node, name) or [1] * len(lengths) for name in ("strides", "dilations"))
    axes = zip(lengths, data[2:], weight[2:], strides, dilations, strict=False)
    totals = [
        stride * (size - 1) + (kernel - 1) * dilation + 1 - length
        for length, size, kernel, stride, dilation in axes
        if size and kernel
    ]
    is_symmetric = all(total >= 0 and total % 2 == 0 for total in totals)
    return is_symmetric and len(totals) == len(lengths) > 1 and not any(get_ints_attribute(node, "output_padding"))


def _check_scatter_nd(node: ir.Node) -> UnsupportedReasons:
    if node.attributes.get_string("reduction", "none") != "none":
        yield UnsupportedReason("TensorRT does not support ScatterND with `reduction`", "reduction")


def _check_branch_ranks(node: ir.Node) -> UnsupportedReasons:
    for outputs in zip(*(branch.outputs for branch in traversal.get_subgraphs(node)), strict=False):
        if len(set(map(get_rank, outputs)) - {None}) > 1 and not is_constant(node.inputs[0]):
            # `fix_shapes` makes a condition on shapes constant, and ONNX Runtime then inlines the branch.
            fixed_by = "fix_shapes" if is_constant(node.inputs[0], shapes_fixed=True) else None
            yield UnsupportedReason("TensorRT requires one rank for both branches of If", "branch_ranks", fixed_by)
            return


def _has_bf16_result(node: ir.Node) -> bool:
    return node.outputs[0].dtype == ir.DataType.BFLOAT16


TENSORRT = SupportRuleSet(
    display_name=_NAME,
    unsupported_operators=_UNSUPPORTED_OPERATORS,
    common_rules=(require_max_rank(_NAME, 8),),
    operator_rules={
        "Conv": require_max_spatial_rank(_NAME, 3),
        "ConvTranspose": combine_rules(require_max_spatial_rank(_NAME, 3), _check_conv_transpose),
        "HardSwish": reject_if(_has_bf16_result, "TensorRT has no bf16 {op}", "dtype"),
        "If": _check_branch_ranks,
        "ScatterND": _check_scatter_nd,
    },
)

TENSORRT_RTX = replace(
    TENSORRT,
    display_name="TensorRT-RTX",
    unsupported_operators=_UNSUPPORTED_OPERATORS | parse_op_types("DeformConv NonZero"),
)

"""Operator support of the QNN provider, from its operator builders. The QNN backend applies further checks."""

import onnx_ir as ir

from burnish.passes import traversal

from .common import (
    SupportRuleSet,
    UnsupportedReason,
    UnsupportedReasons,
    combine_rules,
    get_ints_attribute,
    get_io_values,
    is_dynamic,
    parse_op_types,
    reject_if,
    require_constant_inputs,
    require_max_rank,
    require_max_spatial_rank,
)

_NAME = "QNN"

_OPERATORS = parse_op_types(
    """Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos
    CumSum DepthToSpace DequantizeLinear Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements
    GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU
    HardSigmoid HardSwish Identity If InstanceNormalization IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax LpNormalization LRN LSTM MatMul Max MaxPool Mean Min Mod Mul Neg NonZero Not Or Pad Pow PRelu
    QuantizeLinear RandomNormalLike RandomUniformLike Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Relu Reshape Resize RMSNormalization RoiAlign RotaryEmbedding Round ScatterElements ScatterND Selu Sigmoid
    Sign Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze STFT Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Unsqueeze Upsample Where Xor"""
)


def _check_static_shapes(node: ir.Node) -> UnsupportedReasons:
    # A graph output may be declared dynamic although its inferred shape is static.
    if any(is_dynamic(value) for value in get_io_values(node) if not value.is_graph_output()):
        yield UnsupportedReason("QNN requires static shapes", "dynamic_shape", "fix_shapes")


def _is_float_node(node: ir.Node) -> bool:
    return not traversal.is_dequantized(node.inputs[0])


def _is_outside_gelu(erf: ir.Node) -> bool:
    """The provider fuses `x * (erf(x / sqrt(2)) + 1)`."""
    producer, consumers = traversal.get_required_input(erf, 0).producer(), erf.successors()
    return not (traversal.is_op(producer, "Div", "Mul") and [node.op_type for node in consumers] == ["Add"])


def _check_dilation(node: ir.Node) -> UnsupportedReasons:
    if any(dilation != 1 for dilation in get_ints_attribute(node, "dilations")):
        yield UnsupportedReason("QNN does not support ConvTranspose with dilation", "dilation", "conv_transpose")


QNN = SupportRuleSet(
    display_name=_NAME,
    supported_operators=_OPERATORS,
    common_rules=(_check_static_shapes, require_max_rank(_NAME, 5)),
    operator_rules={
        **dict.fromkeys(
            ("Asin", "Mod", "ReduceProd"), reject_if(_is_float_node, "QNN's HTP backend has no float {op}", "dtype")
        ),
        "Conv": require_max_spatial_rank(_NAME, 3),
        "ConvTranspose": combine_rules(require_max_spatial_rank(_NAME, 3), _check_dilation),
        "Erf": reject_if(_is_outside_gelu, "QNN supports Erf only as part of a Gelu", "operator"),
        "Pad": require_constant_inputs(_NAME, {1: "pads", 2: "constant_value"}),
        "Slice": require_constant_inputs(_NAME, {1: "starts", 2: "ends", 3: "axes", 4: "steps"}),
    },
)

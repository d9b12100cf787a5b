"""The operator table: classes of operators by their effect on elements and shapes."""

import math

import onnx_ir as ir


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPE_OPS = _parse_names("Flatten Reshape Squeeze Unsqueeze")
"""The output has the elements of the first input, in the same order."""

REARRANGEMENT_OPS = RESHAPE_OPS | _parse_names("DepthToSpace Expand Identity SpaceToDepth Tile Transpose")
"""The output has every element of the first input, in any order and possibly repeated."""

SELECTION_OPS = _parse_names("Compress Gather GatherElements GatherND ReverseSequence Slice Split")
"""Each output element is an element of the first input. The other inputs choose which."""

DATA_MOVEMENT_OPS = (
    REARRANGEMENT_OPS
    | SELECTION_OPS
    | _parse_names("CenterCropPad Concat Pad Scatter ScatterElements ScatterND Trilu Where")
)
"""Each output element is copied from an input or is a fill value, unless a scatter has a `reduction`."""

CONVOLUTION_OPS = ("Conv", "ConvTranspose")
MATMUL_OPS = ("Gemm", "MatMul")
GLOBAL_POOL_OPS = ("GlobalAveragePool", "GlobalMaxPool")

UNARY_ELEMENTWISE_OPS = _parse_names(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Tan Tanh ThresholdedRelu"""
)
COMPARISON_SIGNS = {"Equal": {0}, "Greater": {1}, "GreaterOrEqual": {0, 1}, "Less": {-1}, "LessOrEqual": {-1, 0}}
"""The signs of `left - right` for which each comparison is true."""
COMPARISON_OPS = frozenset(COMPARISON_SIGNS)
BROADCASTING_OPS = COMPARISON_OPS | _parse_names("Add And Div Max Min Mod Mul Or Pow Sub Where Xor")
COMMUTATIVE_OPS = _parse_names("Add And Equal Mul Or Xor")
REDUCTION_OPS = frozenset(
    f"Reduce{name}" for name in _parse_names("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare")
)

SHAPE_PRESERVING_OPS = UNARY_ELEMENTWISE_OPS | _parse_names(
    """BatchNormalization CastLike Clip CumSum Dropout GroupNormalization Identity InstanceNormalization
    LayerNormalization LogSoftmax LpNormalization LRN ScatterElements ScatterND Softmax Trilu"""
)
"""Standard operators whose first output has the shape of the first input."""

_SHAPE_PRESERVING_CONTRIB_OPS = _parse_names(
    """BiasAdd BiasGelu BiasSoftmax DequantizeLinear FastGelu Gelu GroupNorm QuantizeLinear QuickGelu RotaryEmbedding
    SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization Trilu"""
)

GELU_TANH_SCALE, GELU_CUBIC_SCALE = math.sqrt(2 / math.pi), 0.044715
"""The tanh form of Gelu takes `tanh(GELU_TANH_SCALE * (x + GELU_CUBIC_SCALE * x^3))` for the erf."""

_LIST_INPUT_OPSETS = {
    **dict.fromkeys(REDUCTION_OPS, 18),
    **dict.fromkeys(("ReduceSum", "Split", "Squeeze", "Unsqueeze"), 13),
    "Pad": 11,
    "Slice": 10,
}


def takes_list_inputs(op_type: str, opset: int) -> bool:
    """Return whether the integer lists of `op_type` (`axes`, `pads`, ...) are inputs in `opset`, not attributes."""
    return opset >= _LIST_INPUT_OPSETS[op_type]


def is_shape_preserving(node: ir.Node) -> bool:
    """Return whether the first output of `node` has the shape of its first input. Covers ONNX Runtime's operators."""
    if node.domain == "":
        return node.op_type in SHAPE_PRESERVING_OPS or node.op_type == "SimplifiedLayerNormalization"
    return node.domain == "com.microsoft" and node.op_type in _SHAPE_PRESERVING_CONTRIB_OPS

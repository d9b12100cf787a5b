"""Numerical classes of operators. An operator that is in none of them stays in fp32."""

from collections.abc import Iterator

import onnx_ir as ir

from ..graph import lazy_tensors, operators, traversal


def _parse_op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPUTE_BOUND_OPS = _parse_op_types(
    """Attention Conv ConvTranspose Einsum FusedConv FusedGemm FusedMatMul Gemm GemmFastGelu GroupQueryAttention GRU
    LSTM MatMul MatMulNBits MultiHeadAttention RNN"""
)
"""fp16 accelerates their MACs, which always justifies their Casts."""

RESHAPE_OPS = operators.REARRANGEMENT_OPS | {"Dropout"}
"""The output has exactly the values of the first input. Dropout is the identity at inference."""

DATA_MOVEMENT_OPS = operators.DATA_MOVEMENT_OPS | {"CastLike", "ConstantOfShape", "Dropout"}

BOUNDED_OUTPUT_OPS = _parse_op_types(
    """Atan BatchNormalization Cos Erf GroupNorm GroupNormalization HardSigmoid Hardmax InstanceNormalization
    LayerNormalization Log LogSoftmax LpNormalization MeanVarianceNormalization ReduceLogSum ReduceLogSumExp
    RMSNormalization Sigmoid Sign SimplifiedLayerNormalization Sin SkipGroupNorm SkipLayerNormalization
    SkipSimplifiedLayerNormalization Softmax Softsign Tanh"""
)
"""The magnitude of their result is near 1 for any input."""

ARITHMETIC_OPS = _parse_op_types("Add Div Mean Mul Sub Sum")

AVERAGE_POOL_OPS = _parse_op_types("AveragePool GlobalAveragePool")

FP16_SAFE_OPS = (
    DATA_MOVEMENT_OPS
    | ARITHMETIC_OPS
    | AVERAGE_POOL_OPS
    | {"GatherBlockQuantized"}
    | _parse_op_types(
        """Abs BatchNormalization BiasAdd BiasGelu BiasSplitGelu Celu Clip Elu Erf FastGelu Gelu GlobalMaxPool
        GroupNorm HardSigmoid HardSwish LayerNormalization LeakyRelu Max MaxPool Min Neg PRelu QuickGelu ReduceMax
        ReduceMin Relu Resize RMSNormalization RotaryEmbedding Selu Sigmoid SimplifiedLayerNormalization
        SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization Softmax Softsign Swish Tanh Upsample"""
    )
)
"""Accurate in fp16 if their inputs and outputs are in range. These normalizations keep fp32 statistics."""

SUMMATION_OPS = _parse_op_types(
    "CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceMean ReduceSum ReduceSumSquare GlobalLpPool LpPool"
)

NORMALIZATION_OPS = _parse_op_types(
    """EmbedLayerNormalization GroupNormalization InstanceNormalization LpNormalization LRN
    MeanVarianceNormalization"""
)
"""Norms whose kernels may keep their statistics in the type of their input."""

RANGE_EXPANDING_OPS = _parse_op_types("Cosh CumProd Exp Pow ReduceProd Sinh Tan")

INTERNAL_EXP_OPS = _parse_op_types("LogSoftmax Mish ReduceLogSumExp Softplus")

ILL_CONDITIONED_OPS = _parse_op_types("Acos Acosh Asin Atanh Log Reciprocal Sqrt")
"""They magnify the error of inputs near 0 or 1."""

CANCELLATION_PRONE_OPS = _parse_op_types("Celu Elu Erf Selu Tanh")
"""Kernels subtract from 1 a value near 1, so a small result has an absolute error of about 0.0003."""

PERIODIC_OPS = _parse_op_types("Cos Sin Tan")

DISCONTINUOUS_OPS = _parse_op_types(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual Mod NonMaxSuppression
    NonZero Round Sign TopK Unique"""
)

SELECTION_OPS = DISCONTINUOUS_OPS - _parse_op_types("Ceil Floor Mod Round")
"""They choose among their inputs' elements, so only near ties can change their result."""

SHAPE_QUERY_OPS = _parse_op_types("Shape Size")

BLOCK_QUANTIZED_OPS = _parse_op_types("GatherBlockQuantized MatMulNBits")

QUANTIZATION_OPS = _parse_op_types("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")

SIZE_INPUT_INDICES = {
    **dict.fromkeys(
        _parse_op_types(
            """CenterCropPad Expand Gather GatherElements GatherND Pad Reshape ReverseSequence Scatter ScatterElements
            ScatterND SequenceAt Split SplitToSequence Tile TopK Trilu Upsample"""
        ),
        (1,),
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "ConstantOfShape": (0,),
    "Loop": (0,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
"""The inputs that are a shape, an index, a length or a scale."""

POSITION_INPUT_INDICES = {"CropAndResize": 1, "DeformConv": 2, "GridSample": 1, "MaxRoiPool": 1, "RoiAlign": 1}

FLOAT_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE, ir.DataType.BFLOAT16)

_KNOWN_DOMAINS = ("", "com.microsoft")


def get_known_op_type(node: ir.Node | None) -> str:
    """Return the operator type of `node`, or "" if its domain is one whose operator names mean nothing here."""
    return node.op_type if node is not None and node.domain in _KNOWN_DOMAINS else ""


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype == ir.DataType.FLOAT


def iter_fp32_inputs(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    return ((index, value) for index, value in enumerate(node.inputs) if value is not None and is_fp32(value))


def get_node_name(node: ir.Node) -> str:
    return node.name or ""


def is_fp32_compute_node(node: ir.Node) -> bool:
    """Whether `node` has an fp32 input or output, and is not a Cast, Constant, Shape, Size or a dequantized weight."""
    if traversal.is_op(node, "Cast", "Constant", *SHAPE_QUERY_OPS) or any(map(is_dequantized_weight, node.outputs)):
        return False
    return any(value is not None and value.dtype == ir.DataType.FLOAT for value in (*node.inputs, *node.outputs))


def iter_large_weights(node: ir.Node) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield the large fp32 initializers that `node` reads."""
    tensors = ((each, traversal.get_constant(each)) for _, each in iter_fp32_inputs(node) if each.is_initializer())
    return ((value, tensor) for value, tensor in tensors if tensor is not None and lazy_tensors.is_large(tensor))


def is_constant(value: ir.Value | None) -> bool:
    """As `traversal.get_constant(value) is not None`, without building the tensor."""
    if value is None or value.is_graph_input():
        return False
    return value.is_initializer() or traversal.is_op(value.producer(), "Constant")


def is_dequantized_weight(value: ir.Value | None) -> bool:
    """Whether `value` is the result of a DequantizeLinear of constants."""
    producer = None if value is None else value.producer()
    return (
        producer is not None
        and traversal.is_op(producer, "DequantizeLinear")
        and all(operand is None or is_constant(operand) for operand in producer.inputs)
    )


def is_stored_weight(value: ir.Value | None) -> bool:
    """Whether `value` is a constant, possibly dequantized or cast from the type in which it is stored."""
    producer = None if value is None else value.producer()
    if producer is not None and traversal.is_op(producer, "Cast"):
        return is_constant(producer.inputs[0])
    return is_constant(value) or is_dequantized_weight(value)


def is_compute_bound(node: ir.Node) -> bool:
    """Whether `node` justifies its Casts alone: it has MACs, or gathers from or rearranges a large weight."""
    op_type = get_known_op_type(node)
    if op_type not in DATA_MOVEMENT_OPS:
        return op_type in COMPUTE_BOUND_OPS or op_type in BLOCK_QUANTIZED_OPS
    return next(iter_large_weights(node), None) is not None or any(map(is_dequantized_weight, node.inputs))


def find_reshape_source(value: ir.Value | None) -> ir.Value | None:
    """Return the value that `value` is a rearrangement of, or `value` itself."""
    while value is not None and (node := value.producer()) is not None and get_known_op_type(node) in RESHAPE_OPS:
        value = node.inputs[0]
    return value

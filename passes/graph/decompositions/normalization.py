"""Decompositions of the normalization operators. Their kernels keep the statistics in fp32."""

from collections.abc import Sequence

import onnx_ir as ir

from .builder import DecompositionBuilder, Outputs

_DEFAULT_EPSILON, _DEFAULT_BERT_EPSILON = 1e-5, 1e-12


def build_rms_norm(builder: DecompositionBuilder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,)) -> ir.Value:
    op = builder.add_op
    mean_square = builder.add_list_op("ReduceMean", op("Mul", x, x), axes=list(axes))
    return op("Div", x, op("Sqrt", op("Add", mean_square, epsilon)))


def _build_layer_norm(builder: DecompositionBuilder, x: ir.Value, epsilon: float) -> ir.Value:
    return build_rms_norm(builder, builder.add_op("Sub", x, builder.add_list_op("ReduceMean", x, axes=[-1])), epsilon)


def _build_one_pass_norm(builder: DecompositionBuilder, x: ir.Value, epsilon: float, *, is_centered: bool) -> ir.Value:
    """As in the kernels, the variance is E[x^2] - E[x]^2, which cancels if the mean is large.

    WebGPU's kernel applies the mean and the inverse deviation in the node's own type.
    """
    op = builder.add_op
    variance = builder.add_list_op("ReduceMean", op("Mul", x, x), axes=[-1])
    if is_centered:
        mean = builder.add_list_op("ReduceMean", x, axes=[-1])
        variance = op("Sub", variance, op("Mul", mean, mean))
        x = op("Sub", x, builder.store_intermediate(mean, check_range=False))
    return op("Mul", x, builder.store_intermediate(op("Reciprocal", op("Sqrt", op("Add", variance, epsilon)))))


def _build_affine(builder: DecompositionBuilder, x: ir.Value, scale: ir.Value, bias: ir.Value | None) -> ir.Value:
    scaled = builder.add_op("Mul", x, scale)
    return scaled if bias is None else builder.add_op("Add", scaled, bias)


def decompose_rms_norm(builder: DecompositionBuilder) -> Outputs:
    """RMSNormalization and SimplifiedLayerNormalization."""
    axis = builder.get_attribute("axis", -1)
    axes = range(axis, 0 if axis < 0 else builder.get_input_rank(0))
    normalized = build_rms_norm(builder, builder.get_input(0), builder.get_attribute("epsilon", _DEFAULT_EPSILON), axes)
    return [builder.add_op("Mul", normalized, builder.get_input(1))]


def decompose_skip_norm(builder: DecompositionBuilder) -> Outputs:
    """SkipLayerNormalization and SkipSimplifiedLayerNormalization."""
    is_centered = builder.node.op_type == "SkipLayerNormalization"
    total = builder.add_bias(builder.get_input(0), builder.get_input(1))
    total = builder.add_bias(total, builder.find_input(4 if is_centered else 3))
    epsilon = builder.get_attribute("epsilon", _DEFAULT_BERT_EPSILON)
    normalized = _build_one_pass_norm(builder, total, epsilon, is_centered=is_centered)
    beta = builder.find_input(3) if is_centered else None
    return [_build_affine(builder, normalized, builder.get_input(2), beta), None, None, total]


def decompose_two_pass_layer_norm(builder: DecompositionBuilder) -> Outputs:
    """LayerNormalization and SkipLayerNormalization, with the variance of the centered input, which does not cancel."""
    op, x, is_skip = builder.add_op, builder.get_input(0), builder.node.op_type == "SkipLayerNormalization"
    if is_skip:
        x = builder.add_bias(builder.add_bias(x, builder.get_input(1)), builder.find_input(4))
    axis = builder.get_attribute("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else builder.get_input_rank(0)))
    mean = builder.add_list_op("ReduceMean", x, axes=axes)
    centered = op("Sub", x, mean)
    variance = builder.add_list_op("ReduceMean", op("Mul", centered, centered), axes=axes)
    epsilon = builder.get_attribute("epsilon", _DEFAULT_BERT_EPSILON if is_skip else _DEFAULT_EPSILON)
    inverse = op("Reciprocal", op("Sqrt", op("Add", variance, epsilon)))
    scale, bias = builder.get_input(1 + is_skip), builder.find_input(2 + is_skip)
    return [_build_affine(builder, op("Mul", centered, inverse), scale, bias), mean, inverse, x]


def decompose_embed_layer_norm(builder: DecompositionBuilder) -> Outputs:
    op, token_ids = builder.add_op, builder.get_input(0)
    positions = builder.find_input(8) or builder.add_range(builder.add_size(token_ids, 1))
    total = builder.add_bias(
        op("Gather", builder.get_input(2), token_ids), op("Gather", builder.get_input(3), positions)
    )
    if (segment_ids := builder.find_input(1)) is not None:
        total = builder.add_bias(total, op("Gather", builder.get_input(4), segment_ids))
    normalized = _build_layer_norm(builder, total, builder.get_attribute("epsilon", _DEFAULT_BERT_EPSILON))
    mask = builder.find_input(7) or op("Sub", token_ids, token_ids)
    is_token = builder.add_cast(op("Equal", builder.add_cast(mask, ir.DataType.INT64), 1), ir.DataType.INT32)
    lengths = builder.add_list_op("ReduceSum", is_token, axes=[1], keepdims=0)
    return [_build_affine(builder, normalized, builder.get_input(5), builder.get_input(6)), lengths, total]


def decompose_group_norm(builder: DecompositionBuilder) -> Outputs:
    """GroupNorm and SkipGroupNorm, on a tensor of rank 4."""
    op, total, is_channels_last = builder.add_op, builder.get_input(0), builder.get_attribute("channels_last", 1)
    channel_shape = [-1] if is_channels_last else [-1, 1, 1]

    def find_channel_input(index: int) -> ir.Value | None:
        return (value := builder.find_input(index)) and op("Reshape", value, channel_shape)

    if (skip := builder.find_input(3)) is not None:
        if builder.get_input_rank(3, default=4) == 2:
            skip = builder.add_unsqueeze(skip, *((1, 2) if is_channels_last else (2, 3)))
        total = builder.add_bias(builder.add_bias(total, skip), find_channel_input(4))
    x = op("Transpose", total, perm=[0, 3, 1, 2]) if is_channels_last else total
    groups = op("Reshape", x, [0, builder.get_attribute("groups"), -1])
    normalized = _build_layer_norm(builder, groups, builder.get_attribute("epsilon", _DEFAULT_EPSILON))
    normalized = op("Reshape", normalized, op("Shape", x))
    if is_channels_last:
        normalized = op("Transpose", normalized, perm=[0, 2, 3, 1])
    result = op("Add", op("Mul", normalized, find_channel_input(1)), find_channel_input(2))
    return [op("Mul", result, op("Sigmoid", result)) if builder.get_attribute("activation") else result, total]

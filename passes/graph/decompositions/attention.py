"""Decompositions of the attention operators. Heads have the layout `[batch, head, sequence, head_size]`."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from .. import traversal
from ..builder import Operand
from ..failure import MatchFailure
from .builder import DecompositionBuilder, Outputs
from .normalization import build_rms_norm
from .rotary import build_positions, build_rotation

_LOWEST = float(np.finfo(np.float32).min)
_DEFAULT_MASK_FILTER_VALUE = -10000.0
_DEFAULT_QK_NORM_EPSILON = 1e-6


def _build_scores(builder: DecompositionBuilder, query: ir.Value, key: ir.Value, bias: ir.Value | None) -> ir.Value:
    """Kernels scale the product in fp32 and store the scores in the node's type, unless they are flash kernels."""
    op = builder.add_op
    scale = builder.get_attribute("scale") or op("Reciprocal", op("Sqrt", builder.add_cast(builder.add_size(query, 3))))
    product = op("MatMul", query, op("Transpose", _repeat_heads(builder, key, query), perm=[0, 1, 3, 2]))
    scores = builder.store_intermediate(op("Mul", product, scale))
    if softcap := builder.get_attribute("softcap"):
        scores = op("Mul", op("Tanh", op("Div", scores, softcap)), softcap)
    return scores if bias is None else builder.store_intermediate(op("Add", scores, bias), check_range=False)


def _repeat_heads(builder: DecompositionBuilder, heads: ir.Value, like: ir.Value) -> ir.Value:
    """Repeat each key or value head for its group of query heads, whose count `like` has on axis 1."""
    if builder.node.domain != "" and builder.get_attribute("kv_num_heads") in (
        None,
        builder.get_attribute("num_heads"),
    ):
        return heads
    op, head_count = builder.add_op, builder.add_size(like, 1)
    group_size = op("Div", head_count, builder.add_size(heads, 1))
    return op("Gather", heads, op("Div", builder.add_range(head_count), group_size), axis=1)


def _build_weighted_sum(builder: DecompositionBuilder, probabilities: ir.Value, value: ir.Value) -> ir.Value:
    probabilities = builder.store_intermediate(probabilities, check_range=False)
    product = builder.add_op("MatMul", probabilities, _repeat_heads(builder, value, probabilities))
    return builder.store_intermediate(product, check_range=False)


def _build_distances(builder: DecompositionBuilder, query: ir.Value, key: ir.Value, offset: Operand) -> ir.Value:
    """Return how far each key lies before each query, if the first query is at the position `offset`."""
    query_indices, key_indices = (builder.add_range(builder.add_size(heads, 2)) for heads in (query, key))
    query_positions = builder.add_op("Add", builder.add_unsqueeze(query_indices, 1), offset)
    return builder.add_op("Sub", query_positions, key_indices)


def _append_to_cache(builder: DecompositionBuilder, past: ir.Value | None, heads: ir.Value) -> ir.Value:
    return heads if past is None else builder.add_op("Concat", past, heads, axis=2)


def _build_key_mask(builder: DecompositionBuilder, index: int, key: ir.Value) -> ir.Value:
    """Return where the integer mask at input `index` keeps a key."""
    op, rank = builder.add_op, builder.get_input_rank(index)
    mask = builder.add_cast(builder.get_input(index), ir.DataType.INT64)
    if rank > 1:
        mask = op("Greater", mask, 0)
        return builder.add_unsqueeze(mask, *range(1, 5 - rank)) if rank < 4 else mask
    # A vector starts with the end of each row. If its size is twice the batch size, the starts follow.
    batch_size, positions = builder.add_size(key, 0), builder.add_range(builder.add_size(key, 2))
    has_starts = builder.add_cast(op("Equal", op("Size", mask), op("Mul", batch_size, 2)), ir.DataType.INT64)
    starts = op("Mul", builder.add_slice(mask, 0, op("Neg", batch_size)), has_starts)
    starts, ends = (
        builder.add_unsqueeze(each, 1, 2, 3) for each in (starts, builder.add_slice(mask, 0, 0, batch_size))
    )
    return op("And", op("Not", op("Less", positions, starts)), op("Less", positions, ends))


def _build_multi_head_attention(
    builder: DecompositionBuilder, heads: Sequence[ir.Value], past: Sequence[ir.Value | None], mask_index: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The part that the contrib Attention and MultiHeadAttention share. Returns the output and the present cache."""
    op, query = builder.add_op, heads[0]
    key, value = (_append_to_cache(builder, *pair) for pair in zip(past, heads[1:], strict=True))
    scores = _build_scores(builder, query, key, builder.find_input(5))
    if traversal.get_optional_input(builder.node, mask_index) is not None:
        filter_value = builder.get_attribute("mask_filter_value", _DEFAULT_MASK_FILTER_VALUE)
        scores = op("Add", scores, op("Where", _build_key_mask(builder, mask_index, key), 0.0, filter_value))
    if builder.get_attribute("unidirectional"):
        distances = _build_distances(builder, query, key, 0 if past[0] is None else builder.add_size(past[0], 2))
        # A single query attends to every key.
        is_future = op("And", op("Less", distances, 0), op("Greater", builder.add_size(query, 2), 1))
        scores = op("Where", is_future, _LOWEST, scores)
    return builder.merge_heads(_build_weighted_sum(builder, op("Softmax", scores, axis=3), value)), key, value


def _build_packed_projection(builder: DecompositionBuilder) -> list[ir.Value]:
    """Return the query, key and value that a contrib Attention projects, each `[batch, sequence, hidden]`."""
    op = builder.add_op
    product = builder.store_intermediate(op("MatMul", builder.get_input(0), builder.get_input(1)))
    packed, sizes = builder.add_bias(product, builder.find_input(2)), builder.get_attribute("qkv_hidden_sizes")
    return builder.split_last_axis(packed, list(sizes) if sizes else 3)


def decompose_contrib_attention(builder: DecompositionBuilder) -> Outputs:
    builder.reject_features((6,), "do_rotary", "past_present_share_buffer")
    heads = [
        builder.split_heads(part, builder.get_attribute("num_heads")) for part in _build_packed_projection(builder)
    ]
    stacked = builder.find_input(4)
    past = [stacked and builder.add_op("Gather", stacked, index) for index in range(2)]
    output, *present = _build_multi_head_attention(builder, heads, past, mask_index=3)
    return [output, builder.add_op("Concat", *(builder.add_unsqueeze(each, 0) for each in present), axis=0)]


def extract_attention_projection(builder: DecompositionBuilder) -> Outputs:
    """Express a contrib Attention as its projection followed by a MultiHeadAttention."""
    builder.reject_features((4, 6), "do_rotary")
    node, mask = builder.node, builder.find_input(3)
    if mask is not None and builder.get_input_rank(3) not in (2, 3) and not _is_length_vector(mask, node.inputs[0]):
        raise MatchFailure(t"MultiHeadAttention does not take the form of {mask}")
    names = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    attributes = {name: builder.get_attribute(name) for name in names}
    inputs = [*_build_packed_projection(builder), None, mask, builder.find_input(5)]
    return [builder.add_op("MultiHeadAttention", *inputs, domain=node.domain, **attributes)]


def _is_length_vector(mask: ir.Value, data: ir.Value | None) -> bool:
    """Return whether `mask` is known to have one element for each batch entry of `data`."""
    if mask.shape is None or data is None or data.shape is None:
        return False
    return len(mask.shape) == 1 and not mask.shape.is_unknown_dim(0) and mask.shape[0] == data.shape[0]


def decompose_multi_head_attention(builder: DecompositionBuilder) -> Outputs:
    builder.reject_features((8, 9))
    op, bias = builder.add_op, builder.find_input(3)
    *parts, last = filter(None, map(builder.find_input, range(3)))
    # If the key or the value is omitted, the last of these inputs packs the others on axis 3.
    unpacked = (op("Reshape", op("Gather", last, index, axis=3), [0, 0, -1]) for index in range(3 - len(parts)))
    has_split_keys = len(parts) == 2 and builder.get_input_rank(1, default=3) == 4
    heads = [*parts, last] if len(parts) == 2 else [*parts, *unpacked]
    hidden_size = builder.add_size(heads[0], 2)
    for index, part in enumerate(heads[: 1 if has_split_keys else 3]):
        start = op("Mul", hidden_size, index)
        part_bias = bias and builder.add_slice(bias, 0, start, op("Add", start, builder.add_size(part, 2)))
        heads[index] = builder.split_heads(builder.add_bias(part, part_bias), builder.get_attribute("num_heads"))
    return [*_build_multi_head_attention(builder, heads, [builder.find_input(6), builder.find_input(7)], mask_index=4)]


def decompose_standard_attention(builder: DecompositionBuilder) -> Outputs:
    op, heads = builder.add_op, [builder.get_input(index) for index in range(3)]
    head_counts = [builder.get_attribute(f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
    if is_flat := builder.get_input_rank(0, default=3 if head_counts[0] else 4) == 3:
        heads = list(map(builder.split_heads, heads, head_counts, strict=True))
    query, past_key = heads[0], builder.find_input(4)
    key, value = (
        _append_to_cache(builder, past_key, heads[1]),
        _append_to_cache(builder, builder.find_input(5), heads[2]),
    )
    key_count, bias = builder.add_size(key, 2), builder.find_input(3)
    key_indices = builder.add_range(key_count)
    offset: Operand = 0 if past_key is None else builder.add_size(past_key, 2)
    conditions = []
    if bias is not None:
        is_boolean, width = bias.dtype == ir.DataType.BOOL, builder.add_size(bias, -1)
        # A mask that is narrower than the keys hides the remaining ones.
        conditions.append(op("Less", key_indices, width))
        bias = op("Gather", bias, op("Mod", key_indices, width), axis=-1)
        conditions.append(bias if is_boolean else op("Greater", bias, -math.inf))
        bias = None if is_boolean else bias
    if (lengths := builder.find_input(6)) is not None:
        lengths = builder.add_unsqueeze(lengths, 1, 2, 3)
        conditions.append(op("Less", key_indices, lengths))
        offset = op("Sub", lengths, builder.add_size(query, 2))
    distances = _build_distances(builder, query, key, offset)
    if (right := 0 if builder.get_attribute("is_causal") else builder.get_attribute("right_window_size", -1)) >= 0:
        conditions.append(op("Greater", distances, -right - 1))
    if (left := builder.get_attribute("left_window_size", -1)) >= 0:
        conditions.append(op("Less", distances, left + 1))
    scores = _build_scores(builder, query, key, bias)
    if conditions:  # A query with no visible key gives zeros.
        is_visible = reduce(lambda first, second: op("And", first, second), conditions)
        probabilities = op("Where", is_visible, op("Softmax", op("Where", is_visible, scores, -math.inf), axis=3), 0.0)
    else:
        probabilities = op("Softmax", scores, axis=3)
    output = _build_weighted_sum(builder, probabilities, value)
    return [builder.merge_heads(output) if is_flat else output, key, value]


def _write_to_cache(
    builder: DecompositionBuilder, past: ir.Value | None, heads: ir.Value, offsets: ir.Value, total_length: ir.Value
) -> ir.Value:
    """Return a cache whose rows have `offsets` entries of `past`, then `heads`, then zeros. It never shrinks."""
    if past is None:
        return heads
    op, capacity, new_length = builder.add_op, builder.add_size(past, 2), builder.add_size(heads, 2)
    length = op("Where", op("Less", capacity, total_length), total_length, capacity)
    positions = builder.add_unsqueeze(builder.add_range(length), 1)
    is_written = op("Less", positions, op("Add", offsets, new_length))
    new_indices = op("Where", is_written, op("Add", op("Sub", positions, offsets), capacity), 0)
    indices = op("Where", op("Less", positions, offsets), positions, new_indices)
    row_shape = op("Concat", [1], builder.add_size(heads, 1), [1], builder.add_size(heads, 3), axis=0)
    entries = op("GatherElements", _append_to_cache(builder, past, heads), op("Expand", indices, row_shape), axis=2)
    return op("Where", is_written, entries, 0.0)


def _build_grouped_heads(builder: DecompositionBuilder) -> list[ir.Value]:
    """Return the query, key and value heads of a GroupQueryAttention, after its optional RMS norms."""
    query_count, kv_count = builder.get_attribute("num_heads"), builder.get_attribute("kv_num_heads")
    if traversal.get_optional_input(builder.node, 1) is None:
        bounds = [0, query_count, query_count + kv_count, query_count + 2 * kv_count]
        packed = builder.split_heads(builder.get_input(0), bounds[-1])
        heads = [builder.add_slice(packed, 1, *bounds[index : index + 2]) for index in range(3)]
    else:
        heads = [
            builder.split_heads(builder.get_input(index), kv_count if index else query_count) for index in range(3)
        ]
    shared_epsilon = builder.get_attribute("qk_norm_epsilon", _DEFAULT_QK_NORM_EPSILON)
    for index, kind in enumerate("qk"):
        if (weight := builder.find_input(14 + index)) is not None:
            epsilon = builder.get_attribute(f"{kind}_norm_epsilon", shared_epsilon)
            heads[index] = builder.add_op("Mul", build_rms_norm(builder, heads[index], epsilon), weight)
    return heads


def decompose_group_query_attention(builder: DecompositionBuilder) -> Outputs:
    builder.reject_features((12, 13, 16), "sliding_window_cache")
    op, (query, key, value) = builder.add_op, _build_grouped_heads(builder)
    query_length = builder.add_size(query, 2)
    lengths = op("Add", op("Reshape", builder.add_cast(builder.get_input(5), ir.DataType.INT64), [-1, 1, 1, 1]), 1)
    total_length = op("Reshape", builder.add_cast(builder.get_input(6), ir.DataType.INT64), [1])
    # A prompt starts at position 0 and is padded on the right. Later tokens end at the length of their row.
    is_prompt = op("Equal", query_length, total_length)
    offsets = op("Where", is_prompt, 0, op("Sub", lengths, query_length))
    if builder.get_attribute("do_rotary"):
        positions = op("Add", op("Reshape", offsets, [-1, 1]), builder.add_range(query_length))
        if (position_ids := builder.find_input(9)) is not None:
            first_position = builder.add_slice(op("Reshape", position_ids, [-1]), 0, 0, 1)
            positions = op("Where", is_prompt, build_positions(builder, first_position, query_length), position_ids)
        cos, sin = (op("Gather", builder.get_input(index), positions) for index in (7, 8))
        is_interleaved = builder.get_attribute("rotary_interleaved", 0)
        rotated = (build_rotation(builder, heads, cos, sin, is_interleaved=is_interleaved) for heads in (query, key))
        query, key = map(builder.store_intermediate, rotated)
    key = _write_to_cache(builder, builder.find_input(3), key, offsets, total_length)
    value = _write_to_cache(builder, builder.find_input(4), value, offsets, total_length)
    key_count = builder.add_size(key, 2)
    key_indices, ends = builder.add_range(key_count), lengths
    if builder.get_attribute("causal", 1):
        causal_ends = op("Add", builder.add_unsqueeze(builder.add_range(query_length), 1), op("Add", offsets, 1))
        ends = op("Where", op("Less", causal_ends, lengths), causal_ends, lengths)
    is_visible = op("Less", key_indices, ends)
    if (window_size := builder.get_attribute("local_window_size", -1)) >= 0:
        is_visible = op("And", is_visible, op("Greater", key_indices, op("Sub", ends, window_size + 1)))
    if (bias := builder.find_input(10)) is not None:  # A preallocated cache is wider than the bias.
        bias = op("Gather", bias, op("Mod", key_indices, builder.add_size(bias, 3)), axis=3)
    scores = op("Where", is_visible, _build_scores(builder, query, key, bias), -math.inf)
    sink = builder.find_input(11)
    if sink is None and builder.get_attribute("smooth_softmax") != 1:
        probabilities = op("Softmax", scores, axis=3)
    else:  # The sink is one more score, with no value.
        column_shape = op("Concat", builder.add_slice(op("Shape", scores), 0, 0, 3), [1], axis=0)
        column = op("Expand", 0.0 if sink is None else builder.add_unsqueeze(sink, 1, 2), column_shape)
        probabilities = builder.add_slice(op("Softmax", op("Concat", scores, column, axis=3), axis=3), 3, 0, key_count)
    return [builder.merge_heads(_build_weighted_sum(builder, probabilities, value)), key, value]

"""Decompositions of RotaryEmbedding in both domains."""

import onnx_ir as ir

from .builder import DecompositionBuilder, Outputs


def build_rotation(
    builder: DecompositionBuilder, heads: ir.Value, cos: ir.Value, sin: ir.Value, *, is_interleaved: bool
) -> ir.Value:
    """Rotate the leading channels of `[batch, head, sequence, head_size]` by `[batch, sequence, pair]` tables."""
    op, pair_count = builder.add_op, builder.add_size(cos, -1)
    width = op("Mul", pair_count, 2)
    if is_interleaved:
        real, imaginary = (op("Slice", heads, [start], width, [3], [2]) for start in (0, 1))
    else:
        real, imaginary = builder.add_slice(heads, 3, 0, pair_count), builder.add_slice(heads, 3, pair_count, width)
    cos, sin = builder.add_unsqueeze(cos, 1), builder.add_unsqueeze(sin, 1)
    parts = [
        op("Sub", op("Mul", real, cos), op("Mul", imaginary, sin)),
        op("Add", op("Mul", real, sin), op("Mul", imaginary, cos)),
    ]
    if is_interleaved:
        parts = [
            op("Reshape", op("Concat", *(builder.add_unsqueeze(part, 4) for part in parts), axis=4), [0, 0, 0, -1])
        ]
    return op("Concat", *parts, builder.add_slice(heads, 3, width), axis=3)


def build_positions(builder: DecompositionBuilder, position_ids: ir.Value, length: ir.Value) -> ir.Value:
    """Return `[batch or 1, length]` positions. A `position_ids` of one element is the position of the first token."""
    op = builder.add_op
    is_offset = builder.add_cast(op("Equal", op("Size", position_ids), 1), ir.DataType.INT64)
    return op("Add", position_ids, builder.add_unsqueeze(op("Mul", builder.add_range(length), is_offset), 0))


def decompose_rotary_embedding(builder: DecompositionBuilder) -> Outputs:
    builder.reject_features((), "is_packed_batching")
    op, x, is_contrib = builder.add_op, builder.get_input(0), builder.node.domain != ""
    tables = [builder.get_input(index) for index in ((2, 3) if is_contrib else (1, 2))]
    positions = builder.find_input(1 if is_contrib else 3)
    if is_contrib:
        positions = build_positions(builder, builder.get_input(1), builder.add_size(x, -2))
    if width := builder.get_attribute("rotary_embedding_dim", 0):
        tables = [builder.add_slice(table, -1, 0, width // 2) for table in tables]
    cos, sin = (table if positions is None else op("Gather", table, positions) for table in tables)
    is_flat, heads = builder.get_input_rank(0) == 3, x
    if is_flat and (head_count := builder.get_attribute("num_heads")):
        heads = builder.split_heads(x, head_count)
    elif is_flat:
        head_shape = op("Concat", [0, 0, -1], op("Mul", builder.add_size(cos, -1), 2), axis=0)
        heads = op("Transpose", op("Reshape", x, head_shape), perm=[0, 2, 1, 3])
    rotated = build_rotation(builder, heads, cos, sin, is_interleaved=builder.get_attribute("interleaved", 0))
    return [builder.merge_heads(rotated) if is_flat else rotated]

"""Output shapes of the attention, embedding and skip norm operators, which ONNX's inference lacks or loses."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from .traversal import get_optional_input

type Sizes[T] = Sequence[T | int | None]
"""A shape in the caller's type of dimension, with None for an unknown size."""


def infer_fused_shapes[T](node: ir.Node, get_shape: Callable[[ir.Value], Sizes[T] | None]) -> dict[ir.Value, Sizes[T]]:
    """Return the shape of each output of `node` whose rank is known. The result is empty for other operators."""

    if node.domain != "com.microsoft" and node.op_type != "Attention":
        return {}

    def get_sizes(index: int) -> Sizes[T]:
        return ((value := get_optional_input(node, index)) and get_shape(value)) or ()

    def get_size(index: int, axis: int) -> T | int | None:
        return sizes[axis] if len(sizes := get_sizes(index)) > axis else None

    def get_count(name: str) -> int:
        return node.attributes.get_int(name, 0)

    def scale_size(size: T | int | None, numerator: int, denominator: int) -> int | None:
        return size * numerator // denominator if isinstance(size, int) and denominator else None

    tokens, head_count, kv_count = (get_size(0, 0), get_size(0, 1)), get_count("num_heads"), get_count("kv_num_heads")
    cache = (tokens[0], kv_count or head_count or None, None, None)
    shapes: list[Sizes[T]]
    match node.domain, node.op_type:
        case "com.microsoft", "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            shapes = [get_sizes(0), (), (), get_sizes(0)]
        case "com.microsoft", "EmbedLayerNormalization":
            shapes = [(*tokens, get_size(2, 1)), tokens[:1], (*tokens, get_size(2, 1))]
        case "com.microsoft", "Attention":
            sizes = node.attributes.get_ints("qkv_hidden_sizes")
            shapes = [(*tokens, sizes[-1] if sizes else scale_size(get_size(1, 1), 1, 3)), (2, *cache)]
        case "com.microsoft", "MultiHeadAttention":
            width = get_size(2, 2) if len(get_sizes(2)) == 3 else scale_size(get_size(2, 3), head_count, 1)
            shapes = [(*tokens, width), cache, cache]
        case "com.microsoft", "GroupQueryAttention":
            packed_count = head_count + (2 * kv_count if get_optional_input(node, 1) is None else 0)
            shapes = [(*tokens, scale_size(get_size(0, 2), head_count, packed_count)), cache, cache]
        case "", "Attention" if len(get_sizes(0)) == 4:
            shapes = [(*get_sizes(0)[:3], get_size(2, 3)), cache, cache]
        case "", "Attention" if len(get_sizes(0)) == 3:
            shapes = [(*tokens, scale_size(get_size(2, 2), get_count("q_num_heads"), kv_count)), cache, cache]
        case _:
            shapes = []
    return {value: shape for value, shape in zip(node.outputs, shapes, strict=False) if shape}

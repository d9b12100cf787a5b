"""Express fused operators in standard ones, with the arithmetic of ONNX Runtime's kernels.

A decomposition lets the CPU evaluate an operator for which it has no kernel, and exposes the intermediate values that
a device kernel keeps in reduced precision. Every function here expects an annotated model.
"""

from collections.abc import Callable

import onnx_ir as ir

from .. import inference, traversal
from ..builder import NodeBuilder, get_graph
from ..failure import MatchFailure
from ..inlining import create_inlined_copy
from . import activations, attention, rotary
from . import normalization as normalization
from .builder import REDUCED_FLOAT_TYPES, DecompositionBuilder, Outputs, StoreHook

type _Decomposition = Callable[[DecompositionBuilder], Outputs]

_MIN_OPSET = 11
_CONTRIB = "com.microsoft"

_DECOMPOSITIONS: dict[tuple[str, str], _Decomposition] = {
    ("", "Attention"): attention.decompose_standard_attention,
    ("", "Gelu"): activations.decompose_gelu,
    ("", "RMSNormalization"): normalization.decompose_rms_norm,
    ("", "RotaryEmbedding"): rotary.decompose_rotary_embedding,
    ("", "SimplifiedLayerNormalization"): normalization.decompose_rms_norm,
    (_CONTRIB, "Attention"): attention.decompose_contrib_attention,
    (_CONTRIB, "BiasAdd"): activations.decompose_bias_add,
    (_CONTRIB, "BiasGelu"): activations.decompose_gelu,
    (_CONTRIB, "BiasSplitGelu"): activations.decompose_bias_split_gelu,
    (_CONTRIB, "EmbedLayerNormalization"): normalization.decompose_embed_layer_norm,
    (_CONTRIB, "FastGelu"): activations.decompose_gelu,
    (_CONTRIB, "Gelu"): activations.decompose_gelu,
    (_CONTRIB, "GemmFastGelu"): activations.decompose_gemm_fast_gelu,
    (_CONTRIB, "GroupNorm"): normalization.decompose_group_norm,
    (_CONTRIB, "GroupQueryAttention"): attention.decompose_group_query_attention,
    (_CONTRIB, "MultiHeadAttention"): attention.decompose_multi_head_attention,
    (_CONTRIB, "QuickGelu"): activations.decompose_quick_gelu,
    (_CONTRIB, "RotaryEmbedding"): rotary.decompose_rotary_embedding,
    (_CONTRIB, "SkipGroupNorm"): normalization.decompose_group_norm,
    (_CONTRIB, "SkipLayerNormalization"): normalization.decompose_skip_norm,
    (_CONTRIB, "SkipSimplifiedLayerNormalization"): normalization.decompose_skip_norm,
}
_DEVICE_ONLY_OPS = ("BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "SkipGroupNorm")


def has_decomposition(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _DECOMPOSITIONS


def find_intermediates(node: ir.Node, builder: NodeBuilder) -> list[ir.Value]:
    """Build and return the values inside `node` that can overflow although its inputs and outputs are in range."""
    intermediates, start = [], len(builder.nodes)

    def record_intermediate(value: ir.Value, check_range: bool) -> ir.Value:
        intermediates.extend([value] if check_range else [])
        return value

    is_decomposed = decompose_node(node, builder, record_intermediate)
    builder.discard_unused_nodes(intermediates if is_decomposed else (), start)
    return intermediates if is_decomposed else []


def decompose_node(
    node: ir.Node, builder: NodeBuilder, on_store: StoreHook | None = None, decomposition: _Decomposition | None = None
) -> Outputs:
    """Append the decomposition of `node` to `builder`, and return its outputs in fp32.

    The result is empty if `node` has no decomposition. The caller discards the nodes that it does not need.
    """
    decomposition = decomposition or _DECOMPOSITIONS.get((node.domain, node.op_type))
    if decomposition is None or builder.opset < _MIN_OPSET or node.outputs[0].dtype == ir.DataType.DOUBLE:
        return []
    try:
        return decomposition(DecompositionBuilder(node, builder, on_store))
    except MatchFailure:
        return []


def decompose_nodes(model: ir.Model, nodes: list[ir.Node], decomposition: _Decomposition | None = None) -> int:
    """Replace each of `nodes` whose decomposition has all its live outputs, and return how many were replaced."""
    names, replaced_count = traversal.NameGenerator(model), 0
    for node in nodes:
        with NodeBuilder(names, model.opset_imports.get("", 0), node.name) as builder:
            results = dict(zip(node.outputs, decompose_node(node, builder, None, decomposition), strict=False))
            live = [value for value in node.outputs if value.uses() or value.is_graph_output()]
            if not live or not all(map(results.get, live)):
                continue
            copies = {old: _add_output_copy(builder, old, results[old]) for old in live}
            builder.discard_unused_nodes(copies.values())
            builder.insert_nodes(node)
            ir.convenience.replace_all_uses_with(live, list(copies.values()), replace_graph_outputs=True)
            get_graph(node).remove(node, safe=True)
            for old, new in copies.items():
                new.name, new.type, new.shape = old.name, old.type, old.shape
            replaced_count += 1
    return replaced_count


def _add_output_copy(builder: NodeBuilder, output: ir.Value, result: ir.Value | None) -> ir.Value:
    """Return `result` in the type of `output`, as a value of its own that can take over the name."""
    if output.dtype in REDUCED_FLOAT_TYPES:
        return builder.add_op("Cast", result, to=int(output.dtype))
    is_new = result is not None and result.producer() in builder.nodes
    return result if result is not None and is_new else builder.add_op("Identity", result)


def lacks_cpu_kernel(node: ir.Node) -> bool:
    if node.domain == _CONTRIB and node.op_type == "MultiHeadAttention":  # The CPU takes no packed inputs.
        return traversal.get_optional_input(node, 2) is None
    return node.domain == _CONTRIB and node.op_type in _DEVICE_ONLY_OPS


def create_cpu_model(model: ir.Model) -> ir.Model:
    """Return `model`, or a copy in which the fused nodes that have no CPU kernel are decomposed."""
    nodes = (node for graph in traversal.get_root_graphs(model) for node in traversal.iter_nodes(graph))
    if not any(map(lacks_cpu_kernel, nodes)):
        return model
    model = create_inlined_copy(model)
    inference.annotate_model(model)
    decompose_nodes(model, list(filter(lacks_cpu_kernel, traversal.iter_nodes(model.graph))))
    return model


def extract_projections(model: ir.Model, is_selected: Callable[[ir.Node], bool]) -> None:
    """Move the weight product inside each selected fused node to a MatMul, so that it can be quantized."""
    nodes = [node for node in traversal.iter_nodes(model.graph) if node.domain == _CONTRIB and is_selected(node)]
    attention_nodes = [node for node in nodes if node.op_type == "Attention"]
    replaced_count = decompose_nodes(model, attention_nodes, attention.extract_attention_projection)
    remaining = [node for node in nodes if node.graph is not None and node.op_type in ("Attention", "GemmFastGelu")]
    if replaced_count + decompose_nodes(model, remaining):
        inference.annotate_model(model)

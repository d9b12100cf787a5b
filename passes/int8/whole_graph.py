"""Quantize every node that has an integer kernel, as NPUs need, with 8 or 16 bits for each."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import operators, traversal
from ..precision.operators import get_known_op_type, get_node_name, is_fp32, iter_fp32_inputs
from ..precision.value_provenance import compute_provenances, is_data_dependent
from .layers import QuantizableLayer
from .regions import StaticRegion, get_fused_output, is_data_movement

_SELECTION_OPS = ("Expand", "Gather", "GatherElements", "Identity", "SpaceToDepth", "Split", "Tile")
_PARAMETERIZED_OPS = frozenset({"Clip", "Pad", "Resize"})
"""Their other float inputs are parameters, which providers read unquantized."""
_COMPUTE_OPS = _PARAMETERIZED_OPS | frozenset(
    """Abs Add AveragePool Concat Cos Div Einsum Elu Erf Exp Gelu GlobalAveragePool GlobalMaxPool GroupNormalization
    HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MatMul Max
    Min Mul Neg Pow PRelu ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu RMSNormalization Sigmoid Sin Softmax
    Softplus Sqrt Sub Tanh Where""".split()  # noqa: SIM905
)


def preserves_scale(node: ir.Node | None) -> bool:
    """Return whether the outputs of `node` have only elements of its first input, and so share its parameters."""
    return node is not None and (is_data_movement(node) or traversal.is_op(node, *_SELECTION_OPS))


def find_scale_source(value: ir.Value, region: StaticRegion) -> ir.Value:
    """Return the value whose quantization parameters `value` shares, which may be `value` itself."""
    while (producer := region.results.get(value)) is not None and preserves_scale(producer):
        value = traversal.get_required_input(producer, 0)
    return value


def find_symmetric_values(region: StaticRegion) -> set[ir.Value]:
    """Return the sources of the right operands of activation products. QNN reduces an asymmetric one to 8 bits."""
    products = (
        node for node, indices in region.operands.items() if 1 in indices and node.op_type in ("Einsum", "MatMul")
    )
    return {find_scale_source(traversal.get_required_input(node, 1), region) for node in products}


def find_whole_region(
    graph: ir.Graph,
    layers: Sequence[QuantizableLayer],
    excluded_nodes: Collection[ir.Node],
    target: TargetCapabilities,
) -> StaticRegion:
    """Return `layers` with every other node of `graph` that `target` runs on quantized values."""
    layer_nodes, provenances = {layer.node for layer in layers}, compute_provenances(graph)
    operands: dict[ir.Node, Sequence[int]] = {}
    for node in graph:
        if node in layer_nodes:
            operands[node] = (0,)
        elif (
            node not in excluded_nodes
            and (indices := _get_operand_indices(node))
            and is_data_dependent(node.outputs[0], provenances)
            and all(reason.code == "dynamic_shape" for reason in target.find_unsupported_reasons(node))
        ):
            operands[node] = indices
    unfused = StaticRegion(operands, {value: node for node in operands for value in node.outputs if value.name})
    # A Relu is implemented by a zero point at the lowest level, which a symmetric value does not have.
    unfusable = {*excluded_nodes, *(unfused.results.get(value) for value in find_symmetric_values(unfused))}
    results: dict[ir.Value, ir.Node] = {}
    for node in list(operands):
        if node in operands:
            result = node.outputs[0] if preserves_scale(node) else get_fused_output(node, unfusable)
            if (activation := result.producer()) is not node and activation is not None:
                operands.pop(activation, None)
            results |= {value: node for value in (result, *node.outputs[1:]) if value.name}
    return StaticRegion(operands, results)


def group_region_nodes(region: StaticRegion, layer_groups: dict[ir.Node, str]) -> dict[ir.Node, str]:
    """Return the group name of each node of `region`. The layers have theirs in `layer_groups`.

    A node that shares the scale of its input joins the producer. Another joins its latest predecessor, unless one of
    them is a product.
    """
    groups: dict[ir.Node, str] = {}
    start_indices: dict[str, int] = defaultdict(int)
    products = {*layer_groups.values()}
    for index, node in enumerate(region.operands):
        producers = filter(None, map(region.results.get, region.get_operand_values(node)))
        latest = max((groups[producer] for producer in producers), key=start_indices.__getitem__, default=None)
        is_product = node.op_type in ("Einsum", *operators.MATMUL_OPS)
        if node in layer_groups or is_product:
            products.add(name := layer_groups.get(node) or get_node_name(node))
        else:
            name = latest if latest and (preserves_scale(node) or latest not in products) else get_node_name(node)
        groups[node] = name
        start_indices.setdefault(name, index)
    return groups


def _get_operand_indices(node: ir.Node) -> Sequence[int]:
    """Return the inputs to quantize, or nothing if `node` has no quantized form."""
    outputs = [value for value in node.outputs if value.name]
    if not outputs or not all(map(is_fp32, outputs)):
        return ()
    if preserves_scale(node):
        return (0,)
    op_type = get_known_op_type(node)
    if op_type not in _COMPUTE_OPS or len(outputs) > 1:
        return ()
    return (0,) if op_type in _PARAMETERIZED_OPS else tuple(index for index, _ in iter_fp32_inputs(node))

"""Propagate `ValueInfo` from the inputs of each node to its outputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from . import kernels, lazy_tensors, operators, shape_rules, traversal
from .dimensions import Dimension, Shape
from .failure import MatchFailure
from .fused_shapes import infer_fused_shapes
from .onnx_inference import infer_output_types
from .value_analysis import (
    INDEX_TYPES,
    MAX_EVALUATED_BYTES,
    ValueAnalysis,
    ValueInfo,
    get_attribute,
    get_declared_dtype,
)

_MAX_SYMBOLIC_ELEMENTS = 64
_MAX_FIXED_POINT_ITERATIONS = 3

_INFERENCE_FAILURES = (MatchFailure, ArithmeticError, IndexError, TypeError, ValueError)
"""A branch that is never taken may contain an invalid node, whose outputs then stay unknown."""

_ONNX_INFERRED_SIZE_OPS = frozenset(
    {
        *("ArgMax", "ArgMin", "ConvInteger", "DepthToSpace", "DequantizeLinear", "DynamicQuantizeLinear", "EyeLike"),
        *("GatherND", "GlobalAveragePool", "GlobalMaxPool", "GridSample", "GRU", "Hardmax", "LSTM", "MatMulInteger"),
        *("MeanVarianceNormalization", "NonZero", "PRelu", "QLinearConv", "QLinearMatMul", "QuantizeLinear"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        *("RMSNormalization", "RNN", "RotaryEmbedding", "SpaceToDepth", "Split", "TopK"),
    }
)
"""Operators whose dimensions are taken from ONNX's inference. For other operators only the rank is."""


def analyze_model(model: ir.Model) -> ValueAnalysis:
    analysis = ValueAnalysis(model)
    infer_graph(analysis, model.graph)
    return analysis


def infer_graph(analysis: ValueAnalysis, graph: ir.Graph, *, solve_loops: bool = True) -> None:
    """Infer every value of `graph` and of its subgraphs, replacing earlier results."""
    for node in graph:
        if solve_loops:
            infer_loop_inputs(analysis, node)
        for inner in traversal.get_subgraphs(node):
            infer_graph(analysis, inner, solve_loops=solve_loops)
        infer_node(analysis, node)


def infer_loop_inputs(analysis: ValueAnalysis, node: ir.Node) -> None:
    """Infer the inputs of a Loop's body by induction: a dimension must hold initially and after an iteration."""
    if not traversal.is_op(node, "Loop"):
        return
    body: ir.Graph = get_attribute(node, "body")
    carried = list(zip(body.inputs[2:], body.outputs[1:], strict=False))
    hypotheses: list[Sequence[Dimension | None] | None] = [
        analysis.get_info(value).shape if value else None for value in node.inputs[2:]
    ]
    for _ in range(_MAX_FIXED_POINT_ITERATIONS):
        for (value, _), hypothesis in zip(carried, hypotheses, strict=False):
            shape = None if hypothesis is None else analysis.complete_shape(hypothesis)
            analysis.infos[value] = ValueInfo(get_declared_dtype(value), shape)
        infer_graph(analysis, body, solve_loops=False)
        invariants = [
            _intersect_shapes(hypothesis, analysis.get_info(result).shape)
            for (_, result), hypothesis in zip(carried, hypotheses, strict=False)
        ]
        if [hypothesis and list(hypothesis) for hypothesis in hypotheses] == [
            sizes and list(sizes) for sizes in invariants
        ]:
            break
        hypotheses = list(invariants)
    else:
        for value, _ in carried:
            del analysis.infos[value]
    for inner in traversal.iter_nodes(body):
        for value in inner.outputs:
            analysis.infos.pop(value, None)


def _intersect_shapes(
    first: Sequence[Dimension | None] | None, second: Shape | None
) -> tuple[Dimension | None, ...] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(size if size == other else None for size, other in zip(first, second, strict=True))


def infer_node(analysis: ValueAnalysis, node: ir.Node) -> None:
    """Infer the outputs of `node`. Its subgraphs must have been inferred."""
    if traversal.is_op(node, "Constant"):
        return  # `ValueAnalysis.get_info` reads it on demand.
    for value in node.outputs:
        analysis.infos[value] = ValueInfo(get_declared_dtype(value))
    try:
        if node.domain == "" and node.op_type in shape_rules.SHAPE_RULES:
            _infer_first_output(analysis, node)
        elif traversal.is_op(node, "If", "Loop"):
            _infer_control_flow(analysis, node)
        elif shapes := infer_fused_shapes(node, lambda value: analysis.get_info(value).shape):
            _set_fused_outputs(analysis, node, shapes)
        elif operators.is_shape_preserving(node):
            source, info = analysis.get_info(node.inputs[0]), analysis.infos[node.outputs[0]]
            info.shape = source.shape
            if node.op_type not in ("DequantizeLinear", "QuantizeLinear"):
                info.dtype = source.dtype
        elif node.domain == "" and not traversal.get_subgraphs(node):
            _infer_with_onnx(analysis, node)
    except _INFERENCE_FAILURES:
        pass


def reinfer_node(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Infer `node` again, and return whether the information on its outputs may have changed."""
    if not traversal.is_op(node, *shape_rules.SHAPE_RULES):
        return True
    before = analysis.get_info(node.outputs[0]).shape
    infer_node(analysis, node)
    after = analysis.get_info(node.outputs[0])
    return after.shape != before or after.elements is not None


def _infer_first_output(analysis: ValueAnalysis, node: ir.Node) -> None:
    info = analysis.infos[node.outputs[0]]
    info.dtype = _infer_output_dtype(analysis, node) or info.dtype
    shape = analysis.complete_shape(shape_rules.SHAPE_RULES[node.op_type](analysis, node))
    if any(isinstance(size, int) and size < 0 for size in shape):
        return
    info.shape = shape
    if node.op_type in kernels.SUPPORTED_OPS and info.get_byte_count() <= MAX_EVALUATED_BYTES:
        info.elements = _evaluate_elements(analysis, node)


def _set_fused_outputs(
    analysis: ValueAnalysis, node: ir.Node, shapes: Mapping[ir.Value, Sequence[Dimension | None]]
) -> None:
    is_embedding = node.op_type == "EmbedLayerNormalization"
    dtype = analysis.get_info(node.inputs[2 if is_embedding else 0]).dtype
    for value, shape in shapes.items():
        is_mask_index = is_embedding and value.index() == 1
        analysis.infos[value] = ValueInfo(ir.DataType.INT32 if is_mask_index else dtype, analysis.complete_shape(shape))


def _infer_output_dtype(analysis: ValueAnalysis, node: ir.Node) -> ir.DataType | None:
    match node.op_type:
        case "Cast":
            return ir.DataType(get_attribute(node, "to"))
        case "Shape" | "Size":
            return ir.DataType.INT64
        case "ConstantOfShape":
            return get_attribute(node, "value").dtype if "value" in node.attributes else ir.DataType.FLOAT
        case "Where" | "CastLike":
            return analysis.get_info(node.inputs[1]).dtype
        case name if name in operators.COMPARISON_OPS or name in ("IsInf", "IsNaN"):
            return ir.DataType.BOOL
    return analysis.get_info(node.inputs[0]).dtype


def _evaluate_elements(analysis: ValueAnalysis, node: ir.Node) -> lazy_tensors.Array:
    dtype = analysis.get_dtype(node.outputs[0])
    if node.op_type == "Concat" and dtype in INDEX_TYPES and analysis.get_rank(node.outputs[0]) == 1:
        data = [np.array(analysis.get_dimensions(value), object) for value in node.inputs]
    else:
        data = [analysis.get_elements(value) for value in kernels.get_data_inputs(node)]
    with np.errstate(all="ignore"):
        result = np.asarray(kernels.create_kernel(analysis, node)(*data))
    if result.shape != analysis.get_shape(node.outputs[0]):
        raise MatchFailure(t"the kernel of {node} disagrees with its shape rule")
    if result.dtype != object or all(isinstance(element, int) for element in result.flat):
        return result.astype(dtype.numpy(), order="C")
    if result.size > _MAX_SYMBOLIC_ELEMENTS:
        raise MatchFailure(t"{node} outputs more than {_MAX_SYMBOLIC_ELEMENTS} symbolic elements")
    return result


def _infer_control_flow(analysis: ValueAnalysis, node: ir.Node) -> None:
    """Keep the dimensions common to both branches of an If, or to the initial and final state of a Loop."""
    alternatives: list[Sequence[ir.Value | None]]
    if node.op_type == "If":
        alternatives = [list(branch.outputs) for branch in traversal.get_subgraphs(node)]
    else:
        alternatives = [list(node.inputs[2:]), get_attribute(node, "body").outputs[1:]]
    for value, first, second in zip(node.outputs, *alternatives, strict=False):
        sizes = _intersect_shapes(analysis.get_info(first).shape, analysis.get_info(second).shape)
        shape = None if sizes is None else analysis.complete_shape(sizes)
        analysis.infos[value] = ValueInfo(analysis.get_info(first).dtype, shape)


def _infer_with_onnx(analysis: ValueAnalysis, node: ir.Node) -> None:
    names: dict[Dimension, str] = {}

    def get_type(value: ir.Value) -> onnx.TypeProto:
        shape = analysis.get_info(value).shape
        sizes = [size if isinstance(size, int) else names.setdefault(size, f"s{len(names)}") for size in shape or ()]
        return onnx.helper.make_tensor_type_proto(analysis.get_dtype(value), None if shape is None else sizes)

    def get_tensor(value: ir.Value) -> ir.TensorProtocol | None:
        with suppress(MatchFailure):
            return ir.Tensor(analysis.get_array(value)) if analysis.get_dtype(value) in INDEX_TYPES else None
        return None

    inferred = infer_output_types(node, {"": analysis.opset}, get_type, get_tensor)
    symbols = {name: size for size, name in names.items()} if node.op_type in _ONNX_INFERRED_SIZE_OPS else None
    for value, proto in inferred.items():
        if proto.tensor_type.elem_type:
            info = analysis.infos[value] = ValueInfo(ir.DataType(proto.tensor_type.elem_type))
            if proto.tensor_type.HasField("shape"):
                sizes = [_from_onnx_dimension(dimension, symbols) for dimension in proto.tensor_type.shape.dim]
                info.shape = analysis.complete_shape(sizes)


def _from_onnx_dimension(
    dim: onnx.TensorShapeProto.Dimension, symbols: dict[str, Dimension] | None
) -> Dimension | None:
    if symbols is None:
        return None
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else symbols.get(dim.dim_param)

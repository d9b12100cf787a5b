"""Operator support of the CoreML provider in the MLProgram format, from its operator builders."""

import onnx_ir as ir

from burnish.passes import traversal

from .common import (
    SupportRuleSet,
    UnsupportedReason,
    UnsupportedReasons,
    combine_rules,
    get_ints_attribute,
    get_rank,
    get_spatial_rank,
    is_dynamic,
    parse_op_types,
    reject_if,
    require_2d_input,
    require_constant_inputs,
    require_max_rank,
    require_max_spatial_rank,
)
from .coreml_resize import check_resize

_NAME = "CoreML"
_MAX_RANK = 5
_MAX_CONV_DIMENSION = 16384

_OPERATORS = parse_op_types(
    """Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos DepthToSpace Div Elu
    Erf Exp Gather GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample GroupNormalization HardSigmoid Identity
    InstanceNormalization LayerNormalization LeakyRelu MatMul Max MaxPool Mul Pad Pow PRelu Reciprocal ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Shape Sigmoid Sin Slice Softmax Softplus Split
    Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where"""
)

_DEFAULT_TYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT64})
_FIRST_INPUT_TYPES = {
    **dict.fromkeys(("Cast", "GatherND", "Tile"), _DEFAULT_TYPES | {ir.DataType.INT32, ir.DataType.BOOL}),
    **dict.fromkeys(("And", "Where"), frozenset({ir.DataType.BOOL})),
    "Shape": _DEFAULT_TYPES | {ir.DataType.INT32},
}


def _is_shapeless_input(value: ir.Value | None) -> bool:
    if value is None or value.shape is not None or value.graph is None or not value.is_graph_input():
        return False
    # Only the main graph imports opsets. The shapes of a subgraph's inputs are inferred.
    return bool(value.graph.opset_imports)


def _check_inputs(node: ir.Node) -> UnsupportedReasons:
    if any(map(_is_shapeless_input, node.inputs)):
        yield UnsupportedReason("CoreML does not support inputs of unknown rank", "unknown_rank", "fix_shapes")
    # Resize receives empty tensors for its unused optional inputs.
    if node.op_type != "Resize" and any(0 in (traversal.get_static_sizes(value) or ()) for value in node.inputs):
        yield UnsupportedReason("CoreML does not support empty tensors", "empty_tensor")
    dtype = traversal.get_required_input(node, 0).dtype
    if dtype is not None and dtype not in _FIRST_INPUT_TYPES.get(node.op_type, _DEFAULT_TYPES):
        yield UnsupportedReason(f"CoreML does not support {node.op_type} on {dtype.name.lower()}", "dtype")
    if node.graph is not None and not node.graph.opset_imports:
        yield UnsupportedReason("CoreML skips subgraph bodies, unless `EnableOnSubgraphs` is 1", "subgraph")


def _check_convolution_sizes(node: ir.Node) -> UnsupportedReasons:
    data, weight = (traversal.get_static_sizes(traversal.get_optional_input(node, index)) or [] for index in (0, 1))
    if any((size or 0) > _MAX_CONV_DIMENSION for size in (*data, *weight)):
        yield UnsupportedReason(f"CoreML limits {node.op_type} dimensions to {_MAX_CONV_DIMENSION}", "max_dimension")
    kernel = get_ints_attribute(node, "kernel_shape")
    if kernel and weight and None not in weight and kernel != weight[2:]:
        yield UnsupportedReason(f"CoreML requires {node.op_type}'s `kernel_shape` to match its weight", "kernel_shape")


def _check_conv_transpose(node: ir.Node) -> UnsupportedReasons:
    auto_pad, pads = node.attributes.get_string("auto_pad", "NOTSET"), get_ints_attribute(node, "pads")
    violations = (
        (auto_pad.startswith("SAME"), "`auto_pad` SAME_UPPER or SAME_LOWER", "auto_pad"),
        (auto_pad == "NOTSET" and len(set(pads)) > 1, "unequal `pads`", "unequal_pads"),
        # The operator builder reads pads[0] without checking that the attribute exists.
        (auto_pad == "NOTSET" and not pads, "no explicit `pads`", "implicit_pads"),
        ("output_shape" in node.attributes, "`output_shape`", "output_shape"),
        (any(get_ints_attribute(node, "output_padding")), "`output_padding`", "output_padding"),
    )
    for is_violated, feature, code in violations:
        if is_violated:
            yield UnsupportedReason(f"CoreML does not support ConvTranspose with {feature}", code, "conv_transpose")


def _check_conv_transpose_operands(node: ir.Node) -> UnsupportedReasons:
    # A non-constant weight is rewritten to a Conv, which CoreML lacks in 3-D. A non-constant bias needs only an Add.
    fixed_by = "conv_transpose" if get_spatial_rank(node) in (1, 2) else None
    yield from require_constant_inputs(_NAME, {1: "weight"}, fixed_by)(node)
    yield from require_constant_inputs(_NAME, {2: "bias"}, "conv_transpose")(node)


def _check_slice(node: ir.Node) -> UnsupportedReasons:
    if len(node.inputs) == 1:
        yield UnsupportedReason("CoreML requires opset 10 or later for Slice", "min_opset", "opset")
    if is_dynamic(node.inputs[0]):
        yield UnsupportedReason("CoreML requires a static input shape for Slice", "dynamic_shape", "fix_shapes")
    if 0 in (traversal.get_static_sizes(node.outputs[0]) or ()):
        yield UnsupportedReason("CoreML does not support Slice with an empty range", "empty_slice")


def _check_pad(node: ir.Node) -> UnsupportedReasons:
    if len(node.inputs) == 1:
        yield UnsupportedReason("CoreML requires opset 11 or later for Pad", "min_opset", "opset")
    mode = node.attributes.get_string("mode", "constant")
    if mode not in ("constant", "reflect"):
        yield UnsupportedReason("CoreML supports only the Pad modes `constant` and `reflect`", "pad_mode")
    pads = traversal.get_constant_array(traversal.get_optional_input(node, 1))
    if pads is None:
        return
    if (pads < 0).any():
        yield UnsupportedReason("CoreML does not support negative pads", "negative_pads")
    if mode == "reflect" and traversal.get_optional_input(node, 3) is None and pads.reshape(2, -1)[:, :-2].any():
        yield UnsupportedReason("CoreML supports reflect padding only on the last two axes", "reflect_axes")


def _check_depth_to_space(node: ir.Node) -> UnsupportedReasons:
    if node.attributes.get_string("mode") == "CRD" and is_dynamic(node.inputs[0]):
        yield UnsupportedReason("CoreML requires a static shape for CRD DepthToSpace", "dynamic_shape", "fix_shapes")


def _check_reshape(node: ir.Node) -> UnsupportedReasons:
    shape = traversal.get_constant_array(traversal.get_optional_input(node, 1))
    if shape is None:
        return
    if not 0 < shape.size <= _MAX_RANK and get_rank(node.outputs[0]) in (None, 0):
        yield UnsupportedReason(f"CoreML supports Reshape only to ranks 1 to {_MAX_RANK}", "max_rank")
    if node.attributes.get_int("allowzero") and 0 in shape:
        yield UnsupportedReason("CoreML does not support Reshape to a dimension of 0", "empty_tensor")


def _check_gather_nd(node: ir.Node) -> UnsupportedReasons:
    if node.attributes.get_int("batch_dims"):
        yield UnsupportedReason("CoreML does not support GatherND with `batch_dims`", "batch_dims")


def _check_gather(node: ir.Node) -> UnsupportedReasons:
    if get_rank(node.inputs[1]) == 0 and is_dynamic(node.inputs[0]):
        reason = "CoreML requires static data for Gather with a scalar index"
        yield UnsupportedReason(reason, "dynamic_shape", "fix_shapes")
    if get_rank(node.inputs[1]) == 0 and get_rank(node.inputs[0]) == _MAX_RANK:
        yield UnsupportedReason("CoreML supports Gather with a scalar index only up to rank 4", "max_rank")


def _has_one_vector_operand(node: ir.Node) -> bool:
    ranks = list(map(get_rank, node.inputs))
    return None not in ranks and ranks.count(1) == 1


def _check_gemm(node: ir.Node) -> UnsupportedReasons:
    scales = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.attributes.get_int("transA") or any(scale != 1 for scale in scales):
        yield UnsupportedReason("CoreML does not support Gemm with `transA`, `alpha` or `beta`", "gemm_attributes")
    bias_shape = traversal.get_static_sizes(traversal.get_optional_input(node, 2)) or []
    if len(bias_shape) == 2 and bias_shape[0] != 1:
        yield UnsupportedReason("CoreML requires one row for Gemm's bias", "bias_shape")


def _has_mixed_input_types(node: ir.Node) -> bool:
    return len({value.dtype for value in node.inputs if value is not None} - {None}) > 1


def _check_where(node: ir.Node) -> UnsupportedReasons:
    if node.outputs[0].dtype not in (None, ir.DataType.FLOAT, ir.DataType.FLOAT16):
        yield UnsupportedReason("CoreML supports Where only on fp32 and fp16", "dtype")


COREML = SupportRuleSet(
    display_name=_NAME,
    supported_operators=_OPERATORS,
    custom_domain_operators=parse_op_types("FusedConv QuickGelu"),
    requires_known_ranks=True,
    common_rules=(require_max_rank(_NAME, _MAX_RANK), _check_inputs),
    operator_rules={
        "Conv": combine_rules(
            require_max_spatial_rank(_NAME, 2), _check_convolution_sizes, require_constant_inputs(_NAME, {2: "bias"})
        ),
        "ConvTranspose": combine_rules(_check_conv_transpose, _check_convolution_sizes, _check_conv_transpose_operands),
        "DepthToSpace": _check_depth_to_space,
        "GatherND": _check_gather_nd,
        "BatchNormalization": combine_rules(
            require_2d_input(_NAME), require_constant_inputs(_NAME, {1: "scale", 2: "B", 3: "mean", 4: "var"})
        ),
        "Gather": _check_gather,
        "Gemm": combine_rules(_check_gemm, require_constant_inputs(_NAME, {1: "B", 2: "C"})),
        "MatMul": reject_if(_has_one_vector_operand, "CoreML does not support MatMul with one 1-D input", "min_rank"),
        "Pow": reject_if(_has_mixed_input_types, "CoreML requires one type for Pow's base and exponent", "dtype"),
        "Resize": combine_rules(check_resize, require_constant_inputs(_NAME, {2: "scales", 3: "sizes"})),
        **dict.fromkeys(
            ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
            require_constant_inputs(_NAME, {1: "axes"}),
        ),
        "Pad": combine_rules(_check_pad, require_constant_inputs(_NAME, {1: "pads", 2: "constant_value", 3: "axes"})),
        "Reshape": combine_rules(_check_reshape, require_constant_inputs(_NAME, {1: "shape"})),
        "Slice": combine_rules(
            _check_slice, require_constant_inputs(_NAME, {1: "starts", 2: "ends", 3: "axes", 4: "steps"})
        ),
        "Split": require_constant_inputs(_NAME, {1: "split"}),
        "Squeeze": require_constant_inputs(_NAME, {1: "axes"}),
        "Unsqueeze": require_constant_inputs(_NAME, {1: "axes"}),
        "Where": _check_where,
        **dict.fromkeys(("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"), require_2d_input(_NAME)),
    },
)

"""Convert a model to another opset without reading its weights."""

import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from ..base import PassError
from ..context import Context, InferenceError
from . import inlining, normalization, opset_adapters, opset_converter_fixes, serialization, traversal
from .opset_lowering import MIN_LOWERED_OPSET, lower_model
from .propagation import infer_graph
from .rewriter import Rewriter
from .value_analysis import ValueAnalysis

_CONVERTER_ERRORS = (RuntimeError, ValueError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)
_TYPE_IR_VERSIONS = {
    ir.DataType.FLOAT8E4M3FN: 9,
    ir.DataType.UINT4: 10,
    ir.DataType.FLOAT4E2M1: 11,
    ir.DataType.FLOAT8E8M0: 12,
    ir.DataType.UINT2: 13,
}


def convert_model(model: ir.Model, version: int, context: Context) -> ir.Model:
    """Return `model` converted to opset `version`. `model` is modified and must not be used afterwards."""
    _check_opset_support(version, context)
    inlining.inline_functions(model)
    rewriter = Rewriter(model)
    analysis = rewriter.analysis
    infer_graph(analysis, model.graph)
    for node in traversal.iter_nodes(model.graph):
        analysis.discard_unverified_sizes(node)
    unverified_outputs = {value.name for value in model.graph.outputs if not analysis.is_declaration_verified(value)}
    shape_node_count = _count_shape_nodes(model)
    if analysis.opset > max(version, MIN_LOWERED_OPSET):
        lower_model(model, max(version, MIN_LOWERED_OPSET))
        rewriter = Rewriter(model)
        if version < MIN_LOWERED_OPSET:
            infer_graph(rewriter.analysis, model.graph)
    converted = model if model.opset_imports[""] == version else _convert_with_onnx(rewriter, version)
    converted.ir_version = max(model.ir_version, _get_opset_ir_version({"": version}))
    if _count_shape_nodes(converted) > shape_node_count:
        outputs = [value for value in converted.graph.outputs if value.name in unverified_outputs]
        traversal.isolate_outputs(converted, outputs)
    normalization.normalize_model(converted)
    return converted


def find_min_ir_version(model: ir.Model) -> int:
    """Return the lowest IR version that has the opsets, element types and features that `model` uses."""
    graphs = [graph for root in traversal.get_root_graphs(model) for graph in traversal.iter_graphs(root)]
    values = [value for graph in graphs for value in traversal.iter_defined_values(graph)]
    versions = [_get_opset_ir_version(model.opset_imports)]
    versions += [8 for value in values if isinstance(value.type, ir.OptionalType)]
    versions += [10 if function.overload else 9 if function.attributes else 8 for function in model.functions.values()]
    # Each IR version appended its element types to the enumeration.
    newest_type = max(
        (value.dtype for value in values if isinstance(value.type, ir.TensorType) and value.dtype), default=0
    )
    versions += [version for first_type, version in _TYPE_IR_VERSIONS.items() if newest_type >= first_type]
    return model.ir_version if newest_type > ir.DataType.INT2 else max(versions)


def _get_opset_ir_version(opsets: Mapping[str, int]) -> int:
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return max(4, onnx.helper.find_min_ir_version_for(imports, True))


def _convert_with_onnx(rewriter: Rewriter, version: int) -> ir.Model:
    model = rewriter.model
    declared = {value.name: (node.name, value.type, value.shape) for node in model.graph for value in node.outputs}
    _declare_inferred_shapes(rewriter.analysis)
    opset_converter_fixes.adapt_nodes(rewriter, version)
    converted = _run_converter(model, version)
    converted.meta.update(model.meta)
    opset_converter_fixes.restore_domains(converted)
    for node in traversal.iter_nodes(converted.graph):
        for value in node.outputs:
            if node.graph is converted.graph and value.name in declared:
                name, value.type, value.shape = declared[value.name]
                node.name = node.name or name
            elif not value.is_graph_output():
                value.shape = None
    return converted


def _count_shape_nodes(model: ir.Model) -> int:
    return sum(traversal.is_op(node, "Shape") for node in traversal.iter_nodes(model.graph))


def _check_opset_support(version: int, context: Context) -> None:
    """Raise `PassError` if onnx or ONNX Runtime lacks opset `version`."""
    max_version = onnx.defs.onnx_opset_version()
    if version > max_version:
        raise PassError(
            f"opset: the installed onnx knows opsets up to {max_version}, not {version}. Choose a lower one."
        )
    ir_version = _get_opset_ir_version({"": version})
    header = f'<ir_version: {ir_version}, opset_import: ["" : {version}]>'
    try:
        context.compute(ir.from_onnx_text(header + " g () => (float y) <float x = {1}> {y = Neg(x)}"), {})
    except InferenceError as error:
        raise PassError(f"opset: the installed ONNX Runtime cannot run opset {version}. Choose a lower one.") from error


def _declare_inferred_shapes(analysis: ValueAnalysis) -> None:
    """Replace the declared shapes by proved ones, because the converter relies on them without verification."""
    for node in traversal.iter_nodes(analysis.model.graph):
        for value in node.outputs:
            info = analysis.get_info(value)
            if info.dtype is not None:
                value.type, value.shape = ir.TensorType(info.dtype), info.to_ir_shape()


def _run_converter(model: ir.Model, version: int) -> ir.Model:
    external_tensors: dict[str, ir.TensorProtocol] = {}

    def externalize_tensor(tensor: ir.TensorProtocol) -> tuple[str, int]:
        location = f"#{len(external_tensors)}"
        external_tensors[location] = tensor
        return location, 0

    try:
        proto = serialization.serialize_without_weights(model, externalize_tensor)
        converted = serialization.from_proto(onnx.version_converter.convert_version(proto, version))
    except _CONVERTER_ERRORS as error:
        reason = str(error).rpartition(" failed: ")[2].replace("$", "").strip().rstrip(".")
        reason_tokens = set(re.findall(r"\w+", reason))
        node = next((node for node in traversal.iter_nodes(model.graph) if node.op_type in reason_tokens), None)
        raise opset_adapters.create_conversion_error(node, version, f"ONNX's converter says: {reason}") from error
    for value, tensor in traversal.get_large_initializers(converted):
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = external_tensors[str(tensor.location)]
    return converted

"""Lower a model to opset 11 or later. ONNX's converter lacks most of the adapters that current exports need.

A node without an adapter is kept if the older schema has its inputs, attributes and types.
"""

import onnx
import onnx_ir as ir

from . import schemas, traversal
from .builder import NodeBuilder
from .failure import MatchFailure
from .opset_adapters import LOWERINGS, create_conversion_error, replace_with_adapter
from .opset_expansion import expand_operators
from .opset_parameters import InexpressibleNode, remove_new_parameters
from .opset_type_adapters import adapt_types
from .propagation import infer_graph
from .rewriter import Rewriter
from .value_analysis import ValueAnalysis

MIN_LOWERED_OPSET = 11

_CONTAINER_OPSETS = {"Identity": 14, "If": 13, "Loop": 13}
"""The opset from which each operator passes on sequences."""
_OPTIONAL_OPSET = 16
_SEQUENCE_OPS = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence")


def lower_model(model: ir.Model, version: int) -> None:
    """Rewrite `model` in place for the older opset `version`. Raises `PassError` for a node that it cannot express."""
    source = model.opset_imports[""]

    def needs_expansion(node: ir.Node) -> bool:
        if node.op_type in LOWERINGS or not onnx.defs.has(node.op_type, source):
            return False
        return not onnx.defs.has(node.op_type, version) or (node.op_type == "GroupNormalization" and version < 21)

    expand_operators(model, needs_expansion)
    rewriter = Rewriter(model)
    infer_graph(rewriter.analysis, model.graph)
    for node in list(traversal.iter_nodes(model.graph)):
        if node.domain == "" and rewriter.contains_node(node) and onnx.defs.has(node.op_type, source):
            try:
                _lower_node(rewriter, node, version)
            except (InexpressibleNode, MatchFailure) as failure:
                raise create_conversion_error(node, version, failure) from None
    rewriter.remove_unused_initializers()
    model.opset_imports[""] = version
    for node in traversal.iter_nodes(model.graph):
        node.version = None


def _lower_node(rewriter: Rewriter, node: ir.Node, version: int) -> None:
    analysis = rewriter.analysis
    if onnx.defs.get_schema(node.op_type, analysis.opset).since_version <= version:
        return
    with NodeBuilder(rewriter.names, version, node.name) as builder:
        changed_in, adapter = LOWERINGS.get(node.op_type, (0, None))
        if adapter and version < changed_in:
            adapter(builder, analysis, node)
        if not builder.nodes:
            if not onnx.defs.has(node.op_type, version):
                raise InexpressibleNode(f"That opset has no {node.op_type}")
            remove_new_parameters(node, analysis.opset, version)
            _check_container_types(node, version)
            if unsupported := _find_unsupported_type(analysis, node, version):
                adapt_types(builder, analysis, node, unsupported)
        if builder.nodes:
            replace_with_adapter(rewriter, builder, node)


def _check_container_types(node: ir.Node, version: int) -> None:
    """Raise `InexpressibleNode` if `node` passes on a sequence or an optional that it cannot in opset `version`."""
    if node.op_type not in _CONTAINER_OPSETS:
        return
    results = (value for body in traversal.get_subgraphs(node) for value in body.outputs)
    for value in filter(None, (*node.inputs, *results)):
        is_optional = isinstance(value.type, ir.OptionalType) or traversal.is_op(value.producer(), "Optional")
        is_sequence = isinstance(value.type, ir.SequenceType) or traversal.is_op(value.producer(), *_SEQUENCE_OPS)
        if version < (_OPTIONAL_OPSET if is_optional else _CONTAINER_OPSETS[node.op_type] if is_sequence else 0):
            raise InexpressibleNode(f"In that opset it takes no {'optional' if is_optional else 'sequence'}")


def _find_unsupported_type(analysis: ValueAnalysis, node: ir.Node, version: int) -> ir.DataType | None:
    """Return an element type of `node` that its schema in `version` rejects."""
    signature = schemas.get_signature(node, {"": version})
    assert signature is not None
    bound_types: dict[str, ir.DataType] = {}
    for values, get_formal in ((node.inputs, signature.get_input), (node.outputs, signature.get_output)):
        for index, value in enumerate(values):
            if value is None or (dtype := analysis.get_info(value).dtype) is None:
                continue
            formal = get_formal(index)
            if schemas.format_type(ir.TensorType(dtype)) not in formal.allowed_types:
                return dtype
            if node.op_type == "Pow" and bound_types.setdefault(formal.type_variable, dtype) != dtype:
                return dtype
    return None

"""Expand the operators that an older opset lacks into the function bodies that define them."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from . import inlining, normalization, traversal
from .propagation import analyze_model
from .value_analysis import ValueAnalysis, ValueInfo

_EXPANDED_DOMAIN = "burnish.expanded"
_ORIGIN_KEY, _RESULT_KEY = "burnish.origin", "burnish.result"


def expand_operators(model: ir.Model, needs_expansion: Callable[[ir.Node], bool]) -> None:
    """Inline the body of each selected standard operator that has one, until the bodies hold no such operator."""
    while nodes := [node for node in traversal.iter_nodes(model.graph) if node.domain == "" and needs_expansion(node)]:
        # Equal bodies share a function, because the inliner's time is quadratic in the number of functions.
        analysis, function_names = analyze_model(model), dict[tuple[bytes, int], str]()
        for node in nodes:
            if body := _get_function_body(analysis, node):
                if (key := (body, len(node.outputs))) not in function_names:
                    function_names[key] = f"{node.op_type}_{len(function_names)}"
                    function = _create_function(*key, function_names[key])
                    model.functions[function.identifier()] = function
                node.domain, node.op_type = _EXPANDED_DOMAIN, function_names[key]
                node.metadata_props[_ORIGIN_KEY] = node.name or ""  # The inliner copies it to each new node.
        if not model.functions:
            return
        model.opset_imports[_EXPANDED_DOMAIN] = 1
        inlining.inline_functions(model)
        for node in traversal.iter_nodes(model.graph):
            if (origin := node.metadata_props.pop(_ORIGIN_KEY, None)) is not None:
                node.name = origin if node.metadata_props.pop(_RESULT_KEY, None) else f"{origin}/{node.op_type}"
        normalization.name_nodes(model)


def _create_function(serialized: bytes, output_count: int, name: str) -> ir.Function:
    """Return the body as a local function, with `_RESULT_KEY` on the node that computes its first output."""
    body = onnx.FunctionProto.FromString(serialized)
    body.domain, body.name = _EXPANDED_DOMAIN, name
    del body.output[output_count:]  # The body does not compute an omitted optional output.
    produced = {output for node in body.node for output in node.output}
    body.output[:] = [output if output in produced else body.output[0] for output in body.output]
    for node in body.node:
        if body.output[0] in node.output:
            node.metadata_props.add(key=_RESULT_KEY, value="1")
    return ir.serde.deserialize_function(body)


def _get_function_body(analysis: ValueAnalysis, node: ir.Node) -> bytes | None:
    """Return the serialized body. Also gives `node` its default attributes, which the body may refer to."""
    schema: Any = onnx.defs.get_schema(node.op_type, analysis.opset)  # The stubs lack its function accessors.
    infos = [None if value is None else analysis.get_info(value) for value in node.inputs]
    if schema.has_function:
        serialized = schema.get_function_with_opset_version(analysis.opset)
    elif schema.has_context_dependent_function and all(info is None or info.dtype for info in infos):
        types = [b"" if info is None else _serialize_type(info) for info in infos]
        proto = ir.serde.serialize_node(node).SerializeToString()
        serialized = schema.get_context_dependent_function_with_opset_version(analysis.opset, proto, types)
    else:
        return None
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.name:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
    return bytes(serialized)


def _serialize_type(info: ValueInfo) -> bytes:
    """Some bodies, such as that of RotaryEmbedding, depend on the rank."""
    sizes = None if info.shape is None else [size if isinstance(size, int) else None for size in info.shape]
    return onnx.helper.make_tensor_type_proto(int(info.dtype or 0), sizes).SerializeToString()

"""Inline and annotate a model, so that each node can have a precision of its own."""

import onnx_ir as ir

from ..graph import inference, inlining, schemas, traversal
from .operators import is_fp32

_OPSET_FOR_CASTS = 13


def inline_local_functions(model: ir.Model) -> ir.Model:
    """The model with its local functions inlined, since one body cannot serve calls of two precisions."""
    return inlining.create_inlined_copy(model) if model.functions else model


def prepare_model(model: ir.Model) -> None:
    """Annotate a flat model, and remove the casts from fp32 to fp32 that exporters leave, which would split regions."""
    model.opset_imports.setdefault("", _OPSET_FOR_CASTS)
    inference.annotate_model(model)
    if _infer_types_from_consumers(model):
        inference.annotate_model(model)
    for node in list(traversal.iter_nodes(model.graph)):
        for key in [key for key in node.metadata_props if key.startswith("burnish.")]:
            del node.metadata_props[key]
        if traversal.is_op(node, "Cast") and is_fp32(node.outputs[0]):
            remove_noop_cast(node)


def remove_noop_cast(cast: ir.Node) -> None:
    """Remove a Cast to the type that its input has already."""
    source, result = cast.inputs[0], cast.outputs[0]
    if cast.graph is not None and source is not None and source.dtype == result.dtype and not result.is_graph_output():
        result.replace_all_uses_with(source)
        cast.graph.remove(cast, safe=True)


def _infer_types_from_consumers(model: ir.Model) -> bool:
    """Type the outputs of unknown operators from their consumers' schemas. Return whether any type was added."""
    has_changed = False
    for node in reversed(list(traversal.iter_nodes(model.graph))):
        if all(value is None or value.type is not None for value in node.inputs):
            continue
        signature = schemas.get_signature(node, model.opset_imports)
        if signature is None or traversal.get_subgraphs(node):
            continue
        variables = [(signature.get_input(index).type_variable, value) for index, value in enumerate(node.inputs)]
        variables += [(signature.get_output(index).type_variable, value) for index, value in enumerate(node.outputs)]
        fp32_variables = {variable for variable, value in variables if is_fp32(value)}
        for variable, value in variables:
            if value is not None and value.name and value.type is None and variable in fp32_variables:
                value.type, has_changed = ir.TensorType(ir.DataType.FLOAT), True
    return has_changed

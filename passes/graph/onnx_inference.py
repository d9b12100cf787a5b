"""ONNX's type and shape inference for a single node."""

from collections.abc import Callable, Mapping

import onnx
import onnx_ir as ir

from .failure import MatchFailure

ONNX_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_output_types(
    node: ir.Node,
    opsets: Mapping[str, int],
    get_type: Callable[[ir.Value], onnx.TypeProto],
    get_tensor: Callable[[ir.Value], ir.TensorProtocol | None],
) -> dict[ir.Value, onnx.TypeProto]:
    """Infer the outputs of `node` from the type of each input, and from its elements where `get_tensor` has them."""
    version = opsets.get(node.domain, 1)
    if not onnx.defs.has(node.op_type, version, node.domain):
        raise MatchFailure(t"ONNX has no schema for {node} in opset {version}")
    # New constants have no name until they are inserted into a graph.
    inputs = {value: f"input_{index}" for index, value in enumerate(node.inputs) if value is not None}
    outputs = {value: f"output_{index}" for index, value in enumerate(node.outputs) if value.name}
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if value is None else inputs[value] for value in node.inputs],
        output=[outputs.get(value, "") for value in node.outputs],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )
    tensors = {name: get_tensor(value) for value, name in inputs.items()}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, version, node.domain),
            proto,
            {name: get_type(value) for value, name in inputs.items()},
            {name: ir.serde.serialize_tensor(tensor) for name, tensor in tensors.items() if tensor is not None},
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
        )
    except ONNX_INFERENCE_ERRORS as error:
        raise MatchFailure(t"ONNX's inference fails on {node}: {error}") from error
    return {value: inferred[name] for value, name in outputs.items() if name in inferred}

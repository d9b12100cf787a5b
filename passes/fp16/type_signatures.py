"""Which inputs and outputs of a node change type when it goes to fp16, by its schema in the model's opset."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ..graph import schemas, traversal
from ..precision.operators import get_known_op_type, is_fp32, iter_fp32_inputs
from ..precision.reasons import Fp32Reason
from ..simulation.float_format import FP16, FloatFormat

# The schemas allow fp16 here, but these inputs are settings and not data, and kernels read them as fp32.
_FP32_PARAMETER_INPUTS = {("Dropout", 1), ("OneHot", 0), ("OneHot", 1), ("Resize", 1), ("Upsample", 1)}
# CUDA's kernels take these weights only in fp32.
_FP32_PARAMETER_INPUTS |= {(op_type, index) for op_type in ("GroupNorm", "SkipGroupNorm") for index in (1, 2)}


@dataclass(frozen=True)
class Fp16TypeSignature:
    """The indices of the inputs and outputs that become fp16. Any other keeps its type."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def get_fp16_signature(
    node: ir.Node, opsets: Mapping[str, int], float_format: FloatFormat = FP16
) -> Fp16TypeSignature | Fp32Reason:
    """Return the signature of `node` in `float_format`, or the reason that it has none."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    signature, type_string = schemas.get_signature(node, opsets), f"tensor({float_format.dtype.name.lower()})"
    if signature is None or any(value.type is None for value in values):
        return Fp32Reason.UNKNOWN_OP_OR_TYPE
    if any(not isinstance(value.type, ir.TensorType) for value in values) or traversal.get_subgraphs(node):
        return Fp32Reason.CONTAINER
    if traversal.is_random(node):
        return Fp32Reason.RANDOM
    if _lacks_fp16_kernel(node):
        return Fp32Reason.NO_KERNEL
    if get_known_op_type(node) == "ConstantOfShape":
        return Fp16TypeSignature((), (0,))
    inputs = tuple(
        index
        for index, _ in iter_fp32_inputs(node)
        if type_string in signature.get_input(index).allowed_types
        and (node.op_type, index) not in _FP32_PARAMETER_INPUTS
    )
    type_variables = {signature.get_input(index).type_variable for index in inputs}
    fp32_outputs = [index for index, value in enumerate(node.outputs) if is_fp32(value)]
    outputs = tuple(index for index in fp32_outputs if signature.get_output(index).type_variable in type_variables)
    # An output that could be fp16 and follows no input takes its type from an attribute or from a rule of its own.
    has_unbound_output = any(
        type_string in signature.get_output(index).allowed_types for index in fp32_outputs if index not in outputs
    )
    return Fp32Reason.FP32_ONLY_SCHEMA if not inputs or has_unbound_output else Fp16TypeSignature(inputs, outputs)


def _lacks_fp16_kernel(node: ir.Node) -> bool:
    if get_known_op_type(node) in ("ScatterElements", "ScatterND"):
        return node.attributes.get_string("reduction", "none") != "none"
    # ai.onnx.ml operators have fp32 attributes, and MeanVarianceNormalization's function body has an fp32 constant.
    return node.domain == "ai.onnx.ml" or get_known_op_type(node) in ("BitCast", "MeanVarianceNormalization")

"""What bf16 requires beyond fp16: a target that computes in it, a recent opset, and a kernel for every node."""

import onnx_ir as ir

from ..base import PassError
from ..capabilities import TargetCapabilities
from ..context import Context
from ..graph import inference, traversal
from ..graph.operators import CONVOLUTION_OPS
from ..graph.opset_conversion import convert_model
from .type_signatures import Fp16TypeSignature

_MATMUL_OPSET, _CONVOLUTION_OPSET = 14, 22
"""The opsets from which products and elementwise operators, and convolutions and pools, allow bf16."""


def check_bf16_target(target: TargetCapabilities) -> None:
    if not target.computes_bf16:
        raise PassError(
            f"bf16: the {target.name} target has no bf16 kernels here, so the model would not load. Use `fp16`, or "
            "`--target` with cuda, tensorrt or tensorrt-rtx (Ampere or later, or `--simulate` without the GPU).",
            "bf16_unsupported",
        )


def raise_opset_for_bf16(model: ir.Model, context: Context) -> tuple[ir.Model, tuple[str, ...]]:
    """Return `model`, or a copy at the opset that its layers need for bf16, with a note."""
    source_version, notes = model.opset_imports.get("", _CONVOLUTION_OPSET), []
    has_convolutions = any(traversal.is_op(node, *CONVOLUTION_OPS) for node in traversal.iter_nodes(model.graph))
    if has_convolutions and source_version < _CONVOLUTION_OPSET:
        try:
            model = _convert_without_fallback(model, _CONVOLUTION_OPSET, context)
        except PassError as error:
            notes.append(f"Convolutions need opset {_CONVOLUTION_OPSET} for bf16, but {error}. `fp16` converts them.")
    if model.opset_imports.get("", _MATMUL_OPSET) < _MATMUL_OPSET:
        try:
            model = convert_model(model.clone(), _MATMUL_OPSET, context)
        except PassError as error:
            message = f"bf16 needs opset {_MATMUL_OPSET}, but {error}. Export the model again."
            raise PassError(message, "opset_too_old") from error
    if (version := model.opset_imports.get("", source_version)) != source_version:
        notes.append(f"The opset was raised from {source_version} to {version} for bf16.")
    return model, tuple(notes)


def _convert_without_fallback(model: ir.Model, version: int, context: Context) -> ir.Model:
    """Return a copy at opset `version`. Raises `PassError` if that would move nodes from the target to the CPU."""
    converted, target = convert_model(model.clone(), version, context), context.target
    if op_types := _find_fallback_op_types(converted, target) - _find_fallback_op_types(model, target):
        raise PassError(f"in that opset {target.name} has no kernel for {', '.join(sorted(op_types))}")
    return converted


def _find_fallback_op_types(model: ir.Model, target: TargetCapabilities) -> set[str]:
    inference.annotate_model(model)
    return {node.op_type for node in traversal.iter_nodes(model.graph) if target.find_unsupported_reasons(node)}


def has_bf16_kernel(node: ir.Node, signature: Fp16TypeSignature, target: TargetCapabilities) -> bool:
    """Whether `target` would run `node` in bf16. It could not fall back to the CPU, which has few bf16 kernels."""
    inputs = (traversal.get_required_input(node, index) for index in signature.inputs)
    types = {value: value.type for value in (*inputs, *(node.outputs[index] for index in signature.outputs))}
    try:
        for value in types:
            value.type = ir.TensorType(ir.DataType.BFLOAT16)
        return not target.find_unsupported_reasons(node)
    finally:
        for value, original_type in types.items():
            value.type = original_type

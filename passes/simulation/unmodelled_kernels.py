"""Find the kernels whose error the simulation cannot reproduce, so that it cannot verify a model."""

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import inference, traversal
from ..graph.inlining import create_inlined_copy
from .approximate_kernels import MIN_OPSET, find_kernel_calls
from .lowering import is_lowered
from .rounding import is_exact_in_fp16


def list_unmodelled_kernels(model: ir.Model, target: TargetCapabilities) -> tuple[str, ...]:
    """Return the float kernels of `model` that `target` runs in fp16, and for which it declares no error."""
    if not target.fp16_kernels:
        return ()
    model = create_inlined_copy(model)
    inference.annotate_model(model)
    nodes = [node for node in traversal.iter_nodes(model.graph) if _computes_fp16_result(node, target)]
    is_too_old = model.opset_imports[""] < MIN_OPSET
    calls = find_kernel_calls(model, nodes, target).values()
    errors = {call.name: target.fp16_kernels.get(call.name) for call in calls}
    return tuple(sorted(name for name, error in errors.items() if not error or (is_too_old and not error.is_zero)))


def _computes_fp16_result(node: ir.Node, target: TargetCapabilities) -> bool:
    if is_exact_in_fp16(node) or traversal.get_subgraphs(node) or node.op_type.startswith("Constant"):
        return False
    dtypes = {value.dtype for value in node.outputs}
    if ir.DataType.FLOAT16 in dtypes:
        return not traversal.is_op(node, "DequantizeLinear")
    return ir.DataType.FLOAT in dtypes and is_lowered(node, target, target.fp32_format)

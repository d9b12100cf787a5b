"""Find and rewrite the constants that attention masks are made from."""

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.rewriter import Rewriter

_MASK_CONSUMERS = ("Add", "Expand", "Mul", "Trilu", "Where")


def replace_mask_values(model: ir.Model, threshold: float, value: float) -> int:
    """Replace each element below `threshold` by `value`, and return the number of node operands that changed."""

    def replace_elements(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol | None:
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or not (is_masked := tensor.numpy() < threshold).any():
            return None
        return ir.Tensor(np.where(is_masked, np.float32(value), tensor.numpy()))

    rewriter, count = Rewriter(model), 0
    replacements: dict[ir.Value | None, ir.Value] = {}
    for node in list(traversal.iter_nodes(model.graph)):
        if traversal.is_op(node, "ConstantOfShape") and (
            tensor := replace_elements(node.attributes.get_tensor("value"))
        ):
            node.attributes.add(ir.AttrTensor("value", tensor))
            count += 1
        elif traversal.is_op(node, *_MASK_CONSUMERS):
            for source in node.inputs:
                if source not in replacements and (tensor := replace_elements(traversal.get_constant(source))):
                    name = rewriter.names.create_unique_name("mask_value")
                    replacements[source] = traversal.add_initializer(model.graph, name, tensor)
            if changed_count := sum(source in replacements for source in node.inputs):
                rewriter.set_inputs(node, [replacements.get(source, source) for source in node.inputs])
                count += changed_count
    rewriter.remove_unused_initializers()
    return count

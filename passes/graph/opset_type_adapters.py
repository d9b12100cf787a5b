"""Express an operator for an element type that its schema in an older opset rejects."""

import onnx_ir as ir

from .builder import NodeBuilder
from .opset_parameters import InexpressibleNode
from .value_analysis import ValueAnalysis

_WIDENED_OPS = ("Add", "Div", "Mul", "Sub", "ArgMax", "ArgMin", "MaxPool")
"""For 8-bit and 16-bit integers, these give the same result from a wider type."""


def adapt_types(builder: NodeBuilder, analysis: ValueAnalysis, node: ir.Node, dtype: ir.DataType) -> None:
    """Append the nodes that replace `node`, of which a value has the rejected `dtype`."""
    op, result_type = builder.add_op, int(analysis.get_dtype(node.outputs[0]))

    def compute_in(compute_type: ir.DataType) -> None:
        inputs = [op("Cast", value, to=int(compute_type)) for value in node.inputs]
        op("Cast", op(node.op_type, *inputs, **node.attributes), to=result_type)

    x, *others = node.inputs
    assert x is not None
    if node.op_type == "Pow" and ir.DataType(result_type).is_floating_point():
        op("Pow", x, op("Cast", others[0], to=result_type))
    elif node.op_type == "Pow" and dtype.is_integer():
        compute_in(ir.DataType.DOUBLE)
    elif node.op_type in ("Max", "Min", "Clip", "Relu") and dtype in (ir.DataType.INT32, ir.DataType.INT64):
        if node.op_type == "Relu":
            others = [op("Cast", 0, to=result_type)]
        comparisons = (
            ("Greater", "Less")
            if node.op_type == "Clip"
            else ["Less" if node.op_type == "Min" else "Greater"] * len(others)
        )
        for comparison, bound in zip(comparisons, others, strict=False):
            x = x if bound is None else op("Where", op(comparison, bound, x), bound, x)
        op("Identity", x)
    elif node.op_type in _WIDENED_OPS and dtype.is_integer() and dtype.bitwidth <= 16 and len(node.outputs) == 1:
        compute_in(ir.DataType.FLOAT if node.op_type == "MaxPool" else ir.DataType.INT32)
    else:
        raise InexpressibleNode(f"In that opset it does not take {dtype.name.lower()}")

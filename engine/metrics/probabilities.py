"""Infer from the graph which outputs are probabilities. Values in [0, 1] alone do not show that."""

from typing import Literal

import onnx_ir as ir

from burnish.passes import traversal

type ProbabilityExtent = Literal["none", "some", "all"]

_PROBABILITY_OPS = ("Sigmoid", "HardSigmoid", "Softmax")
_CLASSIFIER_OPS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_RANGE_PRESERVING_OPS = frozenset(
    """AveragePool Cast CastLike Clip Compress DepthToSpace DequantizeLinear Dropout Expand Flatten Gather
    GatherElements GatherND GlobalAveragePool GlobalMaxPool Identity MaxPool Pad QuantizeLinear ReduceMax ReduceMean
    ReduceMin Reshape Resize Slice Split Squeeze Tile TopK Transpose Unsqueeze ZipMap""".split()  # noqa: SIM905
)


def find_probability_extent(output: ir.Value) -> ProbabilityExtent:
    """How many of the elements of `output` come from a sigmoid or a softmax."""
    pending, visited, probability_flags = [output], {output}, set()
    while pending:
        node = (value := pending.pop()).producer()
        origins = _find_origins(node, value) if node else []
        if not origins:
            probability_flags.add(node is not None and _computes_probability(node))
        pending += [origin for origin in origins if origin not in visited]
        visited.update(origins)
    return "none" if True not in probability_flags else "some" if False in probability_flags else "all"


def _find_origins(node: ir.Node, value: ir.Value) -> list[ir.Value]:
    """The values such that `value` holds probabilities if all of them do."""
    operands = [operand for operand in node.inputs if operand is not None]
    if node.op_type in _RANGE_PRESERVING_OPS:
        return operands[:1]
    if traversal.is_op(node, "If"):
        return [branch.outputs[node.outputs.index(value)] for branch in traversal.get_subgraphs(node)]
    if traversal.is_op(node, "Where"):
        return [operand for operand in operands[1:] if traversal.get_constant(operand) is None]
    if traversal.is_op(node, "Sub") and _is_one(operands[0]):
        return operands[1:]
    if traversal.is_op(node, "Mul"):  # Objectness times a class score, but not a gate times an activation.
        return operands if all(_is_probability_factor(operand) for operand in operands) else []
    return operands if traversal.is_op(node, "Concat", "Max", "Min", "Mean") else []


def _is_probability_factor(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in _RANGE_PRESERVING_OPS:
        value = traversal.get_required_input(node, 0)
    return node is not None and _computes_probability(node)


def _computes_probability(node: ir.Node) -> bool:
    if traversal.is_op(node, "Exp"):
        return traversal.is_op(traversal.get_required_input(node, 0).producer(), "LogSoftmax")
    if traversal.is_op(node, "Reciprocal") or (traversal.is_op(node, "Div") and _is_one(node.inputs[0])):
        return _is_one_plus_exp(traversal.get_required_input(node, len(node.inputs) - 1).producer())
    if node.op_type in _CLASSIFIER_OPS:
        return node.attributes.get_string("post_transform", "NONE") in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    return traversal.is_op(node, *_PROBABILITY_OPS)


def _is_one_plus_exp(node: ir.Node | None) -> bool:
    operands = node.inputs if node is not None and traversal.is_op(node, "Add") else ()
    return any(map(_is_one, operands)) and any(value and traversal.is_op(value.producer(), "Exp") for value in operands)


def _is_one(value: ir.Value | None) -> bool:
    tensor = traversal.get_constant(value)
    return tensor is not None and tensor.size == 1 and tensor.numpy().item() == 1

"""Trace the operations between the two matrix products of an attention block."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from ...graph import operands, operators, traversal
from ...graph.dimensions import Shape
from ...graph.failure import MatchFailure
from ...graph.value_analysis import ValueAnalysis, get_attribute
from ..kind import FusionDeclined
from ..products import PRODUCT_OPS
from . import layouts
from .operands import find_scalar_factor

_MAX_CHAIN_LENGTH = 24


@dataclass(frozen=True)
class ScoreStep:
    """An elementwise operation on the scaled scores `s`, which have the shape `score_shape` at that point."""

    kind: Literal["add", "keep", "fill", "clamp", "multiply", "divide"]
    """`s + number * operand`, `s if operand else number`, `number if operand else s`, `max(s, number)`,
    `s * operand` or `s / operand`."""
    operand: ir.Value
    number: float
    score_shape: Shape


@dataclass(frozen=True)
class ScoreChain:
    """The input of a Softmax: `steps` applied to `scale * product`, which `softcap` bounds first unless it is 0."""

    product: ir.Node
    scale: float
    steps: tuple[ScoreStep, ...] = ()
    softcap: float = 0.0
    nodes: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class WeightChain:
    """The path from a Softmax to the product with the values."""

    product: ir.Node
    weights: ir.Value
    """The input of `product`."""
    is_transposed: bool
    has_nan_guard: bool
    """Rows of NaN, in which every score is -inf, become 0."""
    zeroing: ScoreStep | None
    """A Where that sets masked weights to 0."""
    nodes: tuple[ir.Node, ...]


def trace_scores(analysis: ValueAnalysis, softmax: ir.Node) -> ScoreChain:
    value = traversal.get_required_input(softmax, 0)
    if get_attribute(softmax, "axis", -1 if analysis.opset >= 13 else 1) not in (-1, analysis.get_rank(value) - 1):
        raise FusionDeclined("the Softmax is not over the last axis", "softmax_axis")
    return _trace_value(analysis, value, 1.0, 0)


def _trace_value(analysis: ValueAnalysis, value: ir.Value, scale: float, depth: int, use_count: int = 1) -> ScoreChain:
    """Trace `value`, which is multiplied by `scale` on its way to the Softmax."""
    node = value.producer()
    if node is None or node.domain != "" or depth > _MAX_CHAIN_LENGTH:
        raise MatchFailure(t"{value} is not computed from a product of queries and keys")
    if value.is_graph_output() or len(layouts.list_data_consumers(value)) > use_count:
        raise FusionDeclined("the attention scores have another consumer or are an output", "shared_scores")
    if node.op_type in PRODUCT_OPS:
        return ScoreChain(node, scale, nodes=(node,))
    chain = _trace_node(analysis, node, scale, depth + 1)
    return replace(chain, nodes=(*chain.nodes, node))


def _trace_node(analysis: ValueAnalysis, node: ir.Node, scale: float, depth: int) -> ScoreChain:
    first = traversal.get_required_input(node, 0)
    if _is_transparent(analysis, node):
        return _trace_value(analysis, first, scale, depth)
    if scaled := find_scalar_factor(analysis, node):
        return _trace_value(analysis, scaled[0], scale * scaled[1], depth)
    if node.op_type == "Tanh":
        chain = _trace_value(analysis, first, scale, depth)
        if chain.steps or chain.softcap:
            raise FusionDeclined("a Tanh is applied to masked or biased scores", "unsupported_scores")
        return replace(chain, softcap=scale)
    if _is_max_subtraction(analysis, node) and depth == 1:
        return _trace_value(analysis, first, scale, depth, use_count=2)
    indices = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Sub": (0,), "Div": (0,), "Where": (1, 2)}.get(node.op_type)
    if indices is None or len(node.inputs) != 2 + (node.op_type == "Where"):
        raise FusionDeclined(t"the scores pass through a {node.op_type}", "unsupported_scores")
    failures = []
    for index in indices:
        try:
            step = _create_step(analysis, node, index, scale)
            chain = _trace_value(analysis, traversal.get_required_input(node, index), scale, depth)
        except MatchFailure as failure:
            failures.append(failure)
        else:
            return replace(chain, steps=(*chain.steps, step))
    raise next((failure for failure in failures if isinstance(failure, FusionDeclined)), failures[0])


def _create_step(analysis: ValueAnalysis, node: ir.Node, index: int, scale: float) -> ScoreStep:
    """Describe `node`, taking its input at `index` as the scores."""
    shape, result = analysis.get_shape(node.inputs[index]), analysis.get_shape(node.outputs[0])
    if len(shape) != len(result) or any(size == 1 != other for size, other in zip(shape, result, strict=True)):
        raise MatchFailure(t"{node} broadcasts the scores to a larger shape")
    if node.op_type == "Where":
        fill = _get_uniform_value(analysis, node.inputs[3 - index])
        return ScoreStep("keep" if index == 1 else "fill", traversal.get_required_input(node, 0), fill * scale, shape)
    operand = traversal.get_required_input(node, 1 - index)
    match node.op_type:
        case "Add" | "Sub":
            return ScoreStep("add", operand, scale if node.op_type == "Add" else -scale, shape)
        case "Max":
            return ScoreStep("clamp", operand, _get_uniform_value(analysis, operand) * scale, shape)
    return ScoreStep("multiply" if node.op_type == "Mul" else "divide", operand, 1.0, shape)


def _get_uniform_value(analysis: ValueAnalysis, value: ir.Value | None) -> float:
    """Return the number that every element of `value` equals."""
    node = value.producer() if value else None
    if node is not None and traversal.is_op(node, "ConstantOfShape"):
        return float(node.attributes["value"].value.numpy().item()) if "value" in node.attributes else 0.0
    if node is not None and (traversal.is_op(node, "Expand") or layouts.is_copy(analysis, node)):
        return _get_uniform_value(analysis, node.inputs[0])
    return float(analysis.get_scalar(value))


def _is_transparent(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Return whether `node` changes at most the shape or the float type of its first input."""
    if traversal.is_op(node, "Cast", "CastLike"):
        return all(analysis.get_dtype(value).is_floating_point() for value in (node.inputs[0], node.outputs[0]))
    return traversal.is_op(node, *operators.RESHAPE_OPS) or layouts.is_copy(analysis, node)


def _is_max_subtraction(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Return whether `node` subtracts the maximum of each row, which does not change the Softmax."""
    maximum = traversal.get_required_input(node, 1).producer() if node.op_type == "Sub" else None
    if maximum is None or not traversal.is_op(maximum, "ReduceMax") or maximum.inputs[0] is not node.inputs[0]:
        return False
    is_last_axis = operands.get_reduced_axes(analysis, maximum) == [analysis.get_rank(node.inputs[0]) - 1]
    return is_last_axis and bool(get_attribute(maximum, "keepdims", 1))


def trace_weights(analysis: ValueAnalysis, softmax: ir.Node) -> WeightChain:
    value = softmax.outputs[0]
    nodes: list[ir.Node] = []
    is_transposed, has_nan_guard, zeroing = False, False, None
    while True:
        consumers = layouts.list_data_consumers(value)
        tests = [node for node in consumers if traversal.is_op(node, "IsNaN")]
        if value.is_graph_output() or len(consumers) != 1 + len(tests) or consumers[0].graph is not softmax.graph:
            raise FusionDeclined("the attention weights have another consumer or are an output", "shared_weights")
        (node,) = (node for node in consumers if node not in tests)
        rank, scaled = analysis.get_rank(value), find_scalar_factor(analysis, node)
        if traversal.is_op(node, *PRODUCT_OPS):
            return WeightChain(node, value, is_transposed, has_nan_guard, zeroing, tuple(nodes))
        if step := _find_zeroing(analysis, node, value):
            is_guard = step.kind == "fill" and step.operand.producer() in tests
            if not is_guard and (zeroing or is_transposed):
                raise FusionDeclined("the attention weights are masked twice", "unsupported_weights")
            has_nan_guard, zeroing = has_nan_guard or is_guard, zeroing if is_guard else step
        elif traversal.is_op(node, "Transpose") and operands.get_permutation(analysis, node) == [
            *range(rank - 2),
            rank - 1,
            rank - 2,
        ]:
            is_transposed = not is_transposed
        elif not (scaled and scaled[1] == 1) and not (node.inputs[0] is value and _is_transparent(analysis, node)):
            raise FusionDeclined(t"the attention weights pass through a {node.op_type}", "unsupported_weights")
        elif is_transposed and traversal.is_op(node, *operators.RESHAPE_OPS):
            raise FusionDeclined("the transposed attention weights are reshaped", "unsupported_weights")
        nodes.append(node)
        value = node.outputs[0]


def _find_zeroing(analysis: ValueAnalysis, node: ir.Node, value: ir.Value) -> ScoreStep | None:
    if traversal.is_op(node, "Where"):
        with suppress(MatchFailure):
            step = _create_step(analysis, node, 1 if node.inputs[1] is value else 2, 1.0)
            return step if step.number == 0 else None
    return None

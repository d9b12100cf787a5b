"""Add the errors that a target declares for its approximate fp16 kernels, in `TargetCapabilities.fp16_kernels`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..capabilities import KernelError, TargetCapabilities
from ..graph import traversal
from ..graph.failure import MatchFailure
from ..graph.formulas import GELU, GELU_ERF, GELU_SOURCE
from ..graph.patterns import match_pattern
from ..graph.probe_builder import ProbeBuilder
from ..graph.rewriter import Rewriter
from .float_format import FP16

BINS_PER_OCTAVE = 4
BIN_COUNT = 30 * BINS_PER_OCTAVE
"""For each sign. Bin 0 starts at the smallest normal fp16 number, and includes the subnormal ones."""

MIN_OPSET = 9
"""The error model needs Where and Sign."""

_ATTRIBUTE_DEFAULTS: dict[str, dict[str, str]] = {
    "Elu": {"alpha": "1"},
    "Gelu": {"approximate": "none"},
    "QuickGelu": {"alpha": "1.702"},
    "Selu": {"alpha": "1.673", "gamma": "1.051"},
}
"""The attributes on which a measured error depends."""


@dataclass(frozen=True)
class KernelCall:
    """The kernel that computes a node's result. Its operand is input `operand_index` of `consumer`."""

    name: str
    consumer: ir.Node
    operand_index: int = 0


def find_kernel_calls(model: ir.Model, nodes: list[ir.Node], target: TargetCapabilities) -> dict[ir.Node, KernelCall]:
    """Return the kernel of each of `nodes` that runs on `target`. `model` is annotated, and not yet instrumented.

    The provider fuses a decomposed Gelu, so its last node gets the Gelu kernel and its Erf or Tanh gets none.
    """
    if not target.fp16_kernels:
        return {}
    folded = _find_constant_nodes(model)
    calls = {
        node: KernelCall(_get_kernel_name(node), node)
        for node in nodes
        if node not in folded and all(reason.fatal for reason in target.find_unsupported_reasons(node))
    }
    if any(traversal.is_op(node, "Erf", "Tanh") for node in calls):
        rewriter = Rewriter(model)
        for root in [node for node in calls if traversal.is_op(node, "Div", "Mul")]:
            try:
                match = match_pattern(GELU, rewriter, root)
            except MatchFailure:
                continue
            source, members = match[GELU_SOURCE], {value.producer() for value in match.bindings.values()}
            uses = [use for use in source.uses() if use.node in members and use.node in calls]
            if not uses:
                continue
            for member in members - {source.producer()}:
                if member is not None and traversal.is_op(member, "Erf", "Tanh"):
                    calls.pop(member, None)
            calls[root] = KernelCall("Gelu" if GELU_ERF in match else "Gelu(approximate=tanh)", *uses[0])
    return calls


def _find_constant_nodes(model: ir.Model) -> set[ir.Node]:
    """ONNX Runtime folds these on the CPU before the provider compiles the graph."""
    folded: set[ir.Node] = set()
    for node in traversal.iter_nodes(model.graph):
        inputs = [value for value in node.inputs if value is not None]
        if traversal.is_op(node, "Shape", "Size"):
            is_constant = traversal.is_static(inputs[0])
        else:
            is_constant = all(
                value.producer() in folded or traversal.get_constant(value) is not None for value in inputs
            )
        if is_constant and not node.op_type.startswith(("Random", "Dequantize")) and not traversal.get_subgraphs(node):
            folded.add(node)
    return folded


def _get_kernel_name(node: ir.Node) -> str:
    attributes = ", ".join(_iter_changed_attributes(node))
    return f"{node.op_type}({attributes})" if attributes else node.op_type


def _iter_changed_attributes(node: ir.Node) -> Iterator[str]:
    for name, default in _ATTRIBUTE_DEFAULTS.get(node.op_type, {}).items():
        value = node.attributes[name].value if name in node.attributes else default
        if (text := f"{value:.4g}" if isinstance(value, float) else value) != default:
            yield f"{name}={text}"


def add_kernel_error(
    builder: ProbeBuilder, node: ir.Node, result: ir.Value, call: KernelCall | None, target: TargetCapabilities
) -> ir.Value:
    """Return `result`, the unrounded fp32 output of `node`, with the error of `call`. The operands are fp32 too."""
    error = target.fp16_kernels.get(call.name) if call else None
    if call is None or error is None or builder.opset < MIN_OPSET:
        return result
    op, operand = builder.add_op, traversal.get_required_input(call.consumer, call.operand_index)
    if error.logit_deviation:
        result = _recompute_with_logit_error(builder, node, operand, error.logit_deviation)
    if error.bin_means:
        result = op("Add", result, _sample_tabulated_error(builder, operand, result, error))
    if error.relative_bias or error.relative_deviation:
        noise = op("Mul", _compute_hash_sign(builder, result), error.relative_deviation)
        result = op("Mul", result, op("Add", noise, 1 + error.relative_bias))
    if error.absolute_deviation:
        result = op("Add", result, op("Mul", _compute_hash_sign(builder, result), error.absolute_deviation))
    if math.isfinite(error.max_divisor):
        divisor = op("Abs", traversal.get_required_input(node, 1))
        result = op("Where", op("Greater", divisor, error.max_divisor), 0.0, result)
    if math.isfinite(error.max_result):
        result = op("Where", op("Greater", op("Abs", result), error.max_result), op("Mul", result, math.inf), result)
    return result


def _recompute_with_logit_error(builder: ProbeBuilder, node: ir.Node, logits: ir.Value, deviation: float) -> ir.Value:
    op = builder.add_op
    scale = op("Add", op("Mul", _compute_hash_sign(builder, logits), deviation), 1.0)
    return op(node.op_type, op("Mul", logits, scale), axis=node.attributes.get_int("axis"))


def _sample_tabulated_error(builder: ProbeBuilder, x: ir.Value, y: ir.Value, error: KernelError) -> ir.Value:
    op = builder.add_op
    index = _compute_bin_index(builder, x)
    mean, deviation = (
        op("Gather", np.array(table, np.float32), index) for table in (error.bin_means, error.bin_deviations)
    )
    normalized = op("Add", mean, op("Mul", deviation, _compute_hash_sign(builder, x)))
    return op("Mul", normalized, op("Add", op("Abs", y), 1.0))


def _compute_bin_index(builder: ProbeBuilder, x: ir.Value) -> ir.Value:
    """Return the index of each element of `x` in `KernelError.bin_means`: the positive bins, then the negative ones."""
    op = builder.add_op
    magnitude = op("Max", op("Abs", _replace_non_finite(builder, x)), FP16.smallest_normal)
    position = op("Mul", op("Log", op("Div", magnitude, FP16.smallest_normal)), BINS_PER_OCTAVE / math.log(2))
    offset = op("Where", op("Less", x, 0.0), BIN_COUNT, 0)
    return op("Add", builder.add_cast(position, ir.DataType.INT64), offset)


def _replace_non_finite(builder: ProbeBuilder, x: ir.Value) -> ir.Value:
    return builder.add_op("Where", builder.add_op("Less", builder.add_op("Abs", x), FP16.largest), x, FP16.largest)


def _compute_hash_sign(builder: ProbeBuilder, x: ir.Value) -> ir.Value:
    """Return 1 or -1 as a hash of `x`, or 0 for 0. As on a device, equal inputs give equal errors in any batch."""
    scaled = builder.add_op("Mul", _replace_non_finite(builder, x), math.pi / 4)
    return builder.add_op("Sign", builder.add_rounding_error(scaled))

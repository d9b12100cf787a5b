"""Keep in fp32 the sums over dynamic axes, and their consumers, that could overflow at a size the data did not reach.

Each value has a degree: its magnitude is proportional to the summed size raised to that power. A sum adds 1, a
division by the size or by another sum subtracts it, and a normalization resets it to 0.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..base import Coverage
from ..context import Context
from ..graph import traversal
from ..graph.probe_builder import ProbeBuilder
from ..graph.probes import Reduction, reduce_to_abs_max
from ..precision.dataflow import is_normalizing
from ..precision.masks import find_softmax_inputs
from ..precision.operators import (
    COMPUTE_BOUND_OPS,
    DATA_MOVEMENT_OPS,
    FLOAT_DTYPES,
    SHAPE_QUERY_OPS,
    get_known_op_type,
    get_node_name,
)
from ..precision.value_provenance import iter_dataflow
from ..simulation.float_format import FloatFormat
from .contractions import Contraction, find_contractions, get_dimension, is_softmax_weighted
from .ranges import ActivationRanges, BatchSeries

_UNIT_NORM_TOLERANCE = 1e-3
_ROOT_SUM_DEGREES = {"ReduceL2": 0.5}


class _MagnitudeGrowth(NamedTuple):
    """The observed magnitude of a value may be multiplied by `ratio ** degree`."""

    degree: float = 0
    ratio: float = 1


@dataclass(frozen=True)
class _SumCandidate:
    """A contraction that may be dynamic, with the scalars to observe on each batch."""

    contraction: Contraction
    size: Reduction
    abs_max: Reduction
    l1_norms: Sequence[Reduction]


@dataclass(frozen=True)
class DynamicSumResult:
    fp32_nodes: Collection[ir.Node]
    records: Sequence[Coverage]


class DynamicSumAnalysis:
    """Observe `get_reductions()` together with the ranges, then call `find_unsafe_nodes`."""

    def __init__(self, graph: ir.Graph, context: Context, float_format: FloatFormat) -> None:
        self._graph, self._context = graph, context
        self._candidates = [
            _create_candidate(contraction)
            for node in traversal.iter_nodes(graph)
            if float_format.is_accumulator_type and node.outputs and node.outputs[0].dtype == ir.DataType.FLOAT
            for contraction in find_contractions(node)
            if not any(isinstance(each, int) for each in contraction.get_dimensions())
            and not is_softmax_weighted(contraction)
        ]
        self._axes = _find_dynamic_axes(graph)

    def get_reductions(self) -> list[Reduction]:
        return [reduction for each in self._candidates for reduction in (each.size, each.abs_max, *each.l1_norms)]

    def find_unsafe_nodes(self, ranges: ActivationRanges | None) -> DynamicSumResult:
        """Return the nodes to keep in fp32. `ranges` is None if no data was run."""
        if not self._candidates:
            return DynamicSumResult((), ())
        axis_sizes, score_inputs = self._read_axis_sizes(ranges), find_softmax_inputs(self._graph)
        ratios: dict[ir.Node, list[float]] = {}
        fp32_nodes: dict[ir.Node, None] = {}
        for candidate in self._candidates:
            node = candidate.contraction.node
            sizes = ranges.series[candidate.size] if ranges else np.empty(0)
            is_score = all(use in score_inputs for use in node.outputs[0].uses()) and bool(node.outputs[0].uses())
            if not self._is_dynamic(candidate, sizes, axis_sizes, is_score=is_score):
                continue
            if ranges is not None and _has_unit_weights(candidate, ranges):
                continue
            ratio, is_reached = self._extrapolate(candidate, ranges, axis_sizes)
            ratios.setdefault(node, []).append(ratio)
            if not is_reached:  # The rounding error of a running sum grows with its length too.
                fp32_nodes[node] = None
        for value, growth in _propagate_growth(self._graph, ratios).items():
            if growth.degree > 0 and (ranges is None or ranges.may_overflow(value, growth.ratio**growth.degree)):
                consumers = (node for node in value.consumers() if get_known_op_type(node) not in SHAPE_QUERY_OPS)
                fp32_nodes |= dict.fromkeys(filter(None, (value.producer(), *consumers)))
        return DynamicSumResult(fp32_nodes, _create_records(ratios, fp32_nodes))

    def _read_axis_sizes(self, ranges: ActivationRanges | None) -> dict[str, BatchSeries]:
        """Return the size of each dynamic input axis on each batch."""
        if ranges is None:
            return {}
        return {
            name: np.array([shapes[value][axis] for shapes in ranges.input_shapes], np.float64)
            for name, (value, axis) in self._axes.items()
        }

    def _get_length_axes(self) -> list[str]:
        """Return the input axes that an unnamed size may depend on. Axis 0 is the batch, if there is another."""
        return [name for name, (_, axis) in self._axes.items() if axis > 0] or list(self._axes)

    def _is_dynamic(
        self, candidate: _SumCandidate, sizes: BatchSeries, axis_sizes: Mapping[str, BatchSeries], *, is_score: bool
    ) -> bool:
        """Shape inference also loses fixed sizes, such as that of an attention head after a computed Reshape."""
        if any(candidate.contraction.get_dimensions()) or len(set(sizes[sizes > 0])) > 1:
            return True
        if all(len(set(axis_sizes.get(name, ()))) > 1 for name in self._get_length_axes()):
            return any(np.array_equal(sizes, each) for each in axis_sizes.values())
        return not is_score

    def _extrapolate(
        self, candidate: _SumCandidate, ranges: ActivationRanges | None, axis_sizes: Mapping[str, BatchSeries]
    ) -> tuple[float, bool]:
        """Return the factor by which the sum's abs max may grow up to the declared sizes, and whether one was run."""
        if ranges is None:
            return math.inf, False
        sizes, abs_maxima = ranges.series[candidate.size], ranges.series[candidate.abs_max]
        named = [str(name) for name in candidate.contraction.get_dimensions() if name in axis_sizes]
        equal = [name for name, each in axis_sizes.items() if np.array_equal(each, sizes) and len(set(sizes)) > 1]
        names, declared = named[:1] or equal or self._get_length_axes(), self._context.axis_ranges
        if not names or not declared.keys() >= set(names) or not 0 < abs_maxima.max() < math.inf:
            return math.inf, False
        factors = np.prod([declared[name][2] / np.maximum(axis_sizes[name], 1) for name in names], axis=0)
        return max(float((abs_maxima * factors).max() / abs_maxima.max()), 1), bool(factors[sizes > 0].min() <= 1)


def _find_dynamic_axes(graph: ir.Graph) -> dict[str, tuple[ir.Value, int]]:
    """Return one input and axis index for each dynamic axis name."""
    axes: dict[str, tuple[ir.Value, int]] = {}
    for value in traversal.get_required_graph_inputs(graph):
        for axis, size in enumerate(traversal.get_static_sizes(value) or ()):
            if size is None and isinstance(value.type, ir.TensorType):
                axes.setdefault(str(get_dimension(value, axis) or f"{value.name}:{axis}"), (value, axis))
    return axes


def _create_candidate(contraction: Contraction) -> _SumCandidate:
    value, axis = contraction.operands[0]
    l1_norms = [
        Reduction(each, partial(_reduce_to_l1_norm, axis=index))
        for each, index in contraction.operands
        if len(contraction.operands) > 1 and index is not None and (index != -2 or each.shape is not None)
    ]
    size = Reduction(value, partial(_reduce_to_size, axis=axis))
    return _SumCandidate(contraction, size, Reduction(contraction.node.outputs[0], reduce_to_abs_max), l1_norms)


def _reduce_to_size(builder: ProbeBuilder, value: ir.Value, *, axis: int | None) -> ir.Value:
    if axis is None:
        return builder.add_cast(builder.add_op("Size", value), ir.DataType.FLOAT)
    # Gather has no negative indices before opset 11.
    index = builder.add_op("Add", builder.add_op("Size", builder.add_op("Shape", value)), axis) if axis < 0 else axis
    return builder.add_cast(builder.add_op("Gather", builder.add_op("Shape", value), index), ir.DataType.FLOAT)


def _reduce_to_l1_norm(builder: ProbeBuilder, value: ir.Value, *, axis: int) -> ir.Value:
    return reduce_to_abs_max(builder, builder.add_list_op("ReduceL1", value, axes=[axis]))


def _has_unit_weights(candidate: _SumCandidate, ranges: ActivationRanges) -> bool:
    """Whether an operand's L1 norm along the axis is 1 on every batch, as that of a one-hot alignment or a mean is."""
    sizes = ranges.series[candidate.size]
    norms = (ranges.series[each][sizes > 0] for each in candidate.l1_norms)
    return bool(sizes.max() > 1) and any((np.abs(norm - 1) < _UNIT_NORM_TOLERANCE).all() for norm in norms)


def _propagate_growth(graph: ir.Graph, ratios: Mapping[ir.Node, Sequence[float]]) -> dict[ir.Value, _MagnitudeGrowth]:
    growths: dict[ir.Value, _MagnitudeGrowth] = {}
    for node, sources, results in iter_dataflow(graph):
        may_grow = node in ratios or any(value in growths for value in sources)
        if not may_grow or get_known_op_type(node) in SHAPE_QUERY_OPS or is_normalizing(node):
            continue
        operands = [growths.get(value, _MagnitudeGrowth()) for value in sources]
        degree = _compute_degree(node, sources, [each.degree for each in operands])
        ratio = max(each.ratio for each in operands)
        if node is not None and node in ratios:
            degree += _ROOT_SUM_DEGREES.get(node.op_type, 1) * len(ratios[node])
            ratio = max(ratio, *ratios[node])
        if degree:
            growths |= {v: _MagnitudeGrowth(degree, ratio) for v in results if v.dtype in (None, *FLOAT_DTYPES)}
    return growths


def _compute_degree(node: ir.Node | None, sources: Sequence[ir.Value], degrees: list[float]) -> float:
    op = get_known_op_type(node)
    if op == "Div":
        return degrees[0] - (degrees[1] or _get_length_degree(sources[1]))
    if op == "Mul":
        return sum(degree or min(_get_length_degree(value), 0) for value, degree in zip(sources, degrees, strict=True))
    if op in COMPUTE_BOUND_OPS:
        return sum(degrees) if op == "Einsum" else max([sum(degrees[:2]), *degrees[2:]])
    if exponent := _get_exponent(node):
        return degrees[0] * exponent
    return max(filter(None, degrees), default=0) if op in DATA_MOVEMENT_OPS or min(degrees) >= 0 else max(degrees)


def _get_exponent(node: ir.Node | None) -> float | None:
    op = get_known_op_type(node)
    if node is not None and op == "Pow" and (array := traversal.get_constant_array(node.inputs[1])) is not None:
        return float(array.max())
    return {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}.get(op)


def _get_length_degree(value: ir.Value, index: int | None = None) -> float:
    """Return `d` if `value` is a dynamic size to the power `d`, else 0. `index` selects an element of a shape."""
    op = get_known_op_type(node := value.producer())
    if node is None or not node.inputs or (source := node.inputs[0]) is None:
        return 0
    if op in SHAPE_QUERY_OPS:
        sizes = traversal.get_static_sizes(source)
        if sizes is None:
            return 1
        sizes = sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", len(sizes))]
        return None in (sizes if index is None else sizes[index:][:1])
    if op == "Gather" and (indices := traversal.get_constant_array(node.inputs[1])) is not None and indices.size == 1:
        return _get_length_degree(source, int(indices.item()))
    if op in ("Div", "Mul"):
        sign = -1 if op == "Div" else 1
        return _get_length_degree(source) + sign * _get_length_degree(traversal.get_required_input(node, 1))
    if exponent := _get_exponent(node):
        return exponent * _get_length_degree(source)
    preserves_degree = op in ("Cast", "ReduceProd", "Reshape", "Slice", "Squeeze", "Unsqueeze")
    return _get_length_degree(source, index) if preserves_degree else 0


def _create_records(ratios: Mapping[ir.Node, Sequence[float]], fp32_nodes: Collection[ir.Node]) -> list[Coverage]:
    records = []
    if names := tuple(get_node_name(node) for node in ratios if node in fp32_nodes):
        text = "Sums over a dynamic axis could overflow or lose terms at sizes that the data did not reach."
        records.append(Coverage("dynamic_sum", "full_precision", text, names))
    if names := tuple(get_node_name(node) for node in ratios if node not in fp32_nodes):
        text = "Sums over a dynamic axis were run at the maximum size in `target.shapes`."
        records.append(Coverage("dynamic_sum", "exercised", text, names))
    return records

"""Abstract interpretation of masks: the values that a tensor can have at a symbolic index.

An index is a tuple of polynomials in non-negative symbols, so one evaluation covers a whole region, such as every
element above the diagonal, at every sequence length.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph import operands, operators, traversal
from ...graph.dimensions import Dimension, Polynomial, Shape, get_possible_signs, is_at_least
from ...graph.failure import MatchFailure
from ...graph.value_analysis import ValueAnalysis, get_attribute


class Unknown(Enum):
    MODERATE = "a finite number that is too small to mask a score, such as a position bias"
    ANY = "any number"


type Element = float | Polynomial | Unknown
type Elements = frozenset[Element]
type Index = tuple[Dimension | None, ...]
"""None stands for any position on its axis."""

MODERATE_LIMIT = 5000.0
"""Masks add -10000 or less, in bfloat16 -9984."""

_ANY: Elements = frozenset([Unknown.ANY])
_BOOLEANS: Elements = frozenset([0, 1])
_MAX_ALTERNATIVES = 8
_MAX_DEPTH = 64
_MAX_CONSTANT_SIZE = 1 << 26
_MODERATE_OPS = frozenset({"Cos", "Einsum", "Gemm", "MatMul", "Sigmoid", "Sin", "Tanh"})
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "And": operator.mul,
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Or": max,
    "Sub": operator.sub,
}


class ElementEvaluator:
    """Evaluates values, optionally assuming that every 2-D graph input has `assumed_value` at `assumed_index`."""

    def __init__(
        self, analysis: ValueAnalysis, assumed_index: tuple[Dimension, Dimension] | None = None, assumed_value: int = 0
    ) -> None:
        self._analysis, self._assumed_index, self._assumed_value = analysis, assumed_index, assumed_value
        self._results: dict[tuple[ir.Value | None, Index], Elements] = {}
        self._depth = 0
        self.assumed_inputs: set[ir.Value] = set()

    def evaluate_broadcast(self, value: ir.Value | None, shape: Shape, index: Index) -> Elements:
        """Evaluate `value`, broadcast to `shape`, at `index`."""
        pairs = zip(self._analysis.get_shape(value)[::-1], shape[::-1], index[::-1], strict=False)
        mapped = [0 if size == 1 else position if size == other else None for size, other, position in pairs]
        return self.evaluate_value(value, tuple(mapped[::-1]))

    def evaluate_value(self, value: ir.Value | None, index: Index) -> Elements:
        if (value, index) not in self._results:
            self._depth += 1
            try:
                result = _ANY if value is None or self._depth > _MAX_DEPTH else self._evaluate_uncached(value, index)
            except MatchFailure:
                result = _ANY
            finally:
                self._depth -= 1
            if Unknown.ANY in result or len(result) > _MAX_ALTERNATIVES:
                result = _BOOLEANS if self._analysis.get_info(value).dtype == ir.DataType.BOOL else _ANY
            self._results[value, index] = result
        return self._results[value, index]

    def _evaluate_uncached(self, value: ir.Value, index: Index) -> Elements:
        analysis, node = self._analysis, value.producer()
        info = analysis.get_info(value)
        if info.elements is not None:
            return _evaluate_array(info.elements, index)
        if info.tensor is not None:
            return _evaluate_array(info.tensor.numpy(), index) if info.tensor.size <= _MAX_CONSTANT_SIZE else _ANY
        if node is None and index == self._assumed_index and value.graph is analysis.model.graph:
            self.assumed_inputs.add(value)
            return frozenset([self._assumed_value])
        if node is None or node.domain != "":
            return _ANY
        if node.op_type in _MODERATE_OPS:
            return frozenset([Unknown.MODERATE])
        if node.op_type in (*operators.BROADCASTING_OPS, "Cast", "Neg", "Not"):
            inputs = [self.evaluate_broadcast(item, analysis.get_shape(value), index) for item in node.inputs]
            return _evaluate_elementwise(node.op_type, inputs, analysis.get_dtype(value))
        return self._evaluate_movement(node, index)

    def _evaluate_movement(self, node: ir.Node, index: Index) -> Elements:
        analysis, data = self._analysis, node.inputs[0]
        source, shape = analysis.get_shape(data), analysis.get_shape(node.outputs[0])
        match node.op_type:
            case "ConstantOfShape":
                return frozenset([node.attributes["value"].value.numpy().item() if "value" in node.attributes else 0])
            case "Range":
                start, step = (analysis.get_elements(node.inputs[position]).item() for position in (0, 2))
                is_known = None not in (start, step, index[0]) and analysis.get_dtype(data).is_integer()
                return frozenset([start + step * index[0] if is_known else Unknown.ANY])
            case "Expand" | "Identity":
                return self.evaluate_broadcast(data, shape, index)
            case "Transpose":
                order = operands.get_permutation(analysis, node)
                return self.evaluate_value(data, tuple(index[order.index(axis)] for axis in range(len(order))))
            case "Slice":
                positions = list(index)
                for axis, (start, _, step) in operands.get_slice_ranges(analysis, node).items():
                    is_known, position = step == 1 and is_at_least(start, 0), index[axis]
                    positions[axis] = (
                        start + position if is_known and start is not None and position is not None else None
                    )
                return self.evaluate_value(data, tuple(positions))
            case "Gather":
                axis = operands.get_axis(analysis, node)
                end = axis + analysis.get_rank(node.inputs[1])
                position = self._evaluate_position(node.inputs[1], index[axis:end])
                return self.evaluate_value(data, (*index[:axis], position, *index[end:]))
            case "GatherND" if not get_attribute(node, "batch_dims") and analysis.get_shape(node.inputs[1])[-1] == len(
                source
            ):
                positions = [self._evaluate_position(node.inputs[1], (*index, axis)) for axis in range(len(source))]
                return self.evaluate_value(data, tuple(positions))
            case "Concat":
                return self._evaluate_concat(node, index)
            case "Trilu":
                offset = analysis.get_elements(node.inputs[1]).item() if traversal.get_optional_input(node, 1) else 0
                row, column = index[-2:]
                signs = get_possible_signs(None if None in (row, column, offset) else column - row - offset)  # type: ignore[operator]
                kept_signs = {0, 1} if get_attribute(node, "upper", 1) else {-1, 0}
                kept = self.evaluate_value(data, index) if signs & kept_signs else frozenset()
                return kept | ({0} if signs - kept_signs else set())
            case name if name in operators.RESHAPE_OPS:
                return self.evaluate_value(data, self._reshape_index(index, shape, source))
            case name if name in operators.REARRANGEMENT_OPS | operators.SELECTION_OPS:
                return self.evaluate_value(data, (None,) * len(source))
        return _ANY

    def _evaluate_position(self, indices: ir.Value | None, index: Index) -> Dimension | None:
        position, *others = self.evaluate_value(indices, index)
        return position if not others and isinstance(position, int | Polynomial) and is_at_least(position, 0) else None

    def _evaluate_concat(self, node: ir.Node, index: Index) -> Elements:
        axis = operands.get_axis(self._analysis, node)
        position = index[axis]
        if isinstance(position, int) and all(self._analysis.get_shape(item)[axis] == 1 for item in node.inputs):
            return self.evaluate_value(node.inputs[position], (*index[:axis], 0, *index[axis + 1 :]))
        index = (*index[:axis], None, *index[axis + 1 :])
        return frozenset(element for item in node.inputs for element in self.evaluate_value(item, index))

    def _reshape_index(self, index: Index, shape: Shape, source: Shape) -> Index:
        """Return the index in `source` of the element at `index` in `shape`."""
        positions: Sequence[Dimension | None] = [item for item, size in zip(index, shape, strict=True) if size != 1]
        sizes, source_sizes = ([size for size in item if size != 1] for item in (shape, source))
        if sizes != source_sizes:
            offset: Any = 0
            for position, size in zip(positions, sizes, strict=True):
                offset = None if offset is None or position is None else offset * size + position
            positions = [offset] if len(source_sizes) == 1 else [None] * len(source_sizes)
            if len(source_sizes) == 2 and (assumed := self._assumed_index):
                positions = assumed if offset == assumed[0] * source_sizes[1] + assumed[1] else positions
        remaining = iter(positions)
        return tuple(0 if size == 1 else next(remaining) for size in source)


def _evaluate_array(array: Any, index: Index) -> Elements:
    """Evaluate a constant. A region on one side of a diagonal is evaluated apart, for triangular masks."""
    array = array[tuple(slice(item, item + 1) if isinstance(item, int) else slice(None) for item in index) or ...]
    if array.dtype == object or not array.size:
        return frozenset(Unknown.ANY if item is None else item for item in array.flat) or _ANY
    positions = [item for item, size in zip(index, array.shape, strict=True) if size != 1]
    if len(positions) == 2 and None not in positions:
        difference = positions[1] - positions[0]  # type: ignore[operator]
        offset = difference if isinstance(difference, int) else dict(difference.terms).get((), 0)
        signs, array = get_possible_signs(difference - offset), array.squeeze()
        if 1 not in signs:
            array = array[np.tri(len(array), array.shape[1], offset, bool)]
        elif -1 not in signs:
            array = array[~np.tri(len(array), array.shape[1], offset - 1, bool)]
    if not array.size:
        return _ANY
    low, high = array.min(), array.max()
    if ((array == low) | (array == high)).all():
        return frozenset([low.item(), high.item()])
    return frozenset([Unknown.MODERATE]) if low > -MODERATE_LIMIT and high < MODERATE_LIMIT else _ANY


def _evaluate_elementwise(op_type: str, inputs: Sequence[Elements], dtype: ir.DataType) -> Elements:
    if op_type == "Where":
        return frozenset(element for flag in inputs[0] for element in inputs[1 if flag else 2])
    return frozenset(element for items in product(*inputs) for element in _apply_operator(op_type, items, dtype))


def _apply_operator(op_type: str, items: Sequence[Element], dtype: ir.DataType) -> Iterable[Element]:
    if op_type == "Cast" and dtype == ir.DataType.BOOL:
        return [1 - item for item in _apply_operator("Equal", (items[0], 0), dtype)]  # type: ignore[operator]
    if op_type in ("Neg", "Not"):
        return _apply_operator("Sub", (int(op_type == "Not"), items[0]), dtype)
    if op_type in operators.COMPARISON_SIGNS:
        left: Any = items[0]
        if any(isinstance(item, Unknown) for item in items):
            return _BOOLEANS
        if any(isinstance(item, Polynomial) for item in items):
            signs = get_possible_signs(left - items[1])
        else:
            signs = {(left > items[1]) - (left < items[1])}
        return [int(sign in operators.COMPARISON_SIGNS[op_type]) for sign in signs]
    if dtype.is_floating_point():
        return [apply_float_operator(op_type, items, dtype)]
    is_symbolic = any(isinstance(item, Polynomial) for item in items)
    if any(isinstance(item, Unknown | float) for item in items) or (is_symbolic and op_type in ("Max", "Min")):
        return [int(item) for item in items] if op_type == "Cast" and items[0] in (0, 1) else _ANY  # type: ignore[arg-type]
    if op_type == "Cast":
        return items if dtype.bitwidth >= 32 or items[0] in (0, 1) else _ANY
    return [_ARITHMETIC[op_type](*items)] if op_type in _ARITHMETIC and len(items) == 2 else _ANY


def apply_float_operator(op_type: str, items: Sequence[Element], dtype: ir.DataType) -> Element:
    """Return the result of a Cast or of a binary operator in the float type `dtype`."""
    if Unknown.ANY in items or (op_type != "Cast" and (op_type not in _ARITHMETIC or len(items) != 2)):
        return Unknown.ANY
    numbers = [item for item in items if isinstance(item, int | float)]
    if len(numbers) < len(items):
        if all(abs(number) < MODERATE_LIMIT for number in numbers):
            return Unknown.MODERATE
        if op_type not in ("Add", "Sub"):
            return Unknown.ANY
        numbers = [item if isinstance(item, int | float) else 0.0 for item in items]
    with np.errstate(over="ignore"):
        result = numbers[0] if op_type == "Cast" else _ARITHMETIC[op_type](*numbers)
        rounded = float(np.array(result, np.float64).astype(dtype.numpy()))
    return Unknown.ANY if np.isnan(rounded) else rounded

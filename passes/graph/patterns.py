"""Declarative patterns over the producers of a value, matched by backtracking.

    x, epsilon = Input(), Scalar()
    match = match_pattern(Op("Add", Product(x, x), epsilon), rewriter, node)
    match[x], match[epsilon]  # An ir.Value and a float.

Every pattern object is a capture, and one that occurs twice must match the same value both times.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any, override

import numpy as np
import onnx_ir as ir

from .failure import MatchFailure
from .operators import COMMUTATIVE_OPS
from .rewriter import Rewriter

_MAX_PRODUCT_DEPTH = 3

type _Solutions = Iterator[None]
"""Yields once per solution, while `Match.bindings` holds that solution."""
type _Factorization = tuple[list[ir.Value | None], list[tuple[str, float]]]
"""The variable factors of a product, and its scalars, each with the operator that applies it: Mul or Div."""


class Match:
    """The values that patterns are bound to. `match[pattern]` is the typed capture of a bound pattern."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.bindings: dict[Pattern[Any], ir.Value] = {}
        self.failure = MatchFailure("the pattern has no alternatives")
        """The first of the failures that occurred with the most patterns bound."""
        self._failure_depth = -1

    def __contains__(self, pattern: Pattern[Any]) -> bool:
        return pattern in self.bindings

    def __getitem__[T](self, pattern: Pattern[T]) -> T:
        return pattern.get_capture(self.rewriter, self.bindings[pattern])

    def bind_value(self, pattern: Pattern[Any], value: ir.Value | None, consumer: ir.Node | None) -> _Solutions:
        """Match `pattern` to `value`, which is an input of `consumer`, or the root if `consumer` is None."""
        bound = self.bindings.get(pattern)
        if value is None:
            self._record_failure(MatchFailure(t"{consumer} omits a required input"))
        elif bound is value:
            yield
        elif bound is not None:
            self._record_failure(MatchFailure(t"{consumer} consumes {value}, expected {bound}"))
        else:
            self.bindings[pattern] = value
            try:
                yield from pattern.iter_solutions(self, value, consumer)
            except MatchFailure as failure:
                self._record_failure(failure)
            del self.bindings[pattern]

    def bind_all(
        self, patterns: Sequence[Pattern[Any]], values: Sequence[ir.Value | None], consumer: ir.Node
    ) -> _Solutions:
        if not patterns:
            yield
            return
        for _ in self.bind_value(patterns[0], values[0] if values else None, consumer):
            yield from self.bind_all(patterns[1:], values[1:], consumer)

    def _record_failure(self, failure: MatchFailure) -> None:
        if len(self.bindings) > self._failure_depth:
            # A traceback would form a reference cycle through this object.
            self.failure, self._failure_depth = failure.with_traceback(None), len(self.bindings)


def match_pattern(pattern: Pattern[Any], rewriter: Rewriter, root: ir.Node) -> Match:
    """Return the first match of `pattern` at the first output of `root`, or raise the failure that got furthest."""
    match = Match(rewriter)
    for _ in match.bind_value(pattern, root.outputs[0], None):
        return match
    raise MatchFailure(*match.failure.args)


class Pattern[T](ABC):
    """A condition on a value, which captures a `T`."""

    @abstractmethod
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        """Yield for each way to bind the nested patterns. May raise `MatchFailure` before the first."""

    @abstractmethod
    def get_capture(self, rewriter: Rewriter, value: ir.Value) -> T: ...


class Input(Pattern[ir.Value]):
    """Any value."""

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        yield

    @override
    def get_capture(self, rewriter: Rewriter, value: ir.Value) -> ir.Value:
        return value


class Scalar(Pattern[float]):
    """A one-element constant that adds no axis by broadcasting, and equals `expected` in fp32 if that is given."""

    def __init__(self, expected: float | None = None) -> None:
        self._expected = None if expected is None else _round_to_fp32(expected)

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        actual = _find_scalar(match.rewriter, value, consumer)
        if actual is None:
            raise MatchFailure(t"{value} is not a scalar constant")
        if self._expected not in (None, actual):
            raise MatchFailure(t"{value} is {actual}, expected {self._expected}")
        yield

    @override
    def get_capture(self, rewriter: Rewriter, value: ir.Value) -> float:
        return float(rewriter.analysis.get_scalar(value))


class Op(Pattern[ir.Node]):
    """The first output of a node whose leading inputs match `inputs`, in either order if it is commutative.

    Unless the node is the root or `shared` is set, its output must have a single use, so that a rewrite removes it.
    """

    def __init__(
        self, op_types: str | tuple[str, ...], *inputs: Pattern[Any], domain: str = "", shared: bool = False
    ) -> None:
        self._inputs = inputs
        self._op_types = (op_types,) if isinstance(op_types, str) else op_types
        self._domain, self._shared = domain, shared

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        rewriter = match.rewriter
        get_node = rewriter.get_producer if self._shared or consumer is None else rewriter.get_exclusive_producer
        node = get_node(value, *self._op_types, domain=self._domain)
        yield from match.bind_all(self._inputs, node.inputs, node)
        if node.op_type in COMMUTATIVE_OPS and node.domain == "":
            yield from match.bind_all(self._inputs, node.inputs[::-1], node)

    @override
    def get_capture(self, rewriter: Rewriter, value: ir.Value) -> ir.Node:
        return rewriter.get_producer(value, *self._op_types, domain=self._domain)


class AnyOf(Input):
    """The first of `alternatives` with which the whole pattern matches. `alternative in match` tells which."""

    def __init__(self, *alternatives: Pattern[Any]) -> None:
        self._alternatives = alternatives

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        for alternative in self._alternatives:
            yield from match.bind_value(alternative, value, consumer)


class Product(Input):
    """`scale` times `factors`, in any order and association of Mul, Div by a scalar, and Pow by 2 or 3.

    The scale must be one constant: the number of its type nearest to `scale`, or as a divisor to `1 / scale`.
    """

    def __init__(self, *factors: Pattern[Any], scale: float | None = None) -> None:
        self._factors, self._scale = factors, scale

    def _get_accepted_scalars(self, dtype: ir.DataType | None) -> list[list[tuple[str, float]]]:
        if self._scale is None:
            return [[]]
        number_type = (
            (dtype if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else ir.DataType.FLOAT).numpy().type
        )
        return [[("Mul", float(number_type(self._scale)))], [("Div", float(number_type(1 / self._scale)))]]

    @override
    def iter_solutions(self, match: Match, value: ir.Value, consumer: ir.Node | None) -> _Solutions:
        rewriter, count = match.rewriter, len(self._factors)
        get_node = rewriter.get_producer if consumer is None else rewriter.get_exclusive_producer
        node = get_node(value, "Mul", "Div", "Pow")
        accepted_scalars = self._get_accepted_scalars(rewriter.analysis.get_info(value).dtype)
        candidates = [
            values
            for values, scalars in _factorize_node(rewriter, node, _MAX_PRODUCT_DEPTH)
            if len(values) == count and scalars in accepted_scalars
        ]
        if not candidates:
            raise MatchFailure(t"{node} is not a product of {count} factor(s) with scale {self._scale or 1}")
        for values in dict.fromkeys(order for candidate in candidates for order in permutations(candidate)):
            yield from match.bind_all(self._factors, values, node)


def _factorize_node(rewriter: Rewriter, node: ir.Node, depth: int) -> list[_Factorization]:
    left, right = node.inputs
    if node.op_type == "Mul":
        left_parts, right_parts = (_factorize_input(rewriter, value, node, depth - 1) for value in (left, right))
        return [(first[0] + second[0], first[1] + second[1]) for first in left_parts for second in right_parts]
    scalar = _find_scalar(rewriter, right, node)
    if node.op_type == "Div" and scalar is not None:
        parts = _factorize_input(rewriter, left, node, depth - 1)
        return [(values, [*scalars, ("Div", scalar)]) for values, scalars in parts]
    return [([left] * int(scalar), [])] if scalar is not None and scalar in (2, 3) else []


def _factorize_input(rewriter: Rewriter, value: ir.Value | None, consumer: ir.Node, depth: int) -> list[_Factorization]:
    if (scalar := _find_scalar(rewriter, value, consumer)) is not None:
        return [([], [("Mul", scalar)])]
    factorizations: list[_Factorization] = [([value], [])]
    if depth:
        with suppress(MatchFailure):
            node = rewriter.get_exclusive_producer(value, "Mul", "Div", "Pow")
            factorizations += _factorize_node(rewriter, node, depth)
    return factorizations


def _find_scalar(rewriter: Rewriter, value: ir.Value | None, consumer: ir.Node | None) -> float | None:
    """Return the element of a one-element constant whose rank does not exceed that of another input of `consumer`."""
    analysis = rewriter.analysis
    tensor = analysis.get_info(value).tensor
    if tensor is None or tensor.size != 1:
        return None
    rank = analysis.get_rank(value)
    siblings = (other for other in (consumer.inputs if consumer else ()) if other is not None and other is not value)
    if rank and all(analysis.get_rank(other) < rank for other in siblings):
        return None
    return float(analysis.get_scalar(value))


def _round_to_fp32(number: float) -> float:
    return float(np.float32(number))

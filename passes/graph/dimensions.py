"""Symbolic dimensions, as polynomials in symbols that represent non-negative integers.

Dimensions that compare equal are equal in every run. Dimensions that compare unequal may still be equal in a run.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable

from .failure import MatchFailure

# These limits bound the cost per node in a deep chain of shape arithmetic.
_MAX_TERMS = 16
_MAX_DEGREE = 8
_MAX_COEFFICIENT = 1 << 62

type _Term = tuple[tuple[int, ...], int]
"""The sorted ids of the symbols of a monomial, and its coefficient."""


class Polynomial:
    """A polynomial with at least one symbol. Arithmetic gives a plain int when the symbols cancel."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[_Term]) -> None:
        self.terms = frozenset(terms)

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Dimension) -> Dimension:
        return _sum_terms([*self.terms, *_get_terms(other)])

    def __mul__(self, other: Dimension) -> Dimension:
        return _sum_terms((tuple(sorted(s + t)), a * b) for s, a in self.terms for t, b in _get_terms(other))

    def __neg__(self) -> Dimension:
        return self * -1

    def __sub__(self, other: Dimension) -> Dimension:
        return self + -other

    def __rsub__(self, other: Dimension) -> Dimension:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


type Dimension = int | Polynomial
type Shape = tuple[Dimension, ...]


def _get_terms(size: Dimension) -> Iterable[_Term]:
    return size.terms if isinstance(size, Polynomial) else [((), size)]


def _sum_terms(terms: Iterable[_Term]) -> Dimension:
    coefficients: dict[tuple[int, ...], int] = {}
    for symbols, coefficient in terms:
        coefficients[symbols] = coefficients.get(symbols, 0) + coefficient
    nonzero_terms = [term for term in coefficients.items() if term[1]]
    has_large_term = any(len(s) > _MAX_DEGREE or abs(c) > _MAX_COEFFICIENT for s, c in nonzero_terms)
    if has_large_term or len(nonzero_terms) > _MAX_TERMS:
        raise MatchFailure("the symbolic dimension exceeds the limits on terms, degree or coefficients")
    return Polynomial(nonzero_terms) if any(symbols for symbols, _ in nonzero_terms) else coefficients.get((), 0)


def multiply_dimensions(sizes: Iterable[Dimension]) -> Dimension:
    result: Dimension = 1
    for size in sizes:
        result = result * size
    return result


def is_at_least(size: Dimension | None, bound: int) -> bool:
    """Return whether `size >= bound` holds in every run."""
    if not isinstance(size, Polynomial):
        return size is not None and size >= bound
    return all(c > 0 for symbols, c in size.terms if symbols) and dict(size.terms).get((), 0) >= bound


def get_possible_signs(size: Dimension | None) -> set[int]:
    """Return those of -1, 0 and 1 that `size` can have as its sign in some run."""
    if size is None:
        return {-1, 0, 1}
    excluded = {-1: is_at_least(size, 0), 0: is_at_least(size, 1) or is_at_least(-size, 1), 1: is_at_least(-size, 0)}
    return {sign for sign, is_excluded in excluded.items() if not is_excluded}


def require_static(sizes: Iterable[Dimension | None]) -> tuple[int, ...]:
    """Return `sizes` as integers, or raise `MatchFailure` if one is symbolic or unknown."""
    return tuple(map(require_int, sizes))


def require_int(size: Dimension | None) -> int:
    if not isinstance(size, int):
        raise MatchFailure("a dimension or an integer operand is dynamic")
    return size


class SymbolTable:
    """Creates symbols, and interns them by expression so that equal expressions share a symbol."""

    def __init__(self) -> None:
        self._symbol_ids = itertools.count()
        self._symbols_by_expression: dict[Hashable, Polynomial] = {}
        self._broadcast_operands: dict[Dimension, frozenset[Dimension]] = {}
        self._nonzero_operands: dict[Dimension, Dimension] = {}

    def create_symbol(self) -> Polynomial:
        return Polynomial([((next(self._symbol_ids),), 1)])

    def get_symbol(self, *expression: Hashable) -> Polynomial:
        """Return the symbol of `expression`, a function of dimensions that is not a polynomial."""
        if expression not in self._symbols_by_expression:
            self._symbols_by_expression[expression] = self.create_symbol()
        return self._symbols_by_expression[expression]

    def is_nonzero(self, size: Dimension) -> bool:
        return is_at_least(size, 1)

    def select_nonzero(self, size: Dimension, fallback: Dimension) -> Polynomial:
        """Return the symbol of `size or fallback`, which is how Reshape interprets its target."""
        result = self.get_symbol("unless_zero", size, fallback)
        self._nonzero_operands[result] = size
        return result

    def floor_divide(self, dividend: Dimension, divisor: Dimension) -> Dimension:
        """Return `dividend // divisor` for non-negative dimensions."""
        if divisor == 0:
            raise MatchFailure("a dimension is divided by zero")
        if isinstance(dividend, int) and isinstance(divisor, int):
            return dividend // divisor
        (symbols, coefficient), *other_terms = _get_terms(divisor)
        divisor_symbols = Counter(symbols)
        terms = [(Counter(symbols), factor) for symbols, factor in _get_terms(dividend)]
        if not other_terms and all(c % coefficient == 0 and divisor_symbols <= s for s, c in terms):
            return _sum_terms((tuple((s - divisor_symbols).elements()), c // coefficient) for s, c in terms)
        return self.get_symbol("quotient", dividend, divisor)

    def broadcast_dimensions(self, first: Dimension, second: Dimension) -> Dimension:
        """Return the broadcast of `first` and `second`, either of which may be 1 at run time."""
        if first == second or second == 1:
            return first
        if first == 1:
            return second
        if isinstance(first, int) and isinstance(second, int):
            raise MatchFailure(t"dimensions {first} and {second} do not broadcast")
        if isinstance(first, int) or isinstance(second, int):
            return first if isinstance(first, int) else second
        operands = self._broadcast_operands.get(first, frozenset([first]))
        operands |= self._broadcast_operands.get(second, frozenset([second]))
        # `s or t` differs from s only if s is 0, and a valid broadcast with 0 yields 0.
        operands = frozenset(size for size in operands if self._nonzero_operands.get(size) not in operands)
        if len(operands) == 1:
            return next(iter(operands))
        result = self.get_symbol("broadcast", operands)
        if len(operands) < _MAX_TERMS:
            self._broadcast_operands[result] = operands
        return result

"""Evaluate and invert the axis names that are arithmetic expressions, such as `4*h` or `past_length + length`."""

import ast
import bisect
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

MAX_SYMBOL_SIZE = 1 << 24

_MAX_TEXT_LENGTH, _MAX_EXPONENT = 200, 4
_OPERATOR_PATTERN = re.compile(r"[+*%(]|//| - ")
"""A hyphen or a slash alone is part of a name, as in `batch-size` or `input/0`."""
_OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
    **dict.fromkeys(("mod", "pythonmod"), operator.mod),
    "floordiv": operator.floordiv,
    "max": max,
    "min": min,
}

type _Evaluator = Callable[[Mapping[str, int]], Any]


@dataclass(frozen=True)
class AxisExpression:
    symbols: frozenset[str]
    _evaluate: _Evaluator

    def evaluate(self, sizes: Mapping[str, int]) -> int | None:
        """Return the size of the axis, or None if a symbol has no size or the result is not a valid size."""
        try:
            result = self._evaluate(sizes)
        except KeyError, ZeroDivisionError, TypeError:
            return None
        return int(result) if result == int(result) >= 0 else None

    def solve(self, target_size: int, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return one size for all symbols that `sizes` lacks: the smallest at which the axis reaches `target_size`."""
        unknown = self.symbols - sizes.keys()

        def evaluate_at(size: int) -> int:
            return self.evaluate({**sizes, **dict.fromkeys(unknown, size)}) or 0

        return dict.fromkeys(unknown, bisect.bisect_left(range(MAX_SYMBOL_SIZE), target_size, key=evaluate_at))


@functools.lru_cache(maxsize=1024)
def parse_axis_expression(dim: object) -> AxisExpression | None:
    """Return None for a static size, a plain name, or text that is not an arithmetic expression."""
    if not isinstance(dim, str) or len(dim) > _MAX_TEXT_LENGTH or not _OPERATOR_PATTERN.search(dim):
        return None
    symbols: set[str] = set()
    try:
        evaluate = _compile_node(ast.parse(dim.strip(), mode="eval").body, symbols)
    except SyntaxError, ValueError, KeyError:
        return None
    return AxisExpression(frozenset(symbols), evaluate) if symbols else None


def list_axis_names(dims: Iterable[object]) -> set[str]:
    """Return the names among `dims`, and the symbols of those that are expressions."""
    names = {dim for dim in dims if isinstance(dim, str)}
    return names.union(*(expression.symbols for expression in filter(None, map(parse_axis_expression, names))))


def get_axis_size(dim: int | str | None, sizes: Mapping[str, int]) -> int | None:
    """Return the size of `dim`, if it is static or `sizes` determines it."""
    if not isinstance(dim, str):
        return dim
    expression = parse_axis_expression(dim)
    return expression.evaluate(sizes) if expression and dim not in sizes else sizes.get(dim)


def bind_axis_size(dim: str, target_size: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes of `dim` and its symbols at which it is `target_size`, or the nearest possible size above."""
    if (expression := parse_axis_expression(dim)) is None:
        return {dim: target_size}
    bindings = expression.solve(target_size, sizes)
    size = expression.evaluate({**sizes, **bindings})
    return {dim: target_size} if size is None or MAX_SYMBOL_SIZE in bindings.values() else bindings | {dim: size}


def _compile_node(node: ast.AST, symbols: set[str]) -> _Evaluator:
    """Return a function that evaluates `node`, and add its names to `symbols`. Only arithmetic is accepted."""
    function: Callable[..., Any]
    match node:
        case ast.Constant(value=int(value)):
            return lambda sizes: value
        case ast.Name(id=name):
            symbols.add(name)
            return lambda sizes: sizes[name]
        case ast.BinOp(left=ast.Name(), op=ast.Pow(), right=ast.Constant(value=int(power))) if power <= _MAX_EXPONENT:
            function, operands = operator.pow, [node.left, node.right]
        case ast.BinOp(left=left, op=operation, right=right):
            function, operands = _OPERATORS[type(operation)], [left, right]
        case ast.UnaryOp(op=operation, operand=operand):
            function, operands = _OPERATORS[type(operation)], [operand]
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            function, operands = _FUNCTIONS[name.lower()], arguments
        case _:
            raise ValueError(f"{type(node).__name__} is not arithmetic")
    evaluators = [_compile_node(operand, symbols) for operand in operands]
    return lambda sizes: function(*(evaluate(sizes) for evaluate in evaluators))

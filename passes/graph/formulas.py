"""Patterns of the decomposed normalizations and activations.

    RMS norm     x / sqrt(mean(x^2) + epsilon)
    layer norm   the RMS norm of x - mean(x)
    Gelu         x / 2 * (1 + erf(x / sqrt(2))),  or with  tanh(sqrt(2 / pi) * (x + 0.044715 x^3))  for the erf

A constant matches only if it is the number nearest to the formula's in its own type.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from . import operands
from .failure import MatchFailure
from .operators import GELU_CUBIC_SCALE, GELU_TANH_SCALE
from .patterns import AnyOf, Input, Match, Op, Pattern, Product, Scalar
from .value_analysis import get_attribute


class NormFormula:
    """A layer norm or an RMS norm of `source`, without weights. `wrap_source` is applied to each use of `source`."""

    def __init__(self, wrap_source: Callable[[Input], Pattern[ir.Value]] = lambda source: source) -> None:
        self.source, self.epsilon = Input(), Scalar()
        self.mean = Op("ReduceMean", wrap_source(self.source), shared=True)
        self.centered = Op("Sub", wrap_source(self.source), self.mean, shared=True)
        self.numerator, squared = (AnyOf(self.centered, wrap_source(self.source)) for _ in range(2))
        self.variance = Op("ReduceMean", Product(squared, squared))
        self._squared = squared
        radicand = Op("Add", self.variance, self.epsilon)
        deviation = Op("Sqrt", radicand)
        inverse = AnyOf(Op("Reciprocal", deviation), Op("Div", Scalar(1), deviation), Op("Pow", radicand, Scalar(-0.5)))
        self.root = AnyOf(Op("Div", self.numerator, deviation), Op("Mul", inverse, self.numerator))

    def get_axes(self, match: Match, *means: Op) -> list[int]:
        """Return the axes that all of `means` reduce, after checking the conditions that `root` cannot express."""
        if match[self.epsilon] <= 0:
            raise MatchFailure(t"epsilon is {match[self.epsilon]}, expected a positive number")
        if self.centered in match and match[self.numerator] is not match[self._squared]:
            raise MatchFailure("only one of the numerator and the variance is centered")
        if not all(mean in match and get_attribute(match[mean], "keepdims", 1) for mean in means):
            raise MatchFailure("the input is not centered, or a ReduceMean has keepdims=0")
        axes, *other_axes = (operands.get_reduced_axes(match.rewriter.analysis, match[mean]) for mean in means)
        if other_axes not in ([], [axes]):
            raise MatchFailure(t"the variance reduces axes {axes}, and the mean {other_axes[0]}")
        return axes


GELU_SOURCE = _X = Input()
_TANH_ARGUMENT = AnyOf(
    Product(Op("Add", _X, Product(_X, _X, _X, scale=GELU_CUBIC_SCALE)), scale=GELU_TANH_SCALE),
    Product(_X, Op("Add", Scalar(1), Product(_X, _X, scale=GELU_CUBIC_SCALE)), scale=GELU_TANH_SCALE),
)
GELU_ERF = Op("Erf", Product(_X, scale=math.sqrt(0.5)))
GELU = Product(_X, Op("Add", AnyOf(GELU_ERF, Op("Tanh", _TANH_ARGUMENT)), Scalar(1)), scale=0.5)

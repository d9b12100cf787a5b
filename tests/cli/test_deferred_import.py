"""SymPy is executed only when it is used, and then works as usual."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "statement",
    [
        "assert str(onnx_ir.SymbolicDim('n') + 1) == 'n + 1'",
        "from sympy.core.numbers import Rational; assert Rational(1, 2) * 2 == 1",
        "from sympy import Max; assert Max(1, 2) == 2",
    ],
)
def test_sympy_is_executed_on_first_use(statement):
    script = f"""
import sys
from burnish.deferred_import import defer_sympy
defer_sympy()
import onnx_ir
assert onnx_ir.Shape(["n", 2])[0].value == "n" and "sympy.core" not in sys.modules
{statement}
"""
    subprocess.run([sys.executable, "-c", script], check=True)

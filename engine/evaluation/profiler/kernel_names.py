"""What the name and operator type of one of ONNX Runtime's kernels say about where it came from."""

import re
from collections.abc import Iterator
from functools import cache

import onnx

from ...targets.registry import CPU
from .events import Kernel

_RELATED_OPERATORS = {"Gemm": ("MatMul",), "MatMul": ("MatMulInteger",), "MatMulInteger": ("MatMul",)}

_DECOMPOSED_OPERATORS = {
    "Attention": ("Softmax",),
    "Gelu": ("Erf", "Tanh", "Sigmoid"),
    "LayerNormalization": ("Sqrt",),
    "RMSNormalization": ("Sqrt",),
}
"""Operators that exporters decompose, and the operator types that identify each decomposition."""

_PREFIXES = re.compile(r"^(fused |_if_(then|else)_branch_)+")
_BLOCKED_LAYOUT = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?", re.DOTALL)
_INSERTED_CAST_PREFIX = "InsertedPrecisionFreeCast_"
"""Begins the names of the casts around fp16 nodes on the CPU, and of the fp32 tensors between them."""
_SEPARATOR = re.compile(r"[/_]")


def is_inserted_cast(kernel: Kernel) -> bool:
    """The CPU provider wraps these around nodes for which it has no fp16 kernel."""
    return kernel.operator == "Cast" and kernel.name.startswith(_INSERTED_CAST_PREFIX)


def is_unnamed(kernel: Kernel) -> bool:
    """In a normalized model, only nodes from the body of a function have no name."""
    return kernel.name == f"{kernel.operator}_{kernel.node_index}"


def is_partition(kernel: Kernel) -> bool:
    """A provider numbers what it compiles, as in `TRTKernel_graph_main_0` or `DmlFusedNode_0_0`."""
    return kernel.provider != CPU.provider and re.search(r"_\d+$", kernel.operator) is not None


def iter_tensor_names(kernel: Kernel) -> Iterator[str]:
    """Kernels in the CPU's NCHWc layout are named after a tensor that they make."""
    if match := _BLOCKED_LAYOUT.fullmatch(kernel.name.removeprefix(_INSERTED_CAST_PREFIX)):
        yield match[1] + (match[2] or "")
        yield match[1]


def iter_node_names(kernel: Kernel) -> Iterator[str]:
    """The names that a rewrite may have decorated, longest first: `m` for `fused m/MatMulAddFusion`."""
    name = _PREFIXES.sub("", kernel.name)
    if not re.fullmatch(rf"{re.escape(kernel.operator)}(_token)?(_\d+)?", name):
        yield name
        yield from (name[: separator.start()] for separator in reversed(list(_SEPARATOR.finditer(name))))


@cache
def get_main_operators(kernel_operator: str) -> frozenset[str]:
    """The types that the main node behind a kernel can have: `Conv` for `FusedConv`, `Erf` for `BiasGelu`."""
    standard = _find_standard_operator(kernel_operator)
    return frozenset(
        {kernel_operator, standard, *_RELATED_OPERATORS.get(standard, ()), *_DECOMPOSED_OPERATORS.get(standard, ())}
    )


def get_display_operator(kernel_operator: str, node_operator: str) -> str:
    """The node's type, unless it is one small piece of what ran: a fused layer norm is not a `Mul`."""
    standard = _find_standard_operator(kernel_operator)
    return standard if standard in _DECOMPOSED_OPERATORS else node_operator


@cache
def _find_standard_operator(kernel_operator: str) -> str:
    name = kernel_operator.removeprefix("QLinear")
    return max((operator for operator in _list_standard_operators() if operator in name), key=len, default=name)


@cache
def _list_standard_operators() -> list[str]:
    return sorted({schema.name for schema in onnx.defs.get_all_schemas()} | _DECOMPOSED_OPERATORS.keys())

"""NumPy kernels for the operators whose results are bitwise reproducible.

They accept numeric arrays and arrays of symbolic dimensions. A kernel captures its node's attributes and static
operands, so it can be called after the node has been removed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from . import operands, operators
from .dimensions import Dimension, get_possible_signs, is_at_least, multiply_dimensions, require_static
from .failure import MatchFailure
from .lazy_tensors import Array
from .shape_rules import get_shape_slice
from .value_analysis import EXACT_TYPES, INDEX_TYPES, ValueAnalysis, get_attribute

Kernel = Callable[..., Any]

CASTABLE_TYPES = EXACT_TYPES | {ir.DataType.FLOAT16}

_UFUNCS: dict[str, Kernel] = {
    "Add": np.add,
    "And": np.logical_and,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}
_FLOAT_UFUNCS: dict[str, Kernel] = {
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
}
_COMPARISONS: dict[str, Kernel] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


def get_data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs that are the arguments of the kernel of `node`."""
    if node.op_type in ("ConstantOfShape", "Shape", "Size"):
        return ()
    return node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs


def accepts_any_data(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Return whether the kernel of `node` never raises `MatchFailure` when it is called."""
    return node.op_type in _COPY_OPS or node.op_type in _UFUNCS or _is_float_ufunc(analysis, node)


def is_weight_decoding(analysis: ValueAnalysis, node: ir.Node) -> bool:
    """Return whether `node` quantizes, dequantizes, or widens a storage type of at most 16 bits."""
    if node.op_type not in ("Cast", "CastLike"):
        return node.op_type in ("DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear")
    source_dtype = analysis.get_dtype(node.inputs[0])
    if (
        source_dtype in (ir.DataType.BOOL, ir.DataType.STRING)
        or analysis.get_dtype(node.outputs[0]) == ir.DataType.STRING
    ):
        return False
    return source_dtype.bitwidth <= 16 and analysis.get_dtype(node.outputs[0]).bitwidth > source_dtype.bitwidth


def create_kernel(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    """Return the kernel of `node`. Both this function and the kernel may raise `MatchFailure`."""
    input_dtypes = map(analysis.get_dtype, get_data_inputs(node))
    if node.op_type not in _COPY_OPS and any(dtype not in EXACT_TYPES for dtype in input_dtypes):
        raise MatchFailure(t"{node} has an input type in which runtimes round differently")
    if _is_float_ufunc(analysis, node):
        return _FLOAT_UFUNCS[node.op_type]
    if node.op_type in _KERNEL_FACTORIES:
        return _KERNEL_FACTORIES[node.op_type](analysis, node)
    if node.op_type in _UFUNCS:
        return _UFUNCS[node.op_type]
    raise MatchFailure(t"{node} has no NumPy kernel")


def _is_float_ufunc(analysis: ValueAnalysis, node: ir.Node) -> bool:
    return node.op_type in _FLOAT_UFUNCS and analysis.get_dtype(node.inputs[0]).is_floating_point()


def _get_output_shape(analysis: ValueAnalysis, node: ir.Node) -> tuple[int, ...]:
    return require_static(analysis.get_shape(node.outputs[0]))


def _create_reshape(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    shape = _get_output_shape(analysis, node)
    if multiply_dimensions(shape) != multiply_dimensions(analysis.get_shape(node.inputs[0])):
        raise MatchFailure(t"{node} changes the element count")
    return lambda data: data.reshape(shape)


def _create_expand(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    shape = _get_output_shape(analysis, node)
    return lambda data: np.broadcast_to(data, shape)


def _create_transpose(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    order = operands.get_permutation(analysis, node)
    return lambda data: data.transpose(order)


def _create_concat(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    axis = operands.get_axis(analysis, node)
    return lambda *parts: np.concatenate(parts, axis)


def _create_gather(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    axis, indices = operands.get_axis(analysis, node), analysis.get_array(node.inputs[1])
    size = require_static(analysis.get_shape(node.inputs[0]))[axis]
    if not all(-size <= index < size for index in indices.flat):
        raise MatchFailure(t"{node} has an index outside an axis of size {size}")
    return lambda data: data.take(indices, axis)


def _create_slice(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    ranges, shape = operands.get_slice_ranges(analysis, node), require_static(analysis.get_shape(node.inputs[0]))
    slices = tuple(ranges[axis].to_slice(size) if axis in ranges else slice(None) for axis, size in enumerate(shape))
    return lambda data: data[slices]


def _create_fill(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    shape, value = _get_output_shape(analysis, node), get_attribute(node, "value")
    return lambda: np.full(shape, 0 if value is None else value.numpy().reshape(()))


def _create_cast(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    dtype = analysis.get_dtype(node.outputs[0])
    if dtype not in CASTABLE_TYPES or is_weight_decoding(analysis, node):
        raise MatchFailure(t"{node} decodes a weight or casts to the unsupported type {dtype}")

    def cast_array(data: Array) -> Array:
        if data.dtype == object:
            # Symbolic dimensions are assumed to fit int32. A larger static element would wrap around.
            sizes = (size for size in data.flat if isinstance(size, int))
            if dtype not in INDEX_TYPES or any(abs(size) > operands.SLICE_END for size in sizes):
                raise MatchFailure(t"a symbolic shape vector may not fit {dtype}")
            return data
        result = data.astype(dtype.numpy())
        if data.dtype.kind == "f" and dtype.is_integer() and not (np.trunc(data) == result).all():
            raise MatchFailure(t"an element is outside the range of {dtype}, where processors differ")
        if dtype not in EXACT_TYPES and not (data == result).all():
            raise MatchFailure(t"the cast to {dtype} rounds on a device, and may not on the CPU provider")
        return result

    return cast_array


def _create_division(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    def divide_dimensions(dividend: Dimension, divisor: Dimension) -> Dimension:
        if is_at_least(dividend, 0) and is_at_least(divisor, 0):
            return analysis.symbols.floor_divide(dividend, divisor)
        left, right = require_static((dividend, divisor))
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)

    return np.frompyfunc(divide_dimensions, 2, 1)


def _create_comparison(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    ufunc, true_signs = _COMPARISONS[node.op_type], operators.COMPARISON_SIGNS[node.op_type]

    def compare_dimensions(left: Dimension, right: Dimension) -> bool:
        outcomes = {sign in true_signs for sign in get_possible_signs(left - right)}
        if len(outcomes) != 1:
            raise MatchFailure("the comparison depends on a dynamic dimension")
        return outcomes.pop()

    return lambda left, right: (
        np.frompyfunc(compare_dimensions, 2, 1) if object in (left.dtype, right.dtype) else ufunc
    )(left, right)


def _create_reduce_product(analysis: ValueAnalysis, node: ir.Node) -> Kernel:
    if analysis.get_dtype(node.inputs[0]) not in INDEX_TYPES:
        raise MatchFailure(t"{node} does not reduce int32 or int64")
    axes, keepdims = tuple(operands.get_reduced_axes(analysis, node)), bool(get_attribute(node, "keepdims", 1))
    return lambda data: data.astype(object).prod(axes, keepdims=keepdims)


_KERNEL_FACTORIES: dict[str, Callable[[ValueAnalysis, ir.Node], Kernel]] = {
    **dict.fromkeys((*operators.RESHAPE_OPS, "Identity"), _create_reshape),
    **dict.fromkeys(_COMPARISONS, _create_comparison),
    "Cast": _create_cast,
    "Concat": _create_concat,
    "ConstantOfShape": _create_fill,
    "Div": _create_division,
    "Expand": _create_expand,
    "Gather": _create_gather,
    "Range": lambda analysis, node: lambda *bounds: np.arange(*require_static(bound.item() for bound in bounds)),
    "ReduceProd": _create_reduce_product,
    "Shape": lambda analysis, node: lambda: np.array(get_shape_slice(analysis, node), object),
    "Size": lambda analysis, node: lambda: np.array(multiply_dimensions(analysis.get_shape(node.inputs[0])), object),
    "Slice": _create_slice,
    "Transpose": _create_transpose,
}
SUPPORTED_OPS = frozenset({*_KERNEL_FACTORIES, *_UFUNCS, *_FLOAT_UFUNCS})
_COPY_OPS = SUPPORTED_OPS & operators.DATA_MOVEMENT_OPS - {"Where"}
"""Their kernels are exact in every element type."""
_FIRST_INPUT_ONLY = (_COPY_OPS - {"Concat"}) | {"ReduceProd"}

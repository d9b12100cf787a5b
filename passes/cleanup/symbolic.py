"""Simplify shape computations symbolically, so that dynamic axes stay dynamic."""

from collections.abc import Hashable, Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from ..graph import kernels, operators
from ..graph.dimensions import Dimension, Shape, is_at_least
from ..graph.failure import MatchFailure
from ..graph.rewriter import InputSource, Rewriter, make_int64_tensor
from ..graph.value_analysis import get_attribute
from .rule import define_rule


def _create_value_key(dtype: ir.DataType, shape: Sequence[int], elements: Sequence[Dimension | None]) -> Hashable:
    if None in elements:
        raise MatchFailure("an element of the shape vector is unknown")
    return dtype, tuple(shape), tuple(elements)


@define_rule("known_sizes", *kernels.SUPPORTED_OPS - {"Identity"})
def fold_known_sizes(rewriter: Rewriter, node: ir.Node) -> bool:
    """A result that depends on the inputs only through sizes that are fixed."""
    analysis, output = rewriter.analysis, node.outputs[0]
    if analysis.get_info(output).elements is None:
        return False
    if all(value is None or analysis.get_info(value).tensor is not None for value in node.inputs):
        return False  # It belongs to `fold_constants`, which may be switched off.
    return rewriter.fold_node(node, [ir.Tensor(analysis.get_array(output), analysis.get_dtype(output))])


@define_rule("same_sizes", *kernels.SUPPORTED_OPS - {"Identity"})
def reuse_equal_sizes(rewriter: Rewriter, node: ir.Node) -> bool:
    """Reuse an earlier value with the same symbolic elements."""
    output = node.outputs[0]
    elements = rewriter.analysis.get_info(output).elements
    if elements is None or elements.dtype != object:
        return False
    key = _create_value_key(rewriter.analysis.get_dtype(output), elements.shape, list(elements.flat))
    equivalent_value = rewriter.find_available_value(key)
    if equivalent_value is None or equivalent_value is output:
        rewriter.register_available_value(key, output)
        return False
    return rewriter.replace_node(node, equivalent_value)


@define_rule("gather_sizes", *operators.RESHAPE_OPS, "Cast", "Gather", "Slice", "Where")
def rebuild_size_vector(rewriter: Rewriter, node: ir.Node) -> bool:
    """Rebuild a rearranged vector of dimensions, such as the `pads` of a Pad, as one Concat."""
    analysis, output = rewriter.analysis, node.outputs[0]
    elements = analysis.get_info(output).elements
    if elements is None or elements.dtype != object or elements.size < 2 or analysis.get_rank(output) != 1:
        return False
    dtype = analysis.get_dtype(output)
    parts: list[InputSource] = []
    for is_static, sizes in groupby(analysis.get_dimensions(output), lambda size: isinstance(size, int)):
        if is_static:
            parts.append(ir.Tensor(np.array(list(sizes), dtype.numpy())))
        else:
            parts += [rewriter.find_available_value(_create_value_key(dtype, [1], [size])) for size in sizes]
    return all(part is not None for part in parts) and rewriter.rewrite_node(node, "Concat", parts, {"axis": 0})


def create_reshape_target(source: Shape | None, result: Sequence[Dimension | None]) -> ir.TensorProtocol:
    """A target that makes Reshape turn `source` into `result` for every size, 0 included."""
    target = [
        size if isinstance(size, int) and size > 0 else 0 if source and source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(result)
    ]
    # -1 has no one meaning if another axis is empty.
    others = [size for size, code in zip(result, target, strict=True) if code != -1]
    if -1 in target and (target.count(-1) > 1 or not all(is_at_least(size, 1) for size in others)):
        raise MatchFailure("the target shape cannot be expressed with 0 and a single -1")
    return make_int64_tensor(target)


@define_rule("reshape_target", "Reshape")
def fold_reshape_target(rewriter: Rewriter, node: ir.Node) -> bool:
    """A computed target becomes a constant one, with 0 for "as it was" and -1 for "the rest"."""
    analysis, (data, target) = rewriter.analysis, node.inputs
    if analysis.get_info(target).tensor is not None:
        return False
    try:
        constant = create_reshape_target(analysis.get_info(data).shape, analysis.get_shape(node.outputs[0]))
    except MatchFailure:
        constant = _create_copied_axes_target(rewriter, node)
    return rewriter.rewrite_node(node, "Reshape", [data, constant])


def _create_copied_axes_target(rewriter: Rewriter, node: ir.Node) -> ir.TensorProtocol:
    """The target as it is, -1 included, but for the sizes that only repeat those of the input."""
    source, target = rewriter.analysis.get_shape(node.inputs[0]), rewriter.analysis.get_dimensions(node.inputs[1])
    copied = [not isinstance(size, int) and source[axis : axis + 1] == (size,) for axis, size in enumerate(target)]
    if not all(copy or isinstance(size, int) for copy, size in zip(copied, target, strict=True)):
        raise MatchFailure(t"the target of {node} has a dynamic dimension that is not copied from its input")
    if get_attribute(node, "allowzero") and (0 in target or -1 in target):
        raise MatchFailure(t"{node} has `allowzero` and a target with 0 or -1")
    return make_int64_tensor([0 if copy else size for copy, size in zip(copied, target, strict=True)])

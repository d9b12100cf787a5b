"""Find the axes that a node sums over, and tell from structure whether the sum is a weighted mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..graph import traversal
from ..precision.operators import get_known_op_type

_REDUCTION_OPS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_AXIS_PRESERVING_OPS = ("Cast", "Dropout", "Expand", "Identity")


@dataclass(frozen=True, eq=False)
class Contraction:
    """One summed axis of `node`."""

    node: ir.Node
    operands: Sequence[tuple[ir.Value, int | None]]
    """Each input that has the axis, with the axis's index. None stands for axes that are known only at run time."""

    def get_dimensions(self) -> list[int | str | None]:
        """Return the inferred size, axis name or None for each operand."""
        dimensions = [get_dimension(value, axis) for value, axis in self.operands]
        return [each for each in dimensions if each != 1] or [1]  # Einsum broadcasts a size of 1.


def find_contractions(node: ir.Node) -> Iterator[Contraction]:
    """Yield the axes whose size the result of `node` grows with. Means and average pools have none."""
    op, inputs = get_known_op_type(node), [value for value in node.inputs if value is not None]
    if op in ("FusedMatMul", "Gemm", "MatMul"):
        left_axis = -2 if node.attributes.get_int("transA", 0) else -1
        is_vector = inputs[1].shape is not None and len(inputs[1].shape) == 1
        right_axis = -1 if node.attributes.get_int("transB", 0) or is_vector else -2
        yield Contraction(node, [(inputs[0], left_axis), (inputs[1], right_axis)])
    elif op == "Einsum":
        yield from _find_einsum_contractions(node, inputs)
    elif op == "Conv":  # A correlation of two activations has a dynamic kernel.
        yield from (Contraction(node, [(inputs[1], axis)]) for axis in range(1, len(inputs[1].shape or ())))
    elif op in (*_REDUCTION_OPS, "CumSum", "GlobalLpPool"):
        yield from (Contraction(node, [(inputs[0], axis)]) for axis in _get_reduced_axes(node, inputs))


def is_softmax_weighted(contraction: Contraction) -> bool:
    """Whether one of several operands sums to at most 1 along the contracted axis."""
    return len(contraction.operands) > 1 and any(_is_softmax_along(*operand) for operand in contraction.operands)


def _is_softmax_along(value: ir.Value, axis: int | None) -> bool:
    node, rank = value.producer(), len(value.shape or ())
    op = get_known_op_type(node)
    if node is None or axis is None:
        return False
    axis = axis - rank if axis >= 0 else axis
    if op == "Softmax":
        declared = node.attributes.get_int("axis", -1)
        # Without a rank, an exporter's positive axis is taken to be the last.
        return axis == (declared if declared < 0 else declared - rank if rank else -1)
    if op == "Transpose":
        permutation = node.attributes.get_ints("perm", range(rank)[::-1])
        source = traversal.get_required_input(node, 0)
        return bool(permutation) and _is_softmax_along(source, permutation[axis] - len(permutation))
    if op == "Where":  # Exporters replace the NaN of a fully masked row with 0.
        branches = [each for each in node.inputs[1:] if each is not None and not _is_zero(each)]
        return all(_is_softmax_along(each, axis) for each in branches)
    preserves_axis = op in _AXIS_PRESERVING_OPS or (op in ("Reshape", "Slice") and axis == -1)
    return preserves_axis and _is_softmax_along(traversal.get_required_input(node, 0), axis)


def _is_zero(value: ir.Value) -> bool:
    array = traversal.get_constant_array(value)
    return array is not None and not array.any()


def get_dimension(value: ir.Value, axis: int | None) -> int | str | None:
    """Return the inferred size or name of `axis`, or None if it has neither."""
    if axis is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    dimension = value.shape[axis]
    if isinstance(dimension, int):
        return dimension if dimension >= 0 else None
    return dimension.value if dimension.value != "?" else None


def _get_reduced_axes(node: ir.Node, inputs: Sequence[ir.Value]) -> Sequence[int | None]:
    shape = inputs[0].shape
    if len(inputs) > 1:
        if (array := traversal.get_constant_array(inputs[1])) is None:
            return [None] if shape is None else range(len(shape))
        axes = [int(axis) for axis in array.flat]
    else:
        axes = list(node.attributes.get_ints("axes", ()))
    is_noop = node.attributes.get_int("noop_with_empty_axes", 0) == 1
    if axes or is_noop:
        return axes
    return [None] if shape is None else range(2 if get_known_op_type(node) == "GlobalLpPool" else 0, len(shape))


def _find_einsum_contractions(node: ir.Node, inputs: Sequence[ir.Value]) -> Iterator[Contraction]:
    terms, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    operands: dict[str, list[tuple[ir.Value, int | None]]] = {}
    for term, value in zip(terms.split(","), inputs, strict=False):
        before, _, after = term.partition("...")
        for axis, letter in (*enumerate(before), *enumerate(after, -len(after))):
            operands.setdefault(letter, []).append((value, axis))
    for letter, positions in operands.items():
        if letter not in result if arrow else len(positions) > 1:
            yield Contraction(node, positions)

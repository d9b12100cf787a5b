"""The proved type, symbolic shape and, for small values, elements of each value. `propagation` computes them.

Runtimes enforce only the static dimensions of the model's inputs, so no other declared shape is trusted, and input
axes that share a name get distinct symbols.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from . import lazy_tensors, schemas, traversal
from .dimensions import Dimension, Shape, SymbolTable, require_int, require_static
from .failure import MatchFailure
from .lazy_tensors import Array

MAX_EVALUATED_BYTES = 4096
"""The elements of values up to this size are evaluated and cached."""

INDEX_TYPES = frozenset({ir.DataType.INT32, ir.DataType.INT64})
EXACT_TYPES = INDEX_TYPES | {
    ir.DataType[name] for name in ("BOOL", "INT8", "INT16", "UINT8", "UINT16", "UINT32", "UINT64", "FLOAT", "DOUBLE")
}
"""Types in which NumPy and every runtime round identically. Some runtimes compute narrower floats in fp32."""


@dataclass(slots=True)
class ValueInfo:
    """The proved properties of one value. A field is None if it is unknown."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    elements: Array | None = None
    """A numeric array, or an object array of ints, polynomials and None if an element is not a known number."""
    tensor: ir.TensorProtocol | None = None
    """The stored tensor, if the value is a constant."""
    equality_key: Hashable = None
    """The cached result of `ValueAnalysis.get_equality_key` for a constant."""

    @classmethod
    def from_tensor(cls, tensor: ir.TensorProtocol) -> ValueInfo:
        return cls(tensor.dtype, lazy_tensors.get_dims(tensor), None, tensor)

    def get_byte_count(self) -> float:
        """Return the serialized size of the elements."""
        if self.dtype is None or self.dtype == ir.DataType.STRING or self.shape is None:
            raise MatchFailure("the byte count of a value with an unknown shape or element size is required")
        return math.prod(require_static(self.shape)) * self.dtype.itemsize

    def to_ir_shape(self) -> ir.Shape | None:
        """Return the shape with each symbolic dimension made unknown."""
        return (
            None if self.shape is None else ir.Shape([size if isinstance(size, int) else None for size in self.shape])
        )


class ValueAnalysis:
    """The `ValueInfo` of each value of `model`. Accessors raise `MatchFailure` for an unknown property."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 0)
        self.symbols = SymbolTable()
        self.infos: dict[ir.Value, ValueInfo] = {}
        self._has_static_inputs = traversal.has_static_inputs(model)
        for value in model.graph.inputs:
            info = self.infos[value] = ValueInfo(get_declared_dtype(value))
            if info.dtype and value.shape is not None:
                sizes = [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape]
                info.shape = self.complete_shape(sizes)

    def complete_shape(self, dimensions: Sequence[Dimension | None]) -> Shape:
        """Return `dimensions` with a new symbol in place of each None."""
        return tuple([self.symbols.create_symbol() if dim is None else dim for dim in dimensions])

    def get_info(self, value: ir.Value | None) -> ValueInfo:
        if value is None:
            raise MatchFailure("a required input is omitted")
        info = self.infos.get(value)
        if info is None:
            tensor = traversal.get_constant(value)
            if tensor is None:
                return ValueInfo(get_declared_dtype(value))
            info = self.infos[value] = ValueInfo.from_tensor(tensor)
        return info

    def get_dtype(self, value: ir.Value | None) -> ir.DataType:
        dtype = self.get_info(value).dtype
        if dtype is None:
            raise MatchFailure(t"the element type of {value} is unknown")
        return dtype

    def get_shape(self, value: ir.Value | None) -> Shape:
        shape = self.get_info(value).shape
        if shape is None:
            raise MatchFailure(t"the rank of {value} is unknown")
        return shape

    def get_rank(self, value: ir.Value | None) -> int:
        return len(self.get_shape(value))

    def get_tensor(self, value: ir.Value | None) -> ir.TensorProtocol:
        tensor = self.get_info(value).tensor
        if tensor is None:
            raise MatchFailure(t"{value} is not a constant")
        return tensor

    def get_elements(self, value: ir.Value | None) -> Array:
        """Return the elements of a small value, which may be symbolic."""
        info = self.get_info(value)
        if info.elements is None:
            if info.tensor is None or info.get_byte_count() > MAX_EVALUATED_BYTES:
                raise MatchFailure(t"{value} is not a constant of at most {MAX_EVALUATED_BYTES} bytes")
            info.elements = info.tensor.numpy()
        return info.elements

    def get_array(self, value: ir.Value | None) -> Array:
        """Return the elements of a small value, which must all be numeric."""
        elements = self.get_elements(value)
        if elements.dtype == object:
            raise MatchFailure(t"{value} depends on a dynamic dimension")
        return elements

    def get_scalar(self, value: ir.Value | None) -> Any:
        """Return the only element of `value` as a Python number."""
        array = self.get_array(value)
        if array.size != 1:
            raise MatchFailure(t"{value} has {array.size} elements, expected 1")
        return array.item()

    def get_dimensions(self, value: ir.Value | None) -> list[Dimension | None]:
        """Return the elements of a shape vector, with None for each unknown one."""
        try:
            return list(self.get_elements(value).reshape(-1).tolist())
        except MatchFailure:
            shape = self.get_shape(value)
            if len(shape) != 1 or require_int(shape[0]) > MAX_EVALUATED_BYTES:
                raise
            return [None] * require_int(shape[0])

    def get_list_operand(self, node: ir.Node, name: str, index: int) -> list[Dimension | None] | None:
        """Return the attribute `name` (old opsets) or the input at `index` (new opsets), or None if both are absent."""
        if name in node.attributes:
            return list(node.attributes[name].value)
        value = traversal.get_optional_input(node, index)
        return None if value is None else self.get_dimensions(value)

    def get_int_operand(self, node: ir.Node, name: str, index: int) -> tuple[int, ...]:
        """Return `get_list_operand` as static integers, or an empty tuple if the operand is absent."""
        return require_static(self.get_list_operand(node, name, index) or ())

    def get_equality_key(self, value: ir.Value | None) -> Hashable:
        """Return a key that two values share only if they are equal in every run."""
        if value is None or (info := self.get_info(value)).tensor is None:
            return value
        if info.equality_key is None:
            try:
                info.equality_key = info.dtype, info.shape, self.get_array(value).tobytes()
            except MatchFailure:
                info.equality_key = value
        return info.equality_key

    def is_declaration_verified(self, value: ir.Value) -> bool:
        """Return whether every static dimension that the model declares for `value` is proved."""
        if value.shape is None:
            return True
        shape = self.get_info(value).shape
        if shape is None or len(shape) != len(value.shape):
            return shape is None and not any(isinstance(dim, int) for dim in value.shape)
        return all(dim == proved or not isinstance(dim, int) for dim, proved in zip(value.shape, shape, strict=True))

    def get_verified_shape(self, value: ir.Value) -> ir.Shape | None:
        """Return the declared shape of `value`, with each fixed size that is not proved made unknown."""
        if value.shape is None or self.is_declaration_verified(value):
            return value.shape
        proved = self.get_info(value).shape
        if proved is not None and len(proved) != len(value.shape):
            return None
        pairs = zip(value.shape, proved or [None] * len(value.shape), strict=True)
        return ir.Shape([None if isinstance(size, int) and size != other else size for size, other in pairs])

    def discard_unverified_sizes(self, node: ir.Node, *, trust_unknown_operators: bool = True) -> None:
        """Apply `get_verified_shape` to the outputs of `node` and the interfaces of its subgraphs.

        ONNX Runtime constant-folds Shape nodes from declared sizes, so a stale one breaks a rewritten model. The
        outputs of the main graph are left. With `trust_unknown_operators`, so are those of an operator with no
        schema in a model with static inputs, for which the declaration is the only source.
        """
        values = [value for value in node.outputs if value.shape is not None and not value.is_graph_output()]
        is_trusted = trust_unknown_operators and self._has_static_inputs
        if values and is_trusted and schemas.get_signature(node, self.model.opset_imports) is None:
            return
        for body in traversal.get_subgraphs(node):
            # A Loop takes the shape of its scan outputs from their declarations when it runs no iteration.
            is_loop = traversal.is_op(node, "Loop")
            values += (
                [*body.inputs[2:], *body.outputs[1 : len(node.inputs) - 1]]
                if is_loop
                else [*body.inputs, *body.outputs]
            )
        for value in values:
            value.shape = self.get_verified_shape(value)


def get_declared_dtype(value: ir.Value) -> ir.DataType | None:
    """Return the declared element type of a tensor. Every runtime validates types, unlike shapes."""
    value_type = value.type
    return (value_type.dtype or None) if type(value_type) is ir.TensorType else None


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.data.get(name)
    return default if attribute is None else attribute.value


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise MatchFailure(t"axis {axis} is out of range for rank {rank}")
    return axis % rank

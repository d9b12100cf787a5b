"""The context in which one fused node is decomposed."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from .. import traversal
from ..builder import NodeBuilder, Operand
from ..failure import MatchFailure
from ..operands import SLICE_END
from ..value_analysis import get_attribute

REDUCED_FLOAT_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

type StoreHook = Callable[[ir.Value, bool], ir.Value]
"""Receives the arguments of `DecompositionBuilder.store_intermediate`, and returns the value to continue with."""

type Outputs = list[ir.Value | None]
"""The replacement of each output of the fused node, or None for an output that the decomposition lacks."""


class DecompositionBuilder:
    """Reads the operands of `node`, and appends to `builder` standard operators that compute in fp32."""

    def __init__(self, node: ir.Node, builder: NodeBuilder, on_store: StoreHook | None) -> None:
        self.node, self._builder, self._on_store = node, builder, on_store
        self.add_op, self.add_list_op = builder.add_op, builder.add_list_op

    def store_intermediate(self, value: ir.Value, *, check_range: bool = True) -> ir.Value:
        """Mark `value` as one that device kernels keep in the node's own type, where it is rounded and may overflow.

        `check_range` is false for a value that the inputs bound, or that includes an attention mask.
        """
        return value if self._on_store is None else self._on_store(value, check_range)

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return get_attribute(self.node, name, default)

    def find_input(self, index: int) -> ir.Value | None:
        """Return the input at `index`, upcast to fp32 if it is a narrower float, or None if it is omitted."""
        value = traversal.get_optional_input(self.node, index)
        return self.add_cast(value) if value is not None and value.dtype in REDUCED_FLOAT_TYPES else value

    def get_input(self, index: int) -> ir.Value:
        if (value := self.find_input(index)) is None:
            raise MatchFailure(t"{self.node} omits its input {index}")
        return value

    def get_input_rank(self, index: int, default: int | None = None) -> int:
        value = traversal.get_required_input(self.node, index)
        if (rank := default if value.shape is None else len(value.shape)) is None:
            raise MatchFailure(t"the rank of {value} is unknown")
        return rank

    def reject_features(self, input_indices: tuple[int, ...], *attribute_names: str) -> None:
        """Raise `MatchFailure` if the node has one of these inputs, or one of these attributes is nonzero."""
        for index in input_indices:
            if (value := traversal.get_optional_input(self.node, index)) is not None:
                raise MatchFailure(t"the decomposition of {self.node} does not support the input {value}")
        for name in filter(self.get_attribute, attribute_names):
            raise MatchFailure(t"the decomposition of {self.node} does not support `{name}`")

    def add_cast(self, value: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return self.add_op("Cast", value, to=int(dtype))

    def add_bias(self, value: ir.Value, bias: ir.Value | None) -> ir.Value:
        return value if bias is None else self.store_intermediate(self.add_op("Add", value, bias))

    def add_size(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the size of `axis` as a vector of one element."""
        return self.add_op("Gather", self.add_op("Shape", value), [axis])

    def add_range(self, size: ir.Value) -> ir.Value:
        """Return the indices below `size`, which is a vector of one element."""
        return self.add_op("Range", 0, self.add_op("Gather", size, 0), 1)

    def add_slice(self, value: ir.Value, axis: int, start: ir.Value | int, end: ir.Value | int = SLICE_END) -> ir.Value:
        bounds: list[Operand] = [[bound] if isinstance(bound, int) else bound for bound in (start, end)]
        return self.add_op("Slice", value, *bounds, [axis])

    def add_unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self.add_list_op("Unsqueeze", value, axes=axes)

    def split_last_axis(self, value: ir.Value, sizes: list[int] | int) -> list[ir.Value]:
        """Split into parts of `sizes`, or into that many equal parts."""
        return self._builder.add_split(value, sizes, axis=-1)

    def split_heads(self, value: ir.Value, head_count: int) -> ir.Value:
        """Convert `[batch, sequence, hidden]` to `[batch, head, sequence, head_size]`."""
        return self.add_op("Transpose", self.add_op("Reshape", value, [0, 0, head_count, -1]), perm=[0, 2, 1, 3])

    def merge_heads(self, value: ir.Value) -> ir.Value:
        """The inverse of `split_heads`."""
        return self.add_op("Reshape", self.add_op("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, -1])

"""Tensors that are computed when they are read, so that no pass keeps all weights in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCK_ELEMENTS = 1 << 20
MAX_INLINE_BYTES = 1024
"""Tensors up to this size are serialized inline, where shape inference can read them."""


class StreamedTensor(ir.LazyTensor):
    """A lazy tensor that can also be read in blocks of bounded size.

    `read_prefix` returns that many leading elements, where that is cheaper than reading the first block.
    """

    def __init__(
        self,
        read_blocks: Callable[[], Iterator[Array]],
        dtype: ir.DataType,
        shape: Sequence[int],
        read_prefix: Callable[[int], Array] | None = None,
    ) -> None:
        self.read_prefix = read_prefix
        # A list, so that the closure sees a new reader without referencing `self`: a cycle would retain weights.
        block_readers = self._block_readers = [read_blocks]

        def materialize_tensor() -> ir.TensorProtocol:
            array = np.empty(shape, dtype.numpy())
            flat, start = array.reshape(-1), 0
            for block in block_readers[0]():
                if block.size == flat.size and block.dtype == flat.dtype:
                    return ir.Tensor(np.ascontiguousarray(block).reshape(shape), dtype)
                flat[start : start + block.size] = block
                start += block.size
            return ir.Tensor(array, dtype)

        super().__init__(materialize_tensor, dtype, ir.Shape(shape))

    def read_blocks(self) -> Iterator[Array]:
        return self._block_readers[0]()

    def set_block_reader(self, read_blocks: Callable[[], Iterator[Array]]) -> None:
        """Read the same elements through `read_blocks` from now on, such as from a file that caches them."""
        self._block_readers[0] = read_blocks

    def tofile(self, file: Any) -> None:
        for block in self.read_blocks():
            file.write(np.ascontiguousarray(block).view(np.uint8).data)


def iter_blocks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """Yield the elements of `tensor` in order, as flat arrays of bounded size."""
    if type(tensor) is StreamedTensor:
        yield from tensor.read_blocks()
        return
    flat = tensor.numpy().reshape(-1)
    for start in range(0, flat.size, BLOCK_ELEMENTS):
        yield flat[start : start + BLOCK_ELEMENTS]


def read_prefix(tensor: ir.TensorProtocol, count: int) -> Array:
    """Return the first `count` elements of `tensor`, which has at least that many in its first block."""
    if type(tensor) is StreamedTensor and tensor.read_prefix is not None:
        return tensor.read_prefix(count)
    return next(iter_blocks(tensor))[:count]


def map_elements(
    tensor: ir.TensorProtocol, function: Callable[[Array], Array], dtype: ir.DataType
) -> ir.TensorProtocol:
    """Return a tensor that applies the elementwise `function` to each block on every read."""
    return StreamedTensor(
        lambda: map(function, iter_blocks(tensor)),
        dtype,
        tensor.shape.numpy(),
        lambda count: function(read_prefix(tensor, count)),
    )


def concatenate_columns(tensors: Sequence[ir.TensorProtocol]) -> ir.TensorProtocol:
    """Return the concatenation of the non-empty `tensors` on their last axis, computed a few rows at a time."""
    *leading_dims, _ = get_dims(tensors[0])
    widths = [get_dims(tensor)[-1] for tensor in tensors]
    row_count = max(1, BLOCK_ELEMENTS // sum(widths))

    def read_blocks() -> Iterator[Array]:
        readers = [_iter_rows(tensor, row_count, width) for tensor, width in zip(tensors, widths, strict=True)]
        return (np.concatenate(parts, axis=1).reshape(-1) for parts in zip(*readers, strict=True))

    return StreamedTensor(read_blocks, tensors[0].dtype, (*leading_dims, sum(widths)))


def _iter_rows(tensor: ir.TensorProtocol, row_count: int, width: int) -> Iterator[Array]:
    """Yield `tensor` as matrices of `row_count` rows and `width` columns. The last may have fewer rows."""
    size, pending = row_count * width, np.empty(0)
    for block in iter_blocks(tensor):
        pending = np.concatenate([pending, block]) if pending.size else block
        while pending.size >= size:
            yield pending[:size].reshape(-1, width)
            pending = pending[size:]
    if pending.size:
        yield pending.reshape(-1, width)


def cast_tensor(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Return `tensor` as `dtype`. The result is cached, so that candidate models share one stored copy."""
    if tensor.dtype == dtype:
        return tensor
    key = f"burnish.as_{dtype.name}"
    if key not in tensor.meta:
        tensor.meta[key] = map_elements(tensor, lambda block: block.astype(dtype.numpy()), dtype)
    converted: ir.TensorProtocol = tensor.meta[key]
    return converted


def create_lazy_tensor(compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """Return a tensor that calls `compute` on every read."""
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(compute(), dtype.numpy(), order="C"), dtype), dtype, ir.Shape(shape)
    )


def get_dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    """Return the shape of `tensor`. `TensorProtoTensor.shape` builds a new `Shape` on each access, which is slow."""
    return tuple(tensor.raw.dims[:] if type(tensor) is ir.serde.TensorProtoTensor else tensor.shape.numpy())


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Return whether `tensor` is serialized as external data."""
    dtype = tensor.dtype
    return dtype != ir.DataType.STRING and math.prod(get_dims(tensor)) * dtype.bitwidth > 8 * MAX_INLINE_BYTES

"""Fit a model, or the components of a bundle together, into `max_size_mb`."""

import onnx_ir as ir

from ..base import PassError
from ..context import Context
from ..graph import serialization, traversal
from .allocation import Allocation, BitAllocator
from .candidates import CandidateBuilder

_PAGE_BYTES, _MIN_ALIGNED_BYTES = 1 << 16, 4 << 20
"""In an external data file, padding aligns each large tensor to a page."""


class SizeLimit:
    """The bytes that the finished components leave are divided among the others in proportion to their sizes."""

    def __init__(self, max_size_mb: float, source: ir.Model, context: Context) -> None:
        self._max_size_mb, (self._final_bytes, pending_bytes) = max_size_mb, context.other_component_bytes
        self._source_bytes = source_bytes = compute_model_size(source)
        self._budget = (max_size_mb * 1e6 - self._final_bytes) * source_bytes / (source_bytes + pending_bytes)

    def check_savings(self, max_saved_bytes: int) -> None:
        """Fail before calibration if the limit is out of reach."""
        self._check_min_size(self._source_bytes - max_saved_bytes)

    def _check_min_size(self, min_bytes: int) -> None:
        if (total_mb := (min_bytes + self._final_bytes) / 1e6) > self._max_size_mb:
            others = f", with {self._final_bytes / 1e6:.3g} MB in the other components" if self._final_bytes else ""
            problem = f"`max_size_mb` is {self._max_size_mb:g}, but the model takes at least {total_mb:.3g} MB{others}"
            raise PassError(f"int4: {problem}. Raise it, or set a larger `block_size`.", "max_size_too_small")

    def find_largest_allocation(self, allocator: BitAllocator, candidates: CandidateBuilder) -> Allocation:
        """The size of the graph and the other tensors varies slightly with the allocation, so it is measured again."""

        def measure_size(allocation: Allocation) -> int:
            return compute_model_size(candidates.build_model(allocation.assignment))

        min_size = measure_size(allocator.allocate_bits(0))
        self._check_min_size(min_size)
        budget = max(self._budget, min_size)
        allocation = allocator.allocate_bits(budget - min_size + allocator.min_byte_count)
        while (excess := measure_size(allocation) - budget) > 0:
            allocation = allocator.allocate_bits(allocation.byte_count - excess)
        return allocation


def compute_model_size(model: ir.Model) -> int:
    """Return an upper bound on the size of `model` as one file, or with external data."""
    sizes = (tensor.nbytes for _, tensor in traversal.get_large_initializers(model))
    tensor_bytes = sum(size + (_PAGE_BYTES if size >= _MIN_ALIGNED_BYTES else 0) for size in sizes)
    return serialization.serialize_without_weights(model).ByteSize() + tensor_bytes

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.graph import lazy_tensors
from support.models import random_normal


@pytest.mark.parametrize("block_elements", [4, 16, 50, 1000])
@pytest.mark.parametrize("leading_dims", [(), (1,), (13,)])
def test_columns_are_concatenated_across_block_boundaries(monkeypatch, block_elements, leading_dims):
    monkeypatch.setattr(lazy_tensors, "BLOCK_ELEMENTS", block_elements)
    arrays = [random_normal(width, *leading_dims, width) for width in (3, 7, 1)]
    packed = lazy_tensors.concatenate_columns(list(map(ir.Tensor, arrays)))
    np.testing.assert_array_equal(packed.numpy(), np.concatenate(arrays, axis=-1), strict=True)
    assert max(block.size for block in lazy_tensors.iter_blocks(packed)) <= max(block_elements, 11)


def test_the_prefix_of_a_mapped_tensor_reads_no_block():
    source = lazy_tensors.StreamedTensor(lambda: pytest.fail("A block was read."), ir.DataType.INT64, [9], np.arange)
    assert lazy_tensors.read_prefix(lazy_tensors.map_elements(source, np.negative, source.dtype), 3).tolist() == [
        0,
        -1,
        -2,
    ]

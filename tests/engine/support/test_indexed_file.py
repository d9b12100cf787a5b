from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from burnish.engine.support.indexed_file import IndexedFile


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, object])
def test_items_written_concurrently_keep_their_index_and_dtype(tmp_path, dtype):
    file = IndexedFile(tmp_path / "new")

    def write_item(index):
        file[index] = np.full(index, index, dtype)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_item, range(40, 0, -2)))
    assert [index for index in range(-2, 50) if index in file] == list(range(2, 41, 2))
    for index in range(2, 41, 2):
        np.testing.assert_array_equal(file[index], np.full(index, index, dtype), strict=True)


def test_a_failed_write_leaves_the_file_usable(tmp_path):
    class FullDisk:
        def __reduce__(self):
            raise OSError("No space left on device")

    file = IndexedFile(tmp_path)
    file[0] = "first"
    with pytest.raises(OSError):
        file[1] = [bytes(200_000), FullDisk()]
    file[2] = "third"
    assert (file[0], file[2]) == ("first", "third")
    with pytest.raises(KeyError):
        file[1]

"""What every form of data promises: it may be read from threads, and its size costs no memory."""

import gc
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from burnish.engine.data import array_files
from support.data import open_test_data, save_image, write_npz_file
from support.models import random_normal

IMAGE = "float[batch,3,2,2] x"


def arrays(directory, count):
    return IMAGE, {
        "path": write_npz_file(directory / "d.npz", x=random_normal(0, count, 3, 2, 2), labels=np.arange(count) % 10)
    }


def feed_files(directory, count):
    for number in range(count):
        write_npz_file(directory / "set" / f"{number}.npz", x=random_normal(number, 1, 3, 2, 2))
    return IMAGE, {"path": directory / "set"}


def images(directory, count):
    for number in range(count):
        save_image(directory / "set" / str(number % 10) / f"{number}.bmp", (number % 256, 0, 0))
    return IMAGE, {"path": directory / "set"}


def text(directory, count):
    directory.mkdir(exist_ok=True)
    (directory / "lines.txt").write_text("".join(f"line {number}\n" for number in range(count)))
    return "string[batch] x", {"path": directory / "lines.txt"}


def loader(directory, count):
    directory.mkdir(exist_ok=True)
    (directory / "loader.py").write_text(f"def feeds():\n    return ({{'x': [[n]]}} for n in range({count}))")
    return "float[batch,1] x", {"path": directory / "loader.py:feeds"}


def generated(directory, count):
    return "float[batch,time,3] x", {"samples": count}


FORMS = [arrays, feed_files, images, text, loader, generated]


@pytest.mark.parametrize("form", FORMS)
def test_threads_read_what_one_reader_does(tmp_path, form):
    inputs, options = form(tmp_path, 60)
    alone, shared = (open_test_data(inputs, tmp_path, **options) for _ in range(2))
    filters = list(warnings.filters)
    with ThreadPoolExecutor(8) as threads:
        batches = list(threads.map(shared.__getitem__, [*reversed(range(60)), *range(60)]))
    for batch, expected in zip(batches, [*reversed(list(alone)), *alone], strict=True):
        assert (batch.sample_names, batch.labels) == (expected.sample_names, expected.labels)
        np.testing.assert_array_equal(batch.feed["x"], expected.feed["x"])
    assert warnings.filters == filters


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("part", [None, 2, slice(1, 3), slice(2, 9)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_subset_of_an_array_is_read_through_small_memory_maps(tmp_path, monkeypatch, order, part, axis):
    monkeypatch.setattr(array_files, "_MAX_MAPPED_BYTES", 100)
    x = np.array(random_normal(0, 3, 4, 5), order=order)
    read = array_files.open_arrays(write_npz_file(tmp_path / "d.npz", x=x), tmp_path)["x"].read_array(axis, part)
    np.testing.assert_array_equal(read, x if part is None else x[(*[slice(None)] * axis, part)], strict=True)
    assert read.flags.c_contiguous


@pytest.mark.parametrize("form", FORMS)
def test_a_sample_leaves_no_more_than_its_name_in_memory(tmp_path, form):
    def kept(count):
        inputs, options = form(tmp_path / str(count), count)
        tracemalloc.start()
        data = open_test_data(inputs, tmp_path, **options)
        assert sum(len(batch.sample_names) for batch in data) == count
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    kept(2)  # The first use imports modules.
    assert (kept(400) - kept(100)) / 300 < 150

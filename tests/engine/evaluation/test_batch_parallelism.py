import threading
from pathlib import Path

import numpy as np
import pytest

import burnish
from burnish.engine.evaluation import batch_parallelism, spec_factory
from burnish.engine.runtime.cpu_session import CpuSession
from support.engine import read_directory_contents, run_recipe, save_arrays, save_model
from support.models import parse_model, random_normal


@pytest.fixture
def worker_threads(monkeypatch):
    """Force three workers for any data. Return the names of the threads that ran a model."""
    threads, original_run = set(), CpuSession.run

    def record_run(*arguments):
        threads.add(threading.current_thread().name)
        return original_run(*arguments)

    monkeypatch.setattr(spec_factory, "compute_worker_count", lambda _: 3)
    monkeypatch.setattr(spec_factory, "should_parallelize", lambda *_: True)
    monkeypatch.setattr(CpuSession, "run", record_run)
    return threads


@pytest.mark.parametrize("passes", [["cleanup", "fp16"], ["int8"]])
def test_parallel_batches_change_neither_the_figures_nor_the_files(request, passes):
    options = {
        "passes": passes,
        "data": str(save_arrays(x=random_normal(0, 40, 32))),
        "accuracy": {"relative_error": 0.1},
    }
    alone = run_recipe(output="alone", save_outputs=True, **options)
    threads = request.getfixturevalue("worker_threads")
    together = run_recipe(output="together", save_outputs=True, **options)

    assert len(threads) > 1
    assert [row.accuracy for row in together.rows] == [row.accuracy for row in alone.rows]
    assert Path("together/model.onnx").read_bytes() == Path("alone/model.onnx").read_bytes()
    assert read_directory_contents("together/test_case") == read_directory_contents("alone/test_case")


def test_a_recipe_that_sets_the_threads_gets_no_workers(worker_threads):
    target = {"provider": "cpu", "session": {"intra_op_num_threads": 2}}
    run_recipe(passes=["fp16"], data=str(save_arrays(x=random_normal(0, 40, 32))), target=target)
    assert worker_threads == {threading.current_thread().name}


def test_a_sample_that_fails_in_a_worker_is_named(worker_threads):
    save_model(
        parse_model("g (int64[batch] x) => (float[batch] y) { y = Gather(table, x) }", table=random_normal(0, 8))
    )
    rows = np.arange(20) % 8
    rows[13] = 99
    save_arrays(x=rows)
    with pytest.raises(burnish.DataError, match="row 13"):
        run_recipe()


def test_parallel_batches_are_only_for_many_short_batches(monkeypatch):
    monkeypatch.setattr(batch_parallelism, "count_usable_cores", lambda: 4)
    assert (batch_parallelism.compute_worker_count(15), batch_parallelism.compute_worker_count(16)) == (1, 4)
    assert batch_parallelism.should_parallelize(100, load_seconds=0.2, run_seconds=0.05)
    assert not batch_parallelism.should_parallelize(100, load_seconds=2.0, run_seconds=0.05)
    assert not batch_parallelism.should_parallelize(100, load_seconds=0.2, run_seconds=0.3)

import importlib
import os
import threading
from pathlib import Path

import onnx
import pytest

import burnish
from burnish.engine.cache import keys as cache_keys
from burnish.engine.cache.store import Cache
from burnish.engine.pipeline import step_cache
from support.engine import (
    create_dense_model,
    create_recipe,
    create_scaling_pass,
    invoke_cli,
    run_recipe,
    save_arrays,
    save_model,
)
from support.errors import raises_code
from support.models import parse_model, random_normal


def get_cached_flags(**options):
    return [row.cached for row in run_recipe(cache=True, **options).rows]


def append(path, text):
    with Path(path).open("a") as file:
        file.write(text)


def test_an_unchanged_run_comes_whole_from_the_cache():
    first = run_recipe(cache=True, passes=["cleanup", "fp16"])
    model = Path("out/model.onnx").read_bytes()
    again = run_recipe(cache=True, passes=["cleanup", "fp16"], output="elsewhere")
    assert all(row.cached for row in again.rows) and again.result.latency == first.result.latency
    assert Path("elsewhere/model.onnx").read_bytes() == model and again.files == first.files
    assert not any(row.cached for row in run_recipe(cache=False, passes=["cleanup", "fp16"]).rows)


def test_editing_the_last_pass_reruns_only_that_pass():
    assert get_cached_flags(passes=["cleanup", create_scaling_pass(1.001)]) == [False, False, False]
    assert get_cached_flags(passes=["cleanup", create_scaling_pass(1.002)]) == [True, True, False]
    resumed = Path("out/model.onnx").read_bytes()
    run_recipe(passes=["cleanup", create_scaling_pass(1.002)])
    assert Path("out/model.onnx").read_bytes() == resumed


def test_a_cached_failure_is_still_a_failure():
    assert [run_recipe(cache=True, passes=[create_scaling_pass(2)]).verdict for _ in range(2)] == ["failed", "failed"]
    assert not Path("out/model.onnx").exists()


def overwrite_weights():
    with Path("weights.bin").open("r+b") as file:
        file.write(b"\1\2\3")


CHANGES = {
    "model": lambda patch: save_model(create_dense_model(seed=5)) and {},
    "external data": lambda patch: overwrite_weights() or {},
    "data": lambda patch: save_arrays(x=random_normal(9, 6, 32)) and {},
    "data options": lambda patch: {"data": {"path": "data.npz", "batch_size": 2}},
    "limits": lambda patch: {"accuracy": {"relative_error": 0.5}},
    "metric code": lambda patch: append("metrics/m.py", "# edited") or {},
    "imported code": lambda patch: append("metrics/sibling_of_m.py", "# edited") or {},
    "target": lambda patch: {"target": "cuda", "simulate": True},
    "target options": lambda patch: {"target": {"provider": "cpu", "session": {"intra_op_num_threads": 1}}},
    "versions": lambda patch: patch.setattr(cache_keys, "get_installed_distributions", lambda: {"onnx": "0"}) or {},
    "default tokenizer": lambda patch: append("tokenizer.json", "{}") or {},
    "own code": lambda patch: patch.setattr(cache_keys, "_hash_own_code", list) or {},
    "processor": lambda patch: patch.setattr(cache_keys, "get_processor_info", lambda: ("other", "")) or {},
}


@pytest.mark.parametrize("part", CHANGES)
def test_each_part_of_the_key_causes_a_miss(part, monkeypatch):
    onnx.save(create_dense_model(), "model.onnx", save_as_external_data=True, location="weights.bin")
    Path("metrics").mkdir()
    Path("metrics/sibling_of_m.py").touch()
    Path("metrics/m.py").write_text("import sibling_of_m\ndef zero(a, b):\n    return 0\n")
    options = {"accuracy": {"custom": {"function": "metrics/m.py:zero", "max": 1}}}
    assert (get_cached_flags(**options), get_cached_flags(**options)) == ([False, False], [True, True])
    assert get_cached_flags(**options | CHANGES[part](monkeypatch)) == [False, False]


def test_a_users_pass_and_what_a_loader_reads_are_in_the_key():
    Path("loader.py").write_text("import numpy as np\ndef feeds():\n    yield dict(np.load('data.npz'))\n")
    save_arrays()
    options = {"data": "loader.py:feeds", "passes": [create_scaling_pass(1.001)]}
    assert (get_cached_flags(**options), get_cached_flags(**options)) == ([False, False], [True, True])
    append("scale.py", "# edited")
    assert get_cached_flags(**options) == [True, False]
    save_arrays(x=random_normal(9, 6, 32))
    assert get_cached_flags(**options) == [False, False]


def test_accuracy_crosses_machines_and_latency_does_not(monkeypatch):
    first = run_recipe(cache=True)
    for module in (cache_keys, step_cache):
        monkeypatch.setattr(module, "get_machine_id", lambda: "another")
    second = run_recipe(cache=True)
    assert second.result.cached and second.result.accuracy == first.result.accuracy
    assert all(
        row.latency.host.timing != old.latency.host.timing for row, old in zip(second.rows, first.rows, strict=True)
    )


@pytest.mark.parametrize("damage", [lambda file: os.truncate(file, 10), Path.unlink])
def test_a_damaged_entry_heals(damage):
    run_recipe(cache=True)
    model = Path("out/model.onnx").read_bytes()
    for file in Cache().directory.rglob("model.onnx"):
        damage(file)
    assert get_cached_flags() == [True, False] and Path("out/model.onnx").read_bytes() == model
    assert get_cached_flags() == [True, True]


def put(key, size=1000):
    Cache().store_entry(key * 40, size, lambda directory: (directory / "file").write_bytes(key.encode() * size))


def test_the_cap_evicts_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_GB", "3.5e-6")
    for age, key in enumerate("abc"):
        put(key)
        os.utime(Cache().directory / (key * 40), (age, age))
    assert Cache().fetch_entry("a" * 40, Path("a"))
    put("d")
    put("e", 2000)
    assert sorted(entry.name[0] for entry in Cache().directory.iterdir()) == ["a", "c", "d"]
    assert "3 entries" in invoke_cli("cache").stdout and "Removed 3" in invoke_cli("cache", "clear").stdout
    assert Cache().get_usage().entries == 0


def test_a_reader_among_writers_gets_a_whole_entry_or_a_miss():
    writers = [threading.Thread(target=lambda: [put("k") for _ in range(30)]) for _ in range(2)]
    for writer in writers:
        writer.start()
    hits = [Path(str(n)) for n in range(60) if Cache().fetch_entry("k" * 40, Path(str(n)))]
    for writer in writers:
        writer.join()
    put("k")
    assert Cache().fetch_entry("k" * 40, Path("last"))
    assert {(hit / "file").read_bytes() for hit in [*hits, Path("last")]} == {b"k" * 1000}


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("BURNISH_CACHE", "file")
    assert run_recipe(cache=True).passed


def test_eviction_and_clearing_remove_only_cache_entries(monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_GB", "3.5e-6")
    user_files = [Cache().directory / name for name in ("run-1/.manifest.json", f"{'0' * 40}/metrics.csv", "notes.txt")]
    for file in user_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(5000))
    put("a")
    assert Cache().clear_entries().entries == 1
    assert {file for file in Cache().directory.rglob("*") if file.is_file()} == set(user_files)


@pytest.mark.parametrize(
    "metric_source",
    [
        "from utilities.scoring import compute_error",
        "from utilities import scoring\ncompute_error = scoring.compute_error",
        "def compute_error(a, b):\n    import utilities.scoring\n    return utilities.scoring.compute_error(a, b)",
    ],
)
def test_an_edited_import_takes_effect_within_one_process(metric_source):
    Path("utilities").mkdir()
    Path("metric.py").write_text(metric_source)
    accuracy = {"custom": {"function": "metric.py:compute_error", "max": 0.5}}
    for error, expected in ((0, "passed"), (1, "failed")):
        Path("utilities/scoring.py").write_text(f"def compute_error(a, b):\n    return {error}\n")
        assert run_recipe(cache=True, accuracy=accuracy).verdict == expected


def test_two_directories_may_each_have_a_module_of_one_name():
    for error, expected in ((0, "passed"), (1, "failed"), (0, "passed")):
        directory = Path(f"project_{error}")
        directory.mkdir(exist_ok=True)
        (directory / "metric.py").write_text("from shared_name import compute_error")
        (directory / "shared_name.py").write_text(f"def compute_error(a, b):\n    return {error}\n")
        assert (
            run_recipe(accuracy={"custom": {"function": f"{directory}/metric.py:compute_error", "max": 0.5}}).verdict
            == expected
        )


def test_code_with_a_computed_import_is_never_cached():
    Path("metric.py").write_text("module = __import__('ma' + 'th')\ndef compute_error(a, b):\n    return 0\n")
    accuracy = {"custom": {"function": "metric.py:compute_error", "max": 1}}
    assert get_cached_flags(accuracy=accuracy) == get_cached_flags(accuracy=accuracy) == [False, False]


def test_a_pass_object_is_not_cached_as_its_edited_file(monkeypatch):
    create_scaling_pass(1)
    file = Path("scale.py").rename("imported_scale.py")
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("imported_scale")
    file.write_text(file.read_text().replace("* self.factor", "* 2"))
    assert burnish.run(create_recipe(passes=[module.Scale()])).passed
    assert burnish.run(create_recipe(passes=[importlib.reload(module).Scale()])).verdict == "failed"


@pytest.mark.parametrize("cache", [True, False])
def test_a_source_that_is_replaced_during_the_run_is_an_error_and_is_not_cached(cache):
    def save_linear_model(seed, path):
        save_model(
            parse_model("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=random_normal(seed, 256, 256)),
            path,
        )

    def yield_feeds():
        if Path("next.onnx").exists():
            Path("next.onnx").replace("model.onnx")
        yield {"x": random_normal(0, 4, 256)}

    save_linear_model(1, "model.onnx")
    save_linear_model(2, "next.onnx")
    with raises_code("model_modified", burnish.ModelError):
        burnish.run(create_recipe(), feeds=yield_feeds(), cache=cache)
    save_linear_model(1, "model.onnx")
    assert not any(row.cached for row in burnish.run(create_recipe(), feeds=yield_feeds()).rows)

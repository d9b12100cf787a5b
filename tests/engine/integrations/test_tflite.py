import json
import random
import tracemalloc

import pytest

import burnish
from burnish.engine.integrations.tflite import profile as tflite
from burnish.engine.rendering.profile.profile_files import serialize_summary
from burnish.engine.support.errors import ModelError
from support.errors import raises_code
from support.profile import create_tflite_benchmark


def read_content(content, directory):
    path = directory / "benchmark.pb"
    path.write_bytes(content)
    return tflite.read_benchmark(path)


def test_totals_count_each_microsecond_once(tmp_path):
    profile = read_content(create_tflite_benchmark().SerializeToString(), tmp_path).profile
    assert (profile.runs, profile.kernel_ms) == (50, pytest.approx(3.0))
    assert [(row.name, row.count, row.mean_ms, row.provider) for row in profile.operators] == [
        ("CONV_2D", 2, 2.0, ""),
        ("WHILE", 1, 0.7, ""),
        ("Softmax (NC, F32)", 1, 0.2, "delegate"),
    ]
    assert [row.name for row in profile.unassigned] == ["AllocateTensors/0"]
    assert {row.name: (row.count, row.mean_ms) for row in profile.nodes}["subgraph 1/[sum]:0"] == (10, 0.6)


def test_overlays_are_keyed_by_subgraph_and_node_index(tmp_path):
    benchmark = read_content(create_tflite_benchmark().SerializeToString(), tmp_path)
    latency, operator = (json.loads(path.read_bytes()) for path in tflite.write_benchmark_overlays(benchmark, tmp_path))
    assert latency["main"]["results"] == {"0": {"value": 1.5}, "1": {"value": 0.5}, "2": {"value": 0.7}}
    assert latency["body"]["results"] == {"0": {"value": 0.6}}
    assert [stop["stop"] for stop in latency["main"]["gradient"]] == [0, 0.33, 0.67, 1]
    assert operator["main"]["results"]["2"]["value"] == "WHILE"


def test_a_name_that_is_not_utf8_is_still_read(tmp_path):
    content = create_tflite_benchmark().SerializeToString().replace(b"conv_1", b"conv\xff\xfe")
    assert "[conv\ufffd\ufffd]:1" in [row.name for row in read_content(content, tmp_path).profile.nodes]


def test_a_spread_that_is_not_a_number_is_zero(tmp_path):
    benchmark = create_tflite_benchmark()
    benchmark.runtime_profile.subgraph_profiles[0].per_op_profiles[0].inference_microseconds.stddev = float("nan")
    assert read_content(benchmark.SerializeToString(), tmp_path).profile.nodes[0].spread_ms == 0


def create_negative_time():
    benchmark = create_tflite_benchmark()
    benchmark.runtime_profile.subgraph_profiles[0].per_op_profiles[0].inference_microseconds.avg = -1
    return benchmark.SerializeToString()


def create_too_many_entries():
    benchmark = create_tflite_benchmark()
    benchmark.runtime_profile.subgraph_profiles[0].MergeFromString(b"\x1a\x00" * tflite.MAX_ENTRIES)
    return benchmark.SerializeToString()


@pytest.mark.parametrize(
    ("create_content", "code"),
    [
        (bytes, "empty_profile"),
        (lambda: create_tflite_benchmark().SerializeToString()[:-9], "invalid_profile"),
        (lambda: b"node type, first, avg_ms\nCONV_2D, 1, 2\n", "invalid_profile"),
        (lambda: b"\x7b" * 100_000, "invalid_profile"),
        (lambda: bytes(tflite.MAX_BYTES + 1), "profile_too_large"),
        (create_negative_time, "negative_time"),
        (create_too_many_entries, "too_many_entries"),
    ],
    ids=["empty", "truncated", "csv", "deep groups", "too large", "negative", "too many"],
)
def test_bad_files_are_named_with_the_cause(create_content, code, tmp_path):
    with raises_code(code, ModelError, match=r"benchmark\.pb"):
        read_content(create_content(), tmp_path)


def add_delegate_operators(benchmark, count):
    delegate = benchmark.runtime_profile.delegate_profiles.add(delegate_name="d" * 10 * count)
    delegate.MergeFromString(b"\x12\x00" * count)


def add_subgraph_nodes(benchmark, count):
    subgraph = benchmark.runtime_profile.subgraph_profiles.add(subgraph_name="s" * 10 * count)
    for number in range(count):
        subgraph.per_op_profiles.add(name=f":{number}", node_type=str(number))


def add_subgraphs(benchmark, count):
    for number in range(count):
        benchmark.runtime_profile.subgraph_profiles.add(subgraph_name=str(number)).per_op_profiles.add(name=":0")


@pytest.mark.parametrize("fill", [add_delegate_operators, add_subgraph_nodes, add_subgraphs])
def test_memory_and_output_grow_in_step_with_the_file(fill, tmp_path):
    """With the limits on bytes and entries, this bounds what any file can cost."""

    def measure_cost(count):
        benchmark, directory = create_tflite_benchmark(), tmp_path / str(count)
        fill(benchmark, count)
        (tmp_path / "benchmark.pb").write_bytes(benchmark.SerializeToString())
        tracemalloc.start()
        try:
            burnish.profile(tmp_path / "benchmark.pb", output=directory)
            return tracemalloc.get_traced_memory()[1], sum(file.stat().st_size for file in directory.iterdir())
        finally:
            tracemalloc.stop()

    measure_cost(1)  # Imports count as memory too.
    assert all(large < 6 * small for small, large in zip(measure_cost(250), measure_cost(1000), strict=True))


def corrupt_bytes(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 4)):
        at = generator.randrange(len(content))
        replaced = generator.choice([1, 1, 1, 0, 8])
        content[at : at + replaced] = generator.choice([generator.randbytes(1), b"\xff" * replaced, content[:replaced]])
    return content


def create_extreme_profile(generator):
    benchmark = create_tflite_benchmark()
    for op in benchmark.runtime_profile.subgraph_profiles[0].per_op_profiles:
        op.times_called = generator.choice([0, 1, 2**63 - 1])
        op.inference_microseconds.stddev = generator.choice([float("inf"), -3e38, 0])
        for field in ("avg", "count"):
            setattr(op.inference_microseconds, field, generator.choice([0, 2**63 - 1]))
    return benchmark.SerializeToString()


def test_every_damaged_file_gives_a_result_or_a_clear_error(tmp_path):
    generator, content = random.Random(0), create_tflite_benchmark().SerializeToString()
    inputs = [corrupt_bytes(content, generator) for _ in range(600)] + [
        create_extreme_profile(generator) for _ in range(40)
    ]
    results = 0
    for candidate in inputs:
        try:
            benchmark = read_content(candidate, tmp_path)
        except ModelError as error:
            assert "benchmark.pb" in str(error)
        else:
            results += 1
            json.loads(serialize_summary(benchmark.profile), parse_constant=pytest.fail)
            tflite.write_benchmark_overlays(benchmark, tmp_path)
    assert 80 < results < len(inputs) - 80

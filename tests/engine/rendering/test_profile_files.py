import json
from itertools import pairwise

import pytest

from burnish.engine.integrations.tflite.profile import read_benchmark
from burnish.engine.rendering.profile.profile_files import write_profile
from burnish.engine.results.codec import from_json, to_json
from burnish.engine.results.profile import Profile
from support.models import random_normal
from support.profile import build_benchmark_class, get_entries_by_name, parse_with_node_names, profile_proto


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    directory = tmp_path_factory.mktemp("profile")
    proto = parse_with_node_names("net (float16[256,256] x) => (float16[256,256] y) { a = Sin(x)  y = Cos(a) }")
    model, profile = profile_proto(proto, {"x": random_normal(0, 256, 256).astype("float16")}, directory)
    return profile, {path.name: path for path in write_profile(profile, model, directory / "out")}


def test_the_summary_holds_every_row(written):
    profile, files = written
    summary = json.loads(files["profile.json"].read_bytes())
    assert {row["name"]: row["mean_ms"] for row in summary["nodes"]} == {r.name: r.mean_ms for r in profile.nodes}
    assert [row["name"] for row in summary["unassigned"]] == ["Cast"]
    assert 0 < summary["mapped_share"] < 1


def test_the_trace_is_one_run_in_order(written):
    _, files = written
    events = [event for event in json.loads(files["profile.trace.json"].read_bytes())["traceEvents"] if "dur" in event]
    assert [(event["name"], event["ph"]) for event in events] == [(name, "X") for name in ("Cast", "A", "Y", "Cast")]
    assert all(early["ts"] + early["dur"] <= late["ts"] for early, late in pairwise(events))


def test_the_protobuf_follows_tflites_field_table(written):
    profile, files = written
    benchmark = build_benchmark_class().FromString(files["profile.pb"].read_bytes())
    (subgraph,) = benchmark.runtime_profile.subgraph_profiles
    assert (benchmark.model_name, subgraph.subgraph_name) == ("net", "net")
    assert [(op.run_order, op.name, op.node_type, op.times_called) for op in subgraph.per_op_profiles] == [
        (0, "Cast:2", "Cast", 2),
        (1, "[a]:0", "Sin", 1),
        (2, "[y]:1", "Cos", 1),
    ]
    stat, row = subgraph.per_op_profiles[1].inference_microseconds, get_entries_by_name(profile)["A"]
    assert stat.count == profile.runs
    assert [stat.first, stat.last, stat.avg, stat.min, stat.max, stat.sum / stat.count, stat.stddev] == pytest.approx(
        [
            1000 * ms
            for ms in (row.first_ms, row.last_ms, row.mean_ms, row.min_ms, row.max_ms, row.mean_ms, row.spread_ms)
        ],
        abs=0.51,
    )


def test_the_protobuf_reads_back(written):
    profile, files = written
    again = read_benchmark(files["profile.pb"]).profile
    assert (again.runs, again.kernel_ms) == (profile.runs, pytest.approx(profile.kernel_ms, abs=0.003))


def test_a_profile_survives_the_report(written):
    assert from_json(Profile, to_json(written[0])) == written[0]

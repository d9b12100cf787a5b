import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import burnish
from burnish.cli.profile import run_command
from burnish.engine.support.errors import ModelError, OutputError, RecipeError
from support.errors import raises_code
from support.models import parse_model, random_normal
from support.profile import create_tflite_benchmark

MARKUP = "[bold red]x[/] \x1b[2J :smile:"
FILES = {"profile.json", "profile.trace.json", "profile.pb"} | {
    f"{name}.node_data.json" for name in ("latency", "provider", "precision")
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = parse_model("g (float[N,4] x) => (float[N,4] y) { a = Sin(x)  b = Cos(a)  c = Tanh(b)  y = Exp(c) }")
    proto.graph.node[2].name = proto.graph.node[3].name = MARKUP
    onnx.save(proto, "my net.onnx")
    return tmp_path / "my net.onnx"


def list_filenames(directory):
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


def test_overlays_are_keyed_for_the_users_own_file(model, tmp_path):
    profile = burnish.profile(model, runs=3)

    assert profile.inputs.startswith("x [")
    directory = tmp_path / "out/my net-profile"
    assert list_filenames(directory) == FILES
    assert (profile.runs, len(profile.nodes)) == (3, 4)
    latency = json.loads((directory / "latency.node_data.json").read_bytes())
    assert set(latency["g"]["results"]) == {"node", "node_1", MARKUP, f"{MARKUP}_1"}


def test_data_is_a_file_or_a_feed(model, tmp_path):
    proto = parse_model(
        """g (int64 n, float[2] x) => (float[2] y) {
            y = Loop (n, , x) <body = b (int64 i, bool go, float[2] h) => (bool go, float[2] s) { s = Sin(h) }>
        }"""
    )
    onnx.save(proto, model)
    np.savez("feed.npz", n=7, x=random_normal(0, 2))
    for arguments, count in (({"data": "feed.npz"}, 7), ({"feeds": {"n": np.array(3), "x": random_normal(0, 2)}}, 3)):
        assert {row.name: row.count for row in burnish.profile(model, runs=1, **arguments).operators}["Sin"] == count


def test_only_an_earlier_profile_is_replaced(model, tmp_path):
    burnish.profile(model, runs=1, output=tmp_path)
    burnish.profile(model, runs=2, output=tmp_path)
    assert list_filenames(tmp_path) >= {*FILES, model.name}
    assert json.loads((tmp_path / "profile.json").read_bytes())["runs"] == 2

    (tmp_path / "profile.json").write_text("mine")
    with pytest.raises(OutputError, match=r"profile\.json"):
        burnish.profile(model, runs=1, output=tmp_path)
    assert (tmp_path / "profile.json").read_text() == "mine"


def test_a_runs_results_are_not_replaced(model, tmp_path):
    (tmp_path / "report.json").write_text("{}")
    with raises_code("output_holds_run", OutputError):
        burnish.profile(model, output=tmp_path)


def test_a_file_is_known_by_its_content(model, tmp_path):
    model.rename("model.pb")
    assert burnish.profile("model.pb", runs=1).nodes[0].provider == "CPUExecutionProvider"

    (tmp_path / "phone.pb").write_bytes(create_tflite_benchmark().SerializeToString())
    assert burnish.profile("phone.pb").nodes[0].operator == "CONV_2D"
    assert list_filenames(tmp_path / "out/phone-profile") == {
        "profile.json",
        "latency.node_data.json",
        "operator.node_data.json",
    }


def test_mistakes_are_explained_and_write_nothing(model, tmp_path):
    (tmp_path / "net.tflite").write_bytes(b"\x1c\x00\x00\x00TFL3" + bytes(64))
    with pytest.raises(ModelError, match="benchmark_model"):
        burnish.profile("net.tflite")
    with pytest.raises(ModelError, match=r"absent\.pb"):
        burnish.profile("absent.pb")
    with pytest.raises(RecipeError, match="cuda"):
        burnish.profile(model, target="cdua")
    with raises_code("invalid_runs", RecipeError):
        burnish.profile(model, runs=0)
    assert not (tmp_path / "out").exists()


def test_the_tables_show_names_as_text(model):
    result = CliRunner().invoke(run_command, [str(model), "--runs", "2", "--top", "4"], catch_exceptions=False)
    assert r"[bold red]x[/] \x1b[2J :smile:" in result.stdout
    assert "\x1b" not in result.output
    assert "100% attributed to nodes" in result.stdout


def test_json_is_alone_on_standard_output(model, tmp_path):
    arguments = [str(model), "--json", "--output", "here", "--set", "data.axes.N=3"]
    result = CliRunner().invoke(run_command, arguments, catch_exceptions=False)
    assert json.loads(result.stdout) == json.loads((tmp_path / "here/profile.json").read_bytes())

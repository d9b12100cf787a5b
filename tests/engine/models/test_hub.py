import httpx2
import huggingface_hub
import onnx
import pytest
import yaml
from huggingface_hub import errors, utils

import burnish
from burnish.engine.models import auxiliary_files, hub, locator
from burnish.engine.models.reader import get_model_files, read_model
from burnish.engine.support.errors import ModelError
from burnish.engine.support.progress import Progress
from support.errors import raises_code
from support.hub import COMMIT, LocalHub
from support.models import parse_model, random_normal

MODEL = parse_model("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }").SerializeToString()


@pytest.fixture
def remote(tmp_path, monkeypatch):
    return LocalHub(tmp_path, monkeypatch)


def locate_hub_model(location):
    return locator.locate_model(location, Progress())


def raise_on_call(monkeypatch, function_name, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, function_name, raise_error)


def create_http_error(status, message):
    response = httpx2.Response(status, request=httpx2.Request("GET", "https://hub.invalid"))
    return errors.HfHubHTTPError(f"{status} Client Error", response=response, server_message=message)


@pytest.mark.parametrize(
    ("location", "parts"),
    [
        ("hf://org/repo/", ("org/repo", None, "main")),
        ("hf://org/repo.v1@v2", ("org/repo.v1", None, "v2")),
        ("hf://org/repo@v2/a/m.onnx", ("org/repo", "a/m.onnx", "v2")),
        ("hf://org/repo/a/m.onnx@refs/pr/1", ("org/repo", "a/m.onnx", "refs/pr/1")),
        ("hf://org/repo@refs/pr/1/model.onnx", ("org/repo", "model.onnx", "refs/pr/1")),
        ("hf://models/org/repo@release%2F2/onnx/", ("org/repo", "onnx", "release/2")),
    ],
)
def test_hub_names(location, parts):
    assert hub.HubName.from_location(location) == hub.HubName(*parts)


@pytest.mark.parametrize("location", ["hf://org/repo@refs/pr/1/a/m.onnx", "hf://org/repo@refs/convert/x/m.onnx"])
def test_names_are_parsed_as_the_hub_library_parses_them(location):
    expected = utils.parse_hf_uri(location)
    assert hub.HubName.from_location(location) == hub.HubName(expected.id, expected.path_in_repo, expected.revision)


@pytest.mark.parametrize(
    "location", ["hf://repo", "hf://org/repo/../m.onnx", "hf://org/repo@..", "hf://org/repo/w.bin"]
)
def test_a_bad_name_is_refused_before_any_request(remote, location):
    with raises_code("invalid_hub_name", ModelError):
        locate_hub_model(location)
    assert not remote.requests


def test_a_file_comes_with_its_external_data_and_is_asked_for_once(remote):
    model = parse_model("g (float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=random_normal(0, 32, 32))
    (remote.files / "onnx").mkdir()
    onnx.save(model, remote.files / "onnx" / "m.onnx", save_as_external_data=True, location="weights.bin")
    path = locate_hub_model("hf://org/repo/onnx/m.onnx")
    assert [file.name for file in get_model_files(read_model(path))] == ["m.onnx", "weights.bin"]
    assert locate_hub_model("hf://org/repo/onnx/m.onnx") == path
    assert remote.requests == [("onnx/m.onnx", "main"), ("onnx/weights.bin", COMMIT)]


def test_model_tokenizer_is_fetched_once_from_the_commit_of_the_model(remote):
    remote.add_files({"onnx/m.onnx": b""})
    location = "hf://org/repo/onnx/m.onnx"
    model_path = locate_hub_model(location)
    assert auxiliary_files.find_model_tokenizer(location, Progress()) is None
    remote.add_files({"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"})
    remote.commit = "d" * 40
    assert auxiliary_files.find_model_tokenizer(location) is None
    expected = model_path.parents[1] / "tokenizer.json"
    assert auxiliary_files.find_model_tokenizer(location, Progress()) == expected
    assert expected.with_name("tokenizer_config.json").is_file()
    remote.requests.clear()
    assert auxiliary_files.find_model_tokenizer(location) == expected
    assert not remote.requests


def test_named_tokenizer_repository_may_have_only_a_vocabulary(remote):
    remote.add_files({"vocab.txt": b"", "tokenizer_config.json": b"{}", "model.safetensors": b""})
    path = auxiliary_files.locate_tokenizer("hf://org/repo", Progress())
    assert sorted(file.name for file in path.parent.iterdir()) == ["tokenizer_config.json", path.name]
    assert path.name == "vocab.txt"


@pytest.mark.parametrize("location", ["hf://org/repo", "hf://org/repo/onnx"])
def test_onnx_layout_is_fetched_once_without_its_quantized_variants(remote, location):
    expected = ["config.json", "onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx", "tokenizer.json"]
    remote.add_files(dict.fromkeys([*expected, "onnx/encoder_model_q4.onnx", "onnx/decoder_model.onnx", "a.py"], MODEL))
    directory = locate_hub_model(location)
    root = directory.parent if location.endswith("onnx") else directory
    assert sorted(file.relative_to(root).as_posix() for file in root.rglob("*.*")) == expected
    remote.requests.clear()
    remote.commit = "d" * 40
    assert locate_hub_model(location) == locate_hub_model(f"{location}@{COMMIT}") == directory
    assert not remote.requests


def test_repository_that_another_tool_cached_is_used_offline(remote, monkeypatch):
    remote.add_files({"model.onnx": MODEL})
    expected = locate_hub_model("hf://org/repo/model.onnx").parent
    raise_on_call(monkeypatch, "model_info", errors.OfflineModeIsEnabled("offline"))
    assert locate_hub_model("hf://org/repo") == expected
    with raises_code("hub_unreachable", ModelError):
        locate_hub_model("hf://org/other")


def test_report_and_recipe_name_the_commit(remote, tmp_path):
    remote.add_files({"m.onnx": MODEL})
    report = burnish.run({"model": "hf://org/repo/m.onnx", "passes": []}, output="out", evaluate=False)
    assert report.model == f"hf://org/repo/m.onnx@{COMMIT}"
    assert yaml.safe_load((tmp_path / "out" / "recipe.yaml").read_text())["model"] == report.model


def test_pickled_weights_are_never_downloaded(remote):
    remote.add_files({"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    with raises_code("no_weights", ModelError, "safetensors"):
        locate_hub_model("hf://org/repo")
    assert remote.requests == [("org/repo", "main")]


@pytest.mark.parametrize(
    ("error", "message"),
    [(errors.LocalEntryNotFoundError("offline"), "cannot be reached"), (OSError("disk full"), "disk full")],
)
def test_a_failed_download_is_a_model_error(remote, monkeypatch, error, message):
    raise_on_call(monkeypatch, "hf_hub_download", error)
    with pytest.raises(ModelError, match=message):
        locate_hub_model("hf://org/repo/m.onnx")


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("status", "advice"), [(401, "hf auth login"), (403, "may read this repository")])
def test_refusal_keeps_its_reason(remote, monkeypatch, status, advice, is_wrapped):
    error, wrapper = create_http_error(status, "The token lacks a scope"), errors.LocalEntryNotFoundError("not cached")
    wrapper.__cause__ = error
    raise_on_call(monkeypatch, "hf_hub_download", wrapper if is_wrapped else error)
    with raises_code("hub_refused", ModelError, f"{status}: The token lacks a scope.*{advice}"):
        locate_hub_model("hf://org/repo/m.onnx")

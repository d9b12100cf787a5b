"""What travels to a worker and back. None of this needs Dask."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import burnish
from burnish import engine
from burnish.engine.integrations.dask import chunks, remote_job
from burnish.engine.integrations.dask.connection import WorkerInfo
from burnish.engine.integrations.dask.job_archive import create_job_archive
from burnish.engine.integrations.dask.messages import JobResponse
from support.engine import create_recipe, invoke_cli, read_directory_contents, write_recipe


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_archive(**keys):
    return create_job_archive(engine.read_recipes(create_recipe(**keys))[0], engine.Progress(), cache=True)


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@given(st.lists(st.integers(0, 3 * chunks.CHUNK_BYTES)))
def test_chunks_are_bounded_and_cover_each_file_in_order(sizes):
    reached = {}
    for chunk in chunks.plan_chunks({str(number): size for number, size in enumerate(sizes)}):
        assert sum(length for _, _, length in chunk) <= chunks.CHUNK_BYTES
        for name, offset, length in chunk:
            assert reached.get(name, 0) == offset
            reached[name] = offset + length
    assert list(reached.values()) == sizes


def test_files_are_reassembled_as_they_were(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 7)
    create_files("from/empty", "from/deep/long")
    Path("from/deep/long").write_bytes(bytes(range(50)))
    files = {name: Path("from", name) for name in ("empty", "deep/long")}
    for spans in chunks.plan_chunks({name: file.stat().st_size for name, file in files.items()}):
        chunks.write_chunk(Path("to"), spans, chunks.read_chunk(files, spans))
    assert read_directory_contents("to") == read_directory_contents("from")


class StubCluster:
    """A cluster whose worker answers with a given report and file name."""

    def __init__(self, report, name):
        self._replies = {
            "execute_job": engine.to_json(JobResponse(0, report, file_sizes={name: 1})),
            "send_chunk": [b"x"],
        }

    def call_task(self, worker, task, *arguments):
        return self._replies.get(task)


@pytest.mark.parametrize("name", ["../stray", "a/../../stray", "..\\stray", "{here}/stray", ".burnish-files.json", ""])
def test_a_file_name_from_a_worker_cannot_leave_the_output_directory(name):
    report = burnish.run(create_recipe(evaluate=False))
    before = read_directory_contents(".")
    cluster, worker = StubCluster(report, name.format(here=Path.cwd())), WorkerInfo("w", "w", "w", "w")
    with pytest.raises(burnish.OutputError, match="refused"):
        remote_job.run_remote_job(cluster, worker, create_archive(evaluate=False), engine.Progress())
    assert read_directory_contents(".") == before


def test_images_go_with_their_labels_and_classes_and_nothing_else():
    create_files("photos/labels.csv", "photos/notes.doc", "names/classes.txt", "secret.env", "photos/cats/1.png")
    Image.new("RGB", (4, 4)).save("photos/cats/1.png")
    archive = create_archive(data={"path": "photos", "classes": "names/classes.txt"})
    names = {"model.onnx", "photos/cats/1.png", "photos/labels.csv", "names/classes.txt"}
    assert set(archive.files) == {f"in/0/{name}" for name in names}
    assert str(Path.cwd()) not in archive.request.recipe


def test_text_goes_with_its_tokenizer():
    create_files("lines.txt", "tokenizer/tokenizer.json", "tokenizer/pytorch_model.bin")
    archive = create_archive(data={"path": "lines.txt", "tokenizer": "tokenizer"})
    assert set(archive.files) == {"in/0/model.onnx", "in/0/lines.txt", "in/0/tokenizer/tokenizer.json"}


def test_the_default_tokenizer_is_uploaded_beside_the_model():
    create_files("lines.txt", "tokenizer.json")
    assert set(create_archive(data="lines.txt").files) == {"in/0/model.onnx", "in/0/lines.txt", "in/0/tokenizer.json"}


def test_a_loader_is_uploaded_with_only_the_files_that_it_imports():
    create_files(
        "code/load.py", "code/helper.py", "code/kit/__init__.py", "code/kit/deep/part.py", "code/venv/lib/big.py"
    )
    create_files("code/credentials.py", "code/kit/unused.py", "code/kit/deep/sibling.py", "code/by_name.py")
    Path("code/load.py").write_text(
        "import importlib, json, numpy\n"
        "importlib.import_module('by_name')\n"
        "def feeds():\n    import helper\n"
        "if __name__ == '__main__':\n    import credentials\n"
    )
    Path("code/helper.py").write_text("from kit.deep.part import load")
    Path("code/kit/deep/part.py").write_text("from . import sibling")
    names = {"load.py", "helper.py", "by_name.py", "kit/__init__.py", "kit/deep/part.py", "kit/deep/sibling.py"}
    assert set(create_archive(data="code/load.py:feeds").files) == {
        "in/0/model.onnx",
        *(f"in/0/code/{n}" for n in names),
    }


def test_only_a_job_that_runs_on_its_target_needs_it():
    assert create_archive(target="cuda").requirements.runs_on_target
    assert not create_archive(target="cuda", simulate=True).requirements.runs_on_target
    unverified = create_archive(target="tensorrt-rtx", passes=["compile"], evaluate=False)
    assert (unverified.requirements.runs_on_target, unverified.requirements.compiles) == (False, True)
    assert list(unverified.files) == ["in/0/model.onnx"]


def test_a_missing_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = invoke_cli("run", write_recipe(), "--scheduler", "tcp://127.0.0.1:1")
    assert result.exit_code == 3
    assert "pip install distributed" in result.stderr


def test_an_internal_error_in_one_job_does_not_stop_the_next(monkeypatch):
    from burnish.engine import pipeline

    run_job = pipeline.run_job
    monkeypatch.setattr(
        pipeline, "run_job", lambda r, *rest, **keys: run_job(r, *rest, **keys) if r.name == "b" else 1 / 0
    )
    batch = burnish.run_all([create_recipe(name=name, evaluate=False) for name in "ab"])
    assert [result.exit_code for result in batch.jobs] == [2, 0]
    assert "ZeroDivisionError" in json.loads(engine.to_json(batch))["jobs"][0]["error"]

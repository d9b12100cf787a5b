import errno
import os
import tempfile
import threading
from pathlib import Path

import pytest

from burnish import OutputError
from burnish.engine.output import atomic_directory
from burnish.engine.output.atomic_directory import MANIFEST_FILE, AtomicOutputDirectory
from support.engine import read_directory_contents
from support.errors import raises_code

FIRST = {"model.onnx": b"one", "report.json": b"1", "case/a.pb": b"a"}
SECOND = {"model.onnx": b"two", "report.json": b"2", "extra.txt": b"e"}


class Killed(BaseException):
    pass


def publish_files(files, path="out", inputs=()):
    with AtomicOutputDirectory(Path(path), inputs).begin_transaction() as directory:
        for name, content in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content)


def read_published(path="out"):
    return {
        name.replace(os.sep, "/"): content
        for name, content in read_directory_contents(path).items()
        if name != MANIFEST_FILE
    }


@pytest.fixture(params=["swapped", "file by file"])
def publication_method(request, monkeypatch):
    if request.param != "swapped":
        monkeypatch.setattr(atomic_directory, "_exchange_directories", lambda first, second: False)


def test_a_second_run_replaces_the_first_and_leaves_the_users_files(publication_method):
    publish_files(FIRST)
    Path("out/notes.txt").write_bytes(b"mine")
    publish_files(SECOND)
    assert read_published() == SECOND | {"notes.txt": b"mine"}
    assert [entry.name for entry in Path().iterdir()] == ["out"] and not Path("out/case").exists()


def test_the_working_directory_and_its_subdirectories_are_preserved():
    Path("mine").mkdir()
    Path("mine/a").write_bytes(b"mine")
    publish_files(FIRST, ".")
    publish_files(SECOND, ".")
    assert read_published(".") == SECOND | {"mine/a": b"mine"}


@pytest.mark.parametrize("earlier_run", [False, True])
def test_a_file_that_is_not_as_burnish_wrote_it_is_never_replaced(earlier_run):
    publish_files(FIRST if earlier_run else {})
    Path("out/model.onnx").write_bytes(b"edited")
    with raises_code("user_file", OutputError, "model.onnx"):
        AtomicOutputDirectory(Path("out")).check_writable(["model.onnx"])
    with pytest.raises(OutputError):
        publish_files(SECOND)
    assert Path("out/model.onnx").read_bytes() == b"edited"


def test_an_input_of_the_run_is_neither_replaced_nor_removed():
    publish_files(FIRST)
    with raises_code("is_input", OutputError, "model.onnx"):
        AtomicOutputDirectory(Path("out"), [Path("out/model.onnx")]).check_writable(["model.onnx"])
    publish_files(SECOND, inputs=[Path("out/case/a.pb")])
    assert read_published() == SECOND | {"case/a.pb": b"a"}


def test_a_file_in_the_output_path_is_named():
    Path("out").touch()
    with raises_code("not_a_directory", OutputError, "out"):
        AtomicOutputDirectory(Path("out/run")).check_writable(["model.onnx"])


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_leaves_the_earlier_output(failure):
    publish_files(FIRST)
    with (
        pytest.raises((OutputError, KeyboardInterrupt)),
        AtomicOutputDirectory(Path("out")).begin_transaction() as directory,
    ):
        (directory / "model.onnx").write_bytes(b"half")
        raise failure
    assert read_published() == FIRST and [entry.name for entry in Path().iterdir()] == ["out"]


@pytest.mark.parametrize("moves", range(8))
def test_a_kill_between_any_two_moves_is_undone_by_the_next_run(moves, monkeypatch):
    publish_files(FIRST)
    move, left = atomic_directory._move_file, [moves]

    def dying_move(source, destination):
        if left[0] == 0:
            # A killed process cleans nothing up.
            patch.setattr(AtomicOutputDirectory, "_recover_transaction", lambda self: None)
            raise Killed
        left[0] -= 1
        move(source, destination)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(atomic_directory, "_exchange_directories", lambda first, second: False)
        patch.setattr(atomic_directory, "_move_file", dying_move)
        publish_files(SECOND)
    assert not Path("out/report.json").exists() or moves == 0
    AtomicOutputDirectory(Path("out")).check_writable(SECOND)
    assert read_published() == FIRST


def test_two_runs_into_one_directory_leave_one_complete_output(publication_method):
    threads = [threading.Thread(target=publish_files, args=(files,)) for files in (FIRST, SECOND) * 3]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert read_published() in (FIRST, SECOND)


def test_a_manifest_cannot_name_files_elsewhere():
    publish_files(FIRST)
    Path("precious").write_bytes(b"one")
    manifest = Path("out", MANIFEST_FILE)
    manifest.write_text(manifest.read_text().replace("model.onnx", "../precious"))
    AtomicOutputDirectory(Path("out")).remove_output()
    assert Path("precious").exists()


def test_a_file_created_just_before_the_swap_is_kept(monkeypatch):
    publish_files(FIRST)
    exchange = atomic_directory._exchange_directories

    def write_then_exchange(first, second):
        Path("out/prediction.txt").write_bytes(b"mine")
        return exchange(first, second)

    monkeypatch.setattr(atomic_directory, "_exchange_directories", write_then_exchange)
    publish_files(SECOND)
    assert read_published() == SECOND | {"prediction.txt": b"mine"}
    assert [entry.name for entry in Path().iterdir()] == ["out"]


def test_the_lock_excludes_a_run_with_another_temporary_directory(monkeypatch, tmp_path_factory):
    other_run = threading.Thread(target=publish_files, args=(SECOND,))
    with AtomicOutputDirectory(Path("out")).begin_transaction() as directory:
        (directory / "model.onnx").write_bytes(b"one")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("other")))
        other_run.start()
        other_run.join(0.3)
        assert (directory / "model.onnx").read_bytes() == b"one"
    other_run.join()
    assert read_published() == SECOND

import ml_dtypes
import numpy as np
import onnx
import pytest

from burnish.engine.data import feeds
from burnish.engine.data.discovery import list_data_files
from burnish.engine.data.sources import open_feeds
from burnish.engine.data.spec import DataSpec
from burnish.engine.support.errors import DataError, RecipeError
from burnish.engine.support.plugin_loader import load_symbol, split_symbol_reference
from support.data import create_model_with_inputs, get_labels_by_sample, open_test_data, write_npz_file
from support.models import random_normal, to_ir


def test_each_file_of_a_directory_is_a_feed_of_its_own_shape(tmp_path):
    for number, length in ((10, 5), (2, 7)):
        write_npz_file(tmp_path / "set" / f"{number}.npz", x=random_normal(0, 2, length), labels=[number, 0])
    (tmp_path / "set" / "._2.npz").write_bytes(b"resource fork")
    data = open_test_data("float[batch,length] x", tmp_path, path=tmp_path / "set")
    assert get_labels_by_sample(data) == {"2.npz[0]": 2, "2.npz[1]": 0, "10.npz[0]": 10, "10.npz[1]": 0}
    assert data.description.endswith("x float32[2, 5..7]")
    capped = open_test_data("float[batch,length] x", tmp_path, path=tmp_path / "set", samples=3)
    assert (capped.sample_count, capped[1].sample_names, capped[1].labels) == (3, ("10.npz[0]",), (10,))


def test_a_bad_file_late_in_a_directory_is_found_at_once(tmp_path):
    write_npz_file(tmp_path / "set" / "a.npz", x=random_normal(0, 1, 3))
    write_npz_file(tmp_path / "set" / "z.npz", x=random_normal(0, 3))
    with pytest.raises(DataError, match=r"z\.npz: 'x' has shape \[3\].*Add the batch axis"):
        open_test_data("float[batch,3] x", tmp_path, path=tmp_path / "set")


def write_tensor(path, array, name=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(onnx.numpy_helper.from_array(array, name).SerializeToString())


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("float", random_normal(0, 2, 3)),
        ("float", random_normal(0, 0, 3)),
        ("bfloat16", random_normal(0, 2, 3).astype(ml_dtypes.bfloat16)),
        ("string", np.array([["é", "", "c"]], object)),
    ],
)
def test_the_test_data_layout_gives_inputs_and_expected_outputs(tmp_path, kind, array):
    case = tmp_path / "case"
    for number in (0, 1):
        write_tensor(case / f"test_data_set_{number}" / "input_0.pb", array)
        write_tensor(case / f"test_data_set_{number}" / "output_0.pb", np.float32([number]))
        write_tensor(case / f"test_data_set_{number}" / "actual_output_0.pb", np.float32([9]))
    (case / "model.onnx").write_bytes(b"")
    data = open_test_data(f"{kind}[N,3] x", tmp_path, path=case)
    assert data[1].feed["x"].dtype == array.dtype
    np.testing.assert_array_equal(data[1].feed["x"], array)
    assert [batch.expected_outputs["y"].item() for batch in data] == [0, 1]
    assert [file.name for file in list_data_files(DataSpec(path=case))] == ["input_0.pb", "output_0.pb"] * 2


def test_a_name_in_a_tensor_file_overrides_its_position(tmp_path):
    directory = tmp_path / "test_data_set_0"
    write_tensor(directory / "input_0.pb", np.float32([2]), "b")
    write_tensor(directory / "input_1.pb", np.float32([1]), "a")
    batch = open_test_data("float[1] a, float[1] b", tmp_path, path=directory)[0]
    assert (batch.feed["a"], batch.feed["b"], batch.expected_outputs) == (1, 2, None)
    (directory / "input_1.pb").write_bytes(b"\xff\xff")
    with pytest.raises(DataError, match=r"input_1\.pb is damaged"):
        open_test_data("float[1] a, float[1] b", tmp_path, path=directory)
    (directory / "input_0.pb").unlink()
    with pytest.raises(DataError, match=r"no input_0\.pb"):
        open_test_data("float[1] a, float[1] b", tmp_path, path=directory)


def write_loader(tmp_path, *lines):
    (tmp_path / "loader.py").write_text("\n".join(["import numpy as np", "def feeds():", *lines]))
    return tmp_path / "loader.py:feeds"


def test_a_loader_runs_once_and_its_feeds_stay_as_they_were_yielded(tmp_path):
    path = write_loader(
        tmp_path,
        "    buffer = np.zeros((1, 2))",
        "    while True:",
        "        buffer += 1",
        "        yield {'x': buffer, 'speed': 1}, int(buffer[0, 0])",
    )
    data = open_test_data("float[N,2] x, float speed", tmp_path, path=path, samples=3)
    assert [data[index].feed["x"][0, 0] for index in (2, 0, 2)] == [3, 1, 3]
    assert list(get_labels_by_sample(data).values()) == [1, 2, 3]
    assert list_data_files(DataSpec(path=path)) == [tmp_path / "loader.py"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["    yield {'x': np.zeros((1, 2))}", "    1 / 0"], r"loader\.py, line 4: ZeroDivisionError"),
        (["    return None"], "must yield feeds"),
        (["    return []"], "no samples"),
        (["    yield 'text'"], "feed 0 is of type str"),
        (["    yield np.zeros((1, 2)), 1", "    yield np.zeros((1, 2))"], "feed 1 has no labels"),
        (["    yield np.zeros((3, 2)), 1"], "1 labels for 3 samples"),
        (["    while True: yield np.zeros((1, 2))"], "Set `data.samples`"),
    ],
)
def test_a_faulty_loader_is_explained(tmp_path, monkeypatch, lines, message):
    monkeypatch.setattr(feeds, "MAX_BUFFERED_FEEDS", 20)
    with pytest.raises(DataError, match=message):
        open_test_data("float[N,2] x", tmp_path, path=write_loader(tmp_path, *lines))


def test_python_gives_one_feed_or_many(tmp_path):
    model = to_ir(create_model_with_inputs("float[2,3] x"))
    assert open_feeds({"x": random_normal(0, 2, 3)}, model, tmp_path).sample_count == 2
    data = open_feeds(
        iter([({"x": random_normal(0, 2, 3)}, [4, 5]), ({"x": random_normal(1, 1, 3)}, 6)]), model, tmp_path
    )
    assert (data.sample_count, data[1].row_count, data[1].labels) == (3, 2, (6,))


def test_a_sequence_input_takes_a_list(tmp_path):
    data = open_feeds({"x": [np.zeros(2), np.ones(3)]}, to_ir(create_model_with_inputs("seq(float[n]) x")), tmp_path)
    assert [(part.dtype, part.size) for part in data[0].feed["x"]] == [(np.float32, 2), (np.float32, 3)]


def test_none_leaves_an_optional_input_out(tmp_path):
    model = to_ir(create_model_with_inputs("float[2] x, optional(float[2]) extra"))
    assert list(open_feeds({"x": [1, 2], "extra": None}, model, tmp_path)[0].feed) == ["x"]


def test_a_reference_may_begin_with_a_drive_letter():
    file, name = split_symbol_reference(r"C:\my data\loader.py:feeds")
    assert (str(file), name) == (r"C:\my data\loader.py", "feeds")
    with pytest.raises(RecipeError, match=r"file\.py:name"):
        split_symbol_reference(r"C:\my data\loader.py")


def test_users_code_imports_its_siblings_and_is_run_again_only_after_an_edit(tmp_path):
    (tmp_path / "burnish_test_sibling.py").write_text("ANSWER = 42")
    file = tmp_path / "json.py"
    file.write_text("import json\nfrom burnish_test_sibling import ANSWER\nvalue = [json.dumps(ANSWER)]")
    first = load_symbol(f"{file}:value")
    assert first == ["42"]
    assert load_symbol(f"{file}:value") is first
    file.write_text("value = 7")
    assert load_symbol(f"{file}:value") == 7


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "Cannot read"),
        ("x = 1\ndef f(:", r"code\.py, line 2: SyntaxError"),
        ("\nimport no_such_module", r"code\.py, line 2: ModuleNotFoundError"),
        ("raise SystemExit(0)", "line 1: SystemExit"),
        ("def feed(): pass", "defines no 'feeds'. It defines: feed"),
    ],
)
def test_a_fault_in_users_code_names_its_line(tmp_path, source, message):
    if source:
        (tmp_path / "code.py").write_text(source)
    with pytest.raises(RecipeError, match=message):
        load_symbol(f"{tmp_path / 'code.py'}:feeds")

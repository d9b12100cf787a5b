import pytest

from burnish.engine.support.errors import DataError
from support.data import get_labels_by_sample, open_test_data, save_image, write_npz_file
from support.errors import raises_code
from support.models import random_normal

RGB = "float[batch,3,8,8] x"


def read_table_labels(tmp_path, table, names=("a.png", "b é.png"), classes=None):
    directory = tmp_path / "set"
    for name in names:
        save_image(directory / name)
    (directory / "Labels.CSV").write_bytes(table if isinstance(table, bytes) else table.encode())
    if classes:
        (tmp_path / "classes.txt").write_text(classes, encoding="utf-8")
    data = open_test_data(RGB, tmp_path, path=directory, classes=tmp_path / "classes.txt" if classes else None)
    return list(get_labels_by_sample(data).values())


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na.png,7\nb é.png,2\n",
        "b é.png,2\na.png,7",
        "\ufeffFILE;LABEL\r\nA.PNG;7,0\r\n\r\nb é.png;2,0\r\n;\r\n",
        "sep=\t\nMy labels\n\nlabel\tfile\n7\ta.png\n2\tb e\u0301.png\n",
        ',file,class_name,label,score\n0,a.png,"x, y",7,0.5\n1,b é.png,z,2,0.1\n',
        'a.png 7\n"b é.png" 2\n',
        "image, digit\nC:\\set\\a.png, 7.0\n./b é.png, 2.0\nabsent.png, 1\n",
        "a.png,7.000000000000000000e+00\nb é.png,2E+00\n",
        "id,label\na,7\nb é,2\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, table):
    assert read_table_labels(tmp_path, table) == [7, 2]


def test_labels_are_not_taken_for_the_names_of_numbered_files(tmp_path):
    assert read_table_labels(tmp_path, "2,0.png\n0,1.png\n1,2.png\n", ("0.png", "1.png", "2.png")) == [2, 0, 1]


def test_files_of_one_name_are_distinguished_by_their_directories(tmp_path):
    assert read_table_labels(tmp_path, "z/1.png,5\ny\\1.png,3\nx/1.png,4\n", ("x/1.png", "y/1.png")) == [4, 3]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, [1, 0]),
        ("\ufeffdog\r\nbird\r\n Cat \r\n\r\n", [0, 2]),
        ("bird\n\ncat\n \ndog\n\n", [4, 2]),
        ("\ncat\ndog\n", [2, 1]),
        ("\n\n".join(["cat", "dog", *"abcdefgh"]), [1, 0]),
        ("2: cat\n\n0: bird\n1: dog\n", [1, 2]),
        ("2: cat\n0: bird\n1: dog\n", [1, 2]),
        ("bird\ncat, tabby\ndog, hound\n", [2, 1]),
    ],
)
def test_names_become_numbers_by_a_classes_file_or_sorted_order(tmp_path, classes, expected):
    assert read_table_labels(tmp_path, "a.png,dog\nb é.png,cat\n", classes=classes) == expected


@pytest.mark.parametrize(
    ("table", "classes", "message"),
    [
        ("file,label\na.png,7\n", None, "no row for b é.png"),
        ("x.png,7\n", None, "lists no file of"),
        ("a.png,7\nb é.png,2\na.png,3\n", None, "lines 1 and 3: a.png has two labels"),
        ("a.png,7\nb é.png,\n", None, "line 2 has no label"),
        ("a.png,7\nb é.png,N/A\n", None, "line 2: 'N/A' is not a class index"),
        ("a.png,7\nb é.png,-1\n", None, "'-1' is not a class index"),
        ("a.png,7\nb é.png,1.000\n", None, "'1.000' is not a class index"),
        ("file,label\na.png,7\nb é.png,1,000\n", None, "line 3 has more cells"),
        ("a.png,7,1\nb é.png,2,1\n", None, "label column"),
        ("a.png,7\nb é.png,2\n".encode("utf-16"), None, "not UTF-8"),
        ("a.png,dog\nb é.png,cow\n", "cat\ndog\n", "line 2: the class 'cow' is not in"),
        ("a.png,dog\nb é.png,cat\n", "cat\ndog\ndog\n", "'dog' is duplicated"),
        ("a.png,a\nb é.png,b\n", "\n".join(["Classes", *"abcdefghij"]), "11 lines, but the model has 10"),
    ],
)
def test_a_invalid_table_is_refused_with_its_line(tmp_path, table, classes, message):
    with pytest.raises(DataError, match=message):
        read_table_labels(tmp_path, table, classes=classes)


@pytest.mark.parametrize(("directorys", "expected"), [(("10", "2"), [2, 10]), (("b10", "b2"), [1, 0])])
def test_subdirectories_are_numbers_as_they_are_or_else_sorted(tmp_path, directorys, expected):
    for directory in directorys:
        save_image(tmp_path / "set" / directory / "a.png")
    assert list(get_labels_by_sample(open_test_data(RGB, tmp_path, path=tmp_path / "set")).values()) == expected


@pytest.mark.parametrize("table", ["7\n2\n", "\nlabel\n7\n\n2\n", 'Report\ntext;Label\n"a; b";7\nc, d;2\n'])
def test_labels_for_rows_come_in_order(tmp_path, table):
    (tmp_path / "labels.csv").write_text(table)
    path = write_npz_file(tmp_path / "d.npz", x=random_normal(0, 2, 3))
    assert get_labels_by_sample(
        open_test_data("float[N,3] x", tmp_path, path=path, labels=tmp_path / "labels.csv")
    ) == {"row 0": 7, "row 1": 2}


def test_blank_lines_do_not_shift_labels(tmp_path):
    labels_path, text_path = tmp_path / "labels.txt", tmp_path / "lines.txt"
    text_path.write_text("one\n\nthree\nfour\n")
    labels_path.write_text("1\n\n3\n4\n")
    dataset = open_test_data("string[N] x", tmp_path, path=text_path, labels=labels_path)
    assert get_labels_by_sample(dataset) == {"line 1": 1, "line 3": 3, "line 4": 4}
    labels_path.write_text("1\n2\n\n4\n")
    with pytest.raises(DataError, match="line 2 would label line 3"):
        open_test_data("string[N] x", tmp_path, path=text_path, labels=labels_path)
    with raises_code("label_count_mismatch", DataError, r"3 labels"):
        open_test_data(
            "float[N,3] x",
            tmp_path,
            path=write_npz_file(tmp_path / "d.npz", x=random_normal(0, 4, 3)),
            labels=labels_path,
        )

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from burnish.engine.support.errors import DataError
from support.data import create_model_with_inputs, get_labels_by_sample, open_test_data, write_npz_file
from support.errors import raises_code
from support.models import parse_model, random_normal


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_samples_are_split_along_the_first_axis(tmp_path, save, order):
    x = random_normal(0, 5, 3)
    save(tmp_path / "données 数据.npz", x=np.array(x, order=order), labels=np.arange(5))
    data = open_test_data("float[batch,3] x", tmp_path, path=tmp_path / "données 数据.npz", batch_size=2)
    assert [batch.row_count for batch in data] == [2, 2, 1]
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in data]), x)
    assert get_labels_by_sample(data) == {f"row {row}": row for row in range(5)}
    assert data.description == "5 labelled samples in 3 batches from données 数据.npz: x float32[1..2, 3]"


@pytest.mark.parametrize(("inputs", "fixed"), [("float[4,3] x", {}), ("float[batch,3] x", {"batch": 4})])
def test_the_last_batch_of_a_fixed_size_is_padded(tmp_path, inputs, fixed):
    x = random_normal(0, 6, 3)
    last = open_test_data(inputs, tmp_path, path=write_npz_file(tmp_path / "d.npz", x=x), fixed=fixed)[1]
    assert (last.row_count, last.sample_names) == (4, ("row 4", "row 5"))
    np.testing.assert_array_equal(last.feed["x"], x[[4, 5, 5, 5]])


def test_an_unnamed_array_goes_to_the_only_input(tmp_path):
    np.save(tmp_path / "x.npy", random_normal(0, 4, 3))
    np.save(tmp_path / "y.npy", np.eye(4)[[2, 0, 1, 3]])
    data = open_test_data("float[N,3] x", tmp_path, path=tmp_path / "x.npy", labels=tmp_path / "y.npy", samples=3)
    assert list(get_labels_by_sample(data).values()) == [2, 0, 1]
    with raises_code("unnamed_array", DataError):
        open_test_data("float[N,3] x, float[N,3] z", tmp_path, path=tmp_path / "x.npy")


def test_settings_scalars_and_defaults_go_with_every_batch(tmp_path):
    model = create_model_with_inputs(
        "float[batch,2] x, float[3] scales, bool pick, float[2] gain", gain=random_normal(0, 2)
    )
    path = write_npz_file(
        tmp_path / "d.npz", x=random_normal(0, 3, 2), scales=[1.0, 2.0, 3.0], pick=True, gain=[5.0, 6.0]
    )
    data = open_test_data(model, tmp_path, path=path)
    assert len(data) == 3
    feed = data[2].feed
    assert (feed["scales"].tolist(), feed["pick"].shape, feed["gain"].tolist()) == ([1, 2, 3], (), [5, 6])


def test_arrays_with_one_more_axis_hold_a_feed_in_each_row(tmp_path):
    x = random_normal(0, 5, 8)
    data = open_test_data(
        "float[8] x, float step", tmp_path, path=write_npz_file(tmp_path / "d.npz", x=x, step=np.arange(5.0))
    )
    assert (len(data), data[3].row_count, data[3].feed["step"]) == (5, None, 3)
    np.testing.assert_array_equal(data[3].feed["x"], x[3])


@pytest.mark.parametrize("inputs", ["float[4,8] x, float[8,2] w", "float[n,8] x, float[m,2] w"])
def test_arrays_that_cannot_be_split_but_fit_are_one_feed(tmp_path, inputs):
    data = open_test_data(
        inputs, tmp_path, path=write_npz_file(tmp_path / "d.npz", x=random_normal(0, 4, 8), w=random_normal(1, 8, 2))
    )
    assert (data.sample_count, data[0].row_count, data[0].feed["x"].shape) == (1, None, (4, 8))


@pytest.mark.parametrize(
    ("inputs", "shape", "hint"),
    [("float[N] x", (16,), 0), ("float[time,3] x", (6, 3), 0), ("float[a,batch,3] x", (6, 2, 3), 1)],
)
def test_an_axis_that_may_be_time_is_ambiguous(tmp_path, inputs, shape, hint):
    path = write_npz_file(tmp_path / "d.npz", x=random_normal(0, *shape))
    with pytest.raises(DataError, match=f"batch_axis: {hint}"):
        open_test_data(inputs, tmp_path, path=path)
    assert open_test_data(inputs, tmp_path, path=path, batch_axis="none")[0].feed["x"].shape == shape
    assert len(open_test_data(inputs, tmp_path, path=path, batch_axis=hint)) == shape[hint]


def test_an_input_of_no_declared_shape_is_split_along_the_axis_that_the_recipe_names(tmp_path):
    model, x = create_model_with_inputs("float[] x, float[] gain"), random_normal(0, 5, 3)
    path = write_npz_file(tmp_path / "set" / "d.npz", x=x, gain=2.0, labels=np.arange(5))
    last = open_test_data(model, tmp_path, path=path, batch_axis=0, batch_size=3)[1]
    assert (last.labels, last.feed["gain"]) == ((3, 4), 2)
    np.testing.assert_array_equal(last.feed["x"], x[3:])
    assert open_test_data(model, tmp_path, path=path.parent, batch_axis=0).sample_count == 5
    assert open_test_data(model, tmp_path, path=path, labels="none").sample_count == 1


def test_the_first_axis_of_a_recurrent_layer_is_not_taken_for_a_batch(tmp_path):
    text = "g (float[?,1,3] x) => (float[?,1,1,2] y) { y = RNN <hidden_size = 2> (x, w, r) }"
    model = parse_model(text, w=random_normal(0, 1, 2, 3), r=random_normal(1, 1, 2, 2))
    with raises_code("ambiguous_batch_axis", DataError):
        open_test_data(model, tmp_path, path=write_npz_file(tmp_path / "d.npz", x=random_normal(0, 6, 1, 3)))


def test_an_axis_that_is_named_as_features_elsewhere_is_not_split(tmp_path):
    path = write_npz_file(tmp_path / "d.npz", a=random_normal(0, 3, 3), b=random_normal(1, 3, 2))
    feed = open_test_data("float[M,K] a, float[K,2] b", tmp_path, path=path)[0].feed
    assert (feed["a"].shape, feed["b"].shape) == ((1, 3), (3, 2))


def test_each_input_is_split_along_its_own_batch_axis(tmp_path):
    path = write_npz_file(tmp_path / "d.npz", x=random_normal(0, 6, 4, 3), lengths=np.arange(4))
    batch = open_test_data(
        "float[time,batch,3] x, int64[batch] lengths", tmp_path, path=path, batch_axis=1, batch_size=2
    )[1]
    assert (batch.batch_axis, batch.feed["x"].shape, batch.feed["lengths"].tolist()) == (1, (6, 2, 3), [2, 3])


@pytest.mark.parametrize(
    ("kind", "array", "wanted"),
    [
        ("float", np.array([0.1, 2], np.float64), np.float32),
        ("float", np.array([0.5, 2], ">f4"), np.float32),
        ("int64", np.array([1, 2], np.int32), np.int64),
        ("int32", np.array([1, 2], np.int64), np.int32),
        ("bool", np.array([1, 0]), np.bool_),
        ("bfloat16", np.array([1, 2], ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        ("string", np.array(["é", "b"]), object),
    ],
)
def test_safe_conversions_are_made(tmp_path, kind, array, wanted):
    fed = open_test_data(f"{kind}[batch,2] x", tmp_path, path=write_npz_file(tmp_path / "d.npz", x=array[None]))[
        0
    ].feed["x"]
    assert fed.dtype == wanted
    np.testing.assert_array_equal(fed[0], array.astype(wanted))


@pytest.mark.parametrize(
    ("inputs", "arrays", "message"),
    [
        ("float[N,3] image", {"imgae": random_normal(0, 2, 3)}, r"'imgae' is not an input.*Did you mean 'image'"),
        ("float[N,3] x, float[N] z", {"x": random_normal(0, 2, 3)}, r"lacks the input z float32\[N\]"),
        ("float[N,3] x", {"x": random_normal(0, 2, 4)}, r"'x' has shape \[2, 4\], but the model takes \[N, 3\]"),
        ("float[4,3] x", {"x": random_normal(0, 4, 5)}, r"'x' has shape \[4, 5\], but the model takes \[4, 3\]"),
        ("float[N,3,8,8] x", {"x": random_normal(0, 2, 8, 8, 3)}, "Move the channels"),
        (
            "float[N,3] x, float[N,3] z",
            {"x": random_normal(0, 2, 3), "z": random_normal(0, 5, 3)},
            "'x' has 2, 'z' has 5",
        ),
        ("float[N,3] x", {"x": np.zeros((2, 3), np.uint8)}, "type uint8, but the model takes float32"),
        ("int64[N,3] x", {"x": random_normal(0, 2, 3)}, "type float32, but the model takes int64"),
        ("float[N,1] x", {"x": np.array([["a"]])}, "type text"),
        ("string[N,1] x", {"x": np.array([[b"\xff"]])}, "UTF-8"),
        ("int32[N,1] x", {"x": np.array([[1], [1 << 40], [1]])}, "1099511627776"),
        ("float16[N,1] x", {"x": np.array([[1], [1e6], [1]])}, "1000000.0.*float16"),
        ("float[N,3] x", {"x": random_normal(0, 0, 3)}, "no samples"),
        ("float[N,3] x", {"x": np.array([{}], object)}, "Python objects"),
        ("float[N,3] x", {"x": random_normal(0, 2, 3), "labels": [1]}, "1 labels, but d.npz has 2 samples"),
        ("float[N,3] x", {"x": random_normal(0, 2, 3), "labels": [1, 0.5]}, "label 0.5"),
    ],
)
def test_data_that_does_not_fit_is_refused_when_it_is_opened(tmp_path, inputs, arrays, message):
    with pytest.raises(DataError, match=rf"d\.npz.*{message}"):
        open_test_data(inputs, tmp_path, path=write_npz_file(tmp_path / "d.npz", **arrays))


def test_a_batch_size_that_the_model_cannot_take_is_refused(tmp_path):
    with raises_code("batch_size_mismatch", DataError, r"batch of 1"):
        open_test_data(
            "float[1,3] x", tmp_path, path=write_npz_file(tmp_path / "d.npz", x=random_normal(0, 4, 3)), batch_size=4
        )


@pytest.mark.parametrize(
    ("content", "code"),
    [(None, "data_not_found"), (b"", "not_numpy"), (b"version https://git-lfs.github.com/spec/v1", "lfs_pointer")],
)
def test_a_file_that_is_not_data_is_named(tmp_path, content, code):
    if content is not None:
        (tmp_path / "d.npz").write_bytes(content)
    with raises_code(code, DataError, r"d\.npz"):
        open_test_data("float[N,3] x", tmp_path, path=tmp_path / "d.npz")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(position=st.floats(0, 0.999), byte=st.none() | st.integers(0, 255), packed=st.booleans())
def test_a_damaged_file_gives_data_or_a_data_error(tmp_path, position, byte, packed):
    path = tmp_path / "d.npz"
    (np.savez_compressed if packed else np.savez)(path, x=random_normal(0, 2, 3))
    content = bytearray(path.read_bytes())
    at = int(position * len(content))
    path.write_bytes(content[:at] if byte is None else content[:at] + bytes([byte]) + content[at + 1 :])
    try:
        batches = list(open_test_data("float[N,3] x", tmp_path, path=path))
    except DataError as error:
        assert "d.npz" in str(error)
    else:
        assert {batch.feed["x"].shape for batch in batches} == {(1, 3)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_is_never_held_whole(tmp_path, save):
    x = np.zeros((128, 1 << 15))
    save(tmp_path / "d.npz", x=x)
    tracemalloc.start()
    count = sum(1 for _ in open_test_data("float[N,32768] x", tmp_path, path=tmp_path / "d.npz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 128
    assert peak < x.nbytes / 6

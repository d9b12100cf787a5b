import numpy as np
import pytest
from PIL import ExifTags, Image

from burnish.engine.data import images
from burnish.engine.data.discovery import list_data_files
from burnish.engine.data.spec import DataSpec, GenerateSpec, ImageSpec
from burnish.engine.support.errors import DataError
from support.data import RecordingProgress, get_labels_by_sample, open_test_data, save_image
from support.errors import raises_code

RGB = "float[batch,3,8,8] x"


def read_first_input(inputs, directory, **image):
    return open_test_data(inputs, directory, path=directory, image=ImageSpec(**image))[0].feed["x"]


def save_noise_image(path, width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def test_resize_crop_and_normalize(tmp_path):
    source = Image.fromarray(save_noise_image(tmp_path / "a.png", 40, 20))
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    expected = (np.asarray(source.resize((20, 10), Image.Resampling.BILINEAR))[1:9, 6:14] / 255 - mean) / std
    actual = read_first_input("float[batch,3,h,w] x", tmp_path, resize=10, crop=8, mean=mean, std=std)
    np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=1e-5)


def test_a_crop_alone_does_not_rescale(tmp_path):
    pixels = save_noise_image(tmp_path / "a.png", 12, 10)
    np.testing.assert_array_equal(read_first_input("uint8[1,h,w,3] x", tmp_path, crop=(4, 6))[0], pixels[3:7, 3:9])


@pytest.mark.parametrize(
    ("inputs", "options", "shape", "dtype", "first_pixel"),
    [
        ("uint8[N,4,6,3] x", {}, (1, 4, 6, 3), np.uint8, 200),
        ("uint8[4,6,3] x", {"channels": "bgr"}, (4, 6, 3), np.uint8, 50),
        ("float16[1,3,4,6] x", {}, (1, 3, 4, 6), np.float16, 200 / 255),
        ("float[N,1,4,6] x", {"scale": 1}, (1, 1, 4, 6), np.float32, 124),
        ("float[N,channels,height,width] x", {}, (1, 3, 8, 8), np.float32, 200 / 255),
    ],
)
def test_layout_type_and_size_come_from_the_model(tmp_path, inputs, options, shape, dtype, first_pixel):
    save_image(tmp_path / "a.png")
    array = read_first_input(inputs, tmp_path, **options)
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (shape, dtype, True)
    assert array.flat[0] == pytest.approx(first_pixel, abs=1e-3)


@pytest.mark.parametrize(
    ("fit", "column"), [("crop", [255] * 4), ("stretch", [0] * 4), ("letterbox", [114, 0, 0, 114])]
)
def test_fit_modes(tmp_path, fit, column):
    pixels = np.full((4, 8), 255, np.uint8)
    pixels[:, :2] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert (
        read_first_input("uint8[1,1,4,4] x", tmp_path, fit=fit, interpolation="nearest")[0, 0, :, 0].tolist() == column
    )


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.JPG", "L", 100, [100, 100, 100]),
        ("a.jpeg", "CMYK", (0, 255, 255, 0), [255, 0, 0]),
        ("a.PNG", "I;16", 257 * 100, [100, 100, 100]),
        ("a.tiff", "I;16", 65535, [255, 255, 255]),
        ("a.png", "RGBA", (0, 0, 0, 0), [255, 255, 255]),
        ("a.png", "LA", (0, 255), [0, 0, 0]),
        ("a.gif", "P", (10, 20, 30), [10, 20, 30]),
        ("a.bmp", "1", 1, [255, 255, 255]),
    ],
)
def test_every_kind_of_image_gives_what_a_viewer_shows(tmp_path, name, mode, colour, expected):
    save_image(tmp_path / name, colour, (16, 12), mode)
    np.testing.assert_allclose(read_first_input(RGB, tmp_path, scale=1)[0, :, 4, 4], expected, atol=1.5)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_a_photograph_is_turned_upright(tmp_path, name):
    pixels, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    pixels[:, :16], exif[ExifTags.Base.Orientation] = 255, 6
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    upright = read_first_input("uint8[1,1,h,w] x", tmp_path)[0, 0]
    np.testing.assert_allclose(upright, np.rot90(pixels, -1), atol=3)


def test_unrelated_files_are_ignored(tmp_path):
    directory = tmp_path / "фото 1"
    kept = [save_image(directory / "cat" / "1.png"), save_image(directory / "dog" / "1.png")]
    for stray in ("notes.txt", "cat/Thumbs.db", "cat/._1.png", ".cache/2.png", "__MACOSX/cat/1.png", "mean.npy"):
        (directory / stray).parent.mkdir(parents=True, exist_ok=True)
        (directory / stray).write_bytes(b"stray")
    assert list_data_files(DataSpec(path=directory)) == kept
    save_image(directory / "preview.png")
    listener = RecordingProgress()
    assert get_labels_by_sample(open_test_data(RGB, tmp_path, path=directory, progress=listener)) == {
        "cat/1.png": 0,
        "dog/1.png": 1,
    }
    assert "preview.png" in listener.messages[0]
    assert not open_test_data(RGB, tmp_path, path=directory, labels="none").labelled


def test_a_subset_of_a_directory_is_taken_from_all_its_classes_and_padded(tmp_path):
    for label in range(3):
        for number in range(4):
            save_image(tmp_path / "set" / str(label) / f"{number}.png")
    data = open_test_data("float[2,3,8,8] x", tmp_path, path=tmp_path / "set", samples=3)
    assert list(get_labels_by_sample(data).values()) == [0, 1, 2]
    assert (data[1].feed["x"].shape, data[1].image_paths) == ((2, 3, 8, 8), (tmp_path / "set" / "2" / "0.png",))


def test_an_image_is_decoded_once_until_the_buffer_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXEL_BUFFER_BYTES", 1)
    first, second = save_image(tmp_path / "a.png"), save_image(tmp_path / "b.png")
    data = open_test_data("uint8[1,8,8,3] x", tmp_path, path=tmp_path)
    assert [batch.feed["x"].flat[0] for batch in data] == [200, 200]
    save_image(first, (1, 1, 1))
    save_image(second, (1, 1, 1))
    assert [batch.feed["x"].flat[0] for batch in data] == [200, 1]


def test_other_inputs_follow_from_the_image_or_are_given(tmp_path):
    save_image(tmp_path / "a.png")
    inputs = "float[N,3,4,6] x, int64[N,2] orig_target_sizes, float threshold"
    with pytest.raises(DataError, match=r"data\.generate\.threshold"):
        open_test_data(inputs, tmp_path, path=tmp_path)
    feed = open_test_data(inputs, tmp_path, path=tmp_path, generate={"threshold": GenerateSpec(value=0.5)})[0].feed
    assert (feed["orig_target_sizes"].tolist(), feed["threshold"]) == ([[4, 6]], 0.5)


@pytest.mark.parametrize(
    ("inputs", "options", "code"),
    [
        (RGB, {"crop": 4}, "image_size_mismatch"),
        (RGB, {"resize": 4}, "resize_too_small"),
        ("float[N,8] x", {}, "no_image_input"),
        ("float[N,1,8,8] x", {"mean": (0.1, 0.2, 0.3)}, "channel_mismatch"),
        ("uint8[N,3,8,8] x", {"mean": 0.5}, "integer_pixels"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(tmp_path, inputs, options, code):
    save_image(tmp_path / "a.png")
    with raises_code(code, DataError):
        read_first_input(inputs, tmp_path, **options)


def test_a_mean_in_other_units_than_the_pixels_is_refused():
    with pytest.raises(ValueError, match="scale: 1"):
        ImageSpec(mean=(123.7, 116.3, 103.5))


def test_a_damaged_image_is_named(tmp_path):
    save_image(tmp_path / "a.png")
    (tmp_path / "z.jpg").write_bytes(b"<html>")
    with raises_code("not_an_image", DataError, r"z\.jpg"):
        read_first_input(RGB, tmp_path)
    save_noise_image(tmp_path / "z.jpg", 64, 64)
    (tmp_path / "z.jpg").write_bytes((tmp_path / "z.jpg").read_bytes()[:1500])
    with raises_code("unreadable_image", DataError, r"z\.jpg"):
        list(open_test_data(RGB, tmp_path, path=tmp_path))


@pytest.mark.parametrize("mode", ["F", "I"])
def test_pixels_of_no_known_range_are_refused(tmp_path, mode):
    save_image(tmp_path / "a.tiff", 200, mode=mode)
    with pytest.raises(DataError, match=r"a\.tiff.*no known range"):
        read_first_input(RGB, tmp_path)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF"])
def test_an_image_is_read_by_its_content_whatever_its_extension(tmp_path, kind):
    save_image(tmp_path / "a.jpg", format=kind)
    np.testing.assert_allclose(read_first_input(RGB, tmp_path, scale=1)[0, :, 4, 4], (200, 100, 50), atol=4)

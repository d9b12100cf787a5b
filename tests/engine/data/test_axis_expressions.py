import pytest

from burnish.engine.data.spec import ImageSpec
from burnish.engine.support.errors import DataError
from support.data import create_model_with_inputs, open_test_data, save_image
from support.errors import raises_code


def create_model(**shapes):
    model = create_model_with_inputs(
        ", ".join(f"float[{','.join('?' * len(dims))}] {name}" for name, dims in shapes.items())
    )
    for value in model.graph.input:
        for declaration, dim in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            setattr(declaration, "dim_value" if isinstance(dim, int) else "dim_param", dim)
    return model


IMAGE_MODEL = create_model(x=("batch", 3, "4*h", "32*w + 1"))


def get_shapes(dataset):
    return {name: array.shape for name, array in dataset[0].feed.items()}


@pytest.mark.parametrize(("axes", "height", "width"), [({}, 56, 7), ({"h": 2, "w": 1}, 2, 1), ({"h": 0}, 0, 7)])
def test_generated_inputs_agree_on_their_symbols(tmp_path, axes, height, width):
    model = create_model(skip=("batch", 8, "h", "w"), x=("batch", 3, "4*h", "32*w + 1"))
    expected = {"skip": (1, 8, height, width), "x": (1, 3, 4 * height, 32 * width + 1)}
    assert get_shapes(open_test_data(model, tmp_path, axes=axes)) == expected


@pytest.mark.parametrize(
    ("options", "expected"), [({}, (12, 33)), ({"axes": {"h": 2, "w": 2}}, (8, 65)), ({"preset": "clip"}, (224, 225))]
)
def test_images_are_resized_to_sizes_that_the_axes_accept(tmp_path, options, expected):
    save_image(tmp_path / "images" / "a.png", size=(30, 10))
    image = ImageSpec(preset=options.get("preset", "unit"))
    data = open_test_data(IMAGE_MODEL, tmp_path, path=tmp_path / "images", image=image, axes=options.get("axes", {}))
    assert get_shapes(data) == {"x": (1, 3, *expected)}


def test_image_size_that_the_axes_exclude_is_refused(tmp_path):
    with raises_code("image_size_mismatch", DataError, r"30x33.*4\*h"):
        open_test_data(IMAGE_MODEL, tmp_path, image=ImageSpec(size=(30, 33)))

"""Opening data for small models, for the tests of engine/data."""

import numpy as np
from PIL import Image

from burnish.engine.data.sources import open_data
from burnish.engine.data.spec import DataSpec
from burnish.engine.support.progress import Progress
from support.models import parse_model, to_ir


class RecordingProgress(Progress):
    def __init__(self):
        self.messages = []

    def log_message(self, text):
        self.messages.append(text)


def create_model_with_inputs(inputs, outputs="float[?,10] y", **initializers):
    """A model of which only the interface matters."""
    return parse_model(f"g ({inputs}) => ({outputs}) {{ y = Constant <value_float = 0.0> () }}", **initializers)


def open_test_data(
    model, temporary_directory, *, fixed=None, progress=None, lossy=False, model_location="", task=None, **options
):
    """`model` is a ModelProto, or the text of its inputs."""
    proto = create_model_with_inputs(model) if isinstance(model, str) else model
    return open_data(
        DataSpec(**options),
        to_ir(proto),
        temporary_directory / "scratch",
        progress or Progress(),
        fixed or {},
        lossy=lossy,
        model_location=model_location,
        task=task,
    )


def write_npz_file(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def save_image(path, colour=(200, 100, 50), size=(8, 8), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)
    return path


def get_labels_by_sample(dataset):
    return {name: label for batch in dataset for name, label in zip(batch.sample_names, batch.labels, strict=True)}

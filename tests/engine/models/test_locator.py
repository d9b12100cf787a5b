import sys

import pytest

from burnish.engine.models import locator
from burnish.engine.support.errors import ModelError
from burnish.engine.support.progress import Progress
from support.errors import raises_code


def create_directory(directory, *file_names):
    for name in file_names:
        (directory / name).write_text("{}")
    return str(directory)


def test_export_without_the_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with raises_code("export_extra_missing", ModelError, "pip install torch"):
        locator.locate_model(create_directory(tmp_path, "config.json", "model.safetensors"), Progress())


def test_pickled_weights_are_never_loaded(tmp_path):
    with raises_code("no_weights", ModelError, "safetensors"):
        locator.locate_model(create_directory(tmp_path, "config.json", "pytorch_model.bin"), Progress())


@pytest.mark.parametrize("file_names", [("config.json", "model.onnx"), ("model.onnx",)])
def test_directory_of_onnx_files_is_not_exported(tmp_path, file_names):
    assert locator.locate_model(create_directory(tmp_path, *file_names), Progress()) == tmp_path

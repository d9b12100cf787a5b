from importlib.resources import files

import numpy as np
import onnx

from support.data import open_test_data
from support.models import run_on_cpu


def test_the_demo_model_is_trained_and_has_something_for_each_pass(tmp_path):
    directory = files("burnish.recipes") / "demo"
    model = onnx.load(directory / "digits.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.ByteSize() < 1_000_000
    assert {"Conv", "BatchNormalization", "ConvTranspose"} <= {node.op_type for node in model.graph.node}
    (batch,) = open_test_data(model, tmp_path, path=directory / "digits.npz", batch_size=360)
    assert np.mean(run_on_cpu(model, batch.feed)["logits"].argmax(1) == batch.labels) > 0.97

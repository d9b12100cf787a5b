from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.support.errors import ModelError
from support.errors import raises_code
from support.export import export_in_test_process, torch  # noqa: F401
from support.models import run_on_cpu

FAST = {"latency": {"seconds": 0}, "export": {"opset": 17}}
"""At opset 17, a trace takes a fraction of the default exporter's time."""


class TwoInputModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout, self.head = torch.nn.Embedding(9, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2)

    def forward(self, tokens, offset):
        hidden = self.dropout(self.embedding(tokens)) + offset[:, None]
        return {"scores": self.head(hidden), "features": (hidden.mean(1), hidden.amax(1))}


class BranchingModel(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else -x


class RowLoopModel(torch.nn.Module):
    def forward(self, x):
        rows = torch.stack([x[index] * (index + 1) for index in range(int(x.shape[0]))])
        return rows, rows[rows > 0]


def create_convolutional_model():
    layers = (torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1))
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8, 4))


def describe_interface(model):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }


def test_module_goes_to_fp16_in_one_call_and_is_left_unchanged(capfd):
    module = create_convolutional_model()
    feeds = (torch.randn(1, 3, 8, 8, requires_grad=True) for _ in range(8))
    result = burnish.apply(module, ["fp16"], feeds=feeds, latency={"seconds": 0})
    assert (result.report.passed, result.report.data.samples) == (True, 8)
    assert describe_interface(result.model) == {"input": ["batch", 3, 8, 8], "output": ["batch", 4]}
    assert module.training
    assert not module[1].running_mean.any()
    assert capfd.readouterr() == ("", "")
    assert __file__.encode() not in result.model.SerializeToString()


def test_tuple_of_tensors_is_one_feed_and_nested_results_are_named():
    module, inputs = TwoInputModel(), (torch.randint(9, (1, 5)), torch.randn(1, 4))
    model = burnish.apply(module, [], feeds=inputs, **FAST).model
    assert describe_interface(model) == {
        "tokens": ["batch", "sequence"],
        "offset": ["batch", 4],
        "scores": ["batch", "sequence", 2],
        "features_0": ["batch", 4],
        "features_1": ["batch", 4],
    }
    feed = {"tokens": torch.randint(9, (3, 7)), "offset": torch.randn(3, 4)}
    actual = run_on_cpu(model, {name: tensor.numpy() for name, tensor in feed.items()})["scores"]
    np.testing.assert_allclose(actual, module.eval()(**feed)["scores"].detach(), atol=1e-5)


def test_axes_that_differ_between_feeds_are_dynamic():
    feeds = [{"image": np.random.default_rng(side).random((1, 3, side, side))} for side in (8, 12)]
    model = burnish.apply(create_convolutional_model(), [], feeds=feeds, **FAST).model
    assert describe_interface(model)["image"] == ["batch", 3, "image_2", "image_3"]


def test_batch_axis_stays_static_if_the_module_needs_it():
    module = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Linear(6, 2))
    model = burnish.apply(module, [], feeds=torch.randn(2, 3), **FAST).model
    assert describe_interface(model) == {"input": [2, 3], "output": [2]}


def test_python_loop_fixes_the_batch_and_a_filter_has_a_dynamic_result():
    model = burnish.apply(RowLoopModel(), [], feeds=torch.ones(2, 3), **FAST).model
    assert describe_interface(model) == {"x": [2, 3], "output_0": [2, 3], "output_1": ["output_1_0"]}


def test_branch_on_the_data_is_not_frozen():
    with raises_code("data_dependent_branch", ModelError, "torch.cond"):
        burnish.apply(BranchingModel(), [], feeds=torch.ones(2, 3))


def test_function_in_a_recipe_takes_its_example_from_the_data():
    Path("model.py").write_text(
        "import torch\ndef create():\n    torch.manual_seed(0)\n    return torch.nn.Linear(3, 2)"
    )
    np.savez("data.npz", features=np.random.default_rng(0).random((6, 3), np.float32))
    recipe = {"model": "model.py:create", "passes": [], **FAST, "export": {"opset": 17, "outputs": ["logits"]}}
    assert burnish.run(recipe, data="data.npz", output="out").data.samples == 6
    assert describe_interface(onnx.load("out/model.onnx")) == {"features": ["batch", 3], "logits": ["batch", 2]}
    assert burnish.run("out/recipe.yaml").rows[0].cached
    with raises_code("no_example_inputs", ModelError):
        burnish.run(recipe)


@pytest.mark.parametrize("as_ir_model", [False, True])
def test_onnx_program_is_a_source(as_ir_model, linear_program):
    source = linear_program.model if as_ir_model else linear_program
    report = burnish.run({"passes": ["cleanup"], "latency": {"seconds": 0}}, model=source, output="out")
    assert report.passed
    assert burnish.run("out/recipe.yaml").passed


@pytest.fixture(scope="module")
def linear_program():
    return torch.onnx.export(torch.nn.Linear(3, 2).eval(), (torch.ones(2, 3),), verbose=False)

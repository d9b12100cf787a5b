import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.data import preprocessing
from burnish.engine.models.export import runner
from burnish.engine.models.reader import read_model
from burnish.engine.support.cache_paths import get_cache_directory
from burnish.engine.support.errors import DataError, ModelError
from support.errors import raises_code
from support.export import (
    create_llama,
    create_resnet,
    export_in_test_process,  # noqa: F401
    export_location,
    export_network,
    read_interface,
    torch,
    transformers,
)
from support.hub import LocalHub
from support.models import run_on_cpu

EXPORT_IN_SUBPROCESS = runner.export_in_subprocess
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", *map(str, range(24))]


def save_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("checkpoint")
    Path("checkpoint/vocab.txt").write_text("\n".join(VOCABULARY))


def test_hub_checkpoint_is_exported_once_and_then_needs_no_torch(tmp_path, monkeypatch):
    remote = LocalHub(tmp_path, monkeypatch)
    create_resnet().save_pretrained(remote.files)
    path = export_location("hf://org/repo")
    assert read_interface(path) == {"pixel_values": "[batch,3,16,16]", "logits": "[batch,3]"}
    remote.requests.clear()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert (export_location("hf://org/repo"), remote.requests) == (path, [])


def test_local_checkpoint_is_exported_again_only_when_it_changes():
    first = export_network(create_resnet())
    assert export_location("checkpoint") == first
    second = export_network(create_resnet())
    assert second.is_file()
    assert not first.exists()


def test_subprocess_exports_silently_and_returns_errors(monkeypatch, capfd):
    monkeypatch.setattr(runner, "export_in_subprocess", EXPORT_IN_SUBPROCESS)
    Path("model.py").write_text(
        "import torch\n"
        "def create():\n    print('noise')\n    return torch.nn.Linear(3, 2), torch.ones(1, 3)\n"
        "def fail():\n    return 1\n"
    )
    assert read_interface(export_location("model.py:create", opset=17)) == {"input": "[batch,3]", "output": "[batch,2]"}
    with raises_code("not_a_module", ModelError, "returned a int"):
        export_location("model.py:fail")
    assert capfd.readouterr() == ("", "")


def test_saved_classifier_goes_from_a_csv_file_to_fp16_in_one_call():
    save_bert()
    Path("data.csv").write_text("sentence\n" + "good film\nbad film 7\n" * 4)
    recipe = {
        "model": "checkpoint",
        "passes": ["fp16"],
        "latency": {"seconds": 0},
        "accuracy": {"relative_error": 0.05},
    }
    report = burnish.run(recipe, data="data.csv", output="out")
    assert (report.passed, report.data.samples) == (True, 8)
    assert (
        json.loads(export_location("checkpoint").with_name("tokenizer.json").read_text())["model"]["vocab"]["bad"] == 6
    )


@pytest.mark.parametrize(
    ("data", "code"),
    [
        ({"path": "missing.csv"}, "data_not_found"),
        ({"path": "data.csv", "text": "review"}, "unknown_column"),
        ({"path": "data.csv", "tokenizer": "other/vocab.txt"}, "vocabulary_mismatch"),
        ({"path": "data.csv", "chat": True}, "no_chat_template"),
        ({"path": "empty-cell.csv"}, "invalid_cell"),
    ],
)
def test_data_is_checked_before_the_export(data, code):
    save_bert()
    Path("data.csv").write_text("text\ngood film\n")
    Path("empty-cell.csv").write_text("text,label\ngood film,1\n,0\n")
    Path("other").mkdir()
    Path("other/vocab.txt").write_text("\n".join(reversed(VOCABULARY)))
    with raises_code(code, DataError):
        burnish.run({"model": "checkpoint", "passes": [], "data": data})
    assert not list(get_cache_directory().rglob("*.onnx"))


@pytest.mark.parametrize("file_name", ["preprocessor_config.json", "processor_config.json"])
def test_export_carries_the_preprocessing_of_the_checkpoint(file_name):
    settings = {"size": 16, "crop_pct": 0.8, "image_std": [1, 2, 4]}
    create_resnet().save_pretrained("checkpoint")
    content = settings if file_name.startswith("pre") else {"image_processor": settings}
    Path("checkpoint", file_name).write_text(json.dumps(content))
    for image_size, expected_resize in ((None, 20), (32, 40)):
        spec = preprocessing.read_image_metadata(read_model(export_location("checkpoint", image_size=image_size)))
        assert (spec.resize, spec.std) == (expected_resize, (1, 2, 4))


def test_options_set_the_size_axes_outputs_and_opset():
    network = create_resnet()
    axes = {"pixel_values": {"height": 2}}
    path = export_network(network, image_size=(32, 24), dynamic_axes=axes, outputs=("last_hidden_state",), opset=13)
    expected = {"pixel_values": "[1,3,height,24]", "last_hidden_state": "[1,8,last_hidden_state_2,6]"}
    assert read_interface(path) == expected
    assert read_model(path).opset_imports[""] == 13
    with raises_code("invalid_export_option", ModelError, "no output 'scores'. It returns logits"):
        export_location("checkpoint", outputs=("scores",))
    with raises_code("invalid_export_option", ModelError, "fails in PyTorch when the axis 'channels'"):
        export_location("checkpoint", dynamic_axes={"pixel_values": {"channels": 1}})


def test_timm_classifier_keeps_its_head_and_preprocessing():
    timm = pytest.importorskip("timm", reason="timm comes with the export extra")
    network = timm.create_model("test_resnet", num_classes=5).eval()
    timm.models._hub.save_for_hf(network, "checkpoint", safe_serialization=True)
    path = export_location("checkpoint")
    assert read_interface(path) == {"pixel_values": "[batch,3,160,160]", "logits": "[batch,5]"}
    pixels = torch.randn(1, 3, 160, 160)
    actual = run_on_cpu(onnx.load(path), {"pixel_values": pixels.numpy()})["logits"]
    np.testing.assert_allclose(actual, network(pixels).detach(), atol=1e-5)
    assert preprocessing.read_image_metadata(read_model(path)).mean == network.pretrained_cfg["mean"]


def test_plain_causal_model_has_no_cache_and_one_embedding():
    path = export_network(create_llama())
    tokens = "[batch,sequence]"
    assert read_interface(path) == {"input_ids": tokens, "attention_mask": tokens, "logits": "[batch,sequence,96]"}
    assert [list(tensor.dims) for tensor in onnx.load(path).graph.initializer if 96 in tensor.dims] == [[96, 32]]
    ones = np.ones((4, 30), np.int64)
    assert run_on_cpu(onnx.load(path), {"input_ids": ones, "attention_mask": ones})["logits"].shape == (4, 30, 96)


def test_export_that_is_right_only_at_the_traced_shape_is_not_kept(monkeypatch):
    forward = transformers.ResNetForImageClassification.forward

    def scale_by_batch_size(self, pixel_values):
        return {"logits": forward(self, pixel_values).logits * int(pixel_values.shape[0])}

    monkeypatch.setattr(transformers.ResNetForImageClassification, "forward", scale_by_batch_size)
    with raises_code("export_mismatch", ModelError, r"'logits'"):
        export_network(create_resnet())
    assert not list(get_cache_directory().rglob("*.onnx"))


def test_advice_of_a_library_is_not_truncated_at_its_line_break(monkeypatch):
    def raise_import_error(*arguments):
        raise ImportError("\nInstall it with pip:\n`pip install timm`.")

    monkeypatch.setattr("burnish.engine.models.export.checkpoint.load_network", raise_import_error)
    with pytest.raises(ModelError, match="pip install timm"):
        export_network(create_resnet())

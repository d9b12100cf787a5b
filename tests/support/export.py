"""Tiny seeded checkpoints, for the tests of exports. They are skipped without the `export` extra."""

import pytest

from burnish.engine.models import locator
from burnish.engine.models.export import runner
from burnish.engine.models.export.spec import ExportOptions, ExportSpec
from burnish.engine.models.reader import read_model
from burnish.engine.support.progress import Progress

torch = pytest.importorskip("torch", reason="exporting needs the export extra")
transformers = pytest.importorskip("transformers", reason="exporting needs the export extra")

LLAMA_SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 96}
LLAMA_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}


@pytest.fixture(autouse=True)
def export_in_test_process(monkeypatch):
    """A subprocess would import PyTorch again for each export, and would not see a test's patches."""
    torch.manual_seed(0)
    monkeypatch.setattr(runner, "export_in_subprocess", runner.export_in_process)


def create_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3, image_size=16)
    return transformers.ResNetForImageClassification(config)


def create_llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_SIZES, tie_word_embeddings=True, **options))


def export_location(location, task=None, **spec):
    return locator.locate_model(str(location), Progress(), ExportOptions(spec=ExportSpec(**spec), task=task))


def export_network(network, task=None, **spec):
    network.save_pretrained("checkpoint")
    return export_location("checkpoint", task, **spec)


def read_interface(path):
    graph = read_model(path).graph
    return {value.name: str(value.shape) for value in (*graph.inputs, *graph.outputs)}

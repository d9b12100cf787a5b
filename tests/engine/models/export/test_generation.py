import onnx
import pytest

pytest.importorskip("torch", reason="exporting needs the export extra")

from burnish.engine.models.export import generation, tracing
from burnish.engine.support.errors import ModelError
from support.errors import raises_code
from support.export import (
    LLAMA_SIZES,
    create_llama,
    create_resnet,
    export_in_test_process,  # noqa: F401
    export_network,
    read_interface,
    transformers,
)


@pytest.fixture
def without_fallback(monkeypatch):
    monkeypatch.setattr(generation, "_export_with_transformers", tracing.export_with_torchscript)


def list_embedding_shapes(path, row_count):
    return [list(tensor.dims) for tensor in onnx.load(path).graph.initializer if row_count in tensor.dims]


def test_decoder_has_the_names_of_optimum_and_one_embedding(without_fallback):
    directory = export_network(create_llama(), "generation")
    assert sorted(file.name for file in directory.iterdir()) == ["config.json", "generation_config.json", "model.onnx"]
    layers = [f"{index}.{part}" for index in range(2) for part in ("key", "value")]
    assert read_interface(directory / "model.onnx") == {
        "input_ids": "[batch_size,sequence_length]",
        "attention_mask": "[batch_size,total_sequence_length]",
        "position_ids": "[batch_size,sequence_length]",
        **{f"past_key_values.{layer}": "[batch_size,2,past_sequence_length,8]" for layer in layers},
        "logits": "[batch_size,sequence_length,96]",
        **{f"present.{layer}": "[batch_size,2,total_sequence_length,8]" for layer in layers},
    }
    assert list_embedding_shapes(directory / "model.onnx", 96) == [[96, 32]]


def test_sliding_window_is_applied_beyond_its_length(without_fallback):
    network = transformers.MistralForCausalLM(transformers.MistralConfig(**LLAMA_SIZES, sliding_window=4))
    assert "present.1.key" in read_interface(export_network(network, "generation") / "model.onnx")


def test_whisper_is_exported_as_components_by_default(without_fallback):
    sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 8))}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 32, "init_std": 0.3}
    tokens = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(**sizes, **tokens, num_mel_bins=8, max_source_positions=10)
    directory = export_network(transformers.WhisperForConditionalGeneration(config))
    expected = {"input_features": "[batch_size,8,20]", "last_hidden_state": "[batch_size,10,32]"}
    assert read_interface(directory / "encoder_model.onnx") == expected
    decoder = directory / "decoder_model_merged.onnx"
    assert list(read_interface(decoder))[:7] == [
        *("input_ids", "encoder_hidden_states"),
        *(f"past_key_values.0.{cache}.{part}" for cache in ("decoder", "encoder") for part in ("key", "value")),
        "use_cache_branch",
    ]
    assert list_embedding_shapes(decoder, 96) == [[96, 32]]
    onnx.checker.check_model(decoder, full_check=True)


def test_t5_decoder_takes_the_mask_of_its_encoder(without_fallback):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    directory = export_network(transformers.T5ForConditionalGeneration(config), "encoder_decoder")
    interface = read_interface(directory / "decoder_model_merged.onnx")
    assert interface["encoder_attention_mask"] == "[batch_size,encoder_sequence_length]"
    assert interface["present.1.encoder.value"] == "[batch_size,2,encoder_sequence_length,4]"


def test_export_that_is_wrong_only_with_a_cache_is_not_kept(without_fallback, monkeypatch):
    create_cache = generation._create_cache

    def create_damaged_cache(feed, prefix):
        return create_cache(
            {name: tensor * 0.9 if name.endswith("value") else tensor for name, tensor in feed.items()}, ""
        )

    monkeypatch.setattr(generation, "_create_cache", create_damaged_cache)
    with raises_code("export_mismatch", ModelError, "'logits' at step 1"):
        export_network(create_llama(), "generation")


def test_exporter_of_transformers_takes_over_when_a_trace_fails(monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("an operator cannot be traced")

    monkeypatch.setattr(tracing, "export_with_torchscript", raise_error)
    path = export_network(create_llama(), "generation") / "model.onnx"
    assert read_interface(path)["present.1.value"] == "[batch_size,2,total_sequence_length,8]"
    assert list_embedding_shapes(path, 96) == [[96, 32]]
    assert b"site-packages" not in path.read_bytes()


def test_model_that_generates_no_tokens_is_refused():
    with raises_code("task_mismatch", ModelError, "ResNetForImageClassification"):
        export_network(create_resnet(), "generation")

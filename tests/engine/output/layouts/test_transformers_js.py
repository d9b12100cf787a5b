import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import burnish
from burnish.engine.models import writer
from burnish.engine.output.layouts import transformers_js
from burnish.engine.support.errors import OutputError
from support.engine import save_model
from support.errors import raises_code
from support.generation import (
    START_TOKEN,
    create_decoder,
    create_generation_recipe,
    write_config,
    write_encoder_decoder_directory,
    write_json,
)
from support.layouts import PROMPT, generate_reference_tokens, write_byte_tokenizer, write_llama_directory
from support.models import parse_model, random_normal
from support.vocabularies import WORDS, write_vocabulary

TOKEN_COUNT = 6


def write_layout(model, passes=(), **options):
    recipe = create_generation_recipe(model, passes, layout="transformers.js", evaluate=False)
    return burnish.run(recipe | options)


def generate_in_node(directory="out"):
    search_path = os.environ.get("NODE_PATH", "").split(os.pathsep)
    if not shutil.which("node") or not any(Path(entry, "@huggingface/transformers").is_dir() for entry in search_path):
        pytest.skip("needs Node.js, and NODE_PATH with @huggingface/transformers")
    script = Path(__file__).with_name("generate.cjs")
    command = ["node", script, Path(directory).absolute(), PROMPT, str(TOKEN_COUNT)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr[-2000:]
    return json.loads(process.stdout)


def list_model_files():
    return sorted(file.name for file in Path("out/onnx").glob("*.onnx*"))


def test_library_generates_from_an_evaluated_fp16_decoder():
    accuracy = {"kl_divergence": 0.05, "token_agreement": 0.9}
    assert write_layout(write_llama_directory(), ["fp16"], evaluate=True, accuracy=accuracy).passed
    assert list_model_files() == ["model_fp16.onnx"]
    assert generate_in_node() == generate_reference_tokens("decoder/model.onnx", TOKEN_COUNT)


def test_library_generates_from_a_q4f16_decoder():
    assert write_layout(write_llama_directory(), ["int4", "fp16"], evaluate=True, accuracy={"kl_divergence": 10}).passed
    assert generate_in_node() == generate_reference_tokens("out/onnx/model_q4f16.onnx", TOKEN_COUNT)


def test_library_loads_external_data_and_a_cache_that_was_declared_otherwise(monkeypatch):
    model = create_decoder()
    for value in model.graph.input[3:]:
        for dim, name in zip(value.type.tensor_type.shape.dim, ("batch", "heads", "past", "kv_dim"), strict=True):
            dim.dim_param = name
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 1000)
    monkeypatch.setattr(transformers_js, "_EXTERNAL_DATA", writer.ExternalDataFormat("_data", 600_000))
    write_layout(write_llama_directory(model=model))
    assert list_model_files() == ["model.onnx", "model.onnx_data", "model.onnx_data_1"]
    assert generate_in_node() == generate_reference_tokens("decoder/model.onnx", TOKEN_COUNT)


def test_library_generates_from_components_of_different_precisions():
    directory = write_encoder_decoder_directory()
    sizes = {"num_decoder_layers": 2, "num_layers": 1, "num_heads": 2, "d_kv": 32}
    write_config(directory, model_type="t5", is_encoder_decoder=True, decoder_start_token_id=START_TOKEN, **sizes)
    write_byte_tokenizer(directory)
    write_layout(directory, output="fp32")
    write_layout(directory, [{"fp16": {"components": ["encoder"]}}])
    assert list_model_files() == ["decoder_model_merged.onnx", "encoder_model_fp16.onnx"]
    token_ids = generate_in_node()
    assert (len(token_ids), token_ids) == (1 + TOKEN_COUNT, generate_in_node("fp32"))


@pytest.mark.parametrize(
    ("passes", "file_name"),
    [([], "model"), ([{"int8": {"mode": "dynamic"}}], "model_quantized"), (["int4", "fp16"], "model_q4f16")],
)
def test_file_name_states_the_precision(passes, file_name):
    write_layout(write_llama_directory(), passes)
    assert list_model_files() == [f"{file_name}.onnx"]


def test_encoder_gets_a_tokenizer_json_and_a_preprocessor_file():
    graph = "g (int64[batch,length] input_ids) => (float[batch,length,2] logits) { logits = Gather(table, input_ids) }"
    save_model(parse_model(graph, table=random_normal(0, len(WORDS), 2)), "bert/model.onnx")
    write_json("bert/config.json", {"model_type": "bert"})
    write_json("bert/processor_config.json", {"image_processor": {"size": 8}})
    tokenizer = write_vocabulary(Path("tokenizer"))
    write_layout("bert/model.onnx", data={"tokenizer": str(tokenizer)})
    assert json.loads(Path("out/tokenizer.json").read_text())["model"]["vocab"]["film"] == WORDS.index("film")
    assert json.loads(Path("out/preprocessor_config.json").read_text()) == {"size": 8}


@pytest.mark.parametrize(("file_name", "message"), [("config.json", "config.json"), ("tokenizer.json", "a tokenizer")])
def test_missing_file_is_refused_before_any_pass(file_name, message):
    Path(write_llama_directory(), file_name).unlink()
    with raises_code("layout_mismatch", OutputError, message):
        write_layout("decoder", [{"fix_shapes": {"no_such_axis": 1}}])


def test_unmerged_decoders_are_refused():
    with raises_code("layout_mismatch", OutputError, "merged decoder"):
        write_layout(write_encoder_decoder_directory(merged=False))


def test_rejected_model_is_not_written_where_the_library_looks():
    report = write_layout(
        write_llama_directory(),
        ["int4"],
        evaluate=True,
        accuracy={"kl_divergence": 1e-12},
        latency={"seconds": 0, "max_ms": 1e-9},
    )
    assert not report.passed
    assert not list(Path("out").rglob("onnx"))

import json
from pathlib import Path

import pytest

import burnish
from burnish.engine.support.errors import OutputError
from support.errors import raises_code
from support.generation import create_generation_recipe, write_encoder_decoder_directory, write_json
from support.layouts import PROMPT, generate_reference_tokens, write_llama_directory

TOKEN_COUNT = 6


def write_layout(model, passes=(), **options):
    recipe = create_generation_recipe(model, passes, layout="onnxruntime-genai", evaluate=False)
    return burnish.run(recipe | options)


def generate_with_library(directory):
    genai = pytest.importorskip("onnxruntime_genai")
    model = genai.Model(directory)
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    messages = json.dumps([{"role": "user", "content": PROMPT}])
    token_ids = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    parameters.set_search_options(max_length=len(token_ids) + TOKEN_COUNT)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(token_ids)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def read_genai_config(directory="out"):
    return json.loads(Path(directory, "genai_config.json").read_text())


@pytest.mark.parametrize("passes", [[], ["cleanup", "fuse", "fp16"]])
def test_library_generates_from_the_output_directory(passes):
    accuracy = {"kl_divergence": 0.05, "token_agreement": 0.9}
    assert write_layout(write_llama_directory(), passes, evaluate=True, accuracy=accuracy).passed
    assert generate_with_library("out") == generate_reference_tokens("decoder/model.onnx", TOKEN_COUNT)


def test_output_is_a_source_that_keeps_its_search_settings():
    write_json(Path(write_llama_directory(), "generation_config.json"), {"top_k": 7, "eos_token_id": [2, 5]})
    write_layout("decoder", output="first")
    Path("first/generation_config.json").unlink()
    write_layout("first", ["cleanup"])
    config = read_genai_config()
    assert (config["search"]["top_k"], config["model"]["eos_token_id"]) == (7, [2, 5])


def test_target_and_its_settings_are_in_the_config():
    target = {"provider": "cuda", "options": {"device_id": 1}, "session": {"intra_op_num_threads": 3}}
    write_layout(write_llama_directory(), target=target)
    options = read_genai_config()["model"]["decoder"]["session_options"]
    assert (options["provider_options"][0]["cuda"]["device_id"], options["intra_op_num_threads"]) == ("1", 3)


def test_what_the_library_cannot_run_is_refused():
    with raises_code("layout_mismatch", OutputError, "single decoder"):
        write_layout(write_encoder_decoder_directory())
    with raises_code("layout_mismatch", OutputError, "no provider for the target coreml"):
        write_layout(write_llama_directory(), target="coreml")

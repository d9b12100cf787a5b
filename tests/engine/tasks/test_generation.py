"""Decoders with a KV cache, evaluated end to end."""

import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from support.engine import FAST_LATENCY_SECTION, invoke_cli, invoke_cli_json, save_model
from support.errors import raises_code
from support.generation import (
    CONTEXT_LENGTH,
    HEAD_COUNT,
    HEAD_SIZE,
    LAYER_COUNT,
    MAX_NEW_TOKENS,
    create_decoder,
    create_generation_recipe,
    create_prompts,
    rename_values,
    write_config,
    write_decoder_directory,
    write_json,
    write_prompts,
    write_tokenizer,
)
from support.models import run_on_cpu
from support.targets import needs_webgpu

OVERRIDES = {"latency": FAST_LATENCY_SECTION, "max_new_tokens": MAX_NEW_TOKENS}


def create_prefill_feed(tokens):
    ids, empty = np.array([tokens]), np.zeros((1, HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    cache = {f"past_key_values.{layer}.{kind}": empty for layer in range(LAYER_COUNT) for kind in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None], **cache}


def compute_log_probabilities(model, tokens):
    """From one run on the whole sequence, with no cache."""
    logits = run_on_cpu(model, create_prefill_feed(tokens))["logits"][0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def generate_without_cache(model, prompt):
    tokens = [int(word[1:]) for word in prompt.split()]
    for _ in range(MAX_NEW_TOKENS):
        tokens.append(int(compute_log_probabilities(model, tokens)[-1].argmax()))
    return tokens


def format_continuation(tokens):
    return " ".join(f"w{token}" for token in tokens[-MAX_NEW_TOKENS:])


def compare_decoders(baseline, *candidates, data=None, **overrides):
    return burnish.compare(baseline, *candidates, data=data or write_prompts(), overrides=OVERRIDES | overrides)


@pytest.mark.parametrize(("cache_length", "first_step"), [(0, 1), (9, 4)])
def test_compare_names_the_first_wrong_decode_step(cache_length, first_step):
    save_model(create_decoder(), "source.onnx")
    save_model(create_decoder(zeroes_cache_from=cache_length), "faulty.onnx")
    write_tokenizer("words/tokenizer.json")
    options = ["--data", write_prompts(length=6), "--set", "data.tokenizer=words", "--set", "latency.seconds=0"]
    exit_code, report = invoke_cli_json("compare", "source.onnx", "source.onnx", "faulty.onnx", *options)
    _, same, faulty = report["rows"]
    assert (exit_code, report["task"]) == (1, "generation")
    assert not same["failures"] and not same["unchecked"]
    assert same["accuracy"]["generation"]["kl_divergence"] == 0
    assert faulty["accuracy"]["generation"]["prefill_kl_divergence"] < 1e-9
    assert any(f"starts at decode step {first_step}," in failure for failure in faulty["failures"])


def test_the_metrics_and_texts_equal_those_of_runs_without_a_cache():
    source, candidate = create_decoder(), create_decoder(noise=0.05)
    report = compare_decoders(write_decoder_directory(), write_decoder_directory("noisy", noise=0.05))
    divergences, agreements, losses, texts = [], [], [], {}
    for number, prompt in enumerate(create_prompts(8), 1):
        tokens = generate_without_cache(source, prompt)
        log_p, log_q = (compute_log_probabilities(model, tokens[:-1]) for model in (source, candidate))
        divergences.append((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())
        agreements += list(log_p.argmax(axis=1) == log_q.argmax(axis=1))
        losses += list(-log_q[np.arange(len(log_q)), tokens[1:]])
        texts[f"line {number}"] = tuple(map(format_continuation, (tokens, generate_without_cache(candidate, prompt))))
    accuracy = report.result.accuracy.generation
    assert accuracy.tokens == len(agreements)
    assert accuracy.kl_divergence == pytest.approx(np.mean(divergences), rel=0.01)
    assert accuracy.token_agreement == pytest.approx(np.mean(agreements))
    assert accuracy.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert accuracy.exact_match == np.mean([first == second for first, second in texts.values()]) < 1
    for text in accuracy.texts:
        assert (text.baseline, text.candidate) == texts[text.sample]
        is_different = [first != second for first, second in zip(*map(str.split, texts[text.sample]), strict=True)]
        assert text.first_differing_token == (is_different.index(True) if any(is_different) else None)


def test_a_padded_batch_gives_the_results_of_its_rows():
    models = write_decoder_directory(), write_decoder_directory("noisy", noise=0.05)
    single, batched = (
        compare_decoders(*models, **{"data.batch_size": size}).result.accuracy.generation for size in (1, 3)
    )
    assert (batched.tokens, batched.exact_match) == (single.tokens, single.exact_match)
    assert batched.kl_divergence == pytest.approx(single.kl_divergence, rel=1e-2)
    assert batched.texts == single.texts


def test_a_decoder_that_ignores_padding_fails_on_the_coverage_feed():
    model = create_decoder()
    next(node for node in model.graph.node if node.output[0] == "padding_rows").input[2] = "unmasked"
    report = compare_decoders(write_decoder_directory(), save_model(model, "unmasked.onnx"))
    assert report.result.accuracy.generation.kl_divergence == 0
    assert any("left-padded batch" in reason for reason in report.reasons)


def test_generation_stops_at_eos_but_still_exercises_the_cache():
    (prompt,) = create_prompts(1)
    first_token = generate_without_cache(create_decoder(), prompt)[-MAX_NEW_TOKENS]
    write_config(write_decoder_directory(), eos_token_id=[first_token])
    report = compare_decoders("decoder", write_decoder_directory("faulty", zeroes_cache_from=0), data=write_prompts(1))
    assert report.result.accuracy.generation.texts[0].baseline == f"w{first_token}"
    assert report.verdict == "failed"


def test_a_prompt_is_cropped_to_leave_room_for_the_new_tokens():
    report = compare_decoders(write_decoder_directory(), "decoder", data=write_prompts(2, length=2 * CONTEXT_LENGTH))
    assert report.result.latency.generation.prompt_tokens == CONTEXT_LENGTH - MAX_NEW_TOKENS


def test_a_run_writes_a_directory_and_reports_latency_and_texts():
    recipe = create_generation_recipe(write_decoder_directory(), ["cleanup", "fp16"])
    report = burnish.run(recipe)
    assert report.verdict == "passed"
    assert {"model.onnx", "config.json", "tokenizer.json"} <= set(report.files)
    assert report.result.accuracy.witness.method == "simulated"
    latency, source_latency = report.result.latency.generation, report.source.latency.generation
    assert (latency.new_tokens, latency.context_tokens) == (MAX_NEW_TOKENS, latency.prompt_tokens + MAX_NEW_TOKENS // 2)
    assert source_latency.decode_step.timing == latency.decode_step.baseline
    assert latency.first_token.speedup and latency.tokens_per_second > 0
    page = re.sub("</?mark>", "", Path("out/report.html").read_text(encoding="utf-8"))
    assert all(text.baseline in page and text.candidate in page for text in report.result.accuracy.generation.texts)
    assert "Time to first token" in Path("out/report.md").read_text(encoding="utf-8")
    assert burnish.load_report("out").result.accuracy == report.result.accuracy
    assert all(row.cached for row in burnish.run(recipe).rows)
    write_config("decoder", eos_token_id=7)
    assert not any(row.cached for row in burnish.run(recipe).rows)


def test_a_single_file_takes_along_only_a_model_config():
    recipe = create_generation_recipe(save_model(create_decoder(), "models/tiny.onnx"), evaluate=False)
    write_json("models/config.json", {"password": "secret"})
    assert "config.json" not in burnish.run(recipe).files
    write_config("models")
    write_json("out/tokenizer.json", {})
    with raises_code("user_file"):
        burnish.run(recipe)
    assert "config.json" in burnish.run(recipe | {"output": "other"}).files
    assert "config.json" not in burnish.run(recipe | {"output": "models"}).files


def test_a_pass_calibrates_on_prefill_and_decode_feeds_and_on_sampled_text():
    feeds = {}

    class RecordFeeds(burnish.Pass):
        name, exact = "record_feeds", True

        def run(self, model, context):
            feeds["steps"] = list(context.bench.iter_feeds([0]))
            feeds["whole"] = list(context.bench.iter_feeds([0], prefill_only=True))
            feeds["sampled"] = list(context.bench.generate_text_feeds(2 * CONTEXT_LENGTH))
            feeds["tensors"] = list(context.bench.collect_tensors(model, ["h1"], [0]))
            return burnish.Outcome(model, changed=False, summary="")

    burnish.run(create_generation_recipe(write_decoder_directory(), [RecordFeeds()]), cache=False)
    tokens = generate_without_cache(create_decoder(), create_prompts(1)[0])[:-1]
    assert np.concatenate([feed["input_ids"][0] for feed in feeds["steps"]]).tolist() == tokens
    assert [feed["past_key_values.0.key"].shape[2] for feed in feeds["steps"]] == [0, *range(4, len(tokens))]
    assert [tensors["h1"].shape[1] for tensors in feeds["tensors"]] == [len(tokens) - 1, 1]
    probe = create_decoder()
    probe.graph.output.append(onnx.ValueInfoProto(name="h1"))
    expected = np.concatenate([run_on_cpu(probe, feed)["h1"] for feed in feeds["steps"]], axis=1)
    np.testing.assert_allclose(np.concatenate([each["h1"] for each in feeds["tensors"]], axis=1), expected, atol=1e-4)
    assert [feed["input_ids"].tolist() for feed in feeds["whole"]] == [[tokens]]
    first, second = (feed["input_ids"][0] for feed in feeds["sampled"])
    assert len(first) == CONTEXT_LENGTH and len(set(first)) > 20 and (first != second).mean() > 0.9


def test_the_genai_layout_states_its_file_names_and_head_size():
    model = create_decoder()
    names = {
        f"{prefix}.{layer}.{kind}"
        for prefix in ("past_key_values", "present")
        for layer in (0, 1)
        for kind in ("key", "value")
    }
    for value in (value for value in (*model.graph.input, *model.graph.output) if value.name in names):
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    rename_values(
        model.graph, {name: name.replace("past_key_values", "in").replace("present", "out") for name in names}
    )
    save_model(model, "genai/tiny.onnx")
    write_tokenizer("genai/tokenizer.json")
    decoder = {"filename": "tiny.onnx", "head_size": HEAD_SIZE, "num_key_value_heads": HEAD_COUNT}
    decoder["inputs"] = {"past_key_names": "in.%d.key", "past_value_names": "in.%d.value"}
    decoder["outputs"] = {"present_key_names": "out.%d.key", "present_value_names": "out.%d.value"}
    write_json("genai/genai_config.json", {"model": {"decoder": decoder, "context_length": CONTEXT_LENGTH}})
    report = burnish.run(create_generation_recipe("genai", ["cleanup"]))
    assert (report.task, report.verdict) == ("generation", "passed")
    assert {"tiny.onnx", "genai_config.json"} <= set(report.files)
    assert compare_decoders(write_decoder_directory(), "genai").result.accuracy.generation.kl_divergence == 0


def test_a_decoder_without_a_cache_runs_its_prefix_again():
    model = create_decoder(has_past=False)
    del model.graph.output[1:]
    report = compare_decoders(write_decoder_directory(), save_model(model, "uncached.onnx"))
    assert report.verdict == "passed" and report.result.accuracy.generation.kl_divergence < 1e-9


def test_data_that_holds_a_cache_selects_one_forward_pass():
    path, feed = save_model(create_decoder()), create_prefill_feed([5, 6, 7])
    overrides = {"latency": FAST_LATENCY_SECTION}
    assert burnish.compare(path, path, feeds=iter([feed]), overrides=overrides).task == "forward"
    prompt = {"input_ids": feed["input_ids"]}
    assert burnish.compare(path, path, feeds=iter([prompt]), overrides=overrides).task == "generation"


def test_peak_memory_does_not_grow_with_the_prompts():
    def measure_peak(prompt_count):
        tracemalloc.start()
        try:
            compare_decoders("decoder", "decoder", data=write_prompts(prompt_count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    compare_decoders(write_decoder_directory(), "decoder")
    reduced_logit_bytes = 13 * 256 * 8
    assert measure_peak(36) - measure_peak(6) < 30 * reduced_logit_bytes / 4


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"num_hidden_layers": 3}, "2 layers"),
        ({"num_key_value_heads": 1}, "2 key-value heads"),
        ({"head_dim": 16}, "32 channels in each head"),
        ({"suppress_tokens": 5}, "invalid generation setting"),
        ({"suppress_tokens": [2**70]}, "invalid generation setting"),
    ],
)
def test_a_config_that_does_not_match_is_exit_2(overrides, cause):
    write_config(write_decoder_directory(), **overrides)
    result = invoke_cli("compare", "decoder", "decoder", "--data", write_prompts())
    assert result.exit_code == 2 and cause in result.stderr and "config.json" in result.stderr


def test_bad_models_and_options_are_errors():
    recipe = create_generation_recipe(write_decoder_directory())
    write_tokenizer("large/tokenizer.json", size=500)
    for overrides, code in [
        ({"data": {"path": "prompts.txt", "tokenizer": "large"}}, "vocabulary_mismatch"),
        ({"accuracy": {"cosine": 0.9}}, "inapplicable_limit"),
        ({"accuracy": {"word_error_rate_increase": 0.1}}, "missing_references"),
        ({"passes": [{"cleanup": {"components": ["encoder"]}}]}, "unknown_component"),
        ({"task": "encoder_decoder"}, "missing_component"),
        ({"task": "generation", "state": {"a": "b"}}, "invalid_state"),
        ({"task": "generation", "save_outputs": True}, "task_mismatch"),
    ]:
        with raises_code(code):
            burnish.run(recipe | overrides)
    model = create_decoder()
    del model.graph.output[-1]
    onnx.save(model, "decoder/model.onnx")
    with raises_code("cache_mismatch", match="past_key_values.1.value"):
        burnish.run(recipe)
    shutil.move("decoder/model.onnx", "decoder/first.onnx")
    shutil.copy("decoder/first.onnx", "decoder/second.onnx")
    with raises_code("ambiguous_directory"):
        burnish.run(recipe)


@needs_webgpu
def test_a_device_runs_each_step_on_its_own_cache():
    models = write_decoder_directory(), "decoder", write_decoder_directory("faulty", zeroes_cache_from=0)
    _, same, faulty = compare_decoders(*models, data=write_prompts(2), target="webgpu").rows
    assert same.accuracy.generation.exact_match == 1 and same.accuracy.generation.kl_divergence < 1e-6
    assert same.latency.generation_on_device.decode_step.speedup
    assert faulty.accuracy.generation.first_divergent_step.step == 1
